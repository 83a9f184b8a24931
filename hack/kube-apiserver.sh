#!/usr/bin/env bash
# Prints the path of kube-apiserver, installing it into the user's cache if the
# machine has none. Given a version, it installs that one from conda-forge.
set -euo pipefail
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

version=1.34.3
setup_envtest=sigs.k8s.io/controller-runtime/tools/setup-envtest@v0.24.1

if (($# > 0)); then
	from_conda kubernetes-server "$1" kube-apiserver && exit
	say "kube-apiserver $1 could not be installed: that needs micromamba"
	exit 1
fi

from_envtest() {
	local tool=(go run "$setup_envtest") dir
	if have setup-envtest; then tool=(setup-envtest); fi
	say "Asking setup-envtest for Kubernetes ${version%.*}"
	# envtest does not publish every patch release.
	dir=$("${tool[@]}" use "${version%.*}.x" --bin-dir "$cache/envtest" -p path) || return 1
	[[ -x $dir/kube-apiserver ]] && echo "$dir/kube-apiserver"
}

if [[ -n ${KUBEBUILDER_ASSETS:-} ]]; then
	if [[ -x $KUBEBUILDER_ASSETS/kube-apiserver ]]; then
		absolute "$KUBEBUILDER_ASSETS/kube-apiserver"
		exit
	fi
	say "KUBEBUILDER_ASSETS ($KUBEBUILDER_ASSETS) holds no kube-apiserver: looking elsewhere"
fi
if have kube-apiserver; then
	absolute "$(command -v kube-apiserver)"
	exit
fi
from_conda kubernetes-server "$version" kube-apiserver && exit
from_envtest && exit

say "kube-apiserver was not found and could not be installed. Do one of these:
  - put kube-apiserver $version on PATH, or in the directory that KUBEBUILDER_ASSETS names
  - install micromamba, which gets it from conda-forge's kubernetes-server
  - run this where it can download: go run $setup_envtest use ${version%.*}.x"
exit 1
