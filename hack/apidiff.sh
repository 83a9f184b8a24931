#!/usr/bin/env bash
# Lists the incompatible changes to the exported API since a commit, and fails
# if there are any.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

base=${1:?usage: make apidiff BASE=<commit>}
git rev-parse --quiet --verify "$base^{commit}" >/dev/null || { echo "no such commit: $base" >&2; exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/base"
git archive "$base" | tar -x -C "$scratch/base"
GOBIN=$scratch go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f

status=0
for module in . capi; do
	[[ -f $scratch/base/$module/go.mod ]] || continue
	path=$(go -C "$module" list -m)
	(cd "$scratch/base/$module" && "$scratch/apidiff" -m -w "$scratch/old" "$path")
	changes=$(cd "$module" && "$scratch/apidiff" -m -incompatible "$scratch/old" "$path" 2>"$scratch/log") || { cat "$scratch/log" >&2; exit 2; }
	# The examples are not API.
	changes=$(grep -v '/examples/' <<<"$changes" || true)
	echo "$path: ${changes:+$'\n'}${changes:-no incompatible changes}"
	[[ -z $changes ]] || status=1
done
exit "$status"
