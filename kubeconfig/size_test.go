package kubeconfig_test

import (
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const mebibyte = 1 << 20

// fill returns head, then item as often as fits in size, then tail. A %d in
// item numbers the copies.
func fill(size int, head, item, tail string) string {
	if !strings.Contains(item, "%d") {
		return head + strings.Repeat(item, (size-len(head)-len(tail))/len(item)) + tail
	}
	var b strings.Builder
	b.WriteString(head)
	for i := 0; ; i++ {
		next := strings.ReplaceAll(item, "%d", fmt.Sprint(i))
		if b.Len()+len(next)+len(tail) > size {
			return b.String() + tail
		}
		b.WriteString(next)
	}
}

// hostile has the head, item and tail of YAML that is costly for its size.
var hostile = map[string][3]string{
	"keys with no values": {"a: {", "a,", "}"},
	"flat list":           {"a: [", "1,", "]"},
	"pairs in a list":     {"a: [", "a: ,", "]"},
	"anchored pairs":      {"a: [", "&a:b,", "]"},
	"explicit keys":       {"", "?\n", ""},
	"block keys":          {"", "k%d: 1\n", ""},
	"block list":          {"a:\n", "-\n", ""},
	"Unicode line ends":   {"a:\n#", "\u0085-", ""},
	"nested flow":         {"a: ", "[", ""},
	"nested block":        {"", "- ", ""},
	"nested mappings":     {"a: [", "{a: {a: {a: {a: {a: {a: {a: {a}}}}}}}},", "]"},
	"deep and wide":       {"a: [" + strings.Repeat("[", 9000) + strings.Repeat("]", 9000) + ",", "a: ,", "]"},
	"documents":           {"", "---\n", ""},
	"comments":            {"a: [", "1,#\n", "]"},
	"only comments":       {"a:\n  b:\n", "#\n #\n\n", ""},
	"false comment":       {"a: [\"\n# \", ", "1,", "]"},
	"anchors":             {"a: [", "&a%d ,", "]"},
	"long tag prefix":     {"%TAG !a! " + strings.Repeat("x", 20_000) + "\n---\na: [", "!a!b                ,", "]"},
	"tag directives":      {"", "%TAG !a%d! x\n", "---\na: b"},
	"nameless users":      {"users: [", "{},", "]"},
	"named users":         {"users: [", "{name: u%d},", "]"},
}

func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestHostileYAMLIsRefusedBeforeItIsParsed(t *testing.T) {
	for name, h := range hostile {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(fill(mebibyte, h[0], h[1], h[2]))
			var err error
			if got := allocatedBy(func() { _, err = l.API(t.Context(), nil) }); got > 8*mebibyte {
				t.Errorf("allocated %d MiB", got/mebibyte)
			}
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "too many items")
		})
	}
}

func TestWhatWouldSwellIsRefusedBeforeClientGoReadsIt(t *testing.T) {
	for _, text := range []string{
		"users:\n" + strings.Repeat("- ~\n", 41_000),
		"users:\n" + strings.Repeat("- {}\n", 41_000),
		"a: &a " + strings.Repeat("<", 51_000) + "\nb: *a",
		"a: &a !!binary " + strings.Repeat("/", 204_000) + "\nb: *a",
	} {
		_, err := apiLoader(text).API(t.Context(), nil)
		wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "too many items")
	}
}

