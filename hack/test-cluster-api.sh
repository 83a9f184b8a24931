#!/usr/bin/env bash
# Tests package capi with Cluster API's own code, in a copy of the release that
# capi/go.mod names. The arguments choose among these parts; the default is all.
#
#   suites   the suites under core/reconcilers that set up a ClusterCache, on capi's
#   patch    KubeadmControlPlane with the patches in capi/patches
#   measure  the patched pass beside the stock one
#
# SUITES='machine cluster' picks suites. CACHE=stock runs them on Cluster API's own
# cache, to see whether a failure is theirs. WORK=<folder> keeps the copy and the
# logs there, and spares the next run the compiling. TESTFLAGS go to go test.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/cluster-api.sh
source hack/cluster-api.sh

usage() { say "$1"; exit 2; }

parts=${*:-suites patch measure}
for part in $parts; do
	[[ $part =~ ^(suites|patch|measure)$ ]] || usage "no such part: $part; there are suites, patch and measure"
done
[[ ${CACHE:=pool} =~ ^(pool|stock)$ ]] || usage "CACHE is $CACHE: it must be pool or stock"
# -mod mod lets go complete the copies of go.mod and go.sum.
read -r -a flags <<<"-mod mod -race -count 1 -v -timeout ${TIMEOUT:-15m} ${TESTFLAGS:-}"

checkout=$PWD
pool=$(go list -m)

TEST_ASSET_KUBE_APISERVER=$(hack/kube-apiserver.sh)
TEST_ASSET_ETCD=$(hack/etcd.sh)
KUBEBUILDER_ASSETS=$(dirname "$TEST_ASSET_KUBE_APISERVER")
export TEST_ASSET_KUBE_APISERVER TEST_ASSET_ETCD KUBEBUILDER_ASSETS
export KUBEBUILDER_CONTROLPLANE_START_TIMEOUT=2m GOWORK=off
unset USE_EXISTING_CLUSTER # The suites must start servers of their own.

work=${WORK:-$(mktemp -d)}
mkdir -p "$work"
work=$(absolute "$work")
copy=$work/cluster-api-$(cluster_api_version)
failed=

finish() {
	[[ -z ${WORK:-} ]] || return 0
	rm -rf "$copy"
	[[ -n $failed ]] || rm -rf "$work"
}
trap finish EXIT

# copy_upstream makes a copy that differs only in go.mod and go.sum.
copy_upstream() {
	copy_cluster_api "$copy"
	go -C "$copy" mod edit -replace "$pool=$checkout" -replace "$pool/capi=$checkout/capi" -require "$pool/capi@v0.0.0"
}

# run NAME FOLDER ARGUMENT... runs go test, and prints one line unless it fails.
run() {
	local log=$work/${1//\//-}.log began=$SECONDS verdict=ok
	go -C "$2" test "${flags[@]}" "${@:3}" >"$log" 2>&1 || verdict=FAIL
	awk -v verdict="$verdict" -v name="$1" -v seconds=$((SECONDS - began)) '
		$1 == "---" { count[$2]++ }
		$1 == "---" { tests = sprintf(": %d passed, %d failed, %d skipped", count["PASS:"], count["FAIL:"], count["SKIP:"]) }
		END { printf "%-4s %s in %d s%s\n", verdict, name, seconds, tests }
	' "$log"
	[[ $verdict == FAIL ]] || return 0
	failed+=" $1"
	grep -E '^ *--- FAIL|^panic:|^WARNING: DATA RACE' "$log" || tail -n 20 "$log"
	echo "The log is $log"
}

suites() {
	local folder=$copy/core/reconcilers call='clustercache\.SetupWithManager(' all suite file
	all=$(cd "$folder" && grep -rl --include suite_test.go "$call" . | sed 's|^\./||; s|/suite_test.go$||' | sort)
	for suite in ${SUITES:-$all}; do
		grep -Fqx "$suite" <<<"$all" || usage "no such suite: $suite; there are ${all//$'\n'/ }"
		file=$folder/$suite/suite_test.go
		if [[ $CACHE == pool ]]; then
			sed -i.stock -e "s|$call|capi.SetupWithManager(|" -e "s|^import (\$|& \"$pool/capi\"|" "$file"
		fi
		run "$suite" "$folder/$suite" .
	done
}

# apply_patches also writes a go.mod with which the capi module builds on the copy.
apply_patches() {
	cat capi/patches/inject.patch capi/patches/wire.patch | patch -d "$copy" -p1 --fuzz 0 --quiet
	cp capi/go.mod capi/go.sum "$work"
	go mod edit -replace "$upstream=$copy" -replace "$pool=$checkout" "$work/go.mod"
	patched=(-modfile "$work/go.mod" -tags kcppatch .)
}

copy_upstream
if [[ $parts == *suites* ]]; then suites; fi
if [[ $parts =~ patch|measure ]]; then apply_patches; fi
if [[ $parts == *patch* ]]; then
	# The first has the wiring, and no tests: it must build.
	run kubeadm "$copy/controlplane/kubeadm" . ./pkg
	run patched-and-stock capi "${patched[@]}" -run '^TestPatched'
fi
if [[ $parts == *measure* ]]; then
	run measure capi "${patched[@]}" -run '^$' -bench . -benchtime 20x
	grep ' ns/op' "$work/measure.log" || failed+=" figures"
fi

if [[ -n $failed ]]; then
	say "failed in:$failed"
	exit 1
fi
