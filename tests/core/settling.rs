//! Refunds, charges, resets and holds.

use std::sync::Mutex;
use std::thread;

use dripgate::{Limiter, ManualClock, Quota, Refusal};

use crate::any::OPEN;
use crate::support::*;

const FIVE: Quota = Quota::per_second(1).with_burst(5);

#[test]
fn a_refund_never_goes_past_full() {
    for (limiter, _) in each(OPEN, FIVE) {
        limiter.refund(KEY, 3);
        assert_allowed(limiter.check(KEY, 4), 1);
        limiter.refund(KEY, 2);
        assert_allowed(limiter.peek(KEY, 1), 3);
        limiter.refund(KEY, 100);
        assert_exhausted(limiter.admits_exactly(KEY, 5), secs(1));
    }
}

#[test]
fn the_largest_charge_saturates_and_a_reset_clears_it() {
    for (limiter, clock) in each(OPEN, FIVE) {
        for _ in 0..3 {
            limiter.charge(KEY, u64::MAX).unwrap();
        }
        clock.set(secs(10 * YEAR));
        limiter.sweep();
        assert_eq!(limiter.check(KEY, 0).refusal(), Some(Refusal::Exhausted));
        limiter.reset(KEY);
        assert_exhausted(limiter.admits_exactly(KEY, 5), secs(1));
    }
}

#[test]
fn a_dropped_hold_keeps_its_estimate_and_a_refused_one_costs_nothing() {
    for (limiter, _) in each(OPEN, FIVE) {
        assert_allowed(limiter.hold(KEY, 3).unwrap().decision(), 2);
        assert_exhausted(limiter.hold(KEY, 3).unwrap_err(), secs(1));
        assert_allowed(limiter.peek(KEY, 1), 2);
    }
}

#[test]
fn a_late_settlement_does_not_repay_what_has_refilled() {
    for (limiter, clock) in each(OPEN, FIVE) {
        let hold = limiter.hold(KEY, 5).unwrap();
        clock.set(secs(5));
        limiter.sweep();
        limiter.drain(KEY);
        hold.settle(0).unwrap();
        assert_exhausted(limiter.check(KEY, 1), secs(1));
    }
}

#[test]
fn holds_are_settled_to_the_real_cost_lower_or_higher() {
    for (actual, passes) in [(100, 91), (6_000, 2)] {
        for (limiter, _) in each(OPEN, Quota::per_minute(10_000)) {
            let holds = (0..200).map_while(|_| limiter.hold(KEY, 1_000).ok());
            assert_eq!(holds.map(|hold| hold.settle(actual).unwrap()).count(), passes);
        }
    }
}

#[test]
fn a_hold_behind_older_debt_is_given_back_in_full() {
    for (limiter, clock) in each(OPEN, Quota::per_minute(10_000)) {
        assert_allowed(limiter.check(KEY, 5_000), 5_000);
        let hold = limiter.hold(KEY, 1_000).unwrap();
        clock.set(secs(10));
        let before = limiter.peek(KEY, 1).remaining();
        hold.settle(100).unwrap();
        assert_eq!(limiter.peek(KEY, 1).remaining(), before + 900);
    }
}

#[test]
fn a_hold_owes_more_even_after_its_key_was_dropped() {
    for (limiter, clock) in each(OPEN, FIVE) {
        let hold = limiter.hold(KEY, 1).unwrap();
        clock.set(secs(60));
        limiter.sweep();
        hold.settle(4).unwrap();
        assert_allowed(limiter.peek(KEY, 1), 2);
    }
}

#[test]
fn a_hold_outlives_its_key_and_handle_on_another_thread() {
    let limiter = Limiter::<String>::builder(FIVE).clock(ManualClock::new()).build();
    let hold = limiter.clone().hold(String::from("alice").as_str(), 5).unwrap();
    thread::spawn(move || hold.settle(2)).join().unwrap().unwrap();
    assert_allowed(limiter.peek("alice"), 3);
}

#[test]
fn fifty_parallel_guesses_get_five_tries_and_only_failures_count() {
    for (limiter, _) in each(OPEN, Quota::per_hour(5)) {
        for _ in 0..20 {
            limiter.hold(KEY, 1).unwrap().settle(0).unwrap();
        }
        let tries = Mutex::new(Vec::new());
        let admitted = race(50, |_| {
            limiter.hold(KEY, 1).map(|hold| tries.lock().unwrap().push(hold)).is_ok().into()
        });
        assert_eq!(admitted, 5);
        drop(tries);
        assert!(!limiter.check(KEY, 1).is_allowed());
    }
}

#[test]
fn an_overrun_settled_after_a_downgrade_is_repaid_at_the_rate_that_admitted_it() {
    let clock = dripgate::ManualClock::new();
    let limiter = dripgate::Limiter::builder(Quota::per_minute(6_000)).clock(clock.clone()).build();
    let hold = limiter.hold("acme", 1_000).unwrap();
    limiter.set_quota(Quota::per_hour(10));
    clock.advance(secs(30));
    hold.settle(6_010).unwrap();
    // 5,000 tokens at 100 a second, and then one at the new rate.
    assert_eq!(limiter.check("acme").retry_after(), Some(secs(50 + 360)));
}
