#!/usr/bin/env bash
# Runs inside the cluster's namespaces, and looks after its machines.
#
#   node.sh start NODE VERSION   makes a machine with containerd, and with the
#                                programs and images of that Kubernetes release
#   node.sh run NODE COMMAND...  runs a command on it
#   node.sh stop NODE            cuts its power, and keeps only its logs and /etc
set -euo pipefail
scripts=${E2E_DIR:?this script is for the end-to-end tests alone}/scripts
# shellcheck source=hack/e2e/common.sh
source "$scripts/common.sh"
node=$2
root=$E2E_DIR/state/$node

start() {
	mkdir -p "$root"/{lib,log,etc/{cni,kubernetes/pki}}
	ln -s "$E2E_DIR/releases/$1" "$root/release"
	connect
	nsenter --net="/run/netns/$node" unshare --mount --uts "$0" boot "$node"
}

# connect gives the node a network namespace, joined to the bridge.
connect() {
	ip netns add "$node"
	ip link add "$node" master cluster up type veth peer eth0 netns "$node"
	ip -n "$node" address add "$(address "$node")/24" dev eth0
	ip -n "$node" link set eth0 up
	ip -n "$node" link set lo up
	# Kubernetes wants a default route. This one ends at the bridge.
	ip -n "$node" route add default via "$balancer"
}

# boot runs in the node's own namespaces, which last as long as containerd does.
boot() {
	hostname "$node"
	mount_folders
	containerd --config "$scripts/config/containerd.toml" &>/var/log/containerd.log &
	echo $! >"$root/pid"
	await 60 ctr version
	for image in "$root"/release/images/*.tar; do
		ctr --namespace k8s.io images import --snapshotter native "$image"
	done
}

# mount_folders gives the node its own /etc, /var/lib, /var/log and /run.
mount_folders() {
	cp /etc/{passwd,group,os-release} "$root/etc"
	cp "$scripts/config/none.conflist" "$root/etc/cni"
	printf '127.0.0.1 localhost\n::1 localhost\n' >"$root/etc/hosts"
	touch "$root/etc/resolv.conf"
	mount --bind "$root/etc" /etc
	mount --bind "$root/lib" /var/lib
	mount --bind "$root/log" /var/log
	mount -t tmpfs tmpfs /run
	mount --make-rshared /
}

run() {
	PATH=$root/release/bin:$scripts/init:$PATH exec nsenter --target "$(<"$root/pid")" --net --mount --uts "$@"
}

stop() {
	# The cable goes first, so that no peer is told that its connection has closed.
	ip link delete "$node"
	# The kubelet or containerd may start a process before they die.
	while mapfile -t running < <(ip netns pids "$node") && ((${#running[@]} > 0)); do
		kill -KILL "${running[@]}" 2>/dev/null || true
	done
	ip netns delete "$node"
	rm -rf "${root:?}/lib"
}

"$1" "${@:3}"
