#!/usr/bin/env bash
# Runs on a node of make e2e. It has kubeadm write the certificates and static
# pods, and leaves the kubelet running.
set -euo pipefail
state=${E2E_DIR:?this script is for make e2e alone}/state
config=$E2E_DIR/scripts/config
# shellcheck source=hack/e2e/common.sh
source "$E2E_DIR/scripts/common.sh"
node=$(hostname)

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

kubelet --config "$config/kubelet/node.conf" --kubeconfig /etc/kubernetes/kubelet.conf \
	--node-ip "$(address "$node")" &>/var/log/kubelet.log &
