#!/usr/bin/env bash
# Prints the path of an etcd program, installing it into the user's cache if need
# be. The first argument is its version, such as 3.5.21, and by default the one that
# go.mod names. The second is etcdctl or etcdutl, and by default the server.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

version=${1:-$(go list -m -f '{{.Version}}' go.etcd.io/etcd/server/v3)}
version=${version#v}
program=${2:-etcd}
module=go.etcd.io/etcd/${2:-server}/v3

# etcd 3.4 is older than its Go modules.
if [[ $version == 3.4.* ]]; then
	from_conda etcd "$version" "$program" && exit
	say "$program $version could not be installed: it comes from conda-forge, and needs micromamba"
	exit 1
fi

folder=$cache/$program-v$version
if [[ ! -x $folder/$program ]]; then
	say "Building $program $version into $folder"
	rm -rf "$folder"
	mkdir -p "$folder"
	# A module of its own gives the program the dependencies that it was released
	# with. The rename keeps an interrupted build from passing for the program.
	(
		cd "$folder"
		export GOFLAGS=-mod=mod GOWORK=off
		go mod init etcd
		go get "$module@v$version"
		go build -o new "$module"
		mv new "$program"
	) >&2
fi
echo "$folder/$program"
