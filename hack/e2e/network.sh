#!/usr/bin/env bash
# Runs first inside the cluster's namespaces. It makes the bridge that the nodes
# join, and starts the balancer.
set -euo pipefail
scripts=${E2E_DIR:?this script is for the end-to-end tests alone}/scripts
# shellcheck source=hack/e2e/common.sh
source "$scripts/common.sh"

mount -t proc proc /proc
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
ip link add cluster type bridge
# A bridge otherwise takes the lowest address among its ports, which come and go.
ip link set cluster address 02:00:00:00:00:01 up
ip address add "$balancer/24" dev cluster
haproxy -f "$scripts/config/haproxy.cfg" &>haproxy.log &
