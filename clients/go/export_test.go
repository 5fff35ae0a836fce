package tenantcache

import (
	"context"
	"net/netip"
	"time"
)

// WithRemovalLimits lets a test overflow the removal queue quickly.
func WithRemovalLimits(perBacklog, total, backlogCount int) Option {
	return func(s *settings) { s.removalLimits = removalLimits{perBacklog, total, backlogCount} }
}

// WithLoadWait shortens the wait for another caller's load.
func WithLoadWait(wait time.Duration) Option { return func(s *settings) { s.loadWait = wait } }

// CountCallers returns the number of GetOrCreate calls in progress.
func (c *Client) CountCallers() (count int) {
	c.flights.mu.Lock()
	defer c.flights.mu.Unlock()
	for _, f := range c.flights.byKey {
		count += len(f.callers)
	}
	return count
}

// WithMaxHandles lets a test run out of handles quickly.
func WithMaxHandles(limit int) Option { return func(s *settings) { s.maxHandles = limit } }

// WithResolver replaces DNS, and sets the interval between lookups while no replica fails.
func WithResolver(lookUpHost func(context.Context, string) ([]netip.Addr, error), interval time.Duration) Option {
	return func(s *settings) { s.lookUpHost, s.resolveInterval = lookUpHost, interval }
}

// ListReplicaOrder returns the names of the replicas in the tenant's order, without connecting.
// It marks them all as down, so the client is of no further use.
func (c *Client) ListReplicaOrder() (names []string) {
	r := c.router
	r.setReplicas(r.resolver.resolveTargets(r.lifetime))
	r.mu.Lock()
	defer r.mu.Unlock()
	for next := r.selectReplica(c.scope.tenant); next != nil; next = r.selectReplica(c.scope.tenant) {
		names = append(names, next.name)
		r.markDown(next, errReplicaFrozen, false)
	}
	return names
}

// GetReplicaName returns the replica that the view is bound on, or an empty string.
func (c *Client) GetReplicaName() string {
	if bound := c.findBinding(); bound != nil {
		return bound.session.replica.name
	}
	return ""
}

// CountRoutes returns the number of tenants in the route cache.
func (c *Client) CountRoutes() int {
	c.router.mu.RLock()
	defer c.router.mu.RUnlock()
	return len(c.router.routes)
}

// ForceHashCollision stores the near-cache entry of key under the hash of another view's otherKey.
func (c *Client) ForceHashCollision(key string, other *Client, otherKey string) {
	near := c.router.near
	near.entries.Set(near.hashKey(other.findBinding(), otherKey), near.findEntry(c.findBinding(), key))
}

// NearCacheBytes is the weight of the near cache, once its pending evictions are done.
func (c *Client) NearCacheBytes() uint64 {
	entries := c.router.near.entries
	entries.CleanUp()
	return entries.WeightedSize()
}
