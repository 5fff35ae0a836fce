package tenantcache

import (
	"time"
	"unsafe"
)

// A nearEntry is the header of one immutable allocation, in which the key and then the value follow it.
// It must hold no pointer, since the garbage collector does not scan that allocation.
//
// A near cache is larger than the CPU's caches, so a hit's cost is mostly its dependent memory loads. Separate strings
// add two to the three here. With four caches of 100,000 entries and 5% writes, they measured 0.8 µs a call against 0.5.
type nearEntry struct {
	expires instant
	// So an entry is no longer served as fresh once its stream ends or its tenant changes replica.
	bindingID              uint64
	epoch                  uint64
	keyLength, valueLength uint32
}

const nearHeaderBytes = int(unsafe.Sizeof(nearEntry{}))

// newNearEntry copies key and value. The entry expires millis after since.
func newNearEntry(bound *binding, key, value string, since instant, millis uint32) *nearEntry {
	expires := since.add(time.Duration(millis) * time.Millisecond)
	// The allocator aligns a block of this size for the header's 8-byte fields.
	block := make([]byte, nearHeaderBytes, nearHeaderBytes+len(key)+len(value))
	block = append(append(block, key...), value...)
	entry := (*nearEntry)(unsafe.Pointer(&block[0]))
	*entry = nearEntry{expires, bound.id, bound.epoch.Load(), uint32(len(key)), uint32(len(value))}
	return entry
}

// hasIdentity reports whether the entry was stored for key, by that binding and in that epoch.
func (e *nearEntry) hasIdentity(bindingID, epoch uint64, key string) bool {
	return e.bindingID == bindingID && e.epoch == epoch && e.getKey() == key
}

func (e *nearEntry) getKey() string   { return e.getPayload()[:e.keyLength] }
func (e *nearEntry) getValue() string { return e.getPayload()[e.keyLength:] }

// getPayload returns the key and the value, end to end.
func (e *nearEntry) getPayload() string {
	return unsafe.String((*byte)(unsafe.Pointer(e)), nearHeaderBytes+int(e.keyLength+e.valueLength))[nearHeaderBytes:]
}
