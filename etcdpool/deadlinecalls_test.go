package etcdpool_test

import (
	"context"
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file has the rows of the table in deadline_test.go: the public methods
// that take a context.

// A callGroup is a set of calls that wait for the same things.
type callGroup uint

const (
	localCalls     callGroup = 1 << iota // wait for nothing
	apiGetters                           // wait for the API connection
	objectCalls                          // then for discovery, and for a whole response
	clientsetCalls                       // need no discovery
	watchOpenings                        // need no body either
	firstReads                           // wait for a new informer
	syncedReads                          // read an informer that synced before the hang
	cacheSyncs                           // wait for the informers that have been started
	podDials                             // wait for a tunnel
	nodeLists                            // wait for the list of etcd's pods
	etcdGetters                          // wait for a member's connection
	etcdCalls                            // then for its answer
	snapshots                            // and then for more chunks
	clusterWaits                         // last as long as the cluster
	poolWaits                            // last as long as the pool
)

// A methodCall is one way to call a method. No call changes anything if it gets through.
type methodCall struct {
	// name is "Type.Method", and then perhaps a space and the variant.
	name  string
	group callGroup
	run   func(context.Context, *hangRig) error
}

func (c methodCall) method() string {
	method, _, _ := strings.Cut(c.name, " ")
	return method
}

// errNoReason stands for a closed channel, or a false, from a method that has no error to give.
var errNoReason = errors.New("it ended, and has no way to say why")

func allMethodCalls() []methodCall {
	return slices.Concat(poolCalls(), cacheCalls(), clientsetSample(), adminCalls(),
		clientCalls("live", objectCalls, func(r *hangRig) client.Client { return r.liveClient }),
		clientCalls("cached", firstReads, func(r *hangRig) client.Client { return r.cachedClient }),
		etcdClientCalls("any voter", func(r *hangRig) *etcdpool.EtcdClient { return r.anyVoter }),
		etcdClientCalls("one member", func(r *hangRig) *etcdpool.EtcdClient { return r.oneMember }))
}

func TestEveryMethodWithAContextIsInTheDeadlineTable(t *testing.T) {
	t.Parallel()
	listed := map[string]bool{"Pool.Shutdown": true} // Every stage ends with it.
	for _, call := range allMethodCalls() {
		listed[call.method()] = true
	}
	for name, methods := range map[string]reflect.Type{
		"Pool":        reflect.TypeFor[*etcdpool.Pool](),
		"Watch":       reflect.TypeFor[*etcdpool.Watch](),
		"EtcdClient":  reflect.TypeFor[*etcdpool.EtcdClient](),
		"Admin":       reflect.TypeFor[*etcdadmin.Admin](),
		"Cache":       reflect.TypeFor[cache.Cache](),
		"Client":      reflect.TypeFor[client.Client](),
		"Status":      reflect.TypeFor[client.SubResourceWriter](),
		"SubResource": reflect.TypeFor[client.SubResourceClient](),
	} {
		for method := range methods.Methods() {
			if takesContext(method) && !listed[name+"."+method.Name] {
				t.Errorf("%s.%s takes a context: add it to allMethodCalls", name, method.Name)
			}
		}
	}
}

func takesContext(method reflect.Method) bool {
	return slices.Contains(slices.Collect(method.Type.Ins()), reflect.TypeFor[context.Context]())
}

func poolCalls() []methodCall {
	return []methodCall{
		{"Pool.Client", apiGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.Client(ctx, r.Key)) }},
		{"Pool.LiveClient", apiGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.LiveClient(ctx, r.Key)) }},
		{"Pool.Cache", apiGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.Cache(ctx, r.Key)) }},
		{"Pool.Clientset", apiGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.Clientset(ctx, r.Key)) }},
		{"Pool.RESTConfig", apiGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.RESTConfig(ctx, r.Key)) }},
		{"Pool.EtcdNodes", nodeLists, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.EtcdNodes(ctx, r.Key)) }},
		{"Pool.Etcd", etcdGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.Etcd(ctx, r.Key)) }},
		{"Pool.EtcdMember", etcdGetters, func(ctx context.Context, r *hangRig) error { return errOf(r.pool.EtcdMember(ctx, r.Key, r.node.Name)) }},
		{"Pool.DialPod", podDials, func(ctx context.Context, r *hangRig) error {
			conn, err := r.pool.DialPod(ctx, r.Key, types.NamespacedName{Namespace: metav1.NamespaceSystem, Name: r.node.Pod}, testutil.EtcdPort)
			if err != nil {
				return err
			}
			return conn.Close()
		}},
		{"Pool.Exec", podDials, func(ctx context.Context, r *hangRig) error {
			return r.pool.Exec(ctx, r.Key, types.NamespacedName{Namespace: metav1.NamespaceSystem, Name: r.node.Pod}, etcdpool.ExecOptions{Command: []string{"true"}})
		}},
		{"Pool.Subscribe", poolWaits, func(ctx context.Context, r *hangRig) error {
			events := r.pool.Subscribe(ctx)
			for open := true; open; {
				_, open = <-events
			}
			return errNoReason
		}},
		{"Watch.WaitForSync", firstReads, func(ctx context.Context, r *hangRig) error {
			w, err := r.pool.Watch(r.Key, "limits", &corev1.LimitRange{}, toolscache.ResourceEventHandlerFuncs{})
			if err != nil {
				return err
			}
			return w.WaitForSync(ctx)
		}},
	}
}

