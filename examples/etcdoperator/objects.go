package main

import (
	"context"
	"crypto/rand"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const clusterLabel = "etcd.example.com/cluster"

func isCluster(config client.Object) bool {
	return config.GetLabels()[clusterLabel] == config.GetName()
}

func (c *cluster) meta(name string, annotations map[string]string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: c.key.Namespace, Name: name, Labels: map[string]string{clusterLabel: c.key.Name}, Annotations: annotations}
}

// newClaim notes how the member joins, so that its pod can be made again while etcd is down.
func (c *cluster) newClaim(name, initialCluster string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: c.meta(name, map[string]string{"initial-cluster": initialCluster}), Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("8Gi")}},
	}}
}

// newPod returns the pod that a claim should have now. A pod with another revision is due for a restart.
func (c *cluster) newPod(claim *corev1.PersistentVolumeClaim) *corev1.Pod {
	name, image, state := claim.Name, c.config.Data["image"], "existing"
	if c.config.Data["clusterID"] == "" {
		state = "new" // The founder is later restarted without this, so that it cannot found again if it loses its data.
	}
	meta := c.meta(name, map[string]string{"revision": image + " " + state + " " + c.config.Data["restart"]})
	meta.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(&c.config, corev1.SchemeGroupVersion.WithKind("ConfigMap"))}
	return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		Hostname: name, Subdomain: c.key.Name, EnableServiceLinks: new(false), AutomountServiceAccountToken: new(false),
		Containers: []corev1.Container{{Name: "etcd", Image: image, VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}, Command: []string{
			"etcd", "--name=" + name, "--data-dir=/data/etcd", "--listen-client-urls=http://0.0.0.0:2379", "--listen-peer-urls=http://0.0.0.0:2380",
			"--advertise-client-urls=http://" + name + "." + c.key.Name + "." + c.key.Namespace + ".svc:2379", "--initial-advertise-peer-urls=" + c.peerURL(name),
			"--initial-cluster=" + claim.Annotations["initial-cluster"], "--initial-cluster-state=" + state, "--initial-cluster-token=" + string(c.config.UID),
		}}},
		Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}}},
	}}
}

// found creates the password, the Service that names the pods, and last the first member's claim.
func (c *cluster) found(ctx context.Context) error {
	meta := c.meta(c.key.Name, nil)
	for _, object := range []client.Object{
		&corev1.Secret{ObjectMeta: meta, StringData: map[string]string{"username": "root", "password": rand.Text()}},
		&corev1.Service{ObjectMeta: c.meta(c.key.Name, nil), Spec: corev1.ServiceSpec{ClusterIP: "None", Selector: meta.Labels, PublishNotReadyAddresses: true}},
		c.newClaim(c.names[0], c.names[0]+"="+c.peerURL(c.names[0])),
	} {
		if err := client.IgnoreAlreadyExists(c.client.Create(ctx, object)); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes an object that this pass has read, and never a successor of the same name.
func (c *cluster) remove(ctx context.Context, object client.Object) error {
	if object.GetUID() == "" || object.GetDeletionTimestamp() != nil {
		return nil
	}
	return client.IgnoreNotFound(c.client.Delete(ctx, object, client.Preconditions{UID: new(object.GetUID())}))
}

// replacePod deletes a member's pod, and creates the next as soon as the name is free.
func (c *cluster) replacePod(ctx context.Context, name string) error {
	if err := c.remove(ctx, c.pods[name]); err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, 500*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		err := c.client.Create(ctx, c.newPod(c.claims[name]))
		return err == nil, client.IgnoreAlreadyExists(err)
	})
}
