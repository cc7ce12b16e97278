#!/usr/bin/env bash
# Generates, vets and builds the Go client, and runs it against a new server. It needs Go and buf.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
binary=$(realpath "${TENSORSPLICE_BINARY:-$here/../../target/debug/tensorsplice}")
cd "$here"

buf generate
gofmt -d main.go | diff /dev/null -
go vet ./...
go build -buildvcs=false -o client .

scratch=$(mktemp -d)
"$binary" serve --listen "unix:$scratch/socket" --metrics-listen 127.0.0.1:0 --device cpu &
server=$!
trap 'kill "$server" || true; wait; rm -rf "$scratch"' EXIT
./client "unix:$scratch/socket"
