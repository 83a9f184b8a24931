#!/usr/bin/env bash
# Tests the pool through real nginx, traefik, squid and konnectivity, on each API
# server in KUBERNETES. The arguments are flags for go test. The programs go into
# the user's cache, and nothing is installed on the machine itself.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

kubernetes_versions=${KUBERNETES:-1.31.4 1.32.3 1.33.4 1.34.3}
traefik_version=3.7.1
konnectivity_version=v0.36.0

# require_machine ends the script with a list of all that is missing.
require_machine() {
	local missing=()
	have go || missing+=("Go")
	have micromamba || missing+=("micromamba, to get kube-apiserver and traefik from conda-forge")
	if [[ ! -e /etc/debian_version ]] || ! have apt-get || ! have dpkg-deb; then
		missing+=("Debian with apt-get and dpkg-deb, to unpack its nginx and squid")
	fi
	((EUID != 0)) || have setpriv || missing+=("setpriv, from util-linux, because squid does not run as root")
	((${#missing[@]} == 0)) || fail "make test-real cannot run on this machine. It needs:$(printf '\n  - %s' "${missing[@]}")"
}

# build_konnectivity FOLDER builds the server and the agent in a module of their
# own. Their go.mod replaces the client with a folder, so its version is given here.
build_konnectivity() (
	local module=sigs.k8s.io/apiserver-network-proxy
	say "Building konnectivity $konnectivity_version into $1"
	cd "$1"
	export GOFLAGS=-mod=mod GOWORK=off
	go mod init konnectivity
	go get "$module@$konnectivity_version" "$module/konnectivity-client@$konnectivity_version"
	go build -o . "$module/cmd/server" "$module/cmd/agent"
)

require_machine

apiservers=
for version in $kubernetes_versions; do
	apiservers+=:$version=$(hack/kube-apiserver.sh "$version")
done
traefik=$(from_conda traefik "$traefik_version" traefik) ||
	fail "conda-forge's traefik $traefik_version could not be installed."
konnectivity=$cache/konnectivity-$konnectivity_version
fill "$konnectivity" build_konnectivity
debian=$cache/real-debian-$(</etc/debian_version)
fill "$debian" unpack_debian nginx libnginx-mod-stream squid

# Under root, squid runs as a user who may not be able to read root's cache.
readable=$(mktemp -d)
trap 'rm -rf "$readable"' EXIT
cp -R "$debian/." "$readable"
chmod -R a+rX "$readable"

TEST_APISERVERS=${apiservers#:} TEST_DEBIAN=$readable TEST_TRAEFIK=$traefik TEST_KONNECTIVITY=$konnectivity \
	go test -tags real -count 1 "$@" ./internal/realworld
