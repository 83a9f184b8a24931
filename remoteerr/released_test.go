package remoteerr_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Alert rules and scripts match these texts. The table may only grow.
func TestReleasedReasonsStay(t *testing.T) {
	for released, reason := range map[string]remoteerr.Reason{
		"CredentialsMissing": remoteerr.CredentialsMissing,
		"CredentialsInvalid": remoteerr.CredentialsInvalid,
		"Unauthorized":       remoteerr.Unauthorized,
		"Untrusted":          remoteerr.Untrusted,
		"Refused":            remoteerr.Refused,
		"Unreachable":        remoteerr.Unreachable,
		"Timeout":            remoteerr.Timeout,
		"StorageUnavailable": remoteerr.StorageUnavailable,
		"CacheNotSynced":     remoteerr.CacheNotSynced,
		"TunnelFailed":       remoteerr.TunnelFailed,
		"NotReady":           remoteerr.NotReady,
		"NotManaged":         remoteerr.NotManaged,
		"Closed":             remoteerr.Closed,
	} {
		if string(reason) != released {
			t.Errorf("the released reason %q has become %q", released, reason)
		}
	}
}
