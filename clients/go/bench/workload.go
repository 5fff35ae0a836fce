package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	valueBytes = 256
	skew       = 0.99
	callers    = 64
	// One call in this many is a write.
	writeEvery = 20
	drawCount  = 1 << 20
	// A caller takes this many draws from each random offset, so that its keys do not correlate with an earlier round's.
	consecutiveDraws = 256
	// Up to this count, all keys have the same length.
	maxKeyCount = 1_000_000
	// The length of the unmeasured mix that precedes the fleet's steady state.
	adaptationTime = 500 * time.Millisecond
)

// A cacheKey is a tenant's key. A peer keeps tenants apart by the prefix, and tenantcache by the tenant's view.
type cacheKey struct {
	tenant   int32
	prefixed string
}

func (k cacheKey) trimPrefix() string { return k.prefixed[len("t:000:"):] }

// A workload is the same for every contender: the keys, and a seeded sequence of draws among them.
// Tenants are equally popular and have the same key names, and a tenant's keys follow Zipf.
type workload struct {
	keys  []cacheKey
	draws []keyDraw
	// The drawn keys end to end. Like a key that a request has just built, each is a new string in the CPU's cache.
	drawn string
	// The number of mixes so far, which seeds the next.
	mixCount uint64
}

type keyDraw struct{ keyIndex, tenant int32 }

func newWorkload(tenantCount int) *workload {
	w := &workload{draws: make([]keyDraw, drawCount)}
	cumulative, total := make([]float64, *keyCount/tenantCount), 0.0
	for rank := range cumulative {
		for tenant := range int32(tenantCount) {
			w.keys = append(w.keys, cacheKey{tenant, fmt.Sprintf("t:%03d:product:%06d", tenant, rank)})
		}
		total += math.Pow(float64(rank+1), -skew)
		cumulative[rank] = total
	}
	random := rand.New(rand.NewPCG(1, 2))
	var drawn strings.Builder
	for i := range w.draws {
		rank, _ := slices.BinarySearch(cumulative, random.Float64()*total)
		keyIndex := rank*tenantCount + random.IntN(tenantCount)
		w.draws[i] = keyDraw{int32(keyIndex), w.keys[keyIndex].tenant}
		drawn.WriteString(w.keys[keyIndex].prefixed)
	}
	w.drawn = drawn.String()
	return w
}

func (w *workload) draw(n int) (keyIndex int32, key cacheKey) {
	n %= drawCount
	size := len(w.keys[0].prefixed)
	return w.draws[n].keyIndex, cacheKey{w.draws[n].tenant, w.drawn[n*size:][:size]}
}

func eachCaller(run func(caller int) error) error {
	failures := make([]error, callers)
	var group sync.WaitGroup
	for caller := range callers {
		group.Go(func() { failures[caller] = run(caller) })
	}
	group.Wait()
	return errors.Join(failures...)
}

func (w *workload) eachKey(visit func(key cacheKey) error) error {
	return eachCaller(func(caller int) (err error) {
		for i := caller; i < len(w.keys) && err == nil; i += callers {
			err = visit(w.keys[i])
		}
		return err
	})
}

func (w *workload) store(app instance) error {
	value := string(make([]byte, valueBytes))
	return w.eachKey(func(key cacheKey) error { return app.set(context.Background(), key, value) })
}