// absent is a LimitRange in a namespace that does not exist, so nothing can write it.
var absent = types.NamespacedName{Namespace: "absent", Name: "absent"}

// An objectForm is one of controller-runtime's three ways to hold an object.
// Each has a client and an informer of its own.
type objectForm struct {
	name      string
	newObject func() client.Object
	newList   func() client.ObjectList
}

var objectForms = []objectForm{
	{"typed", func() client.Object { return &corev1.LimitRange{} }, func() client.ObjectList { return &corev1.LimitRangeList{} }},
	{"unstructured", func() client.Object { return &unstructured.Unstructured{} }, func() client.ObjectList { return &unstructured.UnstructuredList{} }},
	{"metadata", func() client.Object { return &metav1.PartialObjectMetadata{} }, func() client.ObjectList { return &metav1.PartialObjectMetadataList{} }},
}

func (f objectForm) object() client.Object {
	object := f.newObject()
	object.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("LimitRange"))
	object.SetNamespace(absent.Namespace)
	object.SetName(absent.Name)
	return object
}

func (f objectForm) list() client.ObjectList {
	list := f.newList()
	list.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("LimitRangeList"))
	return list
}

func (f objectForm) configuration() runtime.ApplyConfiguration {
	if object, ok := f.object().(*unstructured.Unstructured); ok {
		return client.ApplyConfigurationFromUnstructured(object)
	}
	return corev1ac.LimitRange(absent.Name, absent.Namespace)
}

