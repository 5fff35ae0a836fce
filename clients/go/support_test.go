package tenantcache_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"log"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	tenantcache "github.com/tenantcache/tenantcache/clients/go"
	"github.com/tenantcache/tenantcache/clients/go/internal/fleet"
	pb "github.com/tenantcache/tenantcache/clients/go/tenantcachev1"
)

// Most tests share two replicas, and keep apart by tenant. Those that stop a replica have a fleet of their own.
var (
	sharedFleet        *fleet.Fleet
	replicaA, replicaB *fleet.Replica
	allTenants         string
)

var near = tenantcache.WithNearCache(16 << 20)

const staleSpaces = `
[spaces.stale]
outage_stale_for = "10m"
[spaces.stale-too]
outage_stale_for = "10m"
[spaces.briefly-stale]
outage_stale_for = "4s"`

func TestMain(m *testing.M) {
	var err error
	if sharedFleet, err = fleet.New(); err != nil {
		log.Fatal(err)
	}
	defer sharedFleet.Close()
	replicaA, replicaB = must(sharedFleet.Start(staleSpaces)), must(sharedFleet.Start(staleSpaces))
	allTenants = must(sharedFleet.Token("--all-tenants", "--scope", "read,write,purge"))
	m.Run()
}

// must is for set-up, without which no test means anything.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func isChildProcess() bool { return os.Getenv("TC_TEST_CHILD") != "" }

