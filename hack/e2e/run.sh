#!/usr/bin/env bash
# Runs the tests of internal/e2e on a real kubeadm control plane: three stacked
# nodes behind HAProxy, with kubelets, containerd and static pods.
#
# The cluster has user, mount, process and network namespaces of its own, with
# no route out. Its root is an unprivileged user of the machine, and its files
# are in one temporary folder. Both go when this script ends.
#
#   CASES=regexp  runs only the cases whose names match
#   KEEP=1        keeps the cluster after the tests, until Ctrl-C
set -euo pipefail
umask 022
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/e2e/common.sh
source hack/e2e/common.sh
# shellcheck source=hack/e2e/require.sh
source hack/e2e/require.sh
# shellcheck source=hack/e2e/install.sh
source hack/e2e/install.sh
# shellcheck source=hack/e2e/images.sh
source hack/e2e/images.sh

# The cluster's users 0 to 65535 are the machine's from this ID up.
first_id=100000
saved_logs=$cache/e2e-logs
# The process ID of unshare, once it has been started.
holder=

# stage fills the temporary folder. The cluster's root may be unable to read the
# cache or the repository, so it gets copies.
stage() {
	mkdir "$work"/{bin,images,state}
	cp -r hack/e2e "$work/scripts"
	cp -r "$debian" "$work/debian"
	cp "$kubernetes"/{kubeadm,kubelet} "$kubectl" "$etcd/etcdutl" "$work/bin"
	go test -c -race=false -tags e2e -o "$work/bin/e2e.test" ./internal/e2e
	go build -race=false -o "$work/bin/etcdpool" ./cmd/etcdpool
	build_image "$work/images" etcd:e2e "$etcd/etcd"
	build_image "$work/images" "kube-apiserver:v$kubernetes_version" "$kubernetes/kube-apiserver"
	build_image "$work/images" pause:e2e "$(command -v sleep)" infinity
	chmod -R a+rX "$work"/*
	chown "$first_id:$first_id" "$work" "$work/state"
}

# create_namespaces starts the cluster's first process, which only reaps orphans.
# When it ends, the kernel ends all the others. It cannot outlive this script,
# even if that is killed.
create_namespaces() {
	setsid setpriv --pdeathsig KILL unshare --user --net --mount --pid --fork --kill-child \
		env --ignore-signal=CHLD sleep infinity </dev/null &>"$work/state/unshare.log" &
	holder=$!
	await 10 pgrep --parent "$holder"
	pgrep --parent "$holder" >"$work/pid"
	for map in uid_map gid_map; do
		echo "0 $first_id 65536" >"/proc/$(<"$work/pid")/$map"
	done
	inside true || fail "User $first_id cannot use $work: set TMPDIR to a folder that every user can enter."
}

# inside runs a command in the cluster. Bash holds back its traps during a
# foreground command, but not during wait.
inside() {
	"$work/scripts/enter.sh" "$@" &
	wait $!
}

save_logs() {
	rm -rf "$saved_logs"
	mkdir -p "$saved_logs"
	(cd "$work/state" && find . -maxdepth 6 -type f -name '*.log' -exec cp --parents -t "$saved_logs" {} +)
	say "The cluster's logs are in $saved_logs"
}

clean_up() {
	local status=$? first
	set +e
	trap '' INT TERM HUP PIPE
	if [[ -n $holder ]]; then
		# unshare returns once every process of the cluster has gone.
		first=$(pgrep --parent "$holder")
		kill -KILL "${first:-$holder}"
		wait "$holder" 2>/dev/null
		((status == 0)) || save_logs
	fi
	rm -rf "$work"
	exit "$status"
}

require_machine
install_programs

work=$(mktemp -d -t etcdpool-e2e.XXXXXX)
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

say "Building the tests and the images"
stage
say "Starting the cluster in $work"
SECONDS=0
create_namespaces
inside "$work/scripts/boot.sh"
say "The cluster started in $SECONDS s"

status=0
inside e2e.test -test.v -test.timeout 20m -test.run "TestCluster/(${CASES:-.})" || status=$?
if [[ -n ${KEEP:-} ]]; then
	say "The cluster stays until Ctrl-C. To look at it: $work/scripts/enter.sh kubectl get pods -A"
	wait "$holder"
fi
exit "$status"
