package main

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"k8s.io/client-go/discovery"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
)

const (
	// socketsPerCluster is the API connection and the tunnels.
	socketsPerCluster = 1 + members
	// filesPerStandIn is its listener and its sockets.
	filesPerStandIn = 1 + socketsPerCluster
)

// standIns is the parent's handle on all the processes of StandIns. Their
// clusters are in order.
type standIns struct{ processes []*standInProcess }

type standInProcess struct {
	*child
	first, count int
}

// fileLimit is the limit on a process's open files. Go has already raised the
// soft limit to the hard one.
func fileLimit() (int, error) {
	var files syscall.Rlimit
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files)
	return int(min(files.Cur, 1<<20)), err
}

// startStandIns starts n clusters, whose discovery is that of a real API server.
func startStandIns(ctx context.Context, n int, model *rig) (_ *standIns, _ []standin.Credentials, err error) {
	files, err := fileLimit()
	if err != nil {
		return nil, nil, err
	}
	if need := n * socketsPerCluster * 5 / 4; need > files { // A fifth is for trials and the like.
		return nil, nil, fmt.Errorf("the pool needs a limit of %d open files: raise it with ulimit -n, or lower -keys", need)
	}
	documents, err := copyDocuments(ctx, model)
	if err != nil {
		return nil, nil, err
	}
	primes, err := standin.NewPrimes(n)
	if err != nil {
		return nil, nil, err
	}

	s := &standIns{}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	perProcess := files / 2 / filesPerStandIn // Half is for sockets that replace others.
	processes := (n + perProcess - 1) / perProcess
	for i := range processes {
		process, err := startChild(ctx, standInCommand)
		if err != nil {
			return nil, nil, err
		}
		first, end := n*i/processes, n*(i+1)/processes
		s.processes = append(s.processes, &standInProcess{process, first, end - first})
	}
	credentials, err := callAll[[]standin.Credentials](s, "Start", func(p *standInProcess) standin.Options {
		return standin.Options{First: p.first, Count: p.count, Primes: primes, Documents: documents}
	})
	return s, slices.Concat(credentials...), err
}

// copyDocuments reads what clients ask an API server about itself. What they
// keep of it is much of their memory.
func copyDocuments(ctx context.Context, model *rig) (map[string]standin.Document, error) {
	client, err := discovery.NewDiscoveryClientForConfig(model.config)
	if err != nil {
		return nil, err
	}
	documents := map[string]standin.Document{}
	for _, path := range []string{"/", "/version", "/readyz", "/api", "/apis", "/api/v1"} {
		request := client.RESTClient().Get().AbsPath(path)
		if path == "/api" || path == "/apis" {
			request.SetHeader("Accept", discovery.AcceptV2)
		}
		var document standin.Document
		if document.Body, err = request.Do(ctx).ContentType(&document.ContentType).Raw(); err != nil {
			return nil, fmt.Errorf("reading %s from the real API server: %w", path, err)
		}
		documents[path] = document
	}
	return documents, nil
}

// callAll calls a method of StandIns in all processes at once.
func callAll[Reply, Argument any](s *standIns, method string, argument func(*standInProcess) Argument) ([]Reply, error) {
	replies := make([]Reply, len(s.processes))
	return replies, each(s.processes, len(s.processes), func(p *standInProcess) error {
		return p.control.Call("StandIns."+method, argument(p), &replies[slices.Index(s.processes, p)])
	})
}

func (s *standIns) setRTT(rtt time.Duration) error {
	_, err := callAll[struct{}](s, "SetRTT", func(*standInProcess) time.Duration { return rtt })
	return err
}

// apply acts on the first n clusters.
func (s *standIns) apply(action Action, n int) error {
	_, err := callAll[struct{}](s, "Apply", func(p *standInProcess) Order { return Order{action, min(max(n-p.first, 0), p.count)} })
	return err
}

func (s *standIns) tally() (Tally, error) {
	tallies, err := callAll[Tally](s, "Tally", func(*standInProcess) struct{} { return struct{}{} })
	total := Tally{Requests: map[string]int{}}
	for _, t := range tallies {
		for kind, n := range t.Requests {
			total.Requests[kind] += n
		}
		total.Clusters, total.CPU = append(total.Clusters, t.Clusters...), total.CPU+t.CPU
	}
	return total, err
}

func (s *standIns) close() {
	for _, p := range s.processes {
		p.close()
	}
}
