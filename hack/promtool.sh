#!/usr/bin/env bash
# Prints the path of promtool, installing it into the user's cache if the
# machine has none. conda-forge's prometheus has no promtool.
set -euo pipefail
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

tool=$cache/promtool-debian/promtool

# from_debian unpacks the program from its package, with package lists of its
# own, so it needs no root and starts no service.
from_debian() (
	have apt-get && scratch=$(mktemp -d) || exit 1
	trap 'rm -rf "$scratch"' EXIT
	say "Unpacking promtool from the distribution's package into $(dirname "$tool")"
	mkdir -p "$scratch/lists/partial" "$(dirname "$tool")" && cd "$scratch" || exit 1
	apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch")
	"${apt[@]}" update || exit 1
	# Debian 12 has it in the server's package.
	"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus || exit 1
	# The rename keeps an interrupted copy from passing for the program.
	dpkg-deb --extract ./*.deb files && cp files/usr/bin/promtool "$tool.new" && mv "$tool.new" "$tool"
)

if have promtool; then
	absolute "$(command -v promtool)"
	exit
fi
if [[ ! -x $tool ]] && ! from_debian >&2; then
	say "promtool was not found and could not be installed: put it on PATH, from a release of Prometheus"
	exit 1
fi
echo "$tool"
