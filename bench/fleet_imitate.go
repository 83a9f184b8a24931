package main

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file gives real servers the contents of a stand-in, so that the
// calibration compares the servers alone. The rig's own objects are nearly empty.

func (s *Servers) imitateStandIns(ctx context.Context) (err error) {
	s.user, err = s.cluster.API.CA.Issue(testutil.CertOptions{CommonName: s.cluster.User, Organizations: []string{testutil.MastersGroup}, RSA: true})
	if err != nil {
		return err
	}
	for i, n := range s.cluster.Nodes() {
		if err := errors.Join(s.imitateNode(ctx, i, n), s.imitatePod(ctx, i, n)); err != nil {
			return fmt.Errorf("making node %s like a stand-in's: %w", n.Name, err)
		}
	}
	return nil
}

// imitateNode keeps what leads to the node's kubelet.
func (s *Servers) imitateNode(ctx context.Context, member int, n *testutil.Node) error {
	nodes := s.cluster.API.Client.CoreV1().Nodes()
	node, err1 := standin.Node(member)
	old, err2 := nodes.Get(ctx, n.Name, metav1.GetOptions{})
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	node.Name, node.UID, node.ResourceVersion = old.Name, old.UID, ""
	node.Status.Addresses, node.Status.DaemonEndpoints = old.Status.Addresses, old.Status.DaemonEndpoints
	_, err1 = nodes.UpdateStatus(ctx, &node, metav1.UpdateOptions{})
	_, err2 = nodes.Update(ctx, &node, metav1.UpdateOptions{})
	return errors.Join(err1, err2)
}

func (s *Servers) imitatePod(ctx context.Context, member int, n *testutil.Node) error {
	pods := s.cluster.API.Client.CoreV1().Pods(metav1.NamespaceSystem)
	pod, err := standin.Pod(member)
	if err := errors.Join(err, n.DeletePod(ctx, n.Pod)); err != nil {
		return err
	}
	pod.Name, pod.UID, pod.ResourceVersion, pod.Spec.NodeName = n.Pod, "", "", n.Name
	created, err := pods.Create(ctx, &pod, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	created.Status = pod.Status
	_, err = pods.UpdateStatus(ctx, created, metav1.UpdateOptions{})
	return err
}

// keepWriting makes the API server's revision grow until ctx ends.
func (s *Servers) keepWriting(ctx context.Context) {
	for pause(ctx, standin.RevisionInterval) {
		_, _ = s.cluster.API.Store.Admin().Put(ctx, "/bench/lease", "") // The next write makes up for one that fails.
	}
}
