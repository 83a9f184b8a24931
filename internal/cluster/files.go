package cluster

import (
	"context"
	"hash/maphash"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file has a cluster's credentials read again when one of their files changes. It polls, because that works
// however a file is replaced: in place, by a rename, or by the kubelet's swap of a linked directory.

const (
	filePollInterval = time.Second
	// maxPolledBytes is more than any file that can be loaded.
	maxPolledBytes = 2 << 20
)

// fileWatches has one watch for each file, however many of a pool's clusters use it. The zero value is ready.
type fileWatches struct {
	mu     sync.Mutex
	byPath map[string]*fileWatch
}

type fileWatch struct {
	readers map[*Cluster]struct{} // under fileWatches.mu
	stop    context.CancelFunc
	// begun is closed once the file has been seen for the first time, and stopped when the goroutine has ended.
	begun, stopped chan struct{}
}

// watchFiles makes paths the files that the cluster follows. It returns once no later change to them can be missed,
// unless ctx ends first.
func (c *Cluster) watchFiles(ctx context.Context, paths []string) {
	for _, w := range c.settings.files.set(c, paths) {
		select {
		case <-w.begun:
		case <-ctx.Done():
		}
	}
}

// set returns the watches on paths. It must be called on a goroutine that c.running counts.
func (f *fileWatches) set(c *Cluster, paths []string) (watches []*fileWatch) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !c.Alive() {
		paths = nil
	}
	for _, path := range c.files {
		if w := f.byPath[path]; !slices.Contains(paths, path) {
			delete(w.readers, c)
			if len(w.readers) == 0 {
				delete(f.byPath, path)
				w.stop()
				c.running.Go(func() { <-w.stopped }) // A watch's last reader waits for its goroutine.
			}
		}
	}
	c.files = slices.Compact(slices.Sorted(slices.Values(paths)))
	for _, path := range c.files {
		if f.byPath[path] == nil {
			f.start(path)
		}
		f.byPath[path].readers[c] = struct{}{}
		watches = append(watches, f.byPath[path])
	}
	return watches
}

// start adds a watch with no reader. f.mu must be held.
func (f *fileWatches) start(path string) {
	ctx, stop := context.WithCancel(context.Background())
	w := &fileWatch{readers: map[*Cluster]struct{}{}, stop: stop, begun: make(chan struct{}), stopped: make(chan struct{})}
	if f.byPath == nil {
		f.byPath = map[string]*fileWatch{}
	}
	f.byPath[path] = w
	go func() {
		defer close(w.stopped)
		seed := maphash.MakeSeed()
		seen := versionOf(path, seed)
		close(w.begun)
		for task.Pause(ctx, filePollInterval, nil); ctx.Err() == nil; task.Pause(ctx, filePollInterval, nil) {
			if now := versionOf(path, seed); now != seen {
				seen = now
				f.announce(w)
			}
		}
	}()
}

func (f *fileWatches) announce(w *fileWatch) {
	f.mu.Lock()
	readers := slices.Collect(maps.Keys(w.readers))
	f.mu.Unlock()
	for _, c := range readers {
		c.Send(state.RefreshRequested{Trigger: state.BySecret})
	}
}

// fileVersion is zero for a file that cannot be read. The time alone would miss two writes within one tick of the file
// system's clock. The content alone would miss a file that is written again as it was, and was loaded half-way.
type fileVersion struct {
	modified int64
	content  uint64
}

func versionOf(path string, seed maphash.Seed) fileVersion {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return fileVersion{}
	}
	file, err := os.Open(path) //nolint:gosec // The operator has named it.
	if err != nil {
		return fileVersion{}
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, maxPolledBytes))
	if err != nil {
		return fileVersion{}
	}
	return fileVersion{modified: info.ModTime().UnixNano(), content: maphash.Bytes(seed, content)}
}
