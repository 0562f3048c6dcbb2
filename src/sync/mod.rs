//! What the engine needs from the machine and from other crates. `loom-tests` has its own version.

mod epoch;
mod prefetch;
mod scan;
mod shards;
mod stored;

pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
pub use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub use crossbeam_utils::{Backoff, CachePadded};

pub use self::epoch::{Collector, Guard};
pub use self::prefetch::prefetch;
pub use self::scan::equal_bits;
pub use self::shards::{Linked, Shards};
