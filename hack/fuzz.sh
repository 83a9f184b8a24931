#!/usr/bin/env bash
# Runs each fuzz test whose name matches the first argument, for as long as the
# second says. Go saves an input that fails under testdata/fuzz, where every later
# test run tries it: commit it with the fix.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tests=$(grep -r -o --include '*_test.go' '^func Fuzz[A-Za-z]*' . | sed 's/:func /:/' | grep -E ":.*($1)" | sort) ||
	{ echo "no fuzz test matches $1" >&2; exit 1; }

status=0
while IFS=: read -r file name; do
	echo "== $name"
	# By default Go spends up to a minute on shrinking each input that finds new code.
	go test -run '^$' -fuzz "^$name\$" -fuzztime "$2" -fuzzminimizetime 200x "$(dirname "$file")" </dev/null || status=1
done <<<"$tests"
exit "$status"
