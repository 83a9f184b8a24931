# shellcheck shell=bash disable=SC2154
# Checks that this machine can run the cluster, before anything is downloaded.

# require_machine [PROGRAM:PACKAGE...] ends the script with a list of all that is
# missing. The arguments are further needs.
require_machine() {
	[[ $(uname -s) == Linux ]] || fail "make $target needs Linux, for its namespaces."

	local missing=() need refusal
	for need in go:Go ip:iproute2 pgrep:procps mount:mount hostname:hostname ldd:libc-bin tar:tar \
		{unshare,nsenter,setpriv,setsid}:util-linux "$@"; do
		have "${need%:*}" || missing+=("the program ${need%:*}, from ${need#*:}")
	done
	if ! have apt-get || ! have dpkg-deb; then
		missing+=("apt-get and dpkg-deb, to unpack Debian's containerd, runc and haproxy")
	fi
	have micromamba || missing+=("micromamba, to get Kubernetes from conda-forge")
	((EUID == 0)) || missing+=("root, to give the cluster a range of unprivileged user IDs")

	if have unshare && have ip; then
		refusal=$(try_namespaces 2>&1) ||
			missing+=("a kernel that allows user namespaces with mounts, bridges and veth devices ($refusal)")
	fi

	((${#missing[@]} == 0)) || fail "make $target cannot run on this machine. It needs:$(printf '\n  - %s' "${missing[@]}")"
}

try_namespaces() {
	unshare --map-root-user --net --pid --fork --mount-proc \
		sh -c 'ip link add cluster type bridge && ip link add node type veth peer eth0'
}
