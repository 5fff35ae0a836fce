package tenantcache

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "github.com/tenantcache/tenantcache/clients/go/tenantcachev1"
)

const (
	maxHandles = 65536
	// How soon a token source that failed is asked again, while the old token lasts.
	renewalRetry = time.Second
)

var lastBindingID atomic.Uint64

// A binding is a session's handle for one scope. Its credential is renewed by the calls that use it,
// so an idle tenant costs nothing.
type binding struct {
	session *session
	scope   scope
	handle  uint32
	// Unique in the process, unlike handle.
	id uint64
	// The uptime until which calls need not check the credential.
	checkAt atomic.Int64
	// Near-cache entries from an earlier epoch are invalid.
	epoch atomic.Uint64
	// The tenant has changed replica. Set under the session's lock.
	isClosed atomic.Bool
	// The binding is in the near cache's staleIndex.
	keepsStaleEntries atomic.Bool

	// Guarded by the session's lock.
	expires time.Duration
	sentAt  time.Duration
	attempt *attempt
}

// findBinding returns this scope's open binding, if there is one.
func (c *Client) findBinding() *binding {
	if bound := c.bound.Load(); bound != nil && bound.isOpen() {
		return bound
	}
	bound := c.router.findBinding(c.scope)
	c.bound.Store(bound)
	return bound
}

// bind returns a binding that is ready for calls. After an error it returns the binding that failed, if any.
func (c *Client) bind(ctx context.Context, deadline time.Duration, failFast bool) (bound *binding, err error) {
	if err = ctx.Err(); err != nil {
		// An invalid scope takes precedence, because a removal that fails with the context's error is queued.
		return nil, cmp.Or(c.scope.check(), err)
	}
	if bound = c.findBinding(); bound == nil {
		if err = c.scope.check(); err != nil {
			return nil, err
		}
		if bound, err = c.router.createBinding(ctx, c.scope, deadline, failFast); err != nil {
			return nil, err
		}
	}
	return bound, bound.ensureCredential(ctx, deadline)
}

// addBinding returns nil if the session is retired or out of handles. A handle is never reused,
// so a frame that was sent before its unbind cannot apply to a later binding.
func (s *session) addBinding(scope scope) *binding {
	s.bindingsMu.Lock()
	defer s.bindingsMu.Unlock()
	if s.retired.Load() || len(s.bindings) >= s.settings.maxHandles || s.nextHandle == math.MaxUint32 {
		return nil
	}
	bound := &binding{session: s, scope: scope, handle: s.nextHandle, id: lastBindingID.Add(1)}
	s.near.registerBinding(bound)
	s.bindings[bound.handle] = bound
	s.nextHandle++
	return bound
}

func (s *session) findBinding(handle uint32) *binding {
	s.bindingsMu.RLock()
	defer s.bindingsMu.RUnlock()
	return s.bindings[handle]
}

// isOpen reports whether the binding takes new calls, and its near-cache entries may be served.
func (b *binding) isOpen() bool { return !b.isClosed.Load() && !b.session.retired.Load() }

// close sends new calls back to the router. The handle stays bound until its outstanding calls finish.
func (b *binding) close() {
	s := b.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.isOpen() {
		// The stream has not ended, so the entries do not become stale entries.
		s.near.setStaleFor(b, 0)
	}
	b.isClosed.Store(true)
	b.finishRenewal(errRerouted)
	s.closedBindings = append(s.closedBindings, b)
	s.near.scheduleSweep()
}

// unbindClosedBindings unbinds those that have no outstanding call. It needs mu.
func (s *session) unbindClosedBindings() {
	if len(s.closedBindings) == 0 {
		return
	}
	hasCalls := map[*binding]bool{}
	for _, call := range s.pending {
		hasCalls[call.binding] = true
	}
	s.bindingsMu.Lock()
	defer s.bindingsMu.Unlock()
	s.closedBindings = slices.DeleteFunc(s.closedBindings, func(bound *binding) bool {
		if !hasCalls[bound] {
			delete(s.bindings, bound.handle)
			s.outbox.unbinds = append(s.outbox.unbinds, bound.handle)
		}
		return !hasCalls[bound]
	})
	// The replica applies a frame's unbinds first, so an unsent Bind would bind the handle again.
	s.outbox.binds = slices.DeleteFunc(s.outbox.binds, func(bind *pb.Bind) bool { return s.bindings[bind.Handle] == nil })
	s.wakeSender()
}

