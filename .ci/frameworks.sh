#!/usr/bin/env bash
# Installs PyTorch and Paddle, which tests hold the server to, each in an environment of its own under
# target/ci. Paddle 2.6.2, which has LoD tensors, needs an older Python and NumPy than the rest.
set -euo pipefail
cd "$(dirname "$0")/.."

# Takes the environment's name, and then its conda packages.
environment() {
  local home=$PWD/target/ci/$1 requirements=tests/$1/requirements.txt
  shift
  if [ "$(cat "$home/complete" 2>/dev/null)" != "$*" ]; then
    rm -rf "$home"
    micromamba create --yes --quiet --prefix "$home" --override-channels --channel conda-forge pip "$@"
    echo "$*" >"$home/complete"
  fi
  "$home/bin/python" -m pip install --quiet --no-compile --root-user-action ignore --requirement "$requirements"
}

environment pytorch python=3.13 pytorch-cpu=2.14.1 numpy=2.5.4
environment paddle python=3.11