// largeKubeconfigs are as long as a Secret allows or, if they are dense, as the
// limit on expansion does.
func largeKubeconfigs() map[string]string {
	ca := issue("ca", nil, asCA)
	const (
		arn      = "arn:aws:eks:us-east-1:123456789012:cluster/c%d"
		contexts = "current-context: x\nclusters: [{name: k, cluster: {" + server + "}}]\nusers: [{name: u, user: {" + token + "}}]\n" +
			"contexts:\n- {name: x, context: {cluster: k, user: u}}\n"
		jsonContexts = `{"current-context":"x","clusters":[{"name":"k","cluster":{"server":"https://localhost"}}],` +
			`"users":[{"name":"u","user":{"token":"a"}}],"contexts":[{"name":"x","context":{"cluster":"k","user":"u"}}`
		jsonUsers = `{"current-context":"x","clusters":[{"name":"k","cluster":{"server":"https://localhost"}}],` +
			`"contexts":[{"name":"x","context":{"cluster":"k","user":"u"}}],"users":[{"name":"u","user":{"token":"a"}}`
	)
	users := config(server, token)
	return map[string]string{
		"one bundle":         config(trusting(fill(mebibyte*3/4-500, "", ca.crt(), "")), token),
		"certificates":       fill(mebibyte, users, "- name: u%d\n  user: {"+presenting(ca.crt(), ca.key())+"}\n", ""),
		"contexts":           fill(625_000, contexts, "- context:\n    cluster: k\n    user: u\n  name: c%d\n", ""),
		"flow contexts":      fill(578_000, contexts, "- {name: c%d, context: {cluster: k, user: u}}\n", ""),
		"JSON contexts":      fill(645_000, jsonContexts, `,{"name":"c%d","context":{"cluster":"k","user":"u"}}`, "]}"),
		"commented contexts": fill(1_010_000, contexts, "# Team a, stage: b - ask c, or d?\n- context:\n    cluster: k\n    user: u\n  name: c%d\n", ""),
		"commented out":      fill(mebibyte, contexts, "# - {name: c%d, context: {cluster: k, user: u}}\n", ""),
		"ARNs":               fill(mebibyte, contexts, "- context:\n    cluster: "+arn+"\n    user: "+arn+"\n  name: "+arn+"\n", ""),
		"tokens":             fill(535_000, users, "- name: u%d\n  user:\n    token: t\n", ""),
		"plugins": fill(800_000, jsonUsers, `,{"name":"`+arn+`","user":{"exec":{"apiVersion":"client.authentication.k8s.io/v1beta1",`+
			`"command":"aws","args":["--region","us-east-1","eks","get-token","--cluster-name","c%d","--output","json"],"env":null}}}`, "]}"),
	}
}

func TestLargeKubeconfigsAreAccepted(t *testing.T) {
	for name, text := range largeKubeconfigs() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if _, err := apiLoader(text).API(t.Context(), nil); err != nil {
				t.Error(err)
			}
		})
	}
}

// BenchmarkLargeYAML gives the time and the peak memory of a load.
func BenchmarkLargeYAML(b *testing.B) {
	run := func(name, text string) {
		b.Run(name, func(b *testing.B) {
			l := apiLoader(text)
			load := func() { _, _ = l.API(b.Context(), nil) }
			for b.Loop() {
				load()
			}
			b.ReportMetric(float64(peakOf(load))/mebibyte, "peak-MiB")
		})
	}
	for name, h := range hostile {
		run("hostile/"+name, fill(mebibyte, h[0], h[1], h[2]))
	}
	// Hostile YAML costs most at the size that just passes a limit.
	for name, size := range map[string]int{
		"pairs in a list": 213_000, "deep and wide": 219_000, "comments": 127_000, "only comments": 159_000,
		"nested mappings": 194_000, "nameless users": 119_000, "named users": 525_000,
	} {
		h := hostile[name]
		run("borderline/"+name, fill(mebibyte, fill(size, h[0], h[1], h[2]), " ", ""))
	}
	run("borderline/escapes", fill(mebibyte-100, "a: &a ", "<", "\nb: *a"))
	for name, text := range largeKubeconfigs() {
		run("accepted/"+name, text)
	}
}

// peakOf returns the most that f adds to the heap and the stacks, with an eager
// garbage collector.
func peakOf(f func()) uint64 {
	defer debug.SetGCPercent(debug.SetGCPercent(10))
	samples := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	used := func() uint64 {
		metrics.Read(samples)
		return samples[0].Value.Uint64() + samples[1].Value.Uint64()
	}
	runtime.GC()
	base := used()
	peak := base
	ctx, stop := context.WithCancel(context.Background())
	var sampler sync.WaitGroup
	sampler.Go(func() {
		for ctx.Err() == nil {
			time.Sleep(200 * time.Microsecond)
			peak = max(peak, used())
		}
	})
	f()
	stop()
	sampler.Wait()
	return peak - base
}
