package etcdpool

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// material is the latest that was read of one kind of credentials.
type material[T any] struct {
	newest atomic.Pointer[T]
	// unusable is why the latest read gave nothing, while older credentials stay.
	unusable atomic.Pointer[keeper.Error]
	gone     atomic.Bool // its Secret does not exist
}

// confirmed returns a read that takes no cache's word for a failure.
func confirmed[T any](loader kubeconfig.Loader, read func(kubeconfig.Loader, context.Context, *T) (*T, error)) func(context.Context, *T) (*T, error) {
	return func(ctx context.Context, previous *T) (*T, error) {
		credentials, err := read(loader, ctx, previous)
		if err == nil || loader.Live || ctx.Err() != nil || errors.Is(err, kubeconfig.ErrNotFound) {
			return credentials, err
		}
		loader.Live = true
		return read(loader, ctx, previous)
	}
}

// load reads the credentials and offers them. It returns a failure that is
// worth another try, or nil.
func (m *material[T]) load(ctx context.Context, subject keeper.Subject, read func(context.Context, *T) (*T, error), withdraw func(*keeper.Error), offer func(*T)) *keeper.Error {
	credentials, err := read(ctx, m.newest.Load())
	if m.gone.Store(errors.Is(err, kubeconfig.ErrNotFound)); err == nil {
		m.newest.Store(credentials)
		m.unusable.Store(nil)
		offer(credentials)
		return nil
	}
	failure := subject.Blame(err)
	unmanaged := failure.Reason == remoteerr.NotManaged // The layout has no such credentials.
	m.fail(failure, unmanaged || m.gone.Load(), withdraw)
	if kept := m.newest.Load(); kept != nil {
		offer(kept)
	}
	if unmanaged {
		return nil
	}
	return failure
}

// fail keeps the credentials in hand, unless they are void.
func (m *material[T]) fail(failure *keeper.Error, void bool, withdraw func(*keeper.Error)) {
	if m.newest.Load() != nil && !void {
		m.unusable.Store(failure)
		return
	}
	m.newest.Store(nil)
	m.unusable.Store(nil)
	withdraw(failure)
}
