#!/usr/bin/env bash
# Does what the README tells a new user to do, in empty folders outside the
# checkout: once from a module zip, and once from a git URL. It uses the last
# commit, not the working tree.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

module=$(go list -m)
commit=$(git rev-parse HEAD)
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# readme_block N prints the README's Nth block of Go.
readme_block() {
	git -C "$checkout" show HEAD:README.md | awk -v want="$1" '/^```/ { inside = $0 == "```go" && ++n == want; next } inside'
}

# try NAME VERSION builds and tests the README's operator, and runs the command.
try() {
	echo "==> from $1"
	mkdir "$scratch/$1"
	cd "$scratch/$1"
	go mod init example.com/operator
	readme_block 1 >controller.go
	readme_block 2 >controller_test.go
	go get "$module@$2"
	go mod tidy
	go vet ./...
	go test -count 1 -v ./... | grep -E '^(--- |ok)'

	GOBIN=$PWD/bin go install "$module/cmd/etcdpool@$2"
	bin/etcdpool status --help | grep 'etcdpool status'
	if bin/etcdpool status --kubeconfig "$PWD/absent" 2>message; then exit 1; fi
	grep absent message
}

(
	version=v0.0.1-g${commit:0:12}
	versions=$scratch/proxy/$module/@v
	mkdir -p "$versions"
	# A module's zip leaves out the modules nested in it.
	git archive --format=zip --prefix="$module@$version/" -o "$versions/$version.zip" HEAD -- . ':!capi' ':!bench'
	git show HEAD:go.mod >"$versions/$version.mod"
	echo "{\"Version\": \"$version\"}" >"$versions/$version.info"
	echo "$version" >"$versions/list"
	GOPROXY=file://$scratch/proxy,$(go env GOPROXY)
	export GOPROXY GONOSUMDB=$module
	try zip "$version"
)

(
	git init --quiet --bare --initial-branch main "$scratch/repo.git"
	git push --quiet "$scratch/repo.git" HEAD:refs/heads/main
	# The README's git config line, for this process alone.
	export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$scratch/repo.git.insteadOf GIT_CONFIG_VALUE_0=https://$module
	export GOPRIVATE=$module
	try git main

	echo "==> the capi module, from git"
	printf 'package quickstart\n\nimport _ "%s/capi"\n' "$module" >capi.go
	go get "$module@main" "$module/capi@main" sigs.k8s.io/cluster-api/api@v1.14.2
	go mod tidy
	go build ./...
)