// clientCalls are the verbs of a controller-runtime client, whose Get and List are in the group reads.
func clientCalls(variant string, reads callGroup, of func(*hangRig) client.Client) (calls []methodCall) {
	patch, owner := client.RawPatch(types.MergePatchType, []byte("{}")), client.FieldOwner("test")
	for _, f := range objectForms {
		add := func(method string, group callGroup, run func(context.Context, client.Client) error) {
			calls = append(calls, methodCall{method + " " + variant + ", " + f.name, group, func(ctx context.Context, r *hangRig) error { return run(ctx, of(r)) }})
		}
		send := func(method string, run func(context.Context, client.Client) error) { add(method, objectCalls, run) }

		add("Client.Get", reads, func(ctx context.Context, c client.Client) error { return c.Get(ctx, absent, f.object()) })
		add("Client.List", reads, func(ctx context.Context, c client.Client) error { return c.List(ctx, f.list()) })
		send("Client.Patch", func(ctx context.Context, c client.Client) error { return c.Patch(ctx, f.object(), patch) })
		send("Client.Delete", func(ctx context.Context, c client.Client) error { return c.Delete(ctx, f.object()) })
		send("Client.DeleteAllOf", func(ctx context.Context, c client.Client) error {
			return c.DeleteAllOf(ctx, f.object(), client.InNamespace(absent.Namespace))
		})
		send("Status.Patch", func(ctx context.Context, c client.Client) error { return c.Status().Patch(ctx, f.object(), patch) })
		send("SubResource.Patch", func(ctx context.Context, c client.Client) error {
			return c.SubResource("scale").Patch(ctx, f.object(), patch)
		})
		if f.name == "metadata" {
			continue // controller-runtime refuses the other verbs for it.
		}
		send("Client.Create", func(ctx context.Context, c client.Client) error { return c.Create(ctx, f.object()) })
		send("Client.Update", func(ctx context.Context, c client.Client) error { return c.Update(ctx, f.object()) })
		send("Client.Apply", func(ctx context.Context, c client.Client) error { return c.Apply(ctx, f.configuration(), owner) })
		send("Status.Create", func(ctx context.Context, c client.Client) error {
			return c.Status().Create(ctx, f.object(), f.object())
		})
		send("Status.Update", func(ctx context.Context, c client.Client) error { return c.Status().Update(ctx, f.object()) })
		send("Status.Apply", func(ctx context.Context, c client.Client) error {
			return c.Status().Apply(ctx, f.configuration(), owner)
		})
		send("SubResource.Get", func(ctx context.Context, c client.Client) error {
			return c.SubResource("scale").Get(ctx, f.object(), f.object())
		})
		send("SubResource.Create", func(ctx context.Context, c client.Client) error {
			return c.SubResource("scale").Create(ctx, f.object(), f.object())
		})
		send("SubResource.Update", func(ctx context.Context, c client.Client) error {
			return c.SubResource("scale").Update(ctx, f.object())
		})
		send("SubResource.Apply", func(ctx context.Context, c client.Client) error {
			return c.SubResource("scale").Apply(ctx, f.configuration(), owner)
		})
	}
	return calls
}

func cacheCalls() []methodCall {
	calls := []methodCall{
		{"Cache.Get synced", syncedReads, readNode},
		{"Cache.GetInformerForKind", firstReads, func(ctx context.Context, r *hangRig) error {
			return errOf(r.cache.GetInformerForKind(ctx, corev1.SchemeGroupVersion.WithKind("LimitRange")))
		}},
		{"Cache.IndexField", localCalls, func(ctx context.Context, r *hangRig) error {
			return r.cache.IndexField(ctx, &corev1.LimitRange{}, "none", func(client.Object) []string { return nil })
		}},
		{"Cache.RemoveInformer", localCalls, func(ctx context.Context, r *hangRig) error {
			return r.cache.RemoveInformer(ctx, &corev1.ResourceQuota{})
		}},
		{"Cache.Start", clusterWaits, func(ctx context.Context, r *hangRig) error {
			if err := r.cache.Start(ctx); err != nil {
				return err
			}
			return errNoReason
		}},
		{"Cache.WaitForCacheSync", cacheSyncs, func(ctx context.Context, r *hangRig) error {
			_ = r.cache.List(expired(), &corev1.LimitRangeList{}) // This starts an informer, if there is a connection.
			if r.cache.WaitForCacheSync(ctx) {
				return nil
			}
			return errNoReason
		}},
	}
	for _, f := range objectForms {
		calls = append(calls, []methodCall{
			{"Cache.Get " + f.name, firstReads, func(ctx context.Context, r *hangRig) error { return r.cache.Get(ctx, absent, f.object()) }},
			{"Cache.List " + f.name, firstReads, func(ctx context.Context, r *hangRig) error { return r.cache.List(ctx, f.list()) }},
			{"Cache.GetInformer " + f.name, firstReads, func(ctx context.Context, r *hangRig) error { return errOf(r.cache.GetInformer(ctx, f.object())) }},
		}...)
	}
	return calls
}

func readNode(ctx context.Context, r *hangRig) error {
	return r.cache.Get(ctx, types.NamespacedName{Name: r.node.Name}, &corev1.Node{})
}

