package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// provider makes one cluster's machines. Every call may be repeated, and the list
// shows the effect of all calls that have returned.
type provider interface {
	ListMachines(ctx context.Context) ([]machine, error)
	// CreateMachine makes a machine that does not run etcd yet.
	CreateMachine(ctx context.Context, node string) error
	StartMachine(ctx context.Context, node, initialCluster string) error
	// DeleteMachine deletes its Node too.
	DeleteMachine(ctx context.Context, node string) error
}

type machine struct {
	Node    string `json:"node"`
	PeerURL string `json:"peerURL"`
	Started bool   `json:"started"`
	Dead    bool   `json:"dead"`
}

// program is a provider that leaves the work to a program of the user's.
// README.md says how it is called.
type program struct {
	path    string
	cluster types.NamespacedName
}

// programLimit keeps a program that hangs from holding the worker for good.
const programLimit = 5 * time.Minute

func (p program) ListMachines(ctx context.Context) (machines []machine, err error) {
	output, err := p.run(ctx, "list")
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(output, &machines); err != nil {
		return nil, fmt.Errorf("%s list must print a JSON list of machines: %w", p.path, err)
	}
	return machines, nil
}

func (p program) CreateMachine(ctx context.Context, node string) error {
	_, err := p.run(ctx, "create", "NODE="+node)
	return err
}

func (p program) StartMachine(ctx context.Context, node, initialCluster string) error {
	_, err := p.run(ctx, "start", "NODE="+node, "INITIAL_CLUSTER="+initialCluster)
	return err
}

func (p program) DeleteMachine(ctx context.Context, node string) error {
	_, err := p.run(ctx, "delete", "NODE="+node)
	return err
}

func (p program) run(ctx context.Context, verb string, env ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, programLimit)
	defer cancel()
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, p.path, verb) //nolint:gosec // The user names the program.
	cmd.Env = append(append(os.Environ(), "CLUSTER="+p.cluster.String()), env...)
	cmd.Stderr, cmd.WaitDelay = &complaint, time.Second
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %q", p.path, verb, err, strings.TrimSpace(complaint.String()))
	}
	return output, nil
}
