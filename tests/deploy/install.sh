#!/usr/bin/env bash
# Installs the programs that read the files in deploy/, each in a bin folder under target/ci/deploy.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/target/ci/deploy

install_ghz() {
  GOBIN=$1/bin go install github.com/bojand/ghz/cmd/ghz@v0.121.0
}

install_conda() {
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    docker-compose etcd kubernetes-client=1.34 kubernetes-server=1.34 kustomize
}

# Debian 12's is too old to follow a DNS name in an upstream.
install_nginx() {
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge nginx=1.31
}

# Unpacked rather than installed, since installing these packages starts them as services.
install_debian() {
  local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/cache")
  local libraries file
  mkdir -p "$1"/{bin,lists/partial,cache/archives/partial}
  "${apt[@]}" update
  "${apt[@]}" install --download-only --reinstall --no-install-recommends dnsmasq-base prometheus
  for file in "$1"/cache/archives/*.deb; do dpkg --extract "$file" "$1/root"; done
  libraries=$1/root/usr/lib/$(uname -m)-linux-gnu:$1/root/lib/$(uname -m)-linux-gnu
  for file in sbin/dnsmasq bin/prometheus bin/promtool; do
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$1/root/usr/$file" |
      install /dev/stdin "$1/bin/${file#*/}"
  done
}

mkdir -p "$tools"
declare -A installing
for source in ghz conda nginx debian; do
  [ ! -e "$tools/$source/complete" ] || continue
  rm -rf "${tools:?}/$source"
  ("install_$source" "$tools/$source"; touch "$tools/$source/complete") >"$tools/$source.log" 2>&1 &
  installing[$source]=$!
done
failed=0
for source in "${!installing[@]}"; do
  wait "${installing[$source]}" || { cat "$tools/$source.log" >&2; failed=1; }
done
[ "$failed" = 0 ]
