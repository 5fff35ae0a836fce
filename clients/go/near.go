package tenantcache

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"
)

const (
	// What an entry costs beyond its key and value.
	nearEntryOverhead = 192
	// A sweep visits every entry, so the bindings that close within this time share one.
	sweepDelay = 250 * time.Millisecond
)

// A nearCache holds the values of all of a client's sessions, under one size budget. Only a session's receiver
// stores the entries of its bindings. A nil one is turned off.
type nearCache struct {
	// By hashKey, which otter looks up faster than a struct. Entries whose hashes collide replace each other.
	entries *otter.Cache[uint64, *nearEntry]
	seed    maphash.Seed
	// The bindings that may have entries, by id, for the sweep.
	bindings         sync.Map
	isSweepScheduled atomic.Bool
	stale            staleIndex
}

func newNearCache(maxBytes int64) *nearCache {
	if maxBytes == 0 {
		return nil
	}
	entries := otter.Must(&otter.Options[uint64, *nearEntry]{
		MaximumWeight: uint64(maxBytes),
		Weigher: func(_ uint64, entry *nearEntry) uint32 {
			return nearEntryOverhead + entry.keyLength + entry.valueLength
		},
	})
	return &nearCache{
		entries: entries,
		seed:    maphash.MakeSeed(),
		stale:   staleIndex{windows: map[string]map[*binding]*staleWindow{}},
	}
}

// registerBinding must precede the binding's first entry.
func (n *nearCache) registerBinding(bound *binding) {
	if n != nil {
		n.bindings.Store(bound.id, bound)
	}
}

func (n *nearCache) hashKey(bound *binding, key string) uint64 {
	return maphash.String(n.seed, key) + bound.id
}

// findEntry returns the binding's entry for the key, which may have expired, or nil.
func (n *nearCache) findEntry(bound *binding, key string) *nearEntry {
	entry, found := n.entries.GetIfPresent(n.hashKey(bound, key))
	if !found || !entry.hasIdentity(bound.id, bound.epoch.Load(), key) {
		return nil
	}
	return entry
}

// getNearValue reads from the near cache, if there is one and it may be used.
func (c *Client) getNearValue(ctx context.Context, key string) (value string, found bool) {
	if c.settings.nearCacheBytes == 0 || ctx.Err() != nil {
		return "", false
	}
	if value, found = c.findFreshValue(key); found {
		c.telemetry.unflushedHits.increment()
	} else {
		c.telemetry.unflushedMisses.increment()
	}
	return value, found
}

func (c *Client) findFreshValue(key string) (string, bool) {
	if c.removals.covers(c.scope, key) {
		return "", false
	}
	bound := c.findBinding()
	if bound == nil {
		return "", false
	}
	s, at := bound.session, now()
	// The lease comes first. Read after the entry, it could be a new one that followed the entry's drop.
	leaseEnd := s.leaseEnd.Load()
	if !s.hasNearRead.Load() {
		s.hasNearRead.Store(true)
		if leaseEnd == nil || !at.add(tick).before(*leaseEnd) {
			s.mu.Lock()
			s.requestLease()
			s.mu.Unlock()
		}
	}
	if leaseEnd == nil || !at.before(*leaseEnd) || !bound.isCredentialCurrent(at.uptime) {
		return "", false
	}
	entry := s.near.findEntry(bound, key)
	if entry == nil || !at.before(entry.expires) {
		return "", false
	}
	return entry.getValue(), true
}

// storeValue stores a copy of the value, which expires millis after since, and returns that copy. It needs canStore.
func (n *nearCache) storeValue(bound *binding, key, value string, since instant, millis uint32) string {
	entry := newNearEntry(bound, key, value, since, millis)
	n.entries.Set(n.hashKey(bound, key), entry)
	return entry.getValue()
}

// replaceValue is like storeValue, but only drops the key if it has no entry. It is for pushed values: the client may
// have dropped the entry for a write of its own, which the value may predate.
func (n *nearCache) replaceValue(bound *binding, key, value string, since instant, millis uint32) {
	entry := newNearEntry(bound, key, value, since, millis)
	// Callers run dropKey concurrently. So the check and the write are atomic, and the epoch is read only once.
	n.entries.ComputeIfPresent(n.hashKey(bound, key), func(previous *nearEntry) (*nearEntry, otter.ComputeOp) {
		if !previous.hasIdentity(bound.id, entry.epoch, key) {
			return nil, otter.InvalidateOp
		}
		return entry, otter.WriteOp
	})
}

// canStore reports whether a value with this near_ms may be stored for the binding.
func (n *nearCache) canStore(bound *binding, millis uint32) bool {
	return n != nil && millis != 0 && bound.isOpen()
}

// dropKey forgets one key, or with an empty key all of the binding's.
func (n *nearCache) dropKey(bound *binding, key string) {
	if key == "" {
		bound.epoch.Add(1)
	} else if n != nil {
		n.entries.Invalidate(n.hashKey(bound, key))
	}
}

// scheduleSweep deletes the entries of closed bindings, unless they are kept as stale entries. Eviction alone
// would keep those that were read often, at the expense of live ones.
func (n *nearCache) scheduleSweep() {
	if n == nil || n.isSweepScheduled.Swap(true) {
		return
	}
	time.AfterFunc(sweepDelay, func() {
		n.isSweepScheduled.Store(false)
		for id, value := range n.bindings.Range {
			if bound := value.(*binding); !bound.isOpen() && !bound.keepsStaleEntries.Load() {
				n.bindings.Delete(id)
			}
		}
		for hash, entry := range n.entries.All() {
			if _, isKept := n.bindings.Load(entry.bindingID); !isKept {
				n.entries.Invalidate(hash)
			}
		}
	})
}
