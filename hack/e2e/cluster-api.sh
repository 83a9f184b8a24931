#!/usr/bin/env bash
# Builds Cluster API's three programs, and has capi/internal/e2e take a real
# cluster through its whole life with them.
#
#   PROGRAMS=stock  leaves the programs unpatched, as a control
#   LOGS=1          saves the logs even if the test passes
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
target=e2e-cluster-api
# shellcheck source=hack/e2e/sandbox.sh
source hack/e2e/sandbox.sh
# shellcheck source=hack/cluster-api.sh
source hack/cluster-api.sh

[[ ${PROGRAMS:=pool} =~ ^(pool|stock)$ ]] || fail "PROGRAMS is $PROGRAMS: it must be pool or stock."

# follow_manual NUMBER FOLDER runs a block of shell commands from the manual, as
# it stands. The first patches Cluster API, and the second builds it.
follow_manual() {
	local commands
	commands=$(awk -v want="$1" '/^```/ { inside = $0 == "```sh" && ++seen == want; next } inside' docs/migrating.md)
	[[ -n $commands ]] || fail "docs/migrating.md has no block of shell commands with the number $1."
	POOL=$PWD env --chdir "$2" bash -euo pipefail -c "$commands"
}

build_programs() {
	local copy=$work/cluster-api folder
	copy_cluster_api "$copy"
	[[ $PROGRAMS == stock ]] || follow_manual 1 "$copy"
	follow_manual 2 "$copy"
	mv "$copy"/bin/* "$work/bin"
	mkdir "$work/manifests"
	for folder in core bootstrap/kubeadm controlplane/kubeadm; do
		cp -r "$copy/$folder/config" "$work/manifests/${folder%/*}"
	done
	rm -rf "$copy"
}

# stage_kubeadm KUBERNETES ETCD stages a release with the etcd that its kubeadm installs.
stage_kubeadm() {
	local etcd
	etcd=$(hack/etcd.sh "$2")
	stage_release "$1" "$etcd" "$2-0" kube-apiserver kube-controller-manager kube-scheduler
}

require_machine patch:patch
install_programs

say "Building Cluster API ($PROGRAMS), the test and the images"
create_folder
build_programs
go -C capi test -c -tags e2e -o "$work/bin/e2e.test" ./internal/e2e
stage_kubeadm 1.33.4 3.5.21
stage_kubeadm 1.34.3 3.6.5
management=$(kubernetes_programs "$kubernetes_version")
cp "$management"/kube-{apiserver,controller-manager} "$work/bin"

say "Starting in $work"
create_namespaces
inside e2e.test -test.v -test.timeout 1h -programs "$PROGRAMS"
