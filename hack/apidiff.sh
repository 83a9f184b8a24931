#!/usr/bin/env bash
# Lists the incompatible changes to the exported API since a commit, and fails
# if there are any. The tool and the commit's API are kept in the user's cache.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

base=${1:?usage: make apidiff BASE=<commit>}
commit=$(git rev-parse --quiet --verify "$base^{commit}") || { say "no such commit: $base; a shallow clone needs git fetch --unshallow"; exit 2; }

version=v0.0.0-20261211212107-2c960c75c82f
# The tool reads the compiler's export data, so each Go version gets its own.
kept=$cache/apidiff-$version-$(go env GOVERSION)
apidiff=$kept/apidiff
mkdir -p "$kept"
# Files are made here and then renamed, so an interrupted run leaves no half of one.
scratch=$(mktemp -d "$kept/scratch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

if [[ ! -x $apidiff ]]; then
	say "Building apidiff into $kept"
	GOBIN=$scratch go install "golang.org/x/exp/cmd/apidiff@$version"
	mv "$scratch/apidiff" "$apidiff"
fi

# -race lets the tool reuse the packages that the tests compiled.
GOFLAGS="$(go env GOFLAGS) -race"
export GOFLAGS

mkdir "$scratch/base"
git archive "$commit" | tar -x -C "$scratch/base"

status=0
for module in . capi; do
	[[ -f $scratch/base/$module/go.mod ]] || continue
	path=$(go -C "$module" list -m)
	old=$kept/$commit-${path##*/}
	if [[ ! -f $old ]]; then
		(cd "$scratch/base/$module" && "$apidiff" -m -w "$scratch/old" "$path")
		mv "$scratch/old" "$old"
	fi
	changes=$(cd "$module" && "$apidiff" -m -incompatible "$old" "$path" 2>"$scratch/log") || { cat "$scratch/log" >&2; exit 2; }
	# The examples and the benchmarks are not API.
	changes=$(grep -Ev '/examples/|/bench[/:]' <<<"$changes" || true)
	echo "$path: ${changes:+$'\n'}${changes:-no incompatible changes}"
	[[ -z $changes ]] || status=1
done
exit "$status"
