package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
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
	var member string
	command := &cobra.Command{
		Use:   "snapshot CLUSTER FILE",
		Short: "Save a verified snapshot of a cluster's etcd",
		Example: `  etcdpool snapshot prod prod.db
  sudo etcdpool snapshot --standalone etcd.db  # on a control-plane node, also with no quorum
  set -o pipefail; etcdpool snapshot prod - | gzip >new.gz && mv new.gz prod.db.gz`,
		Long: `Save a snapshot of a cluster's etcd, for "etcdutl snapshot restore". It holds every
Secret of the cluster, so only you can read the file. It appears only when it is
complete and its checksum has been verified.

With - for FILE the snapshot goes to standard output. Discard it unless the exit
code is 0: the checksum comes last.`,
		Args: func(command *cobra.Command, args []string) error {
			return cmp.Or(refuseSnapshotVerbs(withoutSave(args)), t.args(1)(command, withoutSave(args)))
		},
		ValidArgsFunction: t.completeCluster(cobra.ShellCompDirectiveDefault),
		RunE: func(command *cobra.Command, args []string) error {
			args = withoutSave(args)
			path := args[len(args)-1]
			if err := checkDestination(path, force, command.OutOrStdout()); err != nil {
				return err
			}
			return t.with(command, args, func(f *fleet, key types.NamespacedName) error {
				err := f.snapshot(command.Context(), key, path, force, strings.TrimSpace(member), command.OutOrStdout(), command.ErrOrStderr())
				if advice := f.snapshotAdvice(key, err); advice != "" {
					return fmt.Errorf("%w. %s", asConnectionError(err), advice)
				}
				return err
			})
		},
	}
	command.Flags().BoolVar(&force, "force", false, "Replace FILE if it exists")
	command.Flags().StringVar(&member, "member", "", "Read from the member with this name, node or ID, even if its data differs from the others'")
	return command
}

// snapshotAdvice says how to get a snapshot after a failure, or returns "".
func (f *fleet) snapshotAdvice(key types.NamespacedName, err error) string {
	if isMute(err) || err != nil && isMute(f.localErr) {
		return "A member that has started with no quorum gives no snapshot. Its database file, " + f.node.databaseFile() +
			`, can take the place of one: "etcdpool doctor" prints the steps`
	}
	return accessRemedy(err, f.console(key)).text()
}

// toStdout is the FILE that stands for standard output.
const toStdout = "-"

func checkDestination(path string, replace bool, stdout io.Writer) error {
	if path == toStdout {
		if replace {
			return errors.New("--force has no effect on standard output: leave it out")
		}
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

func (f *fleet) snapshot(ctx context.Context, key types.NamespacedName, path string, replace bool, member string, stdout, stderr io.Writer) (err error) {
	var result etcdadmin.SnapshotResult
	bar, messages := newProgressBar(stderr), stdout
	options := []etcdadmin.SnapshotOption{etcdadmin.WithProgress(bar.show)}
	if member != "" {
		report, err := f.inspectEtcd(ctx, key)
		if err != nil {
			return err
		}
		id, err := findMember(report, member)
		if err != nil {
			return err
		}
		options = append(options, etcdadmin.FromMember(id))
	}
	if path == toStdout {
		messages, path = stderr, "standard output"
		result, err = f.admin.Snapshot(ctx, key, stdout, options...)
	} else {
		result, err = f.save(ctx, key, path, replace, options)
	}
	bar.clear()
	if err != nil {
		return err
	}
	switch {
	case result.Linearizable:
	case member != "":
		say(stderr, "warning: no quorum confirmed this member's data, so the snapshot may lack writes, or differ from the others'")
	default:
		say(stderr, "warning: no quorum confirmed this snapshot, so it may lack the latest writes")
	}
	compared := "; no other member confirmed its data"
	if result.CrossChecked {
		compared = ""
	}
	_, err = fmt.Fprintf(messages, "Saved %s from member %s to %s, at revision %d%s\n", size(result.Size), printable.Line(result.Member.Name), path, result.Revision, compared)
	return err
}

// findMember returns the ID of the one member that has text as its ID, name or node.
func findMember(report etcdadmin.Report, text string) (uint64, error) {
	id, _ := strconv.ParseUint(strings.TrimPrefix(text, "0x"), 16, 64) // No member has the ID 0.
	own, _ := report.MemberOn(text)
	var found []uint64
	var all []string
	for _, m := range report.Members {
		all = append(all, fmt.Sprintf("%s (%x)", printable.Name(memberName(m)), m.ID))
		if m.ID == id || m.ID == own.ID || m.Name == text {
			found = append(found, m.ID)
		}
	}
	if len(found) != 1 {
		return 0, fmt.Errorf("--member %q stands for %d members, not one: give the name or ID of one of %s", text, len(found), strings.Join(all, ", "))
	}
	return found[0], nil
}

func (f *fleet) save(ctx context.Context, key types.NamespacedName, path string, replace bool, options []etcdadmin.SnapshotOption) (etcdadmin.SnapshotResult, error) {
	partial, err := createPartial(path)
	if err != nil {
		return etcdadmin.SnapshotResult{}, err
	}
	defer func() { _ = os.Remove(partial.Name()) }()
	result, err := f.admin.Snapshot(ctx, key, partial, options...)
	if err == nil {
		err = partial.Sync()
	}
	if err := errors.Join(err, partial.Close()); err != nil {
		return result, err
	}
	if !replace {
		// Unlike a rename, a hard link fails if the name has been taken meanwhile, so it never replaces a file. Some
		// file systems have no links, so any other error falls back to the rename.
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
