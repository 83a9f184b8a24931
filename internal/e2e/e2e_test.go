//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

// TestCluster runs the cases in turn on one cluster. Each case mends what it
// broke, and the next begins when the cluster has recovered.
func TestCluster(t *testing.T) {
	// controller-runtime prints a stack trace if it has no logger after 30 s.
	log.SetLogger(logr.Discard())
	c := openCluster(t)
	ran := false
	for _, tc := range []struct {
		name string
		run  func(*testing.T, *cluster)
	}{
		{"MainJob", doesTheMainJob},
		{"ServerLosesItsEtcd", leavesAServerThatLostItsEtcd},
		{"MemberCrashes", keepsACrashedMemberUnhealthy},
		{"QuorumIsLost", explainsALostQuorum},
		// These come last, since the members do not come back.
		{"MachineDies", removesADeadMachinesMember},
		{"MemberIsRemoved", removesTheLeader},
	} {
		t.Run(tc.name, func(t *testing.T) {
			ran = true
			waited := eventually(t, 4*time.Minute, "the cluster is whole", c.checkWhole)
			t.Logf("the cluster was whole after %v", waited)
			tc.run(t, c)
		})
	}
	if !ran {
		t.Error("no case has a name that matches CASES")
	}
}
