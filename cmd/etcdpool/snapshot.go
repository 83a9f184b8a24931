package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

func newSnapshot(t *target) *cobra.Command {
	var force bool
	command := &cobra.Command{
		Use:   "snapshot CLUSTER FILE",
		Short: "Save a verified snapshot of a cluster's etcd",
		Long: `Save a snapshot of a cluster's etcd, for "etcdutl snapshot restore". It holds every
Secret of the cluster, so only you can read the file. It appears only when it is
complete and its checksum has been verified.

With - for FILE the snapshot goes to standard output. Discard it unless the exit
code is 0: the checksum comes last.`,
		Args:              t.args(1),
		ValidArgsFunction: t.completeCluster(cobra.ShellCompDirectiveDefault),
		RunE: func(command *cobra.Command, args []string) error {
			path := args[len(args)-1]
			if err := checkDestination(path, force, command.OutOrStdout()); err != nil {
				return err
			}
			return t.with(command, args, func(f *fleet, key types.NamespacedName) error {
				return f.snapshot(command.Context(), key, path, force, command.OutOrStdout(), command.ErrOrStderr())
			})
		},
	}
	command.Flags().BoolVar(&force, "force", false, "Replace FILE if it exists")
	return command
}

// toStdout is the FILE that stands for standard output.
const toStdout = "-"

func checkDestination(path string, replace bool, stdout io.Writer) error {
	if path == toStdout {
		if isTerminal(stdout) {
			return errors.New("standard output is a terminal, and a snapshot is binary: redirect it, or name a file")
		}
		return nil
	}
	info, err := os.Lstat(path)
	switch {
	case path == "":
		return errors.New("the name of the snapshot's file is empty")
	case err != nil:
		if err := checkFolder(filepath.Dir(path)); err != nil {
			return err
		}
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file; to write to standard output, give -", path)
	case !replace:
		return fmt.Errorf("%s exists: choose another name, or pass --force", path)
	}
	trial, err := createPartial(path)
	if err != nil {
		return fmt.Errorf("no file can be made in %s: %w", filepath.Dir(path), errors.Unwrap(err))
	}
	return errors.Join(trial.Close(), os.Remove(trial.Name()))
}

// createPartial makes a private file beside path.
func createPartial(path string) (*os.File, error) {
	return os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*.partial")
}

func (f *fleet) snapshot(ctx context.Context, key types.NamespacedName, path string, replace bool, stdout, stderr io.Writer) (err error) {
	var result etcdadmin.SnapshotResult
	bar, messages := newProgressBar(stderr), stdout
	if path == toStdout {
		messages, path = stderr, "standard output"
		result, err = f.admin.Snapshot(ctx, key, stdout, etcdadmin.WithProgress(bar.show))
	} else {
		result, err = f.save(ctx, key, path, replace, bar.show)
	}
	bar.clear()
	if err != nil {
		return err
	}
	if !result.Linearizable {
		say(stderr, "warning: no quorum confirmed this snapshot, so it may lack the latest writes")
	}
	_, err = fmt.Fprintf(messages, "Saved %s from member %s to %s\n", size(result.Size), printable.Line(result.Member.Name), path)
	return err
}

func (f *fleet) save(ctx context.Context, key types.NamespacedName, path string, replace bool, progress func(written, total int64)) (etcdadmin.SnapshotResult, error) {
	partial, err := createPartial(path)
	if err != nil {
		return etcdadmin.SnapshotResult{}, err
	}
	defer func() { _ = os.Remove(partial.Name()) }()
	result, err := f.admin.Snapshot(ctx, key, partial, etcdadmin.WithProgress(progress))
	if err == nil {
		err = partial.Sync()
	}
	if err := errors.Join(err, partial.Close()); err != nil {
		return result, err
	}
	if !replace {
		// Unlike a rename, a link fails if the name has been taken meanwhile.
		// Some file systems have no links.
		if err := os.Link(partial.Name(), path); err == nil || errors.Is(err, fs.ErrExist) {
			return result, err
		}
	}
	return result, os.Rename(partial.Name(), path)
}

// progressBar draws nothing unless it is on a terminal.
type progressBar struct {
	terminal io.Writer
	drawn    time.Time
}

func isTerminal(w io.Writer) bool {
	if wrapper, ok := w.(interruptible); ok {
		w = wrapper.next
	}
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func newProgressBar(w io.Writer) *progressBar {
	if isTerminal(w) {
		return &progressBar{terminal: w}
	}
	return &progressBar{terminal: io.Discard}
}

func (b *progressBar) show(written, total int64) {
	const width = 40
	if total <= 0 || written < total && time.Since(b.drawn) < 100*time.Millisecond {
		return
	}
	b.drawn = time.Now()
	_, _ = fmt.Fprintf(b.terminal, "\r[%-*s] %s of %s ", width, strings.Repeat("=", int(width*written/total)), size(written), size(total))
}

func (b *progressBar) clear() {
	if !b.drawn.IsZero() {
		_, _ = fmt.Fprintf(b.terminal, "\r%70s\r", "")
	}
}
