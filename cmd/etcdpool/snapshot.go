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
complete and its checksum has been verified.`,
		Args: cobra.ExactArgs(2),
		RunE: func(command *cobra.Command, args []string) error {
			if info, err := os.Lstat(args[1]); err == nil && !info.Mode().IsRegular() {
				return fmt.Errorf("%s is not a regular file", args[1])
			} else if err == nil && !force {
				return fmt.Errorf("%s exists: choose another name, or pass --force", args[1])
			}
			return t.with(command.Context(), args[0], func(f *fleet, key types.NamespacedName) error {
				bar := newProgressBar(command.ErrOrStderr())
				result, err := f.save(command.Context(), key, args[1], force, bar.show)
				bar.clear()
				if err != nil {
					return err
				}
				if !result.Linearizable {
					command.PrintErrln("warning: no quorum confirmed this snapshot, so it may lack the latest writes")
				}
				_, err = fmt.Fprintf(command.OutOrStdout(), "Saved %s from member %s to %s\n", size(result.Size), printable.Line(result.Member.Name), args[1])
				return err
			})
		},
	}
	command.Flags().BoolVar(&force, "force", false, "Replace FILE if it exists")
	return command
}

func (f *fleet) save(ctx context.Context, key types.NamespacedName, path string, replace bool, progress func(written, total int64)) (etcdadmin.SnapshotResult, error) {
	partial, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*.partial") // private
	if err != nil {
		return etcdadmin.SnapshotResult{}, err
	}
	defer func() { _ = os.Remove(partial.Name()) }()
	result, err := etcdadmin.New(f).Snapshot(ctx, key, partial, etcdadmin.WithProgress(progress))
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

func newProgressBar(w io.Writer) *progressBar {
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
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
