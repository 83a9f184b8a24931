#!/usr/bin/env bash
# Prints the path of an etcd 3.4 server, installing it into the user's cache if
# the machine has none.
set -euo pipefail
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

if have etcd && etcd --version | grep -q '^etcd Version: 3\.4\.'; then
	absolute "$(command -v etcd)"
	exit
fi
from_conda etcd 3.4.16 etcd && exit
say "etcd 3.4 was not found: install Debian 12's etcd-server, or micromamba, which gets it from conda-forge"
exit 1
