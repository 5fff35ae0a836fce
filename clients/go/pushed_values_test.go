package tenantcache_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	tenantcache "github.com/tenantcache/tenantcache/clients/go"
)

// A pushFixture is a reader with a near cache, and a writer on the same replica, which can therefore push.
type pushFixture struct {
	*staleFixture
	writer *tenantcache.Client
}

func newPushFixture(t *testing.T, space string) pushFixture {
	f, tenant := &staleFixture{proxy: newProxy(t, replicaA.Listen)}, newTenant()
	f.cache = connect(t, f.proxy.URL(), near, f.recorder.option()).ForTenant(tenant).ForSpace(space)
	return pushFixture{f, connect(t, replicaA.URL()).ForTenant(tenant).ForSpace(space)}
}

// writeUntilPushed sets the key "k" until the reader gets the value with no call. A replica omits some values at
// random. Each attempt first writes another value, so a reader that ignored a drop would fail.
func (f pushFixture) writeUntilPushed(t *testing.T, value string, options ...tenantcache.EntryOption) {
	t.Helper()
	waitUntil(t, "a value is pushed", func() bool {
		requireNoError(t, f.writer.Set(t.Context(), "k", "previous"))
		requireValue(t, f.cache, "k", "previous")
		requireNoError(t, f.writer.Set(t.Context(), "k", value, options...))
		readCount := f.recorder.reads.Load()
		got := get(t.Context(), f.cache, "k").get(t)
		// On a slow machine, a short lifetime may already have ended.
		if got != miss {
			requireEqual(t, got, value)
		}
		return f.recorder.reads.Load() == readCount
	})
}

func TestFreshness_APushedValueIsTheLatestAndNeedsNoCall(t *testing.T) {
	t.Parallel()
	f := newPushFixture(t, "")
	for index := range 30 {
		f.writeUntilPushed(t, fmt.Sprint("value ", index))
	}
	f.writeUntilPushed(t, "")
}

func TestFreshness_EveryInvalidationDropsAPushedValue(t *testing.T) {
	t.Parallel()
	f := newPushFixture(t, "")
	for name, invalidate := range invalidations(t) {
		t.Run(name, func(t *testing.T) {
			f.writeUntilPushed(t, "value", tenantcache.Tags("red"))
			requireNoError(t, invalidate(f.writer))
			requireValue(t, f.cache, "k", miss)
		})
	}
}

func TestExpiry_APushedValueIsNotServedPastItsLifetime(t *testing.T) {
	t.Parallel()
	f := newPushFixture(t, "")
	const lifetime = 500 * time.Millisecond
	f.writeUntilPushed(t, "value", tenantcache.TTL(lifetime))
	// The reads keep the lease. The few milliseconds are for Redis's rounding.
	for stored := time.Now(); time.Since(stored) < lifetime+5*time.Millisecond; time.Sleep(time.Millisecond) {
		requireNoError(t, get(t.Context(), f.cache, "k").err)
	}
	requireValue(t, f.cache, "k", miss)
}

func TestAPushedValueIsServedAsStaleInAnOutage(t *testing.T) {
	t.Parallel()
	f := newPushFixture(t, "stale")
	f.writeUntilPushed(t, "old")
	f.startOutage(t)
	requireStale(t, f.cache, "k", true)
}

// The pushed value may predate the write, and would be served as a stale entry in an outage.
func TestNoRevival_APushDoesNotRestoreAKeyWhoseWriteHasNoReply(t *testing.T) {
	t.Parallel()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	// Set deletes the entry. Purge leaves it in the near cache, and increments the binding's epoch.
	for name, write := range map[string]func(*tenantcache.Client) error{
		"Set":   func(cache *tenantcache.Client) error { return cache.Set(cancelled, "k", "written") },
		"Purge": func(cache *tenantcache.Client) error { return purge(cancelled, cache).err },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newPushFixture(t, "stale")
			waitUntil(t, "a value is pushed after the cancelled write", func() bool {
				f.writeUntilPushed(t, "value")
				requireErrorIs(t, write(f.cache), context.Canceled)
				pushCount := f.recorder.pushedValues.Load()
				// The replica answers the writer after the reader has applied the drop.
				requireNoError(t, f.writer.Set(t.Context(), "k", "old"))
				return f.recorder.pushedValues.Load() > pushCount
			})
			f.startOutage(t)
			requireStale(t, f.cache, "k", false)
		})
	}
}

func TestAQueuedRemovalHidesAPushedValue(t *testing.T) {
	t.Parallel()
	f := newPushFixture(t, "")
	f.writeUntilPushed(t, "old")
	f.recorder.dropRemovals.Store(true)
	defer f.recorder.dropRemovals.Store(false)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	requireErrorIs(t, f.cache.Remove(cancelled, "k"), tenantcache.ErrOutcomeUnknown)

	requireNoError(t, f.writer.Set(t.Context(), "k", "new"))
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	requireErrorIs(t, get(ctx, f.cache, "k").err, context.DeadlineExceeded)
}
