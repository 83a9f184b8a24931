#!/usr/bin/env bash
# Runs the explorer, whose schedules take the etcd releases in the first argument in
# turn. The other arguments are its flags.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

all=
for release in ${1:?usage: explore.sh '3.5.21 3.5.21+3.6.5' flags...}; do
	all+=,$(etcd_servers "$release")
done
shift
exec go test -race -vet off -tags etcdproc -count 1 -parallel 4 -timeout 0 -v ./internal/explore -args -releases "${all#,}" "$@"
