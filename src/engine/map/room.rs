//! The cap on keys.
//!
//! Room is reserved before an entry is linked and released after it is unlinked, so the count is
//! never below the number of entries and never above the cap.
//!
//! The same word counts the inserts and sweeps that are under way. A newcomer at the cap gives
//! those a moment to end, since the last room may be going to its own key or coming free.
//!
//! **Orderings.** Ending one is a `Release`, and the `Acquire` load in `is_unsettled` then makes the
//! entry that it linked visible to the newcomer's second lookup.

use crate::sync::{AtomicU64, CachePadded, Ordering};

/// One insert or sweep under way. The bits below it count keys.
const BUSY: u64 = 1 << 40;

pub struct Room {
    /// Padded: every insert writes it, and every check reads its neighbours.
    state: CachePadded<AtomicU64>,
    max_keys: u64,
}

impl Room {
    pub fn new(max_keys: usize) -> Self {
        Self {
            state: CachePadded::new(AtomicU64::new(0)),
            max_keys: (max_keys as u64).min(BUSY - 1),
        }
    }

    pub fn len(&self) -> usize {
        (self.state.load(Ordering::Acquire) % BUSY) as usize
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() as u64 >= self.max_keys
    }

    /// Whether no key can ever have room.
    pub fn is_closed(&self) -> bool {
        self.max_keys == 0
    }

    /// Whether there is room, or something under way that may yet change the answer.
    pub fn is_unsettled(&self) -> bool {
        self.state.load(Ordering::Acquire) != self.max_keys
    }

    /// Reserves room for one key.
    #[inline]
    pub fn reserve(&self) -> Option<Busy<'_>> {
        let add = |state| (state % BUSY < self.max_keys).then_some(state + BUSY + 1);
        self.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, add).ok()?;
        Some(Busy { room: self, freed: 1 })
    }

    /// Starts a sweep.
    pub fn sweeping(&self) -> Busy<'_> {
        self.state.fetch_add(BUSY, Ordering::AcqRel);
        Busy { room: self, freed: 0 }
    }
}

/// An insert or a sweep under way. Dropping it, in a panic too, releases the room of `freed` keys.
pub struct Busy<'r> {
    room: &'r Room,
    pub freed: usize,
}

impl Busy<'_> {
    /// Ends an insert whose entry was linked.
    #[inline]
    pub fn keep(mut self) {
        self.freed = 0;
    }
}

impl Drop for Busy<'_> {
    #[inline]
    fn drop(&mut self) {
        self.room.state.fetch_sub(BUSY + self.freed as u64, Ordering::Release);
    }
}
