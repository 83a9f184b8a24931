//go:build real

package realworld

import (
	"bytes"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/exec"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func doesTheMainJob(t *testing.T, s *site) {
	s.each(t, func(t *testing.T, o *operator) {
		o.awaitHealthy(t)
		usesItsClients(t, o)
		inspects(t, o)
		runsCommands(t, o)
		var snapshot bytes.Buffer
		result, err := o.admin.Snapshot(t.Context(), s.Key, &snapshot)
		testutil.NoError(t, err)
		wantEqual(t, "the snapshot is linearizable", result.Linearizable, true)
		wantEqual(t, "the snapshot has the keys", bytes.Contains(snapshot.Bytes(), []byte(keyPrefix)), true)
	})
	for _, o := range s.operators {
		t.Run("MoveLeader/"+o.route, func(t *testing.T) { movesTheLeader(t, o) })
	}
}

// usesItsClients writes to the API server and to etcd, and looks for the result on the server.
func usesItsClients(t *testing.T, o *operator) {
	t.Helper()
	ctx, name := t.Context(), newName()
	testutil.NoError(t, o.live.Create(ctx, account(name)))
	testutil.NoError(t, errOf(o.site.accounts().Get(ctx, name, metav1.GetOptions{})))
	testutil.NoError(t, readAccount(ctx, o.live, o.site.addAccount(t)))

	testutil.NoError(t, errOf(o.etcd.Put(ctx, keyPrefix+name, "")))
	stored, err := o.site.Etcd.Admin().Get(ctx, keyPrefix+name)
	testutil.NoError(t, err)
	if len(stored.Kvs) != 1 || stored.Kvs[0].Version != 1 {
		t.Errorf("etcd holds %v, want a key that was written once", stored.Kvs)
	}
}

func inspects(t *testing.T, o *operator) {
	t.Helper()
	report, err := o.admin.Inspect(t.Context(), o.site.Key)
	testutil.NoError(t, err)
	wantEqual(t, "the quorum", report.Quorum, true)
	wantEqual(t, "members", len(report.Members), len(o.site.Nodes()))
	for _, n := range o.site.Nodes() {
		if !slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool {
			return m.ID == n.Member.ID() && m.Node == n.Name && m.ByTunnel && m.Health == etcdadmin.Healthy
		}) {
			t.Errorf("the report has no healthy member on %s: %+v", n.Name, report.Members)
		}
	}
}

func movesTheLeader(t *testing.T, o *operator) {
	etcd := o.site.Etcd
	members := etcd.Members()
	next := members[(slices.Index(members, testutil.Must(etcd.Leader(t.Context())))+1)%len(members)]
	testutil.NoError(t, o.admin.MoveLeader(t.Context(), o.site.Key, next.ID()))
	wantEqual(t, "the leader", testutil.Must(etcd.Leader(t.Context())).Name, next.Name)
}

func runsCommands(t *testing.T, o *operator) {
	// The input is larger than any request body that nginx accepts, and than the buffers on the way.
	input := make([]byte, 4<<20)
	_, _ = rand.Read(input)
	for program, tc := range map[string]struct {
		stdin    []byte
		stdout   func(name string) string
		exitCode int
	}{
		"echo":  {stdout: func(name string) string { return name }},
		"cat":   {stdin: input, stdout: func(string) string { return string(input) }},
		"false": {exitCode: 3, stdout: func(string) string { return "" }},
	} {
		var stdout strings.Builder
		name := newName()
		options := etcdpool.ExecOptions{Command: []string{program, name}, Stdout: &stdout}
		if tc.stdin != nil {
			options.Stdin = bytes.NewReader(tc.stdin)
		}
		err := o.exec(t.Context(), options)
		if exit, _ := errors.AsType[exec.CodeExitError](err); exit.Code != tc.exitCode || tc.exitCode == 0 && err != nil {
			t.Errorf("%s gave %v, want the exit code %d", program, err, tc.exitCode)
		}
		wantEqual(t, "the output of "+program+" is right", stdout.String() == tc.stdout(name), true)
		wantEqual(t, "runs of "+program, o.site.runsOf(name), 1)
	}
}
