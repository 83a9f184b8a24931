#!/usr/bin/env bash
# Prints the path of an etcd server, installing it into the user's cache if need
# be. The argument is its version, such as 3.5.21. The default is the one that
# go.mod names.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

module=go.etcd.io/etcd/server/v3
version=${1:-$(go list -m -f '{{.Version}}' "$module")}
version=${version#v}

# etcd 3.4 is older than its Go modules.
if [[ $version == 3.4.* ]]; then
	from_conda etcd "$version" etcd && exit
	say "etcd $version could not be installed: install micromamba, which gets it from conda-forge"
	exit 1
fi

folder=$cache/etcd-v$version
if [[ ! -x $folder/etcd ]]; then
	say "Building etcd $version into $folder"
	rm -rf "$folder"
	mkdir -p "$folder"
	# A module of its own gives the server the dependencies that it was released
	# with. The rename keeps an interrupted build from passing for the program.
	(
		cd "$folder"
		export GOFLAGS=-mod=mod GOWORK=off
		go mod init etcd
		go get "$module@v$version"
		go build -o etcd.new "$module"
		mv etcd.new etcd
	) >&2
fi
echo "$folder/etcd"
