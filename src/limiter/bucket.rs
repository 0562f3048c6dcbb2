//! One limit with no key.

use std::fmt;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::builder::MAX_WAITERS;
use super::store::{OpenStore, Store};
use crate::engine::map::Key;
use crate::engine::meter::Meter;
use crate::engine::queue::Queue;
use crate::engine::time::{Tick, Time};
use crate::engine::word::{Ask, Seen, Word};
use crate::{Claim, Clock, Decision, Hold, Quota, Refusal};

const KEY: Key<'static, ()> = Key { hash: 0, key: &() };

/// One limit with no key: a single atomic word. Clones share it.
///
/// Its quota is fixed. For an unkeyed limit that can change, use a
/// [`Limiter<()>`](crate::Limiter).
///
/// ```
/// use dripgate::{Bucket, Quota};
///
/// let bucket = Bucket::new(Quota::per_minute(2));
/// assert!(bucket.check().is_allowed());
/// assert!(bucket.check().is_allowed());
/// assert!(!bucket.check().is_allowed());
/// ```
#[derive(Clone)]
pub struct Bucket(Arc<Shared>);

struct Shared {
    /// Padded, so that writing it does not take the meter and the clock from other cores.
    word: CachePadded<Word>,
    meter: Meter,
    clock: Clock,
    queue: Queue,
}

impl Bucket {
    /// A full bucket on the real clock.
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, Clock::default())
    }

    /// A full bucket on `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn with_clock(quota: Quota, clock: impl Into<Clock>) -> Self {
        let clock = clock.into();
        Self(Arc::new(Shared {
            word: CachePadded::new(Word::new(Seen::BLANK)),
            meter: Meter::new(quota.0, clock.tick_length()),
            clock,
            queue: Queue::new(MAX_WAITERS),
        }))
    }

    /// The quota.
    pub fn quota(&self) -> Quota {
        Quota(self.0.meter.scale.rate)
    }

    /// Takes one token if there is one.
    #[inline]
    pub fn check(&self) -> Decision {
        self.check_n(1)
    }

    /// Takes `cost` tokens if they are all there, and otherwise none.
    #[inline]
    pub fn check_n(&self, cost: u64) -> Decision {
        self.decide(KEY, None, Ask::take(cost))
    }

    /// Tells whether one token is there, and takes nothing.
    #[inline]
    pub fn peek(&self) -> Decision {
        self.peek_n(1)
    }

    /// Tells whether `cost` tokens are there, and takes nothing.
    #[inline]
    pub fn peek_n(&self, cost: u64) -> Decision {
        self.decide(KEY, None, Ask::peek(cost))
    }

    /// Gives `tokens` back, never past full.
    pub fn refund(&self, tokens: u64) {
        self.lower(|meter, debt, _| meter.scale.refunded(debt, tokens));
    }

    /// Takes `tokens` whether or not they are there. Nothing passes until an overdraft has refilled.
    ///
    /// ```
    /// use std::time::Duration;
    /// use dripgate::{Bucket, ManualClock, Quota};
    ///
    /// let bucket = Bucket::with_clock(Quota::per_second(1).with_burst(5), ManualClock::new());
    /// bucket.charge(8);
    /// assert_eq!(bucket.check().retry_after(), Some(Duration::from_secs(4)));
    /// ```
    pub fn charge(&self, tokens: u64) {
        let Shared { word, meter, clock, .. } = &*self.0;
        word.change(meter, clock, |debt, _| meter.scale.charged(debt, tokens));
    }

    /// Fills the bucket.
    pub fn reset(&self) {
        self.refund(u64::MAX);
    }

    /// Takes `estimate` tokens now, to be settled to the real cost later. See [`Hold`].
    ///
    /// # Errors
    ///
    /// The refusal, if the tokens are not there.
    pub fn hold(&self, estimate: u64) -> Result<Hold, Decision> {
        self.claim(estimate).hold()
    }

    /// Describes a request for `cost` tokens without making it, for [`check_all`](crate::check_all).
    #[inline]
    pub fn claim(&self, cost: u64) -> Claim<'_, Self, ()> {
        Claim::new(self, &(), cost)
    }

    fn lower(&self, change: impl Fn(&Meter, u64, Tick) -> u64) {
        let Shared { word, meter, clock, queue } = &*self.0;
        word.change(meter, clock, |debt, now| change(meter, debt, now));
        queue.wake(KEY.hash);
    }
}

impl Store<()> for Bucket {
    const GIVES_BACK: bool = true;

    #[inline(always)]
    fn key<'k>(&self, _: &'k ()) -> Key<'k, ()> {
        KEY
    }

    #[inline(always)]
    fn decide(&self, _: Key<'_, ()>, _: Option<&Quota>, ask: Ask) -> Decision {
        let Shared { word, meter, clock, .. } = &*self.0;
        Decision::new(meter.scale, word.decide(meter, ask, clock))
    }

    fn give_back(&self, _: Key<'_, ()>, tokens: u64, taken: &Decision) {
        if let Some(taken) = taken.taken() {
            let tick = self.0.clock.tick_length();
            self.lower(|meter, debt, now| {
                debt.saturating_sub(meter.returnable(tokens, &taken, now, tick))
            });
        }
    }
}

impl OpenStore<()> for Bucket {
    fn overdraw(&self, _: Key<'_, ()>, _: Option<&Quota>, tokens: u64) -> Result<(), Refusal> {
        self.charge(tokens);
        Ok(())
    }

    fn queue(&self) -> &Queue {
        &self.0.queue
    }

    fn clock(&self) -> &Clock {
        &self.0.clock
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket").field("quota", &self.quota()).finish_non_exhaustive()
    }
}
