package testutil_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// A package that is missing from the list could leak goroutines unnoticed.
func TestCoreFramesNameEveryPackageOfThePool(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "../../etcdpool").Output()
	if err != nil {
		t.Fatal(err)
	}
	var want []string
	for path := range strings.Lines(string(out)) {
		if _, name, ours := strings.Cut(strings.TrimSpace(path), "/go-etcdpool/"); ours {
			want = append(want, "go-etcdpool/"+name+".")
		}
	}
	slices.Sort(want)
	if got := slices.Sorted(slices.Values(testutil.CoreFrames())); !slices.Equal(got, want) {
		t.Errorf("CoreFrames() = %q\nthe pool's packages are %q", got, want)
	}
}
