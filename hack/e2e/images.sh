# shellcheck shell=bash
# Builds container images from programs on this machine, since the cluster can
# reach no registry.

# build_image FOLDER NAME:TAG PROGRAM [ARGUMENT] writes FOLDER/NAME.tar in the
# format of "docker save". Its one layer holds the program and its libraries.
build_image() {
	local name=$2 program=$3 entrypoint=\"${3##*/}\"
	local parts=$1/${name%:*} library digest
	[[ -z ${4:-} ]] || entrypoint+=", \"$4\""

	mkdir -p "$parts/root/usr/local/bin"
	cp "$program" "$parts/root/usr/local/bin"
	# kube-apiserver needs the dynamic loader, though ldd calls it static.
	for library in $(libraries /bin/sh | grep /ld-) $(libraries "$program"); do
		cp --dereference --parents "$library" "$parts/root"
	done
	tar -C "$parts/root" --owner 0 --group 0 -cf "$parts/layer.tar" .
	digest=$(sha256sum <"$parts/layer.tar")

	cat >"$parts/config.json" <<-JSON
		{
		  "os": "linux",
		  "architecture": "$(go env GOHOSTARCH)",
		  "config": {"Env": ["PATH=/usr/local/bin"], "Entrypoint": [$entrypoint]},
		  "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]}
		}
	JSON
	cat >"$parts/manifest.json" <<-JSON
		[{"Config": "config.json", "RepoTags": ["e2e.invalid/$name"], "Layers": ["layer.tar"]}]
	JSON
	tar -C "$parts" -cf "$parts.tar" layer.tar config.json manifest.json
	rm -r "$parts"
}

# libraries PROGRAM prints the paths of the shared libraries that it loads.
libraries() { ldd "$1" 2>/dev/null | grep -o '/[^ ]*'; }
