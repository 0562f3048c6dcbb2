//! Shorthand that the tests share.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use dripgate::{Decision, ManualClock, Quota, Refusal};

use crate::any::{Any, Kind};

/// The key of tests that need only one.
pub const KEY: u64 = 7;

pub const DAY: u64 = 86_400;
pub const YEAR: u64 = 365 * DAY + DAY / 4;

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn nanos(nanos: u64) -> Duration {
    Duration::from_nanos(nanos)
}

pub fn quota(tokens: u64, period: Duration, burst: u64) -> Quota {
    Quota::new(tokens, period).unwrap().with_burst(burst)
}

/// A new limiter of each kind with its clock. A failing test's output ends with the kind.
pub fn each(kinds: &[Kind], quota: Quota) -> impl Iterator<Item = (Any, ManualClock)> {
    each_sized(kinds, quota, 1_000)
}

pub fn each_sized(
    kinds: &[Kind],
    quota: Quota,
    keys: usize,
) -> impl Iterator<Item = (Any, ManualClock)> {
    kinds.iter().map(move |&kind| {
        println!("on {kind:?} with {quota:?}");
        let clock = ManualClock::new();
        (Any::new(kind, quota, keys, clock.clone()), clock)
    })
}

impl Any {
    /// Spends the whole burst of a full bucket.
    #[track_caller]
    pub fn drain(&self, key: u64) {
        assert_allowed(self.check(key, self.peek(key, 0).limit()), 0);
    }

    /// Asserts that `count` requests pass and the next does not. Returns that refusal.
    #[track_caller]
    pub fn admits_exactly(&self, key: u64, count: u64) -> Decision {
        admits_exactly(count, || self.check(key, 1))
    }
}

#[track_caller]
pub fn admits_exactly(count: u64, mut check: impl FnMut() -> Decision) -> Decision {
    for left in (0..count).rev() {
        assert_allowed(check(), left);
    }
    let refusal = check();
    assert!(!refusal.is_allowed(), "more than {count} passed");
    refusal
}

#[track_caller]
pub fn assert_allowed(decision: Decision, remaining: u64) {
    let figures = (decision.is_allowed(), decision.refusal(), decision.retry_after());
    assert_eq!((figures, decision.remaining()), ((true, None, None), remaining), "{decision:?}");
}

#[track_caller]
pub fn assert_refused(decision: Decision, refusal: Refusal, retry: Option<Duration>) {
    let figures = (decision.is_allowed(), decision.refusal(), decision.retry_after());
    assert_eq!(figures, (false, Some(refusal), retry), "{decision:?}");
}

#[track_caller]
pub fn assert_exhausted(decision: Decision, retry: Duration) {
    assert_refused(decision, Refusal::Exhausted, Some(retry));
}

/// Runs `work` on threads that start together, and adds up what they return.
pub fn race(threads: usize, work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let (barrier, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let spawn = |index| {
            scope.spawn(move || {
                barrier.wait();
                work(index as u64)
            })
        };
        let threads: Vec<_> = (0..threads).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Runs `work` while another thread repeats `meddle`.
pub fn while_repeating<T>(mut meddle: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    /// Stops the other thread, also when `work` panics.
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                meddle();
                thread::yield_now();
            }
        });
        work()
    })
}
