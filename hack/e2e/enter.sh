#!/usr/bin/env bash
# enter.sh COMMAND... runs a command as the cluster's root, on the balancer's
# network and with none of the caller's environment. Use the copy that run.sh
# puts in the cluster's folder.
set -euo pipefail
work=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
if [[ ! -s $work/pid ]]; then
	echo "$work holds no cluster. Start one with: make e2e KEEP=1" >&2
	exit 1
fi

exec nsenter --target "$(<"$work/pid")" --user --net --mount --pid --setuid 0 --setgid 0 \
	env --ignore-environment --chdir "$work/state" \
	E2E_DIR="$work" HOME="$work/state" TMPDIR="$work/state" \
	KUBECONFIG="$work/state/cp-1/etc/kubernetes/super-admin.conf" \
	PATH="$work/bin:$work/debian/usr/bin:$work/debian/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin" \
	LD_LIBRARY_PATH="$work/debian/usr/lib/$(uname -m)-linux-gnu:$work/debian/usr/lib" \
	"$@"
