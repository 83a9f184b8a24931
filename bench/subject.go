package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// subject is one of the three things that are compared.
type subject interface {
	// add makes a cluster ready for its first pass.
	add(ctx context.Context, key types.NamespacedName) error
	// pass does a health pass, and fails unless it finds all members healthy.
	pass(ctx context.Context, key types.NamespacedName) error
	// remove releases all that is held for a cluster.
	remove(ctx context.Context, key types.NamespacedName) error
	close()
}

// apiSubject is a subject that also hands out API clients, as the limit does not.
type apiSubject interface {
	subject
	client(ctx context.Context, key types.NamespacedName) (client.Client, error)
	liveClient(ctx context.Context, key types.NamespacedName) (client.Client, error)
	restConfig(ctx context.Context, key types.NamespacedName) (*rest.Config, error)
}

// listNodes reads the Nodes from an informer, which the first call starts.
func listNodes(ctx context.Context, s apiSubject, key types.NamespacedName) error {
	c, err := s.client(ctx, key)
	if err != nil {
		return err
	}
	var nodes corev1.NodeList
	if err := c.List(ctx, &nodes); err != nil {
		return err
	}
	if len(nodes.Items) != members {
		return fmt.Errorf("cluster %s has %d Nodes, not %d", key, len(nodes.Items), members)
	}
	return nil
}