func (w *workload) warm(apps []instance) error {
	defer runtime.GC()
	for _, app := range apps {
		err := w.eachKey(func(key cacheKey) error {
			_, err := app.get(context.Background(), key)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// overwriteShare puts warm caches in the steady state, which a short run would not reach. In that state, the latest
// event that concerns an instance's copy of a key is a write, by any instance, for this share of the keys.
func (w *workload) overwriteShare(apps []instance) error {
	const writeShare = 1.0 / writeEvery
	share := writeShare / (writeShare + (1-writeShare)/float64(len(apps)))
	random := rand.New(rand.NewPCG(4, 5))
	subset := &workload{keys: slices.DeleteFunc(slices.Clone(w.keys), func(cacheKey) bool { return random.Float64() >= share })}
	return subset.store(apps[0])
}

// hits has one caller read from a warm local cache.
func (w *workload) hits(app instance, length time.Duration) (perSecond, bytesEach float64, err error) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	ctx, began, calls := context.Background(), time.Now(), 0
	for ; calls%1024 != 0 || time.Since(began) < length; calls++ {
		_, key := w.draw(calls)
		if _, err := app.get(ctx, key); err != nil {
			return 0, 0, err
		}
	}
	perSecond = float64(calls) / time.Since(began).Seconds()
	runtime.ReadMemStats(&after)
	return perSecond, float64(after.TotalAlloc-before.TotalAlloc) / float64(calls), nil
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

type mixResult struct{ PerSecond, CPUMicros, StalePercent float64 }

// mix spreads the callers over the instances. It judges each read only if there is a history.
func (w *workload) mix(length time.Duration, history *history, apps ...instance) (mixResult, error) {
	// Each mix has its own sequence. Repeating one would leave the steady state: a key that it reads but never
	// writes would miss only in the first round.
	w.mixCount++
	var calls, reads, stale atomic.Int64
	began, cpuBefore := time.Now(), cpuTime()
	err := eachCaller(func(caller int) error {
		ctx, app, value := context.Background(), apps[caller%len(apps)], make([]byte, valueBytes)
		random := rand.New(rand.NewPCG(w.mixCount, uint64(caller)))
		var myCalls, myReads, myStale int64
		for at := 0; ; at++ {
			if myCalls%consecutiveDraws == 0 {
				at = random.IntN(drawCount)
			}
			keyIndex, key := w.draw(at)
			myCalls++
			if random.IntN(writeEvery) != 0 {
				floor := history.floor(keyIndex)
				got, err := app.get(ctx, key)
				if err != nil || len(got) != valueBytes {
					return fmt.Errorf("reading %s gave %d bytes, %w", key.prefixed, len(got), err)
				}
				if myReads++; history.isStale(got, floor) {
					myStale++
				}
				continue
			}
			write := history.beginWrite(value)
			if err := app.set(ctx, key, string(value)); err != nil {
				return err
			}
			history.endWrite(keyIndex, write)
			if time.Since(began) >= length {
				break
			}
		}
		calls.Add(myCalls)
		reads.Add(myReads)
		stale.Add(myStale)
		return nil
	})
	return mixResult{
		PerSecond:    float64(calls.Load()) / time.Since(began).Seconds(),
		CPUMicros:    float64((cpuTime() - cpuBefore).Microseconds()) / float64(calls.Load()),
		StalePercent: 100 * float64(stale.Load()) / float64(reads.Load()),
	}, err
}

// A history finds stale reads. A read is stale if its value's write had finished before another write began,
// and that one was acknowledged before the read began. Writes that overlap may apply in either order.
type history struct {
	// Tells this run's values from older ones.
	run uint32
	// Writes are numbered as they begin.
	latest atomic.Uint32
	// For each write, the latest one that had begun when it finished.
	finished []atomic.Uint32
	// For each key, its highest acknowledged write.
	acknowledged []atomic.Uint32
}

func newHistory(length time.Duration, keyCount int) *history {
	const mostWritesPerSecond = 1e6
	return &history{
		run:          rand.Uint32() | 1,
		finished:     make([]atomic.Uint32, int((length.Seconds()+1)*mostWritesPerSecond)),
		acknowledged: make([]atomic.Uint32, keyCount),
	}
}

func (h *history) beginWrite(value []byte) uint32 {
	if h == nil {
		return 0
	}
	write := h.latest.Add(1)
	binary.LittleEndian.PutUint32(value, h.run)
	binary.LittleEndian.PutUint32(value[4:], write)
	return write
}

func (h *history) endWrite(key int32, write uint32) {
	if h == nil {
		return
	}
	h.finished[write].Store(h.latest.Load())
	for known := h.floor(key); known < write && !h.acknowledged[key].CompareAndSwap(known, write); {
		known = h.floor(key)
	}
}

func (h *history) floor(key int32) uint32 {
	if h == nil {
		return 0
	}
	return h.acknowledged[key].Load()
}

func (h *history) isStale(value string, floor uint32) bool {
	if floor == 0 {
		return false
	}
	if binary.LittleEndian.Uint32([]byte(value[:4])) != h.run {
		return true
	}
	finished := h.finished[binary.LittleEndian.Uint32([]byte(value[4:8]))].Load()
	return finished != 0 && finished < floor
}
