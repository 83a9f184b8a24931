# shellcheck shell=bash disable=SC2154
# Makes the place in which an end-to-end test runs. Source it in the repository's
# root, with target set to the name of the make target.
#
# The cluster has user, mount, process and network namespaces of its own, with
# no route out. Its root is an unprivileged user of the machine, and its files
# are in one temporary folder. Both go when the script ends.
umask 022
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

# With -trimpath, Go's cache also holds for sources in a temporary folder.
GOFLAGS="$(go env GOFLAGS 2>/dev/null || true) -race=false -trimpath -ldflags=-s"
export GOFLAGS GOWORK=off

# The cluster's users 0 to 65535 are the machine's from this ID up.
first_id=100000
saved_logs=$cache/$target-logs
# The process ID of unshare, once it has been started.
holder=

# create_folder sets work to the temporary folder. The cluster's root may be
# unable to read the cache or the repository, so the folder gets copies.
create_folder() {
	work=$(mktemp -d -t etcdpool-e2e.XXXXXX)
	trap clean_up EXIT
	trap 'exit 129' HUP
	trap 'exit 130' INT
	trap 'exit 143' TERM
	mkdir "$work"/{bin,state}
	cp -r hack/e2e "$work/scripts"
	cp -r "$debian" "$work/debian"
	cp "$kubectl" "$work/bin"
}

# stage_release VERSION ETCD TAG COMPONENT... stages what a node of a Kubernetes
# release has: kubeadm, the kubelet, and images of the program ETCD and of the
# control plane's components.
stage_release() {
	local release=$work/releases/$1 programs component
	programs=$(kubernetes_programs "$1")
	mkdir -p "$release"/{bin,images}
	cp "$programs"/{kubeadm,kubelet} "$release/bin"
	build_image "$release/images" pause:e2e "$(command -v sleep)" infinity
	build_image "$release/images" "etcd:$3" "$2"
	for component in "${@:4}"; do
		build_image "$release/images" "$component:v$1" "$programs/$component"
	done
}

# create_namespaces starts the cluster's first process, which only reaps orphans.
# When it ends, the kernel ends all the others. It cannot outlive this script,
# even if that is killed.
create_namespaces() {
	chmod -R a+rX "$work"/*
	chown "$first_id:$first_id" "$work" "$work/state"
	setsid setpriv --pdeathsig KILL unshare --user --net --mount --pid --fork --kill-child \
		env --ignore-signal=CHLD sleep infinity </dev/null &>"$work/state/unshare.log" &
	holder=$!
	await 10 pgrep --parent "$holder"
	pgrep --parent "$holder" >"$work/pid"
	for map in uid_map gid_map; do
		echo "0 $first_id 65536" >"/proc/$(<"$work/pid")/$map"
	done
	inside true || fail "User $first_id cannot use $work: set TMPDIR to a folder that every user can enter."
	inside "$work/scripts/network.sh"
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
		[[ $status == 0 && -z ${LOGS:-} ]] || save_logs
	fi
	rm -rf "$work"
	exit "$status"
}
