package testutil

import "sync"

// HoldBackend takes a running member's database write lock, so that it applies
// nothing, and a defragmentation that starts on it lasts, until release is called.
// Call that before the member stops. It may be called again.
func (m *Member) HoldBackend() (release func()) {
	tx := m.run.Load().server.Backend().BatchTx()
	tx.LockOutsideApply()
	return sync.OnceFunc(tx.Unlock)
}
