package tenantcache

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A staleIndex lists the bindings of spaces with outage_stale_for. When such a binding's stream ends, its entries
// stay in the near cache as stale entries, for reads that no replica answers. The index has a binding from its
// Bound onwards, because a write that fails just before the stream ends must drop the entry too.
//
// Its lock is taken after a session's.
type staleIndex struct {
	mu sync.RWMutex
	// By the tenant that the binding's scope names, which may be empty.
	windows map[string]map[*binding]*staleWindow
	// The number of bindings. While it is zero, calls skip the lock.
	size atomic.Int64
}

// A staleWindow says how long a binding's entries may be served as stale.
type staleWindow struct {
	// The space's outage_stale_for.
	staleFor time.Duration
	// Both are set when the stream ends. The timer removes the binding from the index.
	end   instant
	timer *time.Timer
}

func (w *staleWindow) hasStarted() bool { return w.timer != nil }

func (n *nearCache) isStaleIndexEmpty() bool { return n == nil || n.stale.size.Load() == 0 }

// setStaleFor applies the outage_stale_for of an open binding. Zero removes the binding from the index.
func (n *nearCache) setStaleFor(bound *binding, staleFor time.Duration) {
	if n == nil || staleFor <= 0 && !bound.keepsStaleEntries.Load() {
		return
	}
	n.stale.mu.Lock()
	defer n.stale.mu.Unlock()
	n.removeStaleWindow(bound)
	if tenant := bound.scope.tenant; staleFor > 0 {
		if n.stale.windows[tenant] == nil {
			n.stale.windows[tenant] = map[*binding]*staleWindow{}
		}
		n.stale.windows[tenant][bound] = &staleWindow{staleFor: min(staleFor, never/4)}
		n.stale.size.Add(1)
		bound.keepsStaleEntries.Store(true)
	}
}

// removeStaleWindow needs the index's lock.
func (n *nearCache) removeStaleWindow(bound *binding) {
	windows := n.stale.windows[bound.scope.tenant]
	window := windows[bound]
	if window == nil {
		return
	}
	if delete(windows, bound); len(windows) == 0 {
		delete(n.stale.windows, bound.scope.tenant)
	}
	n.stale.size.Add(-1)
	bound.keepsStaleEntries.Store(false)
	if window.hasStarted() {
		window.timer.Stop()
		n.scheduleSweep()
	}
}

// startStaleWindows makes the entries of a session's bindings stale. It needs the session's lock.
func (s *session) startStaleWindows() {
	n := s.near
	if n.isStaleIndexEmpty() {
		return
	}
	s.bindingsMu.RLock()
	defer s.bindingsMu.RUnlock()
	n.stale.mu.Lock()
	defer n.stale.mu.Unlock()
	at := now()
	// Retiring the session ends a lease that is still running.
	timeSinceLease := max(-at.until(s.lastGrantedLeaseEnd), 0)
	for _, bound := range s.bindings {
		if window := n.stale.windows[bound.scope.tenant][bound]; window != nil {
			// No cache level serves a credential after it has expired.
			remaining := min(window.staleFor-timeSinceLease, bound.expires-at.uptime)
			window.end = at.add(remaining)
			window.timer = time.AfterFunc(remaining, func() { n.setStaleFor(bound, 0) })
		}
	}
}

// findStaleValue returns the stale entry of a key, if it has one that may be served now.
func (c *Client) findStaleValue(key string) (string, bool) {
	n := c.router.near
	if n.isStaleIndexEmpty() || c.removals.covers(c.scope, key) {
		return "", false
	}
	n.stale.mu.RLock()
	defer n.stale.mu.RUnlock()
	for bound, window := range n.stale.windows[c.scope.tenant] {
		if !window.hasStarted() || bound.scope.normalize() != c.scope.normalize() {
			continue
		}
		entry := n.findEntry(bound, key)
		if entry == nil {
			continue
		}
		if at := now(); at.before(window.end) && at.before(entry.expires.add(window.staleFor)) {
			return entry.getValue(), true
		}
	}
	return "", false
}

