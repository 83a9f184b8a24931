#!/usr/bin/env bash
# Runs the commands that the doctor prints, with the real etcdctl, etcdutl and kubectl.
# The arguments go to go test.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

etcdctl=$(hack/etcd.sh '' etcdctl)
etcdutl=$(hack/etcd.sh '' etcdutl)
kubectl=$(from_conda kubernetes-client 1.34.3 kubectl) || fail "kubectl comes from conda-forge, and needs micromamba"
openssl=$(command -v openssl || from_conda openssl 3 openssl) || fail "openssl could not be installed"
PATH=$(dirname "$etcdctl"):$(dirname "$etcdutl"):$(dirname "$kubectl"):$PATH:$(dirname "$openssl")
TEST_ETCD_SERVERS=$(hack/etcd.sh) go test -run 'Remedy.*Works' "$@" -tags etcdproc -count 1 ./cmd/etcdpool
