#!/usr/bin/env bash
# node.sh NODE runs inside the node's own namespaces. It has kubeadm write the
# certificates and static pods, and leaves containerd and the kubelet running.
set -euo pipefail
state=${E2E_DIR:?this script is for make e2e alone}/state
config=$E2E_DIR/scripts/config
# shellcheck source=hack/e2e/common.sh
source "$E2E_DIR/scripts/common.sh"
node=$1

# mount_folders gives the node its own /etc, /var/lib, /var/log and /run.
mount_folders() {
	local root=$state/$node
	mkdir -p "$root"/{lib,log,etc/kubernetes/pki}
	cp /etc/{passwd,group,os-release} "$root/etc"
	printf '127.0.0.1 localhost\n::1 localhost\n' >"$root/etc/hosts"
	touch "$root/etc/resolv.conf"
	mount --bind "$root/etc" /etc
	mount --bind "$root/lib" /var/lib
	mount --bind "$root/log" /var/log
	mount -t tmpfs tmpfs /run
	mount --make-rshared /
}

run_kubeadm() {
	# The first node makes the keys that all of them share.
	if [[ $node != "${nodes[0]}" ]]; then
		(cd "$state/${nodes[0]}/etc/kubernetes/pki" &&
			cp --parents {ca,front-proxy-ca,etcd/ca}.{crt,key} sa.{key,pub} /etc/kubernetes/pki)
	fi
	sed "s/@NODE@/$node/; s/@ADDRESS@/$(address "$node")/; s/@VERSION@/$kubernetes_version/" \
		"$config/kubeadm.yaml" >/etc/kubeadm.yaml
	kubeadm init phase certs all --config /etc/kubeadm.yaml
	kubeadm init phase kubeconfig all --config /etc/kubeadm.yaml
	kubeadm init phase etcd local --config /etc/kubeadm.yaml
	kubeadm init phase control-plane apiserver --config /etc/kubeadm.yaml
}

start_containerd() {
	containerd --config "$config/containerd.toml" &>/var/log/containerd.log &
	await 60 ctr version
	for image in "$E2E_DIR"/images/*.tar; do
		ctr --namespace k8s.io images import --snapshotter native "$image"
	done
}

hostname "$node"
mount_folders
run_kubeadm
start_containerd
kubelet --config "$config/kubelet.yaml" --kubeconfig /etc/kubernetes/kubelet.conf \
	--node-ip "$(address "$node")" &>/var/log/kubelet.log &
