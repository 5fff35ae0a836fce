//! Tracks which keys each client's near cache holds, so that a write can wait until they are dropped.
//!
//! A *drop* is the stream's invalidation message: it names one key, or all keys of a handle. A write waits
//! until the client confirms the drop or its near-cache lease expires. A drop may also *push* the key's new value.
//! `docs/stream.md` has the client's side.
//!
//! A file imports only from those below it.
//!
//! | File | Job |
//! |---|---|
//! | `near_caches` | One stream's handles and its near-cache lease, as the stream's task uses them |
//! | `table` | Each tenant's index of handles, as writers use it |
//! | `handle` | One handle: applies `tracked_keys` under a lock, updates the index, and queues the drops |
//! | `tracked_keys` | Which keys a near cache holds and what each invalidation drops, without locks or I/O |
//! | `holder_index` | From a stored key to the handles that hold it, without locks or I/O |
//! | `queue` | One stream's unsent drops, and the wait for their confirmation |
//! | `pace` | Whether a client confirms quickly enough to have a near cache, without locks or I/O |
//! | `push_policy` | Whether a drop carries the key's new value |
//! | `space` | What tracking needs to know about a space |

mod handle;
mod holder_index;
mod near_caches;
mod pace;
mod push_policy;
mod queue;
mod space;
mod table;
mod tracked_keys;

pub use handle::{Delivery, MAX_NEAR_VALUE_BYTES, TrackedHandle};
pub use near_caches::NearCaches;
pub use queue::QueuedDrop;
pub use space::TrackedSpace;
pub use table::{Origin, TrackingTable};
