//! The limiters that the models race on, and the words for what they answer.

use loom_tests::engine::scale::Rate;
use loom_tests::{Bucket, Clock, Decision, Limiter, Quota, Refusal};

pub const SECOND: u64 = 1_000_000_000;

/// The key that is raced for, and two others.
pub const KEY: &u8 = &1;
pub const OTHER: &u8 = &2;
pub const THIRD: &u8 = &3;

/// One token every `period` nanoseconds.
pub const fn every(period: u64, burst: u64) -> Quota {
    Quota(Rate { tokens: 1, period, burst })
}

/// One token a second.
pub const fn burst(burst: u64) -> Quota {
    every(SECOND, burst)
}

/// `ok` is an admission, `no` a refusal for want of tokens, and `full` one for want of room.
pub fn said(decision: Decision) -> String {
    match decision.refusal() {
        None => "ok".into(),
        Some(Refusal::Exhausted) => "no".into(),
        Some(Refusal::AtCapacity) => "full".into(),
        Some(other) => format!("{other:?}"),
    }
}

/// The result of a step that has no answer.
pub fn done((): ()) -> String {
    "done".into()
}

/// The tokens that a bucket lacks to be full. An overdraft and part of a token both show.
pub fn owed(peek: Decision) -> f64 {
    peek.reset_after().as_nanos() as f64 / peek.quota().0.period as f64
}

/// A limiter and its clock.
pub struct World<L> {
    pub limiter: L,
    pub clock: Clock,
}

impl<L> World<L> {
    /// The same world, `nanos` later.
    pub fn after(self, nanos: u64) -> Self {
        self.clock.advance(nanos);
        self
    }
}

pub type Single = World<Bucket>;

impl Single {
    pub fn bucket(quota: Quota, spent: u64, clock: Clock) -> Self {
        let limiter = Bucket::with_clock(quota, clock.clone());
        limiter.charge(spent);
        Self { limiter, clock }
    }

    pub fn check(&self) -> String {
        said(self.limiter.check())
    }

    pub fn state(&self) -> String {
        format!("owes {}", owed(self.limiter.peek()))
    }
}

pub type Keyed = World<Limiter<u8>>;

impl Keyed {
    pub fn map(quota: Quota, clock: Clock) -> Self {
        Self::capped(quota, 8, clock)
    }

    pub fn capped(quota: Quota, max_keys: usize, clock: Clock) -> Self {
        let limiter = Limiter::builder(quota).max_keys(max_keys).clock(clock.clone()).build();
        Self { limiter, clock }
    }

    pub fn spent(self, key: &u8, tokens: u64) -> Self {
        assert!(self.limiter.check_n(key, tokens).is_allowed());
        self
    }

    pub fn check(&self) -> String {
        said(self.limiter.check(KEY))
    }

    pub fn check_other(&self) -> String {
        said(self.limiter.check(OTHER))
    }

    pub fn sweep(&self) -> String {
        done(self.limiter.sweep())
    }

    /// What [`KEY`] owes, and the keys held. It then makes sure that no key or room has leaked.
    pub fn state(&self) -> String {
        let state = format!("owes {}, holds {}", owed(self.limiter.peek(KEY)), self.limiter.len());
        self.clock.advance(100 * SECOND);
        self.limiter.sweep();
        if self.limiter.is_empty() { state } else { state + ", leaks" }
    }
}
