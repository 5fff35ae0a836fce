package tenantcache

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	pb "github.com/tenantcache/tenantcache/clients/go/tenantcachev1"
)

const (
	protocolVersion = 1
	connectTimeout  = 2 * time.Second
)

var errRerouted = newUnavailableError("the connection ended, or the tenant changed replica, before the call was sent", nil)

// A session is one stream to one replica, with the handles and the near-cache lease that end with it.
type session struct {
	settings *settings
	router   *router
	replica  *replica
	conn     *grpc.ClientConn
	stream   grpc.BidiStreamingClient[pb.StreamRequest, pb.StreamResponse]
	// Cancelling it breaks the stream.
	ctx    context.Context
	cancel context.CancelCauseFunc
	ended  chan struct{}
	// Nil if it is turned off.
	near *nearCache
	// When the near-cache lease ends. Nil if there has been none, or will be no more.
	leaseEnd atomic.Pointer[instant]
	// The near cache has been read for one of the session's bindings since the last tick.
	hasNearRead atomic.Bool
	// The session takes no new calls. Set under mu.
	retired atomic.Bool
	// The replica has sent a frame, or read a large one, since the last tick.
	hasProgressed atomic.Bool
	wake          chan struct{}

	// Taken after mu.
	bindingsMu sync.RWMutex
	bindings   map[uint32]*binding
	nextHandle uint32

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]*call
	outbox  outbox
	// The latest request for a near-cache lease, which doubles as a ping.
	leaseID       uint64
	leaseSentAt   instant
	leaseAwaited  bool
	awaitedPing   *attempt
	bindsInFlight map[*binding]struct{}
	// When the latest lease of more than zero length ends or ended.
	lastGrantedLeaseEnd instant
	// The replica has suspended the near cache.
	isSuspended bool
	// Bindings that are closed but not yet unbound.
	closedBindings []*binding
}

// openSession returns once the replica has answered, so that no write is risked on a stream that it refuses.
func openSession(router *router, replica *replica) (*session, error) {
	conn, err := replica.dial(router.settings)
	if err != nil {
		return nil, replica.wrapConnectError(err)
	}
	s := &session{
		settings:      router.settings,
		router:        router,
		replica:       replica,
		conn:          conn,
		ended:         make(chan struct{}),
		near:          router.near,
		wake:          make(chan struct{}, 1),
		bindings:      map[uint32]*binding{},
		pending:       map[uint64]*call{},
		bindsInFlight: map[*binding]struct{}{},
	}
	s.ctx, s.cancel = context.WithCancelCause(router.lifetime)
	incoming := &receiver{session: s, downloads: map[uint64][]byte{}}
	if err := s.handshake(incoming); err != nil {
		failure := fromStatus(err)
		err = s.resolveCloseCause(err)
		s.end(err)
		if isProxyRefusal(failure) {
			failure.Message = "access to " + replica.formatAddress() + " was refused: " + failure.Message
			return nil, failure
		}
		return nil, replica.wrapConnectError(err)
	}
	go s.sendFrames()
	go s.runWatchdog()
	go func() {
		s.end(s.resolveCloseCause(incoming.run()))
		router.evictSession(s)
	}()
	return s, nil
}

func (s *session) handshake(incoming *receiver) (err error) {
	timer := time.AfterFunc(connectTimeout, func() { s.cancel(fmt.Errorf("no first frame within %v", connectTimeout)) })
	defer timer.Stop()
	if s.stream, err = pb.NewCacheServiceClient(s.conn).Stream(s.ctx); err != nil {
		return err
	}
	hello := &pb.StreamRequest{ProtocolVersion: protocolVersion, LeaseRequest: s.beginLease(now())}
	// If this fails, receiving says why.
	_ = s.stream.Send(hello)
	for s.leaseAwaited {
		if err := incoming.receive(); err != nil {
			return err
		}
		if s.retired.Load() {
			return errors.New("the replica is shutting down")
		}
	}
	return nil
}

// resolveCloseCause prefers the reason for which this side broke the stream to gRPC's "context canceled".
func (s *session) resolveCloseCause(err error) error {
	switch cause := context.Cause(s.ctx); cause {
	case nil:
		return errors.New(fromStatus(err).Message)
	case context.Canceled:
		return ErrClosed
	default:
		return cause
	}
}

func (s *session) submit(bound *binding, deadline time.Duration, calls []*call) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !bound.isOpen() {
		return errRerouted
	}
	for _, call := range calls {
		s.lastID++
		call.flightState = flightState{id: s.lastID, binding: bound, deadline: deadline}
		call.reply, call.isRetryable = nil, false
		s.pending[call.id] = call
		if call.upload == "" {
			s.outbox.calls = append(s.outbox.calls, call.id)
		} else {
			s.outbox.uploads = append(s.outbox.uploads, call.id)
		}
	}
	s.wakeSender()
	return nil
}

// await returns once the session has let go of the call.
func (s *session) await(ctx context.Context, call *call) {
	if cancelled := ctx.Done(); cancelled != nil {
		select {
		case <-call.done:
			return
		case <-cancelled:
			s.mu.Lock()
			if s.pending[call.id] == call {
				s.abandonCall(call, ctx.Err())
			}
			s.mu.Unlock()
		}
	}
	<-call.done
}

// abandonCall fails a pending call ahead of its reply. It needs mu.
func (s *session) abandonCall(call *call, cause error) {
	delete(s.pending, call.id)
	// Chunks cannot be taken back, so an upload that has begun runs to its end.
	if call.sent || call.uploaded > 0 {
		s.pending[call.id] = call.copyAsAbandoned()
		if !call.read {
			cause = newOutcomeUnknownError("the write's outcome is unknown", cause)
		}
	}
	call.finish(cause)
}

// retire hands unsent calls back for another session, and closes the sending side. Sent calls are still answered.
func (s *session) retire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.retired.Swap(true) {
		return
	}
	// Before the sender can tell the replica that writers need not wait for it.
	s.leaseEnd.Store(nil)
	s.setSuspended(false)
	s.startStaleWindows()
	for id, call := range s.pending {
		if !call.sent {
			delete(s.pending, id)
			call.failRetryable(errRerouted)
		}
	}
	for bound := range s.bindsInFlight {
		bound.finishRenewal(errRerouted)
	}
	s.finishPing(errRerouted)
	s.wakeSender()
	// A session without bindings, such as a failed attempt to connect, has nothing to sweep.
	s.bindingsMu.RLock()
	defer s.bindingsMu.RUnlock()
	if len(s.bindings) > 0 {
		s.near.scheduleSweep()
	}
}

// setSuspended reports whether a suspension has started. It needs mu.
func (s *session) setSuspended(isSuspended bool) (hasStarted bool) {
	if s.isSuspended == isSuspended {
		return false
	}
	if s.isSuspended = isSuspended; isSuspended {
		s.router.telemetry.suspendedStreamCount.Add(1)
	} else {
		s.router.telemetry.suspendedStreamCount.Add(-1)
	}
	return isSuspended
}

func (s *session) end(cause error) {
	s.retire()
	s.mu.Lock()
	for _, call := range s.pending {
		if call.read {
			call.failRetryable(newUnavailableError("the connection broke", cause))
		} else {
			// Covers an abandoned write, whose key a late reply to a read may have put back in the near cache.
			s.near.dropKey(call.binding, call.key)
			call.finish(newOutcomeUnknownError("the write's outcome is unknown, because the connection broke", cause))
		}
	}
	clear(s.pending)
	s.mu.Unlock()
	s.cancel(cause)
	_ = s.conn.Close()
	close(s.ended)
}
