#!/usr/bin/env bash
# Shows that the soak can fail. Each patch in hack/bugs plants one bug in one file
# of the pool, and its line "Caught by:" has the words that the soak must fail
# with. The checkout stays as it is: the compiler reads a patched copy of the file.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
log=$scratch/log

# soak runs one schedule with these flags for go test. It has long calm spells,
# lost replies and stalled members, which are what the bugs need in order to show.
soak() {
	go test -race -tags soak -vet off -count 1 "$@" -run '^TestSoak$' ./internal/soak \
		-args -rigs standalone -seeds 5 -faults 60 >"$log" 2>&1
}

if ! soak; then
	cat "$log"
	echo "FAIL: the soak fails with no bug planted"
	exit 1
fi
echo "ok: the soak passes with no bug planted"

status=0
for bug in hack/bugs/*.patch; do
	name=$(basename "$bug" .patch)
	words=$(sed -n 's/^Caught by: //p' "$bug")
	file=$(sed -n 's|^+++ b/||p' "$bug")
	patch --quiet --output "$scratch/$name.go" "$file" "$bug"
	printf '{"Replace": {"%s": "%s"}}' "$file" "$scratch/$name.go" >"$scratch/overlay.json"

	if ! soak -overlay "$scratch/overlay.json" && finding=$(grep -F -m 1 -- "${words:?}" "$log"); then
		echo "ok: $name is caught: ${finding#*: }"
	else
		cat "$log"
		echo "FAIL: with $name planted, the soak did not fail with \"$words\""
		status=1
	fi
done
exit "$status"
