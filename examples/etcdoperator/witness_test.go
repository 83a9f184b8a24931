package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// writer writes new keys for as long as the test runs, and keeps those that etcd has acknowledged.
type writer struct {
	mu    sync.Mutex // held during each write
	acked []string
}

func startWriter(t *testing.T, c *pooltest.Cluster) *writer {
	w := &writer{}
	background(t, func(ctx context.Context) {
		for n := 0; pause(ctx, 80*time.Millisecond); n++ {
			w.write(ctx, c.Etcd(), fmt.Sprint("write/", n))
		}
	})
	return w
}

func (w *writer) write(ctx context.Context, etcd clientv3.KV, key string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _, err := etcd.Put(ctx, key, ""); err == nil {
		w.acked = append(w.acked, key)
	}
}

func (w *writer) keys() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.acked)
}

// progress waits for a further write, and returns all keys so far.
func (w *writer) progress(t *testing.T) []string {
	t.Helper()
	before := len(w.keys())
	check(t, await(t.Context(), func() error {
		if len(w.keys()) == before {
			return errors.New("no write gets through")
		}
		return nil
	}))
	return w.keys()
}

// goBack runs a restore between two writes. Of the keys so far, it then expects only those from before the snapshot.
func (w *writer) goBack(inSnapshot []string, restore func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	restore()
	w.acked = inSnapshot
}

// watch fails the test if two voters are ever down at once, or have both been told to stop.
type watch struct {
	mu     sync.Mutex        // held during each look
	voters map[string]string // as last listed
}

func startWatch(t *testing.T, c *pooltest.Cluster, kube client.Client) *watch {
	w := &watch{}
	background(t, func(ctx context.Context) {
		for pause(ctx, 100*time.Millisecond) {
			if err := w.look(ctx, c, kube); err != nil && ctx.Err() == nil {
				t.Error(err)
				return
			}
		}
	})
	return w
}

func (w *watch) look(ctx context.Context, c *pooltest.Cluster, kube client.Client) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if now, err := voters(ctx, c); err == nil {
		w.voters = now
	}
	refuses := func(name string) bool {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", strings.TrimPrefix(w.voters[name], "http://"))
		if err == nil {
			conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	}
	// The first is asked again, in case it has come back before the second went.
	down := slices.DeleteFunc(slices.Sorted(maps.Keys(w.voters)), func(name string) bool { return !refuses(name) })
	if len(down) > 1 && refuses(down[0]) {
		return fmt.Errorf("%v are down at once", down)
	}

	var pods corev1.PodList
	if err := kube.List(ctx, &pods); err != nil {
		return err
	}
	going := maps.Clone(w.voters)
	for _, pod := range pods.Items {
		if pod.DeletionTimestamp == nil && len(pod.Status.ContainerStatuses) > 0 {
			delete(going, pod.Name)
		}
	}
	if len(going) > 1 {
		return fmt.Errorf("the pods of %v are going or gone at once", going)
	}
	return nil
}

// except runs a function that replaces the voters.
func (w *watch) except(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
	w.voters = nil
}

// voters returns each voter's client URL, by its name.
func voters(ctx context.Context, c *pooltest.Cluster) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	list, err := c.Etcd().MemberList(ctx)
	if err != nil {
		return nil, err
	}
	urls := map[string]string{}
	for _, m := range list.Members {
		if !m.IsLearner && len(m.ClientURLs) > 0 {
			urls[m.Name] = m.ClientURLs[0]
		}
	}
	return urls, nil
}