// runInChildProcess runs the current test again in a new process, with more environment variables.
func runInChildProcess(t *testing.T, variables ...string) {
	t.Helper()
	child := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
	child.Env = slices.Concat(os.Environ(), variables, []string{"TC_TEST_CHILD=1"})
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func newTenant() string { return rand.Text() }

// connect grants every tenant and allows for a slow machine, unless the options say otherwise.
func connect(t *testing.T, address string, options ...tenantcache.Option) *tenantcache.Client {
	t.Helper()
	defaults := []tenantcache.Option{tenantcache.WithToken(allTenants), tenantcache.WithTimeout(30 * time.Second)}
	client, err := tenantcache.New(address, append(defaults, options...)...)
	requireNoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// connectPair returns two clients of one new tenant, each on its own replica.
func connectPair(t *testing.T, options ...tenantcache.Option) (a, b *tenantcache.Client) {
	tenant := newTenant()
	return connect(t, replicaA.URL(), options...).ForTenant(tenant), connect(t, replicaB.URL(), options...).ForTenant(tenant)
}

// connectThroughProxy is like connectPair, with the first client behind a proxy.
func connectThroughProxy(t *testing.T, options ...tenantcache.Option) (a *tenantcache.Client, proxy *fleet.Proxy, b *tenantcache.Client) {
	tenant := newTenant()
	proxy = newProxy(t, replicaA.Listen)
	return connect(t, proxy.URL(), options...).ForTenant(tenant), proxy, connect(t, replicaB.URL()).ForTenant(tenant)
}

func newProxy(t *testing.T, targets ...string) *fleet.Proxy {
	proxy := must(fleet.NewProxy(targets...))
	t.Cleanup(proxy.Close)
	return proxy
}

func newFleet(t *testing.T) *fleet.Fleet {
	own := must(fleet.New())
	t.Cleanup(own.Close)
	return own
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requireErrorIs(t *testing.T, err, kind error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got error %v, expected %v", err, kind)
	}
}

func requireErrorContains(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, expected one with %q", err, text)
	}
}

func requireEqual[T any](t *testing.T, got, expected T) {
	t.Helper()
	if !reflect.DeepEqual(got, expected) {
		t.Fatalf("got %.200s, expected %.200s", fmt.Sprint(got), fmt.Sprint(expected))
	}
}

// An outcome lets a test check a call in one line: result(call()).requireEqual(t, expected).
type outcome[T any] struct {
	value T
	err   error
}

func result[T any](value T, err error) outcome[T] { return outcome[T]{value, err} }

func (o outcome[T]) get(t *testing.T) T {
	t.Helper()
	requireNoError(t, o.err)
	return o.value
}

func (o outcome[T]) requireEqual(t *testing.T, expected T) {
	t.Helper()
	requireEqual(t, o.get(t), expected)
}

const miss = "<miss>"

func get(ctx context.Context, cache *tenantcache.Client, key string) outcome[string] {
	value, found, err := cache.Get(ctx, key)
	if !found {
		value = miss
	}
	return outcome[string]{value, err}
}

func requireValue(t *testing.T, cache *tenantcache.Client, key, expected string) {
	t.Helper()
	get(t.Context(), cache, key).requireEqual(t, expected)
}

func waitUntil(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for startedAt := time.Now(); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Since(startedAt) > 30*time.Second {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func collectSorted(t *testing.T, items iter.Seq2[string, error]) (all []string) {
	t.Helper()
	for item, err := range items {
		requireNoError(t, err)
		all = append(all, item)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func purge(ctx context.Context, cache *tenantcache.Client, options ...tenantcache.PurgeOption) (last outcome[*tenantcache.PurgeProgress]) {
	for last.value, last.err = range cache.Purge(ctx, options...) {
	}
	return last
}

// runInParallel runs workers concurrently, and fails the test if one fails.
func runInParallel(t *testing.T, workers int, work func(worker int) error) {
	t.Helper()
	failures := make([]error, workers)
	var group sync.WaitGroup
	for worker := range workers {
		group.Go(func() { failures[worker] = work(worker) })
	}
	group.Wait()
	requireNoError(t, errors.Join(failures...))
}

func runInBackground[T any](call func() (T, error)) <-chan outcome[T] {
	done := make(chan outcome[T], 1)
	go func() { done <- result(call()) }()
	return done
}

func buildNumberedValues(prefix string, count int) map[string]string {
	values := map[string]string{}
	for i := range count {
		values[fmt.Sprint(prefix, i)] = fmt.Sprint("value ", i)
	}
	return values
}

// A frameRecorder counts the frames that a client really sends, and the pushed values that it receives.
type frameRecorder struct {
	frames, reads, leaseRequests, renewals, releases atomic.Int64
	unbinds, closedStreams, pushedValues             atomic.Int64
	traceparent                                      atomic.Value
	// While set, Remove calls are left out of the frames, so they are never confirmed.
	dropRemovals atomic.Bool
	// While set, drops_applied is left out of the frames, as if the process were too slow to send it.
	omitDropsApplied atomic.Bool
	lastIncrement    atomic.Pointer[pb.IncrementRequest]
}

func (w *frameRecorder) option() tenantcache.Option {
	return tenantcache.WithDialOptions(grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc,
		conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, options...)
		if err != nil || !desc.ClientStreams {
			return stream, err
		}
		return recordedStream{stream, w}, nil
	}))
}

type recordedStream struct {
	grpc.ClientStream
	recorder *frameRecorder
}

func (s recordedStream) SendMsg(message any) error {
	var frame pb.StreamRequest
	if err := proto.Unmarshal(must(proto.Marshal(message.(proto.Message))), &frame); err != nil {
		return err
	}
	s.recorder.frames.Add(1)
	s.recorder.unbinds.Add(int64(len(frame.Unbinds)))
	if frame.ReleaseLease {
		s.recorder.closedStreams.Add(1)
	}
	s.recorder.reads.Add(int64(len(frame.GetGets().GetIds())))
	for _, call := range frame.Calls {
		s.recorder.traceparent.Store(call.Traceparent)
		switch call.Request.(type) {
		case *pb.Call_GetOrLease:
			s.recorder.leaseRequests.Add(1)
		case *pb.Call_Increment:
			s.recorder.lastIncrement.Store(call.GetIncrement())
		case *pb.Call_RenewLease:
			s.recorder.renewals.Add(1)
		case *pb.Call_ReleaseLease:
			s.recorder.releases.Add(1)
		}
	}
	if s.recorder.dropRemovals.Load() {
		frame.Calls = slices.DeleteFunc(frame.Calls, func(call *pb.Call) bool { return call.GetRemove() != nil })
		message = &frame
	}
	if s.recorder.omitDropsApplied.Load() {
		frame.DropsApplied, message = 0, &frame
	}
	return s.ClientStream.SendMsg(message)
}

func (s recordedStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return err
	}
	for _, drop := range message.(*pb.StreamResponse).Drops {
		if drop.NearMs != 0 {
			s.recorder.pushedValues.Add(1)
		}
	}
	return nil
}

// warmNearCache reads a key until the near cache answers.
func (w *frameRecorder) warmNearCache(t *testing.T, cache *tenantcache.Client, key, expected string) {
	t.Helper()
	waitUntil(t, "the near cache has "+key, func() bool {
		before := w.reads.Load()
		requireValue(t, cache, key, expected)
		return w.reads.Load() == before
	})
}
