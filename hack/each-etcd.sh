#!/usr/bin/env bash
# Runs a command for each etcd release in its first argument, with TEST_ETCD_SERVERS
# set for it, and fails if it failed for any.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

releases=${1:?usage: each-etcd.sh '3.5.21 3.5.21+3.6.5' command...}
shift
failed=
for release in $releases; do
	servers=$(etcd_servers "$release")
	echo "==> etcd $release: $*"
	TEST_ETCD_SERVERS=$servers "$@" || failed+=" $release"
done

if [[ -n $failed ]]; then
	say "failed on etcd:$failed"
	exit 1
fi
