#!/usr/bin/env bash
# Runs inside the cluster's namespaces. It starts the three nodes of make e2e,
# and returns when the API takes writes.
set -euo pipefail
scripts=${E2E_DIR:?this script is for make e2e alone}/scripts
# shellcheck source=hack/e2e/common.sh
source "$scripts/common.sh"

for node in "${nodes[@]}"; do
	{ "$scripts/node.sh" start "$node" "$kubernetes_version" && "$scripts/node.sh" run "$node" "$scripts/phases.sh"; } &>"$node.log" ||
		fail "Node $node did not start:"$'\n'"$(tail "$node.log")"
done
await 240 kubectl apply --request-timeout 10s --validate=false -f "$scripts/config/admins.yaml"
