#!/usr/bin/env bash
# Runs inside the cluster's namespaces. It builds the network, starts the nodes
# and the balancer, and returns when the API takes writes.
set -euo pipefail
scripts=${E2E_DIR:?this script is for make e2e alone}/scripts
# shellcheck source=hack/e2e/common.sh
source "$scripts/common.sh"

# connect NODE gives the node a network namespace, joined to the bridge.
connect() {
	ip netns add "$1"
	ip link add "$1" master cluster up type veth peer eth0 netns "$1"
	ip -n "$1" address add "$(address "$1")/24" dev eth0
	ip -n "$1" link set eth0 up
	ip -n "$1" link set lo up
	# Kubernetes wants a default route. This one ends at the bridge.
	ip -n "$1" route add default via "$balancer"
}

mount -t proc proc /proc
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add cluster type bridge
ip address add "$balancer/24" dev cluster
ip link set cluster up

for node in "${nodes[@]}"; do
	connect "$node"
	nsenter --net="/run/netns/$node" unshare --mount --uts "$scripts/node.sh" "$node" &>"$node.log" ||
		fail "Node $node did not start:"$'\n'"$(tail "$node.log")"
done
haproxy -f "$scripts/config/haproxy.cfg" &>haproxy.log &

await 240 kubectl apply --request-timeout 10s --validate=false -f "$scripts/config/admins.yaml"
