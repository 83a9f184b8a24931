#!/usr/bin/env bash
# Runs the tests of internal/e2e on a real kubeadm control plane: three stacked
# nodes behind HAProxy, with kubelets, containerd and static pods.
#
#   CASES=regexp  runs only the cases whose names match
#   KEEP=1        keeps the cluster after the tests, until Ctrl-C
#   LOGS=1        saves the logs even if the tests pass
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
target=e2e
# shellcheck source=hack/e2e/sandbox.sh
source hack/e2e/sandbox.sh

# build_etcd FOLDER builds the version that go.mod names. The programs need more
# modules than the library does, so it works on a copy of go.mod.
build_etcd() {
	say "Building etcd and etcdutl into $1"
	cp go.mod go.sum "$1"
	go build -modfile "$1/go.mod" -mod mod -o "$1/etcd" go.etcd.io/etcd/server/v3
	go build -modfile "$1/go.mod" -mod mod -o "$1/etcdutl" go.etcd.io/etcd/etcdutl/v3
}

require_machine
install_programs
etcd=$cache/e2e-etcd-$(go list -m -f '{{.Version}}' go.etcd.io/etcd/server/v3)
fill "$etcd" build_etcd

say "Building the tests and the images"
create_folder
cp "$etcd/etcdutl" "$work/bin"
go test -c -tags e2e -o "$work/bin/e2e.test" ./internal/e2e
go build -o "$work/bin/etcdpool" ./cmd/etcdpool
stage_release "$kubernetes_version" "$etcd/etcd" e2e kube-apiserver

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
