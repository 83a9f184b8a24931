#!/usr/bin/env bash
# Prints the path of golangci-lint v2, installing it into the user's cache if
# the machine has none.
set -euo pipefail
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

version=2.12.2
package=github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version
built=$cache/golangci-lint-$version-go

# Some builds give their version as "(devel)", so ask for a command that is new in v2.
if have golangci-lint && golangci-lint help formatters 2>/dev/null | grep gofmt >/dev/null; then
	absolute "$(command -v golangci-lint)"
	exit
fi
if [[ ! -x $built/golangci-lint ]]; then
	from_conda golangci-lint "$version" golangci-lint && exit
	say "Building golangci-lint $version into $built"
	if ! GOBIN=$built go install "$package" >&2; then
		say "golangci-lint was not found and could not be installed: put v$version on PATH, or install micromamba"
		exit 1
	fi
fi
echo "$built/golangci-lint"
