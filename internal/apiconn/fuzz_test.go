package apiconn_test

import (
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil/fuzz"
)

// Whatever a server answers, its examination ends, and one that only fails is refused.
func FuzzExamination(f *testing.F) {
	const ready = "[+]ping ok\n[-]etcd failed: reason withheld\n"
	f.Add(200, `{"metadata": {"uid": "1"}}`, 200, "ok", true)
	f.Add(500, `{"kind": "Status", "message": "etcdserver:\n\u001b[2J"}`, 500, ready, true)
	f.Add(403, `{"kind": "Status", "details": {"name": "kube-system"}}`, 500, ready, true)
	f.Add(403, `{"kind": "Status", "details": {"name": "kube-system"}}`, 500, "[-]etcd\x1b[2J failed", true)
	f.Add(403, `{"error": "system:anonymous"}`, 200, `{"gitVersion": "v1"}`, false)
	f.Add(502, "<html>no upstream</html>", 502, "", false)
	f.Fuzz(func(t *testing.T, code int, body string, otherCode int, otherBody string, audited bool) {
		config := fuzz.OverPipes(func(conn net.Conn, r *http.Request) {
			code, body, header := code, body, "Connection: close"
			if r.URL.RequestURI() != "/api/v1/namespaces/kube-system" {
				code, body = otherCode, otherBody
			}
			if audited {
				header += "\r\nAudit-Id: 1"
			}
			_, _ = fmt.Fprintf(conn, "HTTP/1.1 %d\r\n%s\r\n\r\n%s", code, header, body)
		})
		config.Host += ":80"
		conn, err := apiconn.New(t.Context(), config, nil, "a kubeconfig", rules.Timings{DialTimeout: time.Hour}, new(task.Clock))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		if _, err := conn.Greet(t.Context(), time.Hour, func() {}); err != nil {
			fuzz.CheckMessage(t, rules.Scope{}.Wrap(err).Error()) // As the machine reports it.
		} else if code >= 500 && otherCode >= 500 {
			t.Error("a server that fails every request has passed")
		}
	})
}
