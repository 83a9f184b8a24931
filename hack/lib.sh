# shellcheck shell=bash
# Shared by the scripts that find tools. Each of them prints one path on
# standard output, and everything else on standard error.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/go-etcdpool

say() { echo "$*" >&2; }

fail() {
	say "$*"
	exit 1
}

have() { command -v "$1" >/dev/null; }

# absolute FILE prints a path that still holds in another directory.
absolute() { echo "$(CDPATH='' cd "$(dirname "$1")" && pwd)/$(basename "$1")"; }

# from_conda PACKAGE VERSION PROGRAM prints the path of the program, installing
# the package into the cache first if need be.
from_conda() {
	local prefix=$cache/$1-$2
	# The marker tells a whole installation from one that was interrupted.
	if [[ ! -e $prefix/.complete || ! -x $prefix/bin/$3 ]]; then
		have micromamba || return 1
		say "Installing $1 $2 from conda-forge into $prefix"
		rm -rf "$prefix"
		mkdir -p "$cache" || return 1
		micromamba create --yes --quiet --prefix "$prefix" -c conda-forge "$1=$2" >&2 || return 1
		[[ -x $prefix/bin/$3 ]] || return 1
		touch "$prefix/.complete"
	fi
	echo "$prefix/bin/$3"
}

# fill FOLDER COMMAND... runs the command with the empty folder as its first
# argument, unless that has succeeded before.
fill() {
	[[ ! -e $1/.complete ]] || return 0
	rm -rf "$1"
	mkdir -p "$1"
	"$2" "$1" "${@:3}"
	touch "$1/.complete"
}

# unpack_debian FOLDER PACKAGE... unpacks the packages, and those of their
# dependencies that the machine lacks.
unpack_debian() {
	local folder=$1 plan packages archive
	shift
	say "Unpacking Debian's $* into $folder"
	plan=$(apt-get install --simulate --reinstall --no-install-recommends "$@") ||
		fail "apt-get does not find $*: run apt-get update."
	mapfile -t packages < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
	(cd "$folder" && apt-get download -qq "${packages[@]}") ||
		fail "apt-get could not download ${packages[*]}: run apt-get update."
	for archive in "$folder"/*.deb; do
		dpkg-deb --extract "$archive" "$folder"
		rm "$archive"
	done
}

# etcd_servers RELEASE prints the paths of a release's etcd as TEST_ETCD_SERVERS takes
# them. A plus joins the versions of a mixed cluster, as in 3.5.21+3.6.5.
etcd_servers() {
	local version paths=
	for version in ${1//+/ }; do
		paths+=:$("$(dirname "${BASH_SOURCE[0]}")/etcd.sh" "$version") || return 1
	done
	echo "${paths#:}"
}
