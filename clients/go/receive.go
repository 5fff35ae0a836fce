package tenantcache

import (
	"errors"
	"fmt"
	"time"

	pb "github.com/tenantcache/tenantcache/clients/go/tenantcachev1"
)

var errMalformedFrame = errors.New("the replica sent a malformed frame")

// A receiver applies a session's frames, in order and field by field. The near cache's freshness rests on that.
type receiver struct {
	*session
	downloads  map[uint64][]byte
	ids        []uint64
	takenCalls []*call
	// When the latest answered lease request was sent, or zero. A pushed value's near_ms counts from then.
	answeredLeaseSentAt instant
}

func (r *receiver) run() error {
	for {
		if err := r.receive(); err != nil {
			return err
		}
	}
}

func (r *receiver) receive() error {
	frame, err := r.stream.Recv()
	if err != nil {
		return err
	}
	r.hasProgressed.Store(true)
	for _, bound := range frame.Bound {
		if binding := r.findBinding(bound.Handle); binding != nil {
			binding.applyBound(bound)
		}
	}
	r.applyDrops(frame.Drops, frame.DropSequence)
	for _, chunk := range frame.Chunks {
		r.downloads[chunk.Id] = append(r.downloads[chunk.Id], chunk.Data...)
	}
	if frame.Values != nil {
		if !isWellFormed(frame.Values) {
			return errMalformedFrame
		}
		r.applyValues(frame.Values)
	}
	if len(frame.Replies) > 0 {
		r.applyReplies(frame.Replies)
	}
	if frame.Lease != nil {
		r.applyLease(frame.Lease)
	}
	if frame.GoAway {
		r.retire()
	}
	return nil
}

func (r *receiver) applyDrops(drops []*pb.Drop, sequence uint64) {
	for _, drop := range drops {
		// The replica answers release_lease by dropping every handle. Applying that would leave no stale entries
		// after a drain, and a retired session serves no fresh ones.
		if drop.Key == "" && r.retired.Load() {
			continue
		}
		binding := r.findBinding(drop.Handle)
		switch {
		case binding == nil:
		case drop.Key != "" && r.answeredLeaseSentAt != (instant{}) && r.near.canStore(binding, drop.NearMs):
			r.near.replaceValue(binding, drop.Key, readOnlyString(drop.Value), r.answeredLeaseSentAt, drop.NearMs)
		default:
			r.near.dropKey(binding, drop.Key)
		}
	}
	if sequence != 0 {
		r.mu.Lock()
		r.outbox.dropsApplied = sequence
		r.mu.Unlock()
		r.wakeSender()
	}
}

func isWellFormed(packed *pb.PackedValues) bool {
	total := 0
	for _, length := range packed.Lengths {
		total += max(int(length)-1, 0)
	}
	count := len(packed.Ids)
	return total == len(packed.Values) && len(packed.Lengths) == count &&
		(len(packed.NearMs) == 0 || len(packed.NearMs) == count)
}

func (r *receiver) applyValues(packed *pb.PackedValues) {
	rest := packed.Values
	for i, call := range r.takePendingCalls(packed.Ids) {
		length := int(packed.Lengths[i])
		value := rest[:max(length-1, 0)]
		rest = rest[len(value):]
		if call == nil {
			continue
		}
		if call.found = length > 0; call.found && len(packed.NearMs) > 0 && r.near.canStore(call.binding, packed.NearMs[i]) {
			call.value = r.near.storeValue(call.binding, call.key, readOnlyString(value), call.sentAt, packed.NearMs[i])
		} else {
			call.value = string(value)
		}
		call.finish(nil)
	}
}

func (r *receiver) applyReplies(replies []*pb.Reply) {
	r.ids = r.ids[:0]
	for _, reply := range replies {
		r.ids = append(r.ids, reply.Id)
	}
	for i, call := range r.takePendingCalls(r.ids) {
		reply := replies[i]
		leading := r.downloads[reply.Id]
		delete(r.downloads, reply.Id)
		if call != nil {
			r.applyReply(call, reply, leading)
		}
	}
}

func (r *receiver) applyReply(call *call, reply *pb.Reply, leading []byte) {
	call.reply = reply
	read := func(found bool, last []byte) { call.found, call.value = found, string(leading)+string(last) }
	switch response := reply.Response.(type) {
	case *pb.Reply_Failure:
		err := fromFailure(response.Failure)
		if errors.Is(err, ErrUnauthenticated) {
			call.binding.discardCredential()
		}
		call.finish(err)
		return
	case *pb.Reply_Get:
		read(response.Get.Found, response.Get.Value)
		call.isStale = response.Get.Stale
	case *pb.Reply_GetOrLease:
		read(response.GetOrLease.Found, response.GetOrLease.Value)
		call.isStale = response.GetOrLease.Stale
	case *pb.Reply_GetAndRemove:
		read(response.GetAndRemove.Found, response.GetAndRemove.Value)
	case *pb.Reply_ReleaseLease:
		read(response.ReleaseLease.Found, response.ReleaseLease.Value)
		call.isStale = response.ReleaseLease.Stale
	case *pb.Reply_Set:
		call.found = response.Set.Stored
	case *pb.Reply_Fill:
		call.found = response.Fill.Stored
	}
	if call.found && r.near.canStore(call.binding, reply.NearMs) {
		r.near.storeValue(call.binding, call.key, call.value, call.sentAt, reply.NearMs)
	}
	if call.done == nil && call.onAbandonedReply != nil {
		go call.onAbandonedReply(reply)
	}
	call.finish(nil)
}

// takePendingCalls takes calls out of the pending set under one lock. The result lasts until the next call.
func (r *receiver) takePendingCalls(ids []uint64) []*call {
	clear(r.takenCalls)
	r.takenCalls = r.takenCalls[:0]
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, id := range ids {
		r.takenCalls = append(r.takenCalls, r.pending[id])
		delete(r.pending, id)
	}
	return r.takenCalls
}

func (r *receiver) applyLease(lease *pb.NearLease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if lease.Id != r.leaseID {
		return
	}
	r.leaseAwaited, r.answeredLeaseSentAt = false, r.leaseSentAt
	r.finishPing(nil)
	if r.retired.Load() {
		return
	}
	end := r.leaseSentAt.add(time.Duration(lease.Micros) * time.Microsecond)
	r.leaseEnd.Store(&end)
	if lease.Micros > 0 {
		r.lastGrantedLeaseEnd = end
	}
	if r.setSuspended(lease.Suspended) {
		// A fault handler that blocked the receiver, or called the cache, would delay the drops further.
		go r.settings.onFault(fmt.Errorf("%w by %s, because this process was slow to confirm invalidations",
			ErrNearCacheSuspended, r.replica.formatAddress()))
	}
}
