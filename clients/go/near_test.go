package tenantcache_test

import (
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	tenantcache "github.com/tenantcache/tenantcache/clients/go"
)

// invalidations are the ways to remove the key "k", which has the tag "red".
func invalidations(t *testing.T) map[string]func(*tenantcache.Client) error {
	ctx := t.Context()
	return map[string]func(*tenantcache.Client) error{
		"remove": func(c *tenantcache.Client) error { return c.Remove(ctx, "k") },
		"tag":    func(c *tenantcache.Client) error { return c.InvalidateTag(ctx, "red") },
		"space":  func(c *tenantcache.Client) error { return c.InvalidateTag(ctx, "*") },
		"tenant": func(c *tenantcache.Client) error { return c.InvalidateTenant(ctx) },
		"purge":  func(c *tenantcache.Client) error { return purge(ctx, c).err },
	}
}

func TestFreshness_EveryWriteReachesEveryNearCache(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	a, b := connectPair(t, near, recorder.option())
	for name, invalidate := range invalidations(t) {
		t.Run(name, func(t *testing.T) {
			for _, value := range []string{"old", "new"} {
				requireNoError(t, a.Set(t.Context(), "k", value, tenantcache.Tags("red")))
				recorder.warmNearCache(t, a, "k", value)
				recorder.warmNearCache(t, b, "k", value)
			}
			requireNoError(t, invalidate(a))
			requireValue(t, a, "k", miss)
			requireValue(t, b, "k", miss)
		})
	}
}

func TestFreshness_NoStaleReadWhileWritersRace(t *testing.T) {
	t.Parallel()
	a, b := connectPair(t, near)
	caches := []*tenantcache.Client{a, b}
	const keys, writes = 4, 150
	var acknowledged [keys]atomic.Int64
	runInParallel(t, 3*keys, func(worker int) error {
		key, name := worker%keys, fmt.Sprint(worker%keys)
		for n := int64(1); worker < keys && n <= writes; n++ {
			if err := caches[n%2].Set(t.Context(), name, fmt.Sprint(n)); err != nil {
				acknowledged[key].Store(writes)
				return err
			}
			acknowledged[key].Store(n)
		}
		for floor := int64(0); floor < writes; time.Sleep(100 * time.Microsecond) {
			floor = acknowledged[key].Load()
			got := get(t.Context(), caches[worker/keys%2], name)
			if n, _ := strconv.ParseInt(got.value, 10, 64); got.err != nil || n < floor {
				return fmt.Errorf("read %q, %v after write %d was acknowledged", got.value, got.err, floor)
			}
		}
		return nil
	})
}

func TestFreshness_AClientThatReceivesNoFramesStopsServingAndRecovers(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	reader, proxy, writer := connectThroughProxy(t, near, recorder.option())
	requireNoError(t, writer.Set(t.Context(), "k", "old"))
	recorder.warmNearCache(t, reader, "k", "old")

	proxy.DropReplies()
	requireNoError(t, writer.Set(t.Context(), "k", "new"))
	requireValue(t, reader, "k", "new")
	recorder.warmNearCache(t, reader, "k", "new")
}

func TestFreshness_ANearCacheEndsWithItsStream(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	reader, proxy, writer := connectThroughProxy(t, near, recorder.option())
	requireNoError(t, writer.SetMany(t.Context(), map[string]string{"k": "old", "other": "value"}))
	recorder.warmNearCache(t, reader, "k", "old")

	proxy.Cut()
	requireNoError(t, writer.Set(t.Context(), "k", "new"))
	recorder.warmNearCache(t, reader, "other", "value")
	requireValue(t, reader, "k", "new")
}

func TestExpiry_TheNearCacheServesNothingPastItsLifetime(t *testing.T) {
	t.Parallel()
	cache, _ := connectPair(t, near)
	const lifetime = 500 * time.Millisecond
	requireNoError(t, cache.Set(t.Context(), "k", "value", tenantcache.TTL(lifetime)))
	// The few milliseconds are for Redis's rounding.
	for stored := time.Now(); time.Since(stored) < lifetime+5*time.Millisecond; time.Sleep(time.Millisecond) {
		requireNoError(t, get(t.Context(), cache, "k").err)
	}
	requireValue(t, cache, "k", miss)
}

