# shellcheck shell=bash disable=SC2034,SC2154
# Gets the cluster's programs into the user's cache. Nothing is installed on the
# machine itself.

# install_programs sets kubectl to that program's path, and debian to the folder
# that holds containerd, runc and haproxy.
install_programs() {
	kubectl=$(from_conda kubernetes-client "$kubernetes_version" kubectl) ||
		fail "conda-forge's kubernetes-client $kubernetes_version could not be installed."
	debian=$cache/e2e-debian-$(</etc/debian_version)
	fill "$debian" unpack_debian containerd runc haproxy
}

# kubernetes_programs VERSION prints the folder that holds a release's programs.
kubernetes_programs() {
	local kubeadm
	kubeadm=$(from_conda kubernetes-server "$1" kubeadm) ||
		fail "conda-forge's kubernetes-server $1 could not be installed."
	dirname "$kubeadm"
}