func (b *binding) isCredentialCurrent(at time.Duration) bool {
	return at < time.Duration(b.checkAt.Load())
}

// ensureCredential starts a renewal if one is due, and waits for it only if the old credential is of no use.
func (b *binding) ensureCredential(ctx context.Context, deadline time.Duration) error {
	if b.isCredentialCurrent(uptime()) {
		return nil
	}
	pending, err := b.beginRenewal()
	if pending == nil {
		return err
	}
	return pending.await(ctx, deadline)
}

func (b *binding) beginRenewal() (mustAwait *attempt, err error) {
	s := b.session
	s.mu.Lock()
	defer s.mu.Unlock()
	at := uptime()
	if !b.isOpen() {
		return nil, errRerouted
	}
	if b.isCredentialCurrent(at) {
		return nil, nil
	}
	if b.attempt == nil {
		b.attempt = newAttempt()
		s.bindsInFlight[b] = struct{}{}
		go b.renew()
	}
	if at >= b.expires {
		return b.attempt, nil
	}
	b.checkAt.Store(int64(b.expires))
	return nil, nil
}

func (b *binding) renew() {
	s := b.session
	token, err := s.settings.fetchToken(s.ctx, b.scope.tenant)

	s.mu.Lock()
	at, isOpen := uptime(), b.isOpen()
	unnoticed := err != nil && isOpen && at < b.expires
	switch {
	case !isOpen:
	case err != nil:
		b.checkAt.Store(int64(min(at+renewalRetry, b.expires)))
		b.finishRenewal(err)
	default:
		b.sentAt = at
		s.outbox.binds = append(s.outbox.binds, &pb.Bind{
			Handle: b.handle, Token: token, Tenant: b.scope.tenant, Space: b.scope.space,
			NearCache: s.near != nil, PushedValues: s.near != nil,
		})
		s.wakeSender()
	}
	s.mu.Unlock()

	if unnoticed {
		s.settings.onFault(err)
	}
}

func (b *binding) applyBound(bound *pb.Bound) {
	// Before the waiting calls wake, so that they go to the tenant's replica.
	if b.scope.tenant == "" && bound.Tenant != "" {
		b.session.router.setOwnTenant(bound.Tenant)
	}
	// Here as well as in applyStaleRules, because no call may be waiting for this Bound.
	if bound.Failure != nil && isAccessDenied(fromFailure(bound.Failure)) {
		b.session.near.dropStaleEntries(b.scope.tenant, nil)
	}
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	if bound.Failure != nil {
		b.expire()
		b.finishRenewal(fromFailure(bound.Failure))
		return
	}
	if b.isOpen() {
		b.session.near.setStaleFor(b, bound.OutageStaleFor.AsDuration())
	}
	remaining := never / 2
	if bound.ExpiresIn != nil {
		remaining = min(remaining, bound.ExpiresIn.AsDuration())
	}
	b.expires = b.sentAt + remaining
	b.checkAt.Store(int64(b.expires - remaining/4))
	b.finishRenewal(nil)
}

// discardCredential makes the next call bind again, with a new token.
func (b *binding) discardCredential() {
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	b.expire()
}

func (b *binding) expire() {
	b.expires = 0
	b.checkAt.Store(0)
	b.epoch.Add(1)
}

// finishRenewal ends the renewal under way. It needs the session's lock.
func (b *binding) finishRenewal(err error) {
	if b.attempt != nil {
		b.attempt.finish(err)
		b.attempt = nil
		delete(b.session.bindsInFlight, b)
	}
}
