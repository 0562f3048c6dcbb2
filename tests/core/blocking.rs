//! Waits that park a thread. They need no runtime and no feature.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use dripgate::{Clock, Decision, Limiter, ManualClock, Quota, Refusal, WaitError};

use crate::any::{Any, Kind, OPEN, with_open_claim};
use crate::support::*;

const FIVE: Quota = Quota::per_second(1).with_burst(5);

fn wait(limiter: &Any, cost: u64) -> Result<Decision, WaitError> {
    match limiter {
        Any::Bucket(bucket) => bucket.wait_blocking(cost),
        _ => limiter.keyed().wait_blocking(&KEY, cost),
    }
}

fn wait_at_most(limiter: &Any, cost: u64, timeout: Duration) -> Result<Decision, WaitError> {
    match limiter {
        Any::Bucket(bucket) => bucket.wait_blocking_timeout(cost, timeout),
        _ => limiter.keyed().wait_blocking_timeout(&KEY, cost, timeout),
    }
}

/// Returns once the line wants so much that one more token would take `retry`.
fn until_line_takes(limiter: &Any, retry: Duration) {
    let give_up = Instant::now() + secs(60);
    while wait_at_most(limiter, 1, Duration::ZERO).unwrap_err().decision().retry_after()
        != Some(retry)
    {
        assert!(Instant::now() < give_up, "the waiter never joined the line");
        thread::sleep(millis(1));
    }
}

#[test]
fn a_wait_that_cannot_succeed_fails_at_once() {
    let refusal = |result: Result<Decision, WaitError>| {
        let error = result.unwrap_err();
        assert!(!error.is_timeout() && !error.is_queue_full());
        (error.decision().refusal().unwrap(), error.to_string())
    };
    for (limiter, _) in each(OPEN, Quota::per_second(0).with_burst(5)) {
        let (reason, message) = refusal(wait(&limiter, 6));
        assert!(reason == Refusal::TooLarge && message.contains("above the burst"));
        assert_allowed(wait(&limiter, 5).unwrap(), 0);
        let (reason, message) = refusal(wait(&limiter, 1));
        assert!(reason == Refusal::Exhausted && message.contains("rate is zero"));
    }
    for (limiter, _) in each_sized(&[Kind::Keyed], FIVE, 0) {
        assert_eq!(refusal(wait(&limiter, 1)).0, Refusal::AtCapacity);
    }
}

#[test]
fn threads_are_served_in_order_as_a_manual_clock_moves() {
    for (limiter, clock) in each(OPEN, FIVE) {
        limiter.drain(KEY);
        let served = Mutex::new(Vec::new());
        thread::scope(|scope| {
            let (limiter, served, mut wanted) = (&limiter, &served, 0);
            let waiters = [5, 1, 3].map(|cost| {
                let waiter = scope.spawn(move || {
                    assert_allowed(wait(limiter, cost).unwrap(), 0);
                    served.lock().unwrap().push(cost);
                });
                wanted += cost;
                until_line_takes(limiter, secs(wanted + 1));
                (waiter, cost)
            });
            for (waiter, cost) in waiters {
                (0..cost).for_each(|_| clock.advance(secs(1)));
                waiter.join().unwrap();
            }
        });
        assert_eq!(*served.lock().unwrap(), [5, 1, 3]);
    }
}

#[test]
fn a_timeout_runs_on_the_limiters_clock_and_costs_nothing() {
    for (limiter, clock) in each(OPEN, FIVE) {
        limiter.drain(KEY);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| wait_at_most(&limiter, 5, secs(2)));
            until_line_takes(&limiter, secs(6));
            clock.set(secs(2));
            let error = waiter.join().unwrap().unwrap_err();
            assert!(error.is_timeout());
            assert_exhausted(error.decision(), secs(3));
        });
        assert_allowed(wait_at_most(&limiter, 2, Duration::ZERO).unwrap(), 0);
    }
}

#[test]
fn a_refund_is_never_missed_by_a_thread_that_is_about_to_park() {
    for (limiter, _) in each(OPEN, Quota::per_day(1)) {
        // One token goes round. The clock stands still, so a lost wake-up would hang.
        let turns = race(3, |_| {
            let turn = |_| {
                let allowed = wait(&limiter, 1).is_ok();
                limiter.refund(KEY, 1);
                u64::from(allowed)
            };
            (0..500).map(turn).sum()
        });
        assert_eq!(turns, 1_500);
    }
}

#[test]
fn a_raised_quota_wakes_a_parked_thread() {
    for (limiter, _) in each(&[Kind::Keyed], FIVE) {
        limiter.drain(KEY);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| wait(&limiter, 2));
            until_line_takes(&limiter, secs(3));
            limiter.keyed().set_quota(FIVE.with_burst(8));
            assert_allowed(waiter.join().unwrap().unwrap(), 1);
        });
    }
}

#[test]
fn a_limiter_without_a_line_serves_only_what_is_there() {
    let limiter = Limiter::builder(FIVE).max_waiters(0).clock(ManualClock::new()).build();
    assert_allowed(limiter.wait_blocking("a", 5).unwrap(), 0);
    assert!(limiter.wait_blocking("a", 1).unwrap_err().is_queue_full());
}

#[test]
fn waits_on_the_real_clock_end_with_tokens_or_a_timeout() {
    for &kind in OPEN {
        let fast = Any::new(kind, Quota::per_second(2_000).with_burst(1), 10, Clock::default());
        assert_eq!(race(3, |_| (0..10).map(|_| u64::from(wait(&fast, 1).is_ok())).sum()), 30);

        let slow = Any::new(kind, Quota::per_day(1), 10, Clock::default());
        assert!(wait_at_most(&slow, 1, Duration::MAX).is_ok());
        let late = with_open_claim!(&slow, KEY, 1, |claim| claim.wait_blocking_timeout(millis(2)));
        assert!(late.unwrap_err().is_timeout());
    }
}
