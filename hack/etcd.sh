#!/usr/bin/env bash
# Prints the path of an etcd server of the version that go.mod names, building it
# into the user's cache if need be. conda-forge has only 3.4.16, on which
# kube-apiserver cannot stream an informer's first list.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

module=go.etcd.io/etcd/server/v3
folder=$cache/etcd-$(go list -m -f '{{.Version}}' "$module")

if [[ ! -x $folder/etcd ]]; then
	say "Building etcd into $folder"
	mkdir -p "$folder"
	# The program needs more modules than the library does, so this works on a copy
	# of go.mod. The rename keeps an interrupted build from passing for the program.
	cp go.mod go.sum "$folder"
	go build -modfile "$folder/go.mod" -mod mod -o "$folder/etcd.new" "$module" >&2
	mv "$folder/etcd.new" "$folder/etcd"
fi
echo "$folder/etcd"