func TestExpiry_NearHitsKeepASlidingEntryAliveUpToItsLimit(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	a, b := connectPair(t, near, recorder.option())
	const window, limit = 2 * time.Second, 5 * time.Second
	startedAt := time.Now()
	requireNoError(t, a.Set(t.Context(), "k", "value", tenantcache.Sliding(window), tenantcache.TTL(limit)))
	stored, reads := time.Now(), int64(0)
	for ; time.Since(startedAt) < window*3/2; time.Sleep(5 * time.Millisecond) {
		requireValue(t, a, "k", "value")
		reads++
	}
	if sent := recorder.reads.Load(); sent >= reads {
		t.Fatalf("all %d reads went to the service", sent)
	}
	requireValue(t, b, "k", "value")

	for ; time.Since(stored) < limit+5*time.Millisecond; time.Sleep(5 * time.Millisecond) {
		requireNoError(t, get(t.Context(), a, "k").err)
	}
	requireValue(t, a, "k", miss)
	requireValue(t, b, "k", miss)
}

func TestNearCacheKeepsOwnWritesAndStaysWithinItsSize(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	const size = 256 << 10
	cache, _ := connectPair(t, tenantcache.WithNearCache(size), recorder.option())
	waitUntil(t, "an own write is read back with no call", func() bool {
		requireNoError(t, cache.Set(t.Context(), "k", "value"))
		before := recorder.reads.Load()
		requireValue(t, cache, "k", "value")
		return recorder.reads.Load() == before
	})

	values := buildNumberedValues("key", 500)
	for key := range values {
		values[key] = strings.Repeat("x", 4096)
	}
	requireNoError(t, cache.SetMany(t.Context(), values))
	if held := cache.NearCacheBytes(); held < size/2 || held > size {
		t.Fatalf("the near cache holds %d bytes", held)
	}
}

func TestIsolation_AHashCollisionInTheNearCacheIsAMiss(t *testing.T) {
	t.Parallel()
	var recorder frameRecorder
	cache, _ := connectPair(t, near, recorder.option())
	requireNoError(t, cache.Set(t.Context(), "k", "value"))
	for otherKey, other := range map[string]*tenantcache.Client{"other": cache, "k": cache.ForTenant(newTenant())} {
		requireNoError(t, other.Set(t.Context(), otherKey, "other value"))
		recorder.warmNearCache(t, other, otherKey, "other value")
		recorder.warmNearCache(t, cache, "k", "value")
		cache.ForceHashCollision("k", other, otherKey)
		requireValue(t, other, otherKey, "other value")
	}
}

// It is not parallel, because allocations are counted for the whole process.
func TestNearHitDoesNotAllocate(t *testing.T) {
	ctx := t.Context()
	cache, _ := connectPair(t, near)
	requireNoError(t, cache.Set(ctx, "k", "value"))
	waitUntil(t, "a run of hits allocates nothing", func() bool {
		return testing.AllocsPerRun(1000, func() {
			if value, _, _ := cache.Get(ctx, "k"); value != "value" {
				t.Fatalf("got %q", value)
			}
		}) == 0
	})
}

func BenchmarkNearHit(b *testing.B) {
	client := must(tenantcache.New(replicaA.URL(), near, tenantcache.WithToken(allTenants)))
	defer client.Close()
	ctx, tenant := b.Context(), newTenant()
	cache := client.ForTenant(tenant)
	if err := cache.Set(ctx, "k", "value", tenantcache.TTL(time.Hour)); err != nil {
		b.Fatal(err)
	}
	b.Run("serial", func(b *testing.B) {
		for b.Loop() {
			_, _, _ = cache.Get(ctx, "k")
		}
	})
	b.Run("parallel", func(b *testing.B) {
		b.RunParallel(func(iterations *testing.PB) {
			for iterations.Next() {
				_, _, _ = cache.Get(ctx, "k")
			}
		})
	})
	b.Run("per_request_view", func(b *testing.B) {
		for b.Loop() {
			_, _, _ = client.ForTenant(tenant).Get(ctx, "k")
		}
	})
}
