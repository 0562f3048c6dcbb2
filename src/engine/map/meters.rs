//! The meters of one map: the first, the current one, and those that came with calls.

use crate::engine::meter::Meter;
use crate::engine::scale::Rate;
use crate::engine::time::TickLength;
use crate::sync::{Arc, AtomicBool, Collector, Guard, Ordering, Shards};

/// An entry's meter. `None` is the one that the map was built with, so that keys under an
/// unchanged quota touch no reference count.
pub type MeterRef = Option<Arc<Meter>>;

/// Slots through which keys with the same per-call quota come to share a meter. Quotas that
/// collide displace each other, which costs memory for their keys and nothing else.
const CACHE_SLOTS: u64 = 1024;

/// The slot of the limiter's current meter.
const CURRENT: u64 = CACHE_SLOTS;

pub struct Meters {
    first: Meter,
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
            first: Meter::new(rate, tick),
            changed: AtomicBool::new(false),
            slots: Shards::new(1, collector),
            tick,
        }
    }

    #[inline(always)]
    pub fn get<'m>(&'m self, meter: &'m MeterRef) -> &'m Meter {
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

    /// The meter, if it is for `rate`, or for the limiter's rate if there is none.
    ///
    /// The usual case is a branch of its own, so that the CPU can work out the reading while the
    /// entry is still on its way from memory.
    #[inline(always)]
    pub fn serving<'g>(
        &'g self,
        meter: &'g MeterRef,
        rate: Option<&Rate>,
        guard: &Guard<'_>,
    ) -> Option<&'g Meter> {
        if rate.is_none() && meter.is_none() && !self.changed.load(Ordering::Acquire) {
            return Some(&self.first);
        }
        let meter = self.get(meter);
        let rate = rate.unwrap_or_else(|| &self.get(self.current(guard)).scale.rate);
        (meter.scale.rate == *rate).then_some(meter)
    }

    /// A meter for `rate`, or for the limiter's rate if there is none.
    #[inline]
    pub fn wanted<'g>(&'g self, rate: Option<&Rate>, guard: &'g Guard<'_>) -> &'g MeterRef {
        match rate {
            Some(rate) => self.shared(rate, guard),
            None => self.current(guard),
        }
    }

    /// False if `rate` is the current one already.
    pub fn set_current(&self, rate: Rate, guard: &Guard<'_>) -> bool {
        if self.get(self.current(guard)).scale.rate == rate {
            return false;
        }
        self.slots.set(spread(CURRENT), CURRENT, self.shared(&rate, guard).clone(), guard);
        self.changed.store(true, Ordering::Release);
        true
    }

    #[inline(never)]
    fn slot<'g>(&'g self, slot: u64, guard: &'g Guard<'_>) -> Option<&'g MeterRef> {
        self.slots.get(spread(slot), &slot, guard).map(|linked| linked.value())
    }

    fn shared<'g>(&'g self, rate: &Rate, guard: &'g Guard<'_>) -> &'g MeterRef {
        if self.first.scale.rate == *rate {
            return &None;
        }
        let mixed = spread(spread(spread(rate.tokens) ^ rate.period) ^ rate.burst);
        let slot = mixed % CACHE_SLOTS;
        match self.slot(slot, guard) {
            Some(cached) if self.get(cached).scale.rate == *rate => cached,
            _ => {
                let meter = Some(Arc::new(Meter::new(*rate, self.tick)));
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
