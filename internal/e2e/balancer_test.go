//go:build e2e

package e2e

import (
	"encoding/csv"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
)

// balancedServer is HAProxy's view of an API server.
type balancedServer struct {
	// state is a word such as UP or DOWN.
	state string
	// picks is how many connections it has been chosen for, in decimal.
	picks string
}

// balancedServers returns the servers by their nodes' names.
func balancedServers() (map[string]balancedServer, error) {
	answer, err := askBalancer("show stat")
	if err != nil {
		return nil, err
	}
	rows, err := csv.NewReader(strings.NewReader(answer)).ReadAll()
	if err != nil {
		return nil, err
	}
	// HAProxy keeps its columns in the same places in every version.
	const nameColumn, stateColumn, picksColumn = 1, 17, 30
	servers := map[string]balancedServer{}
	for _, row := range rows {
		servers[row[nameColumn]] = balancedServer{state: row[stateColumn], picks: row[picksColumn]}
	}
	return servers, nil
}

// picks returns a value that changes whenever the balancer sends a connection to
// the node.
func (n *node) picks(t *testing.T) string {
	t.Helper()
	servers, err := balancedServers()
	must(t, "ask the balancer", err)
	return servers[n.name].picks
}

// setBalanced says whether the node's API server takes its turn at new
// connections, as long as the balancer holds it to be up.
func (n *node) setBalanced(t *testing.T, on bool) {
	t.Helper()
	weight := 0
	if on {
		weight = 1
	}
	tellBalancer(t, fmt.Sprintf("set weight api/%s %d", n.name, weight))
}

// setChecked says whether the balancer checks the node's API server. Without
// checks it keeps its last verdict.
func (n *node) setChecked(t *testing.T, on bool) {
	t.Helper()
	verb := "disable"
	if on {
		verb = "enable"
	}
	tellBalancer(t, verb+" health api/"+n.name)
}

func tellBalancer(t *testing.T, command string) {
	t.Helper()
	answer, err := askBalancer(command)
	must(t, command, err)
	if strings.TrimSpace(answer) != "" {
		t.Fatalf("%s: %s", command, answer)
	}
}

func askBalancer(command string) (string, error) {
	conn, err := net.Dial("unix", "/run/haproxy.sock")
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if _, err := fmt.Fprintln(conn, command); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(conn)
	return string(answer), err
}
