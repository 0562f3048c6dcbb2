//! Reclaiming memory, through seize.

use std::sync::Arc;

use seize::Guard as _;

/// Retired objects that a thread collects before it frees them. Each batch costs a `membarrier`.
const BATCH: usize = 256;

/// Decides when an unlinked entry can be freed.
pub struct Collector(pub(super) Arc<seize::Collector>);

impl Collector {
    pub fn new() -> Self {
        Self(Arc::new(seize::Collector::new().batch_size(BATCH)))
    }

    #[inline(always)]
    pub fn pin(&self) -> Guard<'_> {
        Guard(self.0.enter())
    }
}

/// Keeps every entry that is found through it alive.
pub struct Guard<'c>(pub(super) seize::LocalGuard<'c>);

impl Guard<'_> {
    /// Hands over what this thread has retired without waiting for a full batch.
    pub fn flush(&self) {
        self.0.flush();
    }
}
