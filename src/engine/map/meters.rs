//! The meters of one map: the first, the current one, and those that came with calls.

use std::sync::PoisonError;

use crate::engine::meter::Meter;
use crate::engine::scale::Rate;
use crate::engine::time::TickLength;
use crate::sync::{Arc, AtomicBool, Collector, Guard, Mutex, Ordering, Shards};

/// An entry's meter. `None` is the one that the map was built with, so that keys under an
/// unchanged quota touch no reference count.
pub type MeterRef = Option<Arc<Shared>>;

pub struct Shared {
    meter: Meter,
    /// Saves a check from looking up the current meter. It is cleared before another becomes
    /// current, and set only after this one has. `Relaxed`: the meter itself never changes, and a
    /// check that is ordered after `set_current` is ordered after its stores.
    is_current: AtomicBool,
}

/// Slots through which keys with the same per-call quota come to share a meter. Quotas that
/// collide displace each other, which costs memory for their keys and nothing else.
const CACHE_SLOTS: u64 = 1024;

/// The slot of the limiter's current meter.
const CURRENT: u64 = CACHE_SLOTS;

pub struct Meters {
    first: Shared,
    /// Held while the current meter changes.
    changing: Mutex<()>,
    /// Whether [`CURRENT`] is filled. The `Release` store follows the first write to that slot, and
    /// the `Acquire` load in `current` makes it visible.
    changed: AtomicBool,
    /// A map, because its guard already keeps a replaced meter alive for its readers.
    slots: Shards<u64, MeterRef>,
    tick: TickLength,
}

impl Meters {
    pub fn new(rate: Rate, tick: TickLength, collector: &Collector) -> Self {
        Self {
            first: Shared { meter: Meter::new(rate, tick), is_current: AtomicBool::new(true) },
            changing: Mutex::new(()),
            changed: AtomicBool::new(false),
            slots: Shards::new(1, collector),
            tick,
        }
    }

    #[inline(always)]
    pub fn get<'m>(&'m self, meter: &'m MeterRef) -> &'m Meter {
        &self.shared(meter).meter
    }

    #[inline(always)]
    fn shared<'m>(&'m self, meter: &'m MeterRef) -> &'m Shared {
        meter.as_deref().unwrap_or(&self.first)
    }

    /// The meter of the limiter's rate.
    #[inline(always)]
    pub fn current<'g>(&'g self, guard: &'g Guard<'_>) -> &'g MeterRef {
        if self.changed.load(Ordering::Acquire) {
            self.slot(CURRENT, guard).unwrap_or(&None)
        } else {
            &None
        }
    }

    /// The meter, if it is for `rate`, or if there is none and it is known to be the current one.
    ///
    /// The usual case is a branch of its own, so that the CPU can work out the reading while the
    /// entry is still on its way from memory.
    #[inline(always)]
    pub fn serving<'m>(&'m self, meter: &'m MeterRef, rate: Option<&Rate>) -> Option<&'m Meter> {
        let serves = |shared: &'m Shared| match rate {
            Some(rate) => shared.meter.scale.rate == *rate,
            None => shared.is_current.load(Ordering::Relaxed),
        };
        match meter {
            None if serves(&self.first) => Some(&self.first.meter),
            Some(shared) if serves(shared) => Some(&shared.meter),
            _ => None,
        }
    }

    /// A meter for `rate`, or for the limiter's rate if there is none.
    #[inline]
    pub fn wanted<'g>(&'g self, rate: Option<&Rate>, guard: &'g Guard<'_>) -> &'g MeterRef {
        match rate {
            Some(rate) => self.cached(rate, guard),
            None => self.current(guard),
        }
    }

    /// False if `rate` is the current one already.
    pub fn set_current(&self, rate: Rate, guard: &Guard<'_>) -> bool {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.shared(self.current(guard));
        if old.meter.scale.rate == rate {
            return false;
        }
        let new = self.cached(&rate, guard);
        old.is_current.store(false, Ordering::Relaxed);
        self.slots.set(spread(CURRENT), CURRENT, new.clone(), guard);
        self.changed.store(true, Ordering::Release);
        self.shared(new).is_current.store(true, Ordering::Relaxed);
        true
    }

    #[inline(never)]
    fn slot<'g>(&'g self, slot: u64, guard: &'g Guard<'_>) -> Option<&'g MeterRef> {
        self.slots.get(spread(slot), &slot, guard).map(|linked| linked.value())
    }

    fn cached<'g>(&'g self, rate: &Rate, guard: &'g Guard<'_>) -> &'g MeterRef {
        if self.first.meter.scale.rate == *rate {
            return &None;
        }
        let mixed = spread(spread(spread(rate.tokens) ^ rate.period) ^ rate.burst);
        let slot = mixed % CACHE_SLOTS;
        match self.slot(slot, guard) {
            Some(cached) if self.get(cached).scale.rate == *rate => cached,
            _ => {
                let meter = Meter::new(*rate, self.tick);
                let meter = Some(Arc::new(Shared { meter, is_current: AtomicBool::new(false) }));
                self.slots.set(spread(slot), slot, meter, guard)
            }
        }
    }
}

/// Fibonacci hashing, with the well-mixed half turned to the low end.
#[inline]
const fn spread(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
}
