package tenantcache

import (
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"
	"unsafe"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/tenantcache/tenantcache/clients/go/tenantcachev1"
)

const (
	chunkBytes = 256 << 10
	// Holds 1,000 members of the longest kind. A frame above the replica's limit would break everyone's stream.
	maxCallBytes = 8 << 20
	// A longer key goes as an ordinary call, to have its size checked.
	maxPackedKeyBytes = 64 << 10
	maxPooledBody     = 4 << 10
)

// A call is one operation on its way to a reply.
type call struct {
	// The encoded Call without its id and handle, which change on a retry. Empty for a packed read.
	body []byte
	// The key, if the call has one, and the value written or read.
	key, value string
	// The keys of a transaction, in place of key. Nil for any other call.
	transactKeys []string
	// The leading part of a large value, which goes as chunks.
	upload string
	// The call changes nothing, so it may be sent again.
	read bool
	// The caller has a fallback, and prefers it to waiting for the service.
	failFast bool
	// The call only removes, so it need not wait for queued removals.
	removal bool
	// The call is InvalidateTenant. Any other write covers its keys or, with the empty key, its space.
	coversAllSpaces bool
	// If no replica answers, a stale near-cache entry may.
	acceptsStale bool
	// How long the service may hold the call, on top of the timeout.
	wait time.Duration
	// Receives the reply if the caller has stopped waiting.
	onAbandonedReply func(*pb.Reply)

	// Guarded by the session's lock while the call is pending.
	flightState
	// Signalled once for each submission. Nil if the caller has stopped waiting.
	done chan struct{}

	found, isStale bool
	reply          *pb.Reply
	err            error
	// The call had no effect on its stream, so it may be sent on another.
	isRetryable bool
}

type flightState struct {
	id       uint64
	binding  *binding
	deadline time.Duration
	uploaded int
	sent     bool
	sentAt   instant
}

var callPool = sync.Pool{New: func() any { return &call{done: make(chan struct{}, 1)} }}

// newCall encodes a request at once. A bad one then fails alone, and its caller's slices are never read again.
func newCall(request *pb.Call) *call {
	c := callPool.Get().(*call)
	var err error
	if c.body, err = (proto.MarshalOptions{}).MarshalAppend(c.body, request); err != nil {
		c.err = errNotUTF8
	} else if len(c.body) > maxCallBytes {
		c.err = newInvalidArgumentError("a call's keys, tags and members must fit in %d bytes, not %d", maxCallBytes, len(c.body))
	}
	return c
}

func newRead(key string, request *pb.Call) *call {
	c := newCall(request)
	c.key, c.read = key, true
	return c
}

// newGet makes a packed read, unless the key needs the checks of an ordinary call.
func newGet(key string) *call {
	if len(key) > maxPackedKeyBytes || !utf8.ValidString(key) {
		return newUnpackedGet(&pb.GetRequest{Key: key})
	}
	c := callPool.Get().(*call)
	c.key, c.read, c.acceptsStale = key, true, true
	return c
}

func newUnpackedGet(request *pb.GetRequest) *call {
	c := newRead(request.Key, &pb.Call{Request: &pb.Call_Get{Get: request}})
	c.acceptsStale = true
	return c
}

// addTraceparent appends the field to the encoded call. A packed read has no such field, so it becomes an ordinary call.
func (c *call) addTraceparent(traceparent string) {
	request := &pb.Call{Traceparent: traceparent}
	if len(c.body) == 0 {
		request.Request = &pb.Call_Get{Get: &pb.GetRequest{Key: c.key}}
	}
	// Only invalid UTF-8 fails to encode, and newGet does not pack such a key.
	c.body, _ = proto.MarshalOptions{}.MarshalAppend(c.body, request)
}

// rpcNames has the name of each request's RPC, by its field number in a Call.
var rpcNames = func() map[protowire.Number]string {
	names := map[protowire.Number]string{}
	fields := (&pb.Call{}).ProtoReflect().Descriptor().Oneofs().ByName("request").Fields()
	for index := range fields.Len() {
		field := fields.Get(index)
		names[field.Number()] = trimRequestSuffix(field.Message())
	}
	return names
}()

// trimRequestSuffix returns the name of the RPC that takes this request message.
func trimRequestSuffix(request protoreflect.MessageDescriptor) string {
	return strings.TrimSuffix(string(request.Name()), "Request")
}

// getRPCName returns the name of the unary RPC that is equivalent to a batch of calls.
func getRPCName(calls []*call) string {
	first, name := calls[0], "Get"
	if len(first.body) > 0 {
		number, _, _ := protowire.ConsumeTag(first.body)
		name = rpcNames[number]
	}
	switch {
	case len(calls) == 1:
		return name
	case first.removal:
		return "RemoveMany"
	case first.read:
		return "GetMany"
	default:
		return "SetMany"
	}
}

// newStore makes a Set or Fill. The request's value field is given the part that does not go as chunks.
func newStore(key, value string, field *[]byte, request *pb.Call) *call {
	leading := max(len(value)-1, 0) / chunkBytes * chunkBytes
	*field = readOnlyBytes(value[leading:])
	c := newCall(request)
	c.key, c.value, c.upload = key, value, value[:leading]
	return c
}

// readOnlyBytes saves a copy of a value that is only to be encoded.
func readOnlyBytes(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }

// readOnlyString saves a copy of bytes that are only to be hashed or copied.
func readOnlyString(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// getKeys returns the keys that the call reads or writes.
func (c *call) getKeys() []string {
	if c.transactKeys != nil {
		return c.transactKeys
	}
	return []string{c.key}
}

func (c *call) getResult() Result[string] { return Result[string]{c.value, c.isStale} }

func (c *call) finish(err error) {
	c.err = err
	if c.done != nil {
		c.done <- struct{}{}
	}
}

func (c *call) failRetryable(err error) {
	c.isRetryable = true
	c.finish(err)
}

// copyAsAbandoned returns a placeholder for a call whose caller has stopped waiting, until its reply comes.
func (c *call) copyAsAbandoned() *call {
	abandoned := *c
	abandoned.done, abandoned.deadline = nil, never
	if !c.sent {
		abandoned.body = slices.Clone(c.body)
	}
	return &abandoned
}

func (c *call) recycle() {
	body := c.body[:0]
	if cap(body) > maxPooledBody {
		body = nil
	}
	*c = call{body: body, done: c.done}
	callPool.Put(c)
}
