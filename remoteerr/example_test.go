package remoteerr_test

import (
	"context"
	"errors"
	"fmt"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func ExampleFind() {
	err := utilerrors.NewAggregate([]error{
		errors.New("patching the status: conflict"),
		remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, context.DeadlineExceeded),
	})

	if failure, ok := remoteerr.Find(err); ok {
		fmt.Println(failure.Target, failure.Reason, failure.RetryAfter)
	}
	// Output: Etcd Timeout 5s
}

// A credential source or a dialer chooses the reason that callers see.
func ExampleNew() {
	err := remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, errors.New("the vault is sealed"))

	fmt.Println(err)
	fmt.Println(errors.Is(err, remoteerr.ErrConnection))
	// Output:
	// cannot reach the API server (CredentialsMissing): the vault is sealed
	// true
}

func ExampleClassify() {
	fmt.Println(remoteerr.Classify(fmt.Errorf("TLS handshake: %w", context.DeadlineExceeded)))
	// Output: Timeout
}
