package etcdadmin_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestSnapshotRestoresToTheSameKeysWithOrWithoutQuorum(t *testing.T) {
	t.Parallel()
	r := newUpkeepRig(t, testutil.EtcdOptions{Members: 2}, etcdpool.Options{})
	r.fill(t)
	contents := func(e *testutil.Etcd) map[string]string {
		all := map[string]string{}
		for _, kv := range testutil.Must(e.Admin().Get(t.Context(), "", clientv3.WithPrefix())).Kvs {
			all[string(kv.Key)] = fmt.Sprint(kv.ModRevision, string(kv.Value))
		}
		return all
	}
	want, spare := contents(r.Etcd), testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	check := func(quorum bool) etcdadmin.SnapshotResult {
		var file bytes.Buffer
		var calls, last, lastTotal int64
		result, err := r.admin.Snapshot(t.Context(), key, &file, etcdadmin.WithProgress(func(written, total int64) {
			if written != int64(file.Len()) || total < written {
				t.Errorf("got %d of %d, with %d written", written, total, file.Len())
			}
			calls, last, lastTotal = calls+1, written, total
		}))
		testutil.NoError(t, err)
		if result.Linearizable != quorum || result.CrossChecked != quorum || result.Size != int64(file.Len()) || calls < 10 || last != result.Size || lastTotal != last {
			t.Errorf("got %+v after %d calls, the last with %d of %d", result, calls, last, lastTotal)
		}
		testutil.NoError(t, spare.Restore(t.Context(), file.Bytes()))
		if got := contents(spare); len(got) == 0 || !maps.Equal(got, want) {
			t.Errorf("the %d restored keys differ from the %d saved", len(got), len(want))
		}
		return result
	}
	source := check(true).Member.ID

	for _, m := range r.Etcd.Members() {
		if m.ID() != source {
			m.Stop()
		}
	}
	check(false)
	if _, err := r.admin.Defragment(t.Context(), key); !errors.As(err, new(*etcdadmin.UnsafeError)) {
		t.Errorf("got %v, want defragmenting to be unsafe", err)
	}
	if err := r.admin.Disarm(t.Context(), key, etcdadmin.Alarm{Type: etcdadmin.AlarmNoSpace}); !errors.As(err, new(*etcdadmin.UnsafeError)) {
		t.Errorf("got %v, want disarming to be unsafe", err)
	}
}

// snapshotEditor is a pool whose snapshots are edited on their way.
type snapshotEditor struct {
	*etcdpool.Pool
	edit func([]byte) []byte
}

func (p snapshotEditor) EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*etcdpool.EtcdClient, error) {
	client, err := p.Pool.EtcdMember(ctx, key, node)
	if err != nil {
		return nil, err
	}
	return &etcdpool.EtcdClient{KV: client, Cluster: client, Maintenance: editedSnapshots{client, p.edit}}, nil
}

type editedSnapshots struct {
	clientv3.Maintenance
	edit func([]byte) []byte
}

func (m editedSnapshots) SnapshotWithVersion(ctx context.Context) (*clientv3.SnapshotResponse, error) {
	stream, err := m.Maintenance.SnapshotWithVersion(ctx)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(stream.Snapshot)
	stream.Snapshot = io.NopCloser(iotest.OneByteReader(bytes.NewReader(m.edit(data))))
	return stream, err
}

func TestDamagedSnapshotIsAnError(t *testing.T) {
	t.Parallel()
	r := newUpkeepRig(t, testutil.EtcdOptions{}, etcdpool.Options{})
	for name, edit := range map[string]func([]byte) []byte{
		"intact":       func(b []byte) []byte { return b },
		"flipped bit":  func(b []byte) []byte { b[len(b)/2] ^= 1; return b },
		"no checksum":  func(b []byte) []byte { return b[:len(b)-32] },
		"a byte short": func(b []byte) []byte { return b[:len(b)-1] },
		"empty":        func([]byte) []byte { return nil },
	} {
		_, err := etcdadmin.New(snapshotEditor{r.pool, edit}).Snapshot(t.Context(), key, io.Discard)
		if (err == nil) != (name == "intact") || err != nil && !strings.Contains(err.Error(), "checksum") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestInterruptedSnapshotSaysWhichEndFailed(t *testing.T) {
	t.Parallel()
	r := newUpkeepRig(t, testutil.EtcdOptions{}, etcdpool.Options{})
	r.fill(t)

	diskFull := errors.New("disk full")
	reader, writer := io.Pipe()
	reader.CloseWithError(diskFull)
	if _, err := r.admin.Snapshot(t.Context(), key, writer); !errors.Is(err, diskFull) || errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("got %v, want the writer's error", err)
	}

	relay, cut := r.Etcd.Member(0).Relay, false
	relay.Throttle(256 << 10)
	_, err := r.admin.Snapshot(t.Context(), key, io.Discard, etcdadmin.WithProgress(func(int64, int64) {
		if cut {
			return
		}
		cut = true
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		var wait *etcdadmin.NotYetError
		if _, err := r.admin.Defragment(ctx, key); !errors.As(err, &wait) || wait.Name != key.String() {
			t.Errorf("got %v, want defragmenting to wait for the snapshot", err)
		}
		relay.Cut()
	}))
	if !cut || !errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("got %v, want a connection error in mid-stream", err)
	}
}
