package errtree_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/goetcdpool/go-etcdpool/internal/errtree"
)

func TestOnlyJoinedErrorsHaveMembers(t *testing.T) {
	a, b := errors.New("a"), errors.New("b")
	for _, tc := range []struct {
		name string
		err  error
		want []error
	}{
		{"nil", nil, nil},
		{"plain", a, nil},
		{"a wrapper around a join", fmt.Errorf("wrapped: %w", errors.Join(a, b)), nil},
		{"join", errors.Join(a, b), []error{a, b}},
		{"aggregate", utilerrors.NewAggregate([]error{a, b}), []error{a, b}},
	} {
		if got, joined := errtree.Members(tc.err); !slices.Equal(got, tc.want) || joined != (tc.want != nil) {
			t.Errorf("%s: got %v, %v, want %v", tc.name, got, joined, tc.want)
		}
	}
}
