package remoteerr_test

import (
	"errors"
	"fmt"
	"testing"

	kerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestIsNotOurs(t *testing.T) {
	because := func(reason remoteerr.Reason) error {
		return remoteerr.New(remoteerr.Etcd, reason, errors.New("a cause"))
	}
	closed, filtered, timeout := because(remoteerr.Closed), because(remoteerr.NotManaged), because(remoteerr.Timeout)
	for name, tc := range map[string]struct {
		err  error
		want bool
	}{
		"no error":                {nil, false},
		"another error":           {errors.New("conflict"), false},
		"not ready":               {because(remoteerr.NotReady), false},
		"an outage":               {timeout, false},
		"closed":                  {closed, true},
		"filtered out, wrapped":   {fmt.Errorf("listing: %w", filtered), true},
		"both, in an Aggregate":   {kerrors.NewAggregate([]error{closed, errors.Join(filtered)}), true},
		"beside an outage":        {errors.Join(closed, timeout), false},
		"beside another error":    {errors.Join(closed, errors.New("conflict")), false},
		"as the cause of another": {remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, closed), false},
	} {
		if got := remoteerr.IsNotOurs(tc.err); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
