package pooltest

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// podSpec is what the stand-in kubelet takes from a pod that runs etcd.
type podSpec struct {
	container string
	flags     testutil.Flags
	// claim is the PersistentVolumeClaim that holds the data, or empty if the data goes with the pod. dir is the data's
	// place in that volume.
	claim, dir string
}

// etcdContainer returns the container whose command is etcd, or nil if there is none.
func etcdContainer(pod *corev1.Pod) *corev1.Container {
	for i, c := range pod.Spec.Containers {
		if len(c.Command) > 0 && path.Base(c.Command[0]) == "etcd" {
			return &pod.Spec.Containers[i]
		}
	}
	return nil
}

// readPod reads a pod that has an etcd container. It refuses whatever the stand-in would have to ignore.
func readPod(pod *corev1.Pod, peerURL string) (podSpec, error) {
	c := etcdContainer(pod)
	spec := podSpec{container: c.Name}
	if len(pod.Spec.InitContainers) > 0 {
		return spec, errors.New("init containers are not run")
	}
	if len(c.EnvFrom) > 0 || slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return strings.HasPrefix(v.Name, "ETCD_") }) {
		return spec, errors.New("etcd's environment is not read: give flags")
	}
	var advertised, dataDir string
	for _, arg := range slices.Concat(c.Command[1:], c.Args) {
		name, value, ok := strings.Cut(arg, "=")
		if !ok || strings.Contains(value, "$(") {
			return spec, fmt.Errorf("%q must have the form --flag=value, with no variable", arg)
		}
		switch name {
		case "--name":
			spec.flags.Name = value
		case "--data-dir":
			dataDir = path.Clean(value)
		case "--initial-cluster":
			spec.flags.InitialCluster = value
		case "--initial-cluster-token":
			spec.flags.Token = value
		case "--initial-cluster-state":
			if spec.flags.Existing = value == "existing"; !spec.flags.Existing && value != "new" {
				return spec, fmt.Errorf("%s is neither new nor existing", arg)
			}
		case "--initial-advertise-peer-urls":
			advertised = value
		case "--listen-client-urls":
			if !strings.HasPrefix(value, "http://") || !strings.HasSuffix(value, fmt.Sprint(":", testutil.EtcdPort)) {
				return spec, fmt.Errorf("%s must be plain HTTP on port %d", arg, testutil.EtcdPort)
			}
		case "--listen-peer-urls", "--advertise-client-urls": // Addresses on loopback take their place.
		default:
			return spec, fmt.Errorf("the flag %s is not supported", name)
		}
	}
	if advertised != peerURL {
		return spec, fmt.Errorf("--initial-advertise-peer-urls is %q, and must be what Cluster.PeerURL gives for the pod", advertised)
	}
	spec.flags.Name, spec.flags.Token = cmp.Or(spec.flags.Name, "default"), cmp.Or(spec.flags.Token, "etcd-cluster")
	spec.flags.InitialCluster = cmp.Or(spec.flags.InitialCluster, spec.flags.Name+"="+peerURL)
	var err error
	spec.claim, spec.dir, err = findData(pod, c, dataDir)
	return spec, err
}

// findData returns the claim that is mounted at or above a directory, if any, and the directory's place in it.
func findData(pod *corev1.Pod, c *corev1.Container, dataDir string) (claim, dir string, _ error) {
	var nearest corev1.VolumeMount
	for _, mount := range c.VolumeMounts {
		if at := path.Clean(mount.MountPath); strings.HasPrefix(dataDir+"/", at+"/") && len(at) > len(nearest.MountPath) {
			nearest, nearest.MountPath = mount, at
		}
	}
	for _, volume := range pod.Spec.Volumes {
		switch {
		case volume.Name != nearest.Name, volume.EmptyDir != nil:
		case volume.PersistentVolumeClaim != nil:
			return volume.PersistentVolumeClaim.ClaimName, path.Join("/", nearest.SubPath, strings.TrimPrefix(dataDir, nearest.MountPath)), nil
		default:
			return "", "", fmt.Errorf("the volume %s holds the data, and must be a PersistentVolumeClaim or an emptyDir", volume.Name)
		}
	}
	return "", "", nil
}
