//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

// writer is a user of the workload cluster. It makes two ConfigMaps a second, and remembers those that were acknowledged.
type writer struct {
	configMaps corev1client.ConfigMapInterface
	cancel     context.CancelFunc
	running    sync.WaitGroup

	mu           sync.Mutex
	acknowledged map[string]string // resource versions, by name
	last         time.Time
	longestPause time.Duration
}

// startWriter writes until ctx ends.
func startWriter(ctx context.Context, configMaps corev1client.ConfigMapInterface) *writer {
	w := &writer{configMaps: configMaps, acknowledged: map[string]string{}, last: time.Now()}
	ctx, w.cancel = context.WithCancel(ctx)
	w.running.Go(func() {
		for i, tick := 0, time.Tick(500*time.Millisecond); ctx.Err() == nil; i++ {
			w.write(ctx, "write-"+strconv.Itoa(i))
			<-tick
		}
	})
	return w
}

func (w *writer) write(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	made, err := w.configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if err != nil {
		return // It shows as a pause.
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.acknowledged[name] = made.ResourceVersion
	w.longestPause, w.last = max(w.longestPause, time.Since(w.last)), time.Now()
}

// stop returns how many writes were acknowledged.
func (w *writer) stop() int {
	w.cancel()
	w.running.Wait()
	return len(w.acknowledged)
}

// takeLongestPause returns the longest time without an acknowledged write since it was last called.
func (w *writer) takeLongestPause() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	pause := max(w.longestPause, time.Since(w.last))
	w.longestPause = 0
	return pause
}

// checkNothingLost succeeds if the writer is getting through, and the cluster holds all that it has acknowledged.
func (w *writer) checkNothingLost(ctx context.Context) error {
	w.mu.Lock()
	missing, idle := maps.Clone(w.acknowledged), time.Since(w.last)
	w.mu.Unlock()
	total := len(missing)
	if total == 0 || idle > 2*time.Second {
		return fmt.Errorf("no write has been acknowledged for %v", idle)
	}
	list, err := w.configMaps.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, held := range list.Items {
		if missing[held.Name] == held.ResourceVersion {
			delete(missing, held.Name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("of %d acknowledged writes, these are lost: %v", total, missing)
	}
	return nil
}