// hasStaleValues reports whether stale entries could answer all of the calls.
func (c *Client) hasStaleValues(calls []*call) bool {
	for _, call := range calls {
		if !call.acceptsStale {
			return false
		}
		if _, found := c.findStaleValue(call.key); !found {
			return false
		}
	}
	return true
}

// applyStaleRules runs after the last attempt of some calls. bound is that attempt's binding, or nil if it had none.
// It drops the stale entries that the calls have outdated, and serves the reads that no replica answered.
func (c *Client) applyStaleRules(bound *binding, calls []*call) {
	if c.router.near.isStaleIndexEmpty() {
		return
	}
	var wasRefused bool
	var answeredOn *session
	var outage error
	for _, call := range calls {
		if call.err == nil || call.reply != nil {
			answeredOn = call.binding.session
		}
		wasRefused = wasRefused || isAccessDenied(call.err)
		if !call.read {
			c.dropWrittenEntries(call)
		} else if call.acceptsStale && call.isUnanswered(bound) {
			if value, found := c.findStaleValue(call.key); found {
				outage = call.err
				call.value, call.found, call.isStale, call.err = value, true, true, nil
			}
		}
	}
	switch {
	case wasRefused:
		c.router.near.dropStaleEntries(c.scope.tenant, nil)
	case answeredOn != nil:
		// A stream that answers its last calls while it drains has not ended yet.
		c.router.near.dropStaleEntries(c.resolveTenant(), answeredOn)
	}
	if outage != nil {
		c.settings.onFault(fmt.Errorf("serving a stale value from the near cache: %w", outage))
	}
}

// isUnanswered reports whether the call failed because no replica answered. bound is nil if none could be reached.
func (c *call) isUnanswered(bound *binding) bool {
	return errors.Is(c.err, ErrUnavailable) && (bound == nil || c.isRetryable || c.err == errTimeout)
}

// dropWrittenEntries drops what a write may cover from the bindings in the index, whatever the write's outcome.
func (c *Client) dropWrittenEntries(write *call) {
	n := c.router.near
	// A view with an empty tenant id sends nothing, and must not count as one for any tenant.
	if n.isStaleIndexEmpty() || c.scope.tenantNamed && c.scope.tenant == "" {
		return
	}
	n.stale.mu.RLock()
	defer n.stale.mu.RUnlock()
	for bound := range n.stale.findWindows(c.scope.tenant) {
		// On an open stream, the replica has already updated the near cache for a write that it confirmed.
		isCurrent := bound == write.binding && write.err == nil && bound.isOpen()
		if !isCurrent && (write.coversAllSpaces || bound.scope.normalize().space == c.scope.normalize().space) {
			for _, key := range write.getKeys() {
				n.dropKey(bound, key)
			}
		}
	}
}

// dropStaleEntries drops the stale entries of a tenant, except those of one session, which may be nil.
// An empty tenant means all.
func (n *nearCache) dropStaleEntries(tenant string, except *session) {
	if n.isStaleIndexEmpty() {
		return
	}
	var outdated []*binding
	n.stale.mu.RLock()
	for bound, window := range n.stale.findWindows(tenant) {
		if window.hasStarted() && bound.session != except {
			outdated = append(outdated, bound)
		}
	}
	n.stale.mu.RUnlock()
	for _, bound := range outdated {
		n.setStaleFor(bound, 0)
	}
}

// findWindows yields the bindings that may be for a tenant. A binding or a call that names no tenant may be for
// any tenant. It needs mu.
func (s *staleIndex) findWindows(tenant string) iter.Seq2[*binding, *staleWindow] {
	return func(yield func(*binding, *staleWindow) bool) {
		groups := []map[*binding]*staleWindow{s.windows[tenant], s.windows[""]}
		if tenant == "" {
			groups = slices.Collect(maps.Values(s.windows))
		}
		for _, windows := range groups {
			for bound, window := range windows {
				if !yield(bound, window) {
					return
				}
			}
		}
	}
}
