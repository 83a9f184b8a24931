#!/usr/bin/env bash
# Runs the root module's tests on the next minor release of each main
# dependency. The checkout's go.mod stays as it is. Arguments are flags for go test.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp go.mod go.sum "$scratch"
modfile=-modfile=$scratch/go.mod

upgrades=(sigs.k8s.io/controller-runtime@v0.25)
for module in api apimachinery client-go cli-runtime cri-streaming streaming; do upgrades+=("k8s.io/$module@v0.37"); done
for module in api client client/pkg etcdutl pkg server; do upgrades+=("go.etcd.io/etcd/$module/v3@v3.7"); done
go get "$modfile" "${upgrades[@]}"
go mod tidy "$modfile"
go list "$modfile" -m sigs.k8s.io/controller-runtime k8s.io/client-go go.etcd.io/etcd/client/v3 google.golang.org/grpc
status=0
go test "$modfile" "$@" ./... || status=1
go test "$modfile" "$@" -tags soak ./internal/soak || status=1
exit "$status"
