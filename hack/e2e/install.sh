# shellcheck shell=bash disable=SC2034,SC2154
# Gets the cluster's programs into the user's cache. Nothing is installed on the
# machine itself.

# install_programs sets kubectl to that program's path, and kubernetes, etcd and
# debian to the folders that hold the others.
install_programs() {
	local kubeadm
	kubeadm=$(from_conda kubernetes-server "$kubernetes_version" kubeadm) ||
		fail "conda-forge's kubernetes-server $kubernetes_version could not be installed."
	kubernetes=$(dirname "$kubeadm")
	kubectl=$(from_conda kubernetes-client "$kubernetes_version" kubectl) ||
		fail "conda-forge's kubernetes-client $kubernetes_version could not be installed."

	etcd=$cache/e2e-etcd-$(go list -m -f '{{.Version}}' go.etcd.io/etcd/server/v3)
	fill "$etcd" build_etcd
	debian=$cache/e2e-debian-$(</etc/debian_version)
	fill "$debian" unpack_debian containerd runc haproxy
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

# build_etcd FOLDER builds the version that go.mod names. The programs need more
# modules than the library does, so it works on a copy of go.mod.
build_etcd() {
	say "Building etcd and etcdutl into $1"
	cp go.mod go.sum "$1"
	go build -modfile "$1/go.mod" -mod mod -o "$1/etcd" go.etcd.io/etcd/server/v3
	go build -modfile "$1/go.mod" -mod mod -o "$1/etcdutl" go.etcd.io/etcd/etcdutl/v3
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
