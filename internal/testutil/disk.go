package testutil

import (
	"errors"
	"reflect"
	"sync"

	"go.etcd.io/etcd/server/v3/etcdserver"
)

// A disk stalls a running server's writes, by holding the locks under which it writes its database and its log. As on a
// real disk, the server notices nothing until it has something to write.
type disk struct {
	mu       sync.Mutex
	release  func() // nil unless stalled
	detached bool
}

func (d *disk) stall(server *etcdserver.EtcdServer) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.release != nil || d.detached {
		return nil
	}
	log, err := lockLog(server)
	if err != nil {
		return err
	}
	tx := server.Backend().BatchTx()
	tx.LockOutsideApply()
	d.release = func() { tx.Unlock(); log.Unlock() }
	return nil
}

func (d *disk) resume() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.release != nil {
		d.release()
		d.release = nil
	}
}

// detach ends the stall for good. A process can be killed in the middle of a write, but an embedded server cannot.
func (d *disk) detach() {
	d.mu.Lock()
	d.detached = true
	d.mu.Unlock()
	d.resume()
}

// lockLog takes the lock of the write-ahead log's encoder. etcd exports no way to hold up its log, and a member whose
// database alone is held goes on voting for writes, and stays the leader.
func lockLog(server *etcdserver.EtcdServer) (*sync.Mutex, error) {
	errLayout := errors.New("cannot stall a disk: this version of go.etcd.io/etcd/server keeps its log's locks elsewhere")
	log := fieldAt(reflect.ValueOf(server), "r", "storage", "w")
	whole := mutexAt(log)
	if whole == nil {
		return nil, errLayout
	}
	// The log replaces its encoder under this lock.
	whole.Lock()
	defer whole.Unlock()
	encoder := mutexAt(fieldAt(log, "encoder"))
	if encoder == nil {
		return nil, errLayout
	}
	encoder.Lock()
	return encoder, nil
}

// fieldAt follows fields by their names, through pointers and interfaces. It returns the zero Value if one is missing.
func fieldAt(v reflect.Value, names ...string) reflect.Value {
	for _, name := range names {
		for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
			v = v.Elem()
		}
		if v.Kind() != reflect.Struct {
			return reflect.Value{}
		}
		v = v.FieldByName(name)
	}
	return v
}

// mutexAt returns a struct's field "mu", or nil if that is no mutex.
func mutexAt(v reflect.Value) *sync.Mutex {
	if mu := fieldAt(v, "mu"); mu.CanAddr() && mu.Type() == reflect.TypeFor[sync.Mutex]() {
		return (*sync.Mutex)(mu.Addr().UnsafePointer())
	}
	return nil
}
