# shellcheck shell=bash disable=SC2034
# Shared by the scripts outside the cluster and those inside it. The files in
# config/ and the tests use the same names and addresses.

kubernetes_version=1.34.3
nodes=(cp-1 cp-2 cp-3)
balancer=10.88.0.1

# address NODE prints the node's IP address.
address() { echo "10.88.0.1${1#cp-}"; }

fail() {
	echo "$*" >&2
	exit 1
}

# await SECONDS COMMAND... repeats the command until it succeeds. If time runs
# out, it ends the script with the command's last output.
await() {
	local limit=$1 deadline=$((SECONDS + $1)) output
	shift
	until output=$("$@" 2>&1); do
		((SECONDS < deadline)) || fail "Gave up after $limit s on: $*"$'\n'"$output"
		sleep 0.5
	done
}
