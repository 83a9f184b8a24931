#!/usr/bin/env bash
# Runs a command in every Go module of the tree, and fails if it failed in any.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

failed=
while IFS= read -r -u 3 file; do
	module=$(dirname "$file")
	echo "==> $module: $*"
	(cd "$module" && "$@") || failed+=" $module"
done 3< <(find . \( -name '.?*' -o -name testdata -o -name vendor \) -prune -o -name go.mod -print | sort)

if [[ -n $failed ]]; then
	echo "failed in:$failed" >&2
	exit 1
fi
