package main

import (
	"context"
	"fmt"
	"net"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// hostedPods are etcd members that run in the management cluster.
type hostedPods struct {
	Namespace string `json:"namespace"`
	Selector  string `json:"selector"`
	Port      int    `json:"port"`
}

// routeTo leads to each pod by a port-forward, since a Service's name means
// nothing on the user's machine. A member's node is its pod's name.
func (m *management) routeTo(ctx context.Context, hosted hostedPods, serverName string) (etcdpool.Direct, error) {
	route := etcdpool.Direct{ServerName: serverName}
	var pods corev1.PodList
	if err := m.client.List(ctx, &pods, &client.ListOptions{Namespace: hosted.Namespace, Raw: &metav1.ListOptions{LabelSelector: hosted.Selector}}); err != nil {
		return route, remoteerr.New(remoteerr.Etcd, remoteerr.TunnelFailed, fmt.Errorf("listing the management cluster's pods in %s: %w", hosted.Namespace, err))
	}
	dialer, err := portforward.New(m.config)
	if err != nil {
		return route, err
	}
	byAddress := map[string]types.NamespacedName{}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "Job" {
			continue
		}
		address := net.JoinHostPort(podHost(pod), strconv.Itoa(hosted.Port))
		byAddress[address] = client.ObjectKeyFromObject(pod)
		route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: pod.Name, Address: address})
	}
	route.Dial = func(ctx context.Context, _, address string) (net.Conn, error) {
		return dialer.Dial(ctx, byAddress[address], hosted.Port)
	}
	return route, nil
}

// podHost is the name that a member's certificate must have, by default.
func podHost(pod *corev1.Pod) string {
	if pod.Spec.Hostname == "" || pod.Spec.Subdomain == "" {
		return pod.Name
	}
	return pod.Spec.Hostname + "." + pod.Spec.Subdomain + "." + pod.Namespace + ".svc"
}
