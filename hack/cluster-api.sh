# shellcheck shell=bash
# Shared by the scripts that run Cluster API's own code. Source it in the
# repository's root.

upstream=sigs.k8s.io/cluster-api

# cluster_api_version prints the release that capi/go.mod names.
cluster_api_version() { go -C capi list -m -f '{{.Version}}' "$upstream"; }

# copy_cluster_api FOLDER copies that release from the module cache.
copy_cluster_api() {
	go -C capi mod download "$upstream"
	rm -rf "$1"
	cp -R "$(go -C capi list -m -f '{{.Dir}}' "$upstream")" "$1"
	chmod -R u+w "$1"
	# Cluster API's zip leaves out the module that its own replace points to.
	go -C "$1" mod edit -dropreplace "$upstream/api" -require "$upstream/api@$(cluster_api_version)"
}
