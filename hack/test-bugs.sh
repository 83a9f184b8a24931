#!/usr/bin/env bash
# Shows that a test can fail. The arguments are a folder of patches, and the command
# that runs the test. Each patch plants one bug in one file, and its line "Caught by:"
# has the words that the test must fail with. The checkout stays as it is: the compiler
# reads a patched copy of the file.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

bugs=${1:?usage: test-bugs.sh folder command...}
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
log=$scratch/log

status=0
for bug in "$bugs"/*.patch; do
	name=$(basename "$bug" .patch)
	words=$(sed -n 's/^Caught by: //p' "$bug")
	file=$(sed -n 's|^+++ b/||p' "$bug")
	patch --quiet --output "$scratch/$name.go" "$file" "$bug"
	printf '{"Replace": {"%s": "%s"}}' "$PWD/$file" "$scratch/$name.go" >"$scratch/overlay.json"

	began=$SECONDS
	if ! GOFLAGS="$(go env GOFLAGS) -overlay=$scratch/overlay.json" "$@" >"$log" 2>&1 && finding=$(grep -E -m 1 -- "${words:?}" "$log"); then
		echo "ok: $name is caught in $((SECONDS - began)) s: ${finding#*: }"
	else
		cat "$log"
		echo "FAIL: with $name planted, the test did not fail with \"$words\""
		status=1
	fi
done
exit "$status"