// clientsetSample has one call of each shape. All the others take the same paths.
func clientsetSample() []methodCall {
	watchNamespace := func(ctx context.Context, r *hangRig) (watch.Interface, error) {
		return r.clientset.CoreV1().Namespaces().Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=default"})
	}
	return []methodCall{
		{"Clientset.Get", clientsetCalls, func(ctx context.Context, r *hangRig) error {
			return errOf(r.clientset.CoreV1().LimitRanges(absent.Namespace).Get(ctx, absent.Name, metav1.GetOptions{}))
		}},
		{"Clientset.Create", clientsetCalls, func(ctx context.Context, r *hangRig) error {
			return errOf(r.clientset.CoreV1().LimitRanges(absent.Namespace).Create(ctx, &corev1.LimitRange{}, metav1.CreateOptions{}))
		}},
		{"Clientset.GetLogs", clientsetCalls, func(ctx context.Context, r *hangRig) error {
			return readToEnd(r.clientset.CoreV1().Pods(absent.Namespace).GetLogs(absent.Name, &corev1.PodLogOptions{Follow: true}).Stream(ctx))
		}},
		{"Clientset.Watch", watchOpenings, func(ctx context.Context, r *hangRig) error {
			w, err := watchNamespace(ctx, r)
			if err == nil {
				w.Stop()
			}
			return err
		}},
		{"Clientset.Watch to its first event", clientsetCalls, func(ctx context.Context, r *hangRig) error {
			w, err := watchNamespace(ctx, r)
			if err != nil {
				return err
			}
			defer w.Stop()
			if _, open := <-w.ResultChan(); !open {
				return errNoReason
			}
			return nil
		}},
	}
}

func readToEnd(stream io.ReadCloser, err error) error {
	if err != nil {
		return err
	}
	defer stream.Close()
	return errOf(io.Copy(io.Discard, stream))
}

// etcdClientCalls has rows for the methods that do their waiting after they have
// returned, and makes one for each of the others by reflection.
func etcdClientCalls(variant string, of func(*hangRig) *etcdpool.EtcdClient) (calls []methodCall) {
	written := map[string]bool{}
	add := func(method string, group callGroup, run func(context.Context, *etcdpool.EtcdClient) error) {
		written[method] = true
		calls = append(calls, methodCall{"EtcdClient." + method + " " + variant, group, func(ctx context.Context, r *hangRig) error { return run(ctx, of(r)) }})
	}
	add("Txn", etcdCalls, func(ctx context.Context, c *etcdpool.EtcdClient) error { return errOf(c.Txn(ctx).Commit()) })
	add("Watch", etcdCalls, openEtcdWatch)
	add("RequestProgress", etcdGetters, func(ctx context.Context, c *etcdpool.EtcdClient) error { return c.RequestProgress(ctx) })
	add("KeepAlive", etcdCalls, func(ctx context.Context, c *etcdpool.EtcdClient) error {
		renewals, err := c.KeepAlive(ctx, 1)
		if err != nil {
			return err
		}
		<-renewals // There is no such lease, so an answer closes it too.
		return errNoReason
	})
	add("Snapshot", snapshots, func(ctx context.Context, c *etcdpool.EtcdClient) error { return readToEnd(c.Snapshot(ctx)) })
	add("SnapshotWithVersion", snapshots, func(ctx context.Context, c *etcdpool.EtcdClient) error {
		response, err := c.SnapshotWithVersion(ctx)
		if err != nil {
			return err
		}
		return readToEnd(response.Snapshot, nil)
	})
	if method, since37 := reflect.TypeFor[*etcdpool.EtcdClient]().MethodByName("GetStream"); since37 {
		add(method.Name, etcdCalls, func(ctx context.Context, c *etcdpool.EtcdClient) error {
			results := method.Func.Call([]reflect.Value{reflect.ValueOf(c), reflect.ValueOf(ctx), reflect.ValueOf("key")})
			if err, failed := reflect.TypeAssert[error](results[1]); failed {
				return err
			}
			return lastError(results[0])
		})
	}

	for method := range reflect.TypeFor[*etcdpool.EtcdClient]().Methods() {
		results := slices.Collect(method.Type.Outs())
		isUnary := len(results) == 2 && results[1] == reflect.TypeFor[error]() && slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Struct}, results[0].Kind())
		if written[method.Name] || !takesContext(method) || !isUnary {
			continue
		}
		calls = append(calls, methodCall{"EtcdClient." + method.Name + " " + variant, etcdCalls, func(ctx context.Context, r *hangRig) error {
			return callUnary(r.keptFromEtcd(ctx), r, reflect.ValueOf(of(r)).MethodByName(method.Name))
		}})
	}
	return calls
}

