package kcpadapter

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// maxWrites bounds how often one extension or release is tried.
const maxWrites = 3

// LeaseOptions configure [NewLeaseLocker]. All processes must agree on them.
type LeaseOptions struct {
	// LeaseFor names a cluster's Lease. Set it if keys have no namespace, or so that
	// keys that lead to one etcd share a Lease. Default: <name>-etcd-lock in the
	// key's namespace.
	LeaseFor func(cluster types.NamespacedName) types.NamespacedName
}

// NewLeaseLocker returns a locker, for [etcdadmin.WithLocker], that keeps each lock
// in a Lease of the management cluster. It does no I/O, and has nothing to close.
// The configuration's user needs create, get, update and delete on Leases.
//
// A Lease is deleted when it is released. A Lease that is left behind is taken over once the locker has seen it
// unchanged for the Lease's duration. The locker remembers what it has seen from one call of Lock to the next, so keep
// one locker for as long as the process runs. A Lease that ran out more than 5 min ago is taken over at first sight, so
// the processes' clocks must agree to within 5 min.
func NewLeaseLocker(management *rest.Config, options LeaseOptions) (etcdadmin.Locker, error) {
	if management == nil {
		return nil, errors.New("kcpadapter: NewLeaseLocker needs the management cluster's configuration, such as the manager's GetConfig")
	}
	config := rest.CopyConfig(management)
	config.QPS, config.RateLimiter = -1, nil // An extension that waits for a rate limit could lose the lock.
	client, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("kcpadapter: making the client for Leases: %w", err)
	}
	if options.LeaseFor == nil {
		options.LeaseFor = func(cluster types.NamespacedName) types.NamespacedName {
			return types.NamespacedName{Namespace: cluster.Namespace, Name: cluster.Name + "-etcd-lock"}
		}
	}
	host, _ := os.Hostname() // An error is harmless: the host name only shows people who holds a Lease.
	return &leaseLocker{client: client, leaseFor: options.LeaseFor, host: host}, nil
}

// leaseLocker does not use client-go's leader elector. An elector cannot be asked to renew just before a
// request, and each holder would need a new elector, which would start timing an abandoned Lease from zero.
type leaseLocker struct {
	client    coordinationclient.LeasesGetter
	leaseFor  func(types.NamespacedName) types.NamespacedName
	host      string
	sightings sightings
}

// Lock implements [etcdadmin.Locker].
func (l *leaseLocker) Lock(ctx context.Context, cluster types.NamespacedName, d time.Duration) (etcdadmin.Lock, error) {
	name := l.leaseFor(cluster)
	if name.Namespace == "" || name.Name == "" {
		return nil, fmt.Errorf("the Lease %q needs both a namespace and a name: set LeaseOptions.LeaseFor", name)
	}
	lock := &leaseLock{
		leases: l.client.Leases(name.Namespace), name: name, holder: l.host + "_" + string(uuid.NewUUID()), sightings: &l.sightings,
	}
	if err := lock.take(ctx, d); err != nil {
		return nil, lock.explain(ctx, err)
	}
	return lock, nil
}

// leaseLock is one holder's lock on a Lease. It reads the Lease before each write, and makes the write conditional on
// that read. It keeps no copy of the Lease, because a copy would be out of date after a write whose reply was lost.
type leaseLock struct {
	leases    coordinationclient.LeaseInterface
	name      types.NamespacedName
	holder    string
	sightings *sightings
}

func (l *leaseLock) take(ctx context.Context, d time.Duration) error {
	lease, err := l.leases.Get(ctx, l.name.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: l.name.Name}}
	case err != nil:
		return err
	default:
		if left := l.sightings.timeLeft(lease); left > 0 {
			return fmt.Errorf("%w by %q, for %d s unless that extends or releases it", etcdadmin.ErrLocked, holderOf(lease), wholeSeconds(left))
		}
	}
	lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: &l.holder, AcquireTime: new(metav1.NowMicro())}
	return l.write(ctx, lease, d)
}

// Extend implements [etcdadmin.Lock].
func (l *leaseLock) Extend(ctx context.Context, d time.Duration) error {
	return l.explain(ctx, l.whileOurs(ctx, func(lease *coordinationv1.Lease) error { return l.write(ctx, lease, d) }))
}

// Release implements [etcdadmin.Lock].
func (l *leaseLock) Release(ctx context.Context) {
	err := l.explain(ctx, l.whileOurs(ctx, func(lease *coordinationv1.Lease) error {
		return l.leases.Delete(ctx, lease.Name, metav1.DeleteOptions{
			Preconditions: &metav1.Preconditions{UID: &lease.UID, ResourceVersion: &lease.ResourceVersion},
		})
	}))
	switch {
	case err == nil:
		l.sightings.forget(l.name)
	case !errors.Is(err, etcdadmin.ErrLocked):
		log.FromContext(ctx).Info("Cannot release the lock on etcd: the next change waits until it runs out", "cause", err.Error())
	}
}

