//! Stalls, and a clock that has them.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::engine::time::{Tick, TickLength, Time};

thread_local! {
    static RNG: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
}

pub fn seed(seed: u64) {
    RNG.set(fastrand::Rng::with_seed(seed));
}

/// Now and then, lets the other threads run. It sleeps, since on a busy machine a yield gives the
/// core to another process for a whole time slice.
pub fn perhaps() {
    if RNG.with_borrow_mut(|rng| rng.u8(..12) == 0) {
        std::thread::sleep(std::time::Duration::from_micros(1));
    }
}

#[derive(Default)]
pub struct Clock(AtomicU64);

impl Clock {
    /// The time, with no stall.
    pub fn peek(&self) -> Tick {
        self.0.load(SeqCst)
    }

    pub fn advance(&self, ticks: Tick) {
        self.0.fetch_add(ticks, SeqCst);
    }
}

impl Time for Clock {
    fn now(&self) -> Tick {
        perhaps();
        let now = self.peek();
        perhaps();
        now
    }

    fn now_ordered(&self) -> Tick {
        self.now()
    }

    fn tick_length(&self) -> TickLength {
        TickLength::NANOSECOND
    }
}