// callUnary calls a method with zero values, but for those that clientv3 or the pool would refuse.
func callUnary(ctx context.Context, r *hangRig, method reflect.Value) error {
	samples := []reflect.Value{
		reflect.ValueOf(ctx), reflect.ValueOf(r.node.Name), reflect.ValueOf([]string{r.node.Member.PeerURL()}),
		reflect.ValueOf(clientv3.OpGet("key")), reflect.ValueOf(&clientv3.AlarmMember{MemberID: 1, Alarm: pb.AlarmType_NOSPACE}),
	}
	var arguments []reflect.Value
	for parameter := range method.Type().Ins() {
		argument := reflect.Zero(parameter)
		if i := slices.IndexFunc(samples, func(v reflect.Value) bool { return v.Type().AssignableTo(parameter) }); i >= 0 {
			argument = samples[i]
		}
		arguments = append(arguments, argument)
	}
	call := method.Call
	if method.Type().IsVariadic() {
		call = method.CallSlice
	}
	err, _ := reflect.TypeAssert[error](call(arguments)[1])
	return err
}

func openEtcdWatch(ctx context.Context, c *etcdpool.EtcdClient) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	first, open := <-c.Watch(ctx, "key", clientv3.WithCreatedNotify())
	if !open {
		return errNoReason
	}
	return first.Err()
}

// adminCalls each get an Admin of their own, or they would wait for their turn and not for the stage.
func adminCalls() (calls []methodCall) {
	add := func(method string, run func(context.Context, *etcdadmin.Admin, *hangRig) error) {
		calls = append(calls, methodCall{"Admin." + method, etcdCalls, func(ctx context.Context, r *hangRig) error { return run(ctx, etcdadmin.New(r.pool), r) }})
	}
	add("Inspect", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error { return errOf(a.Inspect(ctx, r.Key)) })
	add("Remove", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error { return a.Remove(ctx, r.Key, 1) })
	add("MoveLeader", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return a.MoveLeader(ctx, r.Key, r.node.Member.ID())
	})
	add("Promote", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return a.Promote(ctx, r.Key, r.node.Member.ID())
	})
	add("AddLearner", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return errOf(a.AddLearner(ctx, r.Key, r.node.Member.PeerURL()))
	})
	add("RemoveNode", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return a.RemoveNode(ctx, r.Key, "gone")
	})
	add("Restart", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return a.Restart(ctx, r.Key, 1, r.node.Member.Restart)
	})
	add("Verify", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error { return errOf(a.Verify(ctx, r.Key)) })
	add("RecoverSpace", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return errOf(a.RecoverSpace(ctx, r.Key))
	})
	add("Disarm", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return a.Disarm(ctx, r.Key, etcdadmin.Alarm{MemberID: 1, Type: etcdadmin.AlarmNoSpace})
	})
	add("Defragment", func(ctx context.Context, a *etcdadmin.Admin, r *hangRig) error {
		return errOf(a.Defragment(ctx, r.Key))
	})
	return append(calls, methodCall{"Admin.Snapshot", snapshots, func(ctx context.Context, r *hangRig) error {
		return errOf(etcdadmin.New(r.pool).Snapshot(ctx, r.Key, io.Discard))
	}})
}

// lastError drains a channel of responses whose pointers have an Err method.
func lastError(responses reflect.Value) (err error) {
	for response := range responses.Seq() {
		pointer := reflect.New(response.Type())
		pointer.Elem().Set(response)
		err = pointer.Interface().(interface{ Err() error }).Err()
	}
	return err
}