// whileOurs calls write with the present Lease, unless another holder has it. It tries again after
// a conflict, because the conflicting write may be an earlier one that this holder had given up on.
//
// It does not use retry.RetryOnConflict: in client-go v0.36 that function returns nil for a context's error, and so
// would report an extension that was never made.
func (l *leaseLock) whileOurs(ctx context.Context, write func(*coordinationv1.Lease) error) error {
	for try := 1; ; try++ {
		lease, err := l.leases.Get(ctx, l.name.Name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
			return fmt.Errorf("%w, or has been: it was deleted meanwhile", etcdadmin.ErrLocked)
		case err != nil:
			return err
		case holderOf(lease) != l.holder:
			return fmt.Errorf("%w by %q now", etcdadmin.ErrLocked, holderOf(lease))
		}
		if err := write(lease); !apierrors.IsConflict(err) || try == maxWrites {
			return err
		}
	}
}

func (l *leaseLock) write(ctx context.Context, lease *coordinationv1.Lease, d time.Duration) (err error) {
	lease.Spec.RenewTime, lease.Spec.LeaseDurationSeconds = new(metav1.NowMicro()), new(wholeSeconds(d))
	if lease.ResourceVersion == "" {
		lease, err = l.leases.Create(ctx, lease, metav1.CreateOptions{})
	} else {
		lease, err = l.leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	if err == nil {
		l.sightings.timeLeft(lease) // Note this version, so that its expiry is timed from now.
	}
	return err
}

// explain names the Lease in err, which may be nil.
func (l *leaseLock) explain(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, etcdadmin.ErrLocked), ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return fmt.Errorf("the Lease %s: %w", l.name, err)
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return fmt.Errorf("the Lease %s: %w: another wrote it first", l.name, etcdadmin.ErrLocked)
	default:
		// The error is not wrapped with %w: a caller must not mistake a NotFound from the management cluster for one
		// from the remote cluster.
		return fmt.Errorf("the Lease %s in the management cluster: %s", l.name, err.Error())
	}
}

// wholeSeconds rounds up.
func wholeSeconds(d time.Duration) int32 { return int32((d + time.Second - 1) / time.Second) }

const (
	// clockSkew is how far the clock of a Lease's holder may be behind this process's.
	clockSkew = 5 * time.Minute
	// sightingMemory is how long a Lease that nobody asks about is remembered.
	sightingMemory = time.Hour
)

// sightings tells when Leases run out. The times in a Lease come from its holder's clock, which may differ from this
// process's. So a Lease's duration is counted from when this process first saw the Lease's present resource version.
// The zero value is ready.
type sightings struct {
	mu   sync.Mutex
	seen map[types.NamespacedName]sighting
}

type sighting struct {
	uid     types.UID
	version string
	at      time.Time
}

// timeLeft notes a Lease that has just been read or written, and returns for how much
// longer its holder may count on it. The Lease is free if the result is not positive.
func (s *sightings) timeLeft(lease *coordinationv1.Lease) time.Duration {
	if holderOf(lease) == "" || lease.Spec.LeaseDurationSeconds == nil {
		return 0
	}
	duration := time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
	left := duration - time.Since(s.first(lease))
	if renewed := lease.Spec.RenewTime; renewed != nil {
		// RenewTime lets a short-lived process, which never sees a Lease twice, take over an abandoned Lease.
		left = min(left, time.Until(renewed.Add(duration+clockSkew)))
	}
	return left
}

// first returns when this version of a Lease was first seen.
func (s *sightings) first(lease *coordinationv1.Lease) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := client.ObjectKeyFromObject(lease)
	if known, ok := s.seen[name]; ok && known.uid == lease.UID && known.version == lease.ResourceVersion {
		return known.at
	}
	if s.seen == nil {
		s.seen = map[types.NamespacedName]sighting{}
	}
	maps.DeleteFunc(s.seen, func(_ types.NamespacedName, old sighting) bool { return time.Since(old.at) > sightingMemory })
	s.seen[name] = sighting{uid: lease.UID, version: lease.ResourceVersion, at: time.Now()}
	return s.seen[name].at
}

func (s *sightings) forget(name types.NamespacedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.seen, name)
}

func holderOf(lease *coordinationv1.Lease) string {
	if lease.Spec.HolderIdentity == nil {
		return ""
	}
	return *lease.Spec.HolderIdentity
}
