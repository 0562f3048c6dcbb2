//! Idle keys go, and keys in debt stay.

use dripgate::Quota;

use crate::any::{KEYED, Kind};
use crate::support::*;

const FIVE: Quota = Quota::per_second(1).with_burst(5);

#[test]
fn a_sweep_drops_idle_keys_and_keeps_debt() {
    const BUSY: u64 = u64::MAX;
    for (limiter, clock) in each_sized(KEYED, FIVE, 200_000) {
        assert!((0..100_000).all(|key| limiter.check(key, 1).is_allowed()));
        limiter.drain(BUSY);
        assert_eq!(limiter.len(), 100_001);

        clock.set(secs(2));
        limiter.sweep();
        assert_eq!(limiter.len(), 1);
        assert_exhausted(limiter.admits_exactly(BUSY, 2), secs(1));

        clock.set(secs(10));
        limiter.sweep();
        assert_eq!(limiter.len(), 0);
    }
}

#[test]
fn a_key_stays_until_the_last_nanosecond_of_its_debt() {
    for (limiter, clock) in each(KEYED, FIVE) {
        limiter.drain(KEY);
        for (at, len) in [(secs(5) - nanos(1), 1), (secs(5), 0)] {
            clock.set(at);
            limiter.sweep();
            assert_eq!(limiter.len(), len);
        }
    }
}

#[test]
fn what_spends_nothing_adds_no_key() {
    for (limiter, _) in each(KEYED, FIVE) {
        assert_allowed(limiter.peek(1, 1), 5);
        assert_allowed(limiter.check(2, 0), 5);
        assert!(!limiter.check(3, 6).is_allowed());
        assert_eq!(limiter.len(), 0);
    }
    for (limiter, _) in each(&[Kind::Keyed], FIVE) {
        limiter.refund(1, 1);
        limiter.reset(2);
        limiter.charge(3, 0).unwrap();
        assert!(limiter.keyed().is_empty());
    }
}

#[test]
fn a_flood_of_new_keys_evicts_itself_and_never_a_key_in_debt() {
    for (limiter, clock) in each_sized(KEYED, quota(1, millis(1), 1_000_000), 16_000) {
        limiter.drain(KEY);
        // 100 keys are in debt at a time.
        for key in 100..60_100 {
            clock.advance(nanos(10_000));
            assert!(limiter.check(key, 1).is_allowed());
        }
        assert!(limiter.len() < 8_000, "{} keys are held", limiter.len());
        assert_eq!(limiter.peek(KEY, 1).remaining(), 600);
    }
}

#[test]
fn a_key_that_was_paid_off_early_is_swept_at_once() {
    for (limiter, _) in each(&[Kind::Keyed], Quota::per_day(5)) {
        let hold = limiter.hold(1, 5).unwrap();
        limiter.drain(2);
        limiter.drain(3);
        limiter.sweep();
        assert_eq!(limiter.len(), 3);

        hold.settle(0).unwrap();
        limiter.refund(2, 5);
        limiter.reset(3);
        limiter.sweep();
        assert_eq!(limiter.len(), 0);
    }
}

#[test]
fn each_key_goes_idle_by_its_own_quota() {
    for (limiter, clock) in each(&[Kind::Keyed], Quota::per_minute(1)) {
        let limiter = limiter.keyed();
        assert!(limiter.check_with(&1, Quota::per_second(1), 1).is_allowed());
        assert!(limiter.check(&2).is_allowed());
        assert!(limiter.check_with(&3, Quota::per_hour(1), 1).is_allowed());
        for (at, len) in [(0, 3), (1, 2), (60, 1), (3_599, 1), (3_600, 0)] {
            clock.set(secs(at));
            limiter.sweep();
            assert_eq!(limiter.len(), len, "at {at} s");
        }
    }
}

#[test]
fn clients_that_keep_returning_stay_until_they_stop() {
    const CLIENTS: u64 = 50_000;
    let clock = dripgate::ManualClock::new();
    let limiter = dripgate::Limiter::builder(Quota::per_second(1_000)).clock(clock.clone()).build();
    let send = |keys: std::ops::Range<u64>, gap| {
        for key in keys {
            assert!(limiter.check(&key).is_allowed());
            clock.advance(gap);
        }
    };
    // Each client is in debt for 1 ms in every 500.
    (0..6).for_each(|_| send(0..CLIENTS, nanos(10_000)));
    assert_eq!(limiter.len() as u64, CLIENTS);

    send(CLIENTS..4 * CLIENTS, nanos(100_000));
    assert!((limiter.len() as u64) < CLIENTS / 2, "{} keys are left", limiter.len());
}
