//! Boundaries, rounding and a clock that steps back.

use std::time::Duration;

use dripgate::{Quota, Refusal};

use crate::any::{ALL, OPEN};
use crate::support::*;

const FIVE: Quota = Quota::per_second(1).with_burst(5);

#[test]
fn a_full_bucket_admits_the_burst_however_long_it_was_idle() {
    for idle in [5, 6, 3_600] {
        for (limiter, clock) in each(ALL, FIVE) {
            assert_exhausted(limiter.admits_exactly(KEY, 5), secs(1));
            clock.set(secs(idle));
            assert_exhausted(limiter.admits_exactly(KEY, 5), secs(1));
        }
    }
}

#[test]
fn a_cost_above_the_burst_is_told_apart_from_one_that_must_wait() {
    for (limiter, _) in each(ALL, FIVE) {
        assert_refused(limiter.check(KEY, 6), Refusal::TooLarge, None);
        assert_allowed(limiter.check(KEY, 5), 0);
        assert_exhausted(limiter.check(KEY, 5), secs(5));
        assert_refused(limiter.check(KEY, u64::MAX), Refusal::TooLarge, None);
    }
}

#[test]
fn the_wait_counts_from_the_first_request() {
    for (limiter, clock) in each(ALL, quota(1, millis(100), 3)) {
        for (at, remaining) in [(7, 2), (8, 1), (9, 0)] {
            clock.set(millis(at));
            assert_allowed(limiter.check(KEY, 1), remaining);
        }
        let refusal = limiter.check(KEY, 1);
        assert_exhausted(refusal, millis(98));
        assert_eq!((refusal.reset_after(), refusal.limit()), (millis(298), 3));
    }
}

#[test]
fn a_period_of_zero_is_an_error() {
    assert!(Quota::new(1, Duration::ZERO).unwrap_err().to_string().contains("period"));
}

#[test]
fn a_rate_of_zero_never_refills() {
    for (limiter, clock) in each(ALL, Quota::per_second(0).with_burst(1)) {
        assert_refused(limiter.admits_exactly(KEY, 1), Refusal::Exhausted, None);
        clock.set(secs(YEAR));
        limiter.sweep();
        let refusal = limiter.check(KEY, 1);
        assert_refused(refusal, Refusal::Exhausted, None);
        assert_eq!(refusal.reset_after(), Duration::MAX);
    }
}

#[test]
fn a_burst_of_zero_admits_nothing() {
    for (limiter, clock) in each(ALL, Quota::per_second(1).with_burst(0)) {
        for at in [0, YEAR] {
            clock.set(secs(at));
            assert_refused(limiter.check(KEY, 1), Refusal::TooLarge, None);
        }
    }
}

#[test]
fn a_long_idle_time_at_a_high_rate_does_not_overflow() {
    for (limiter, clock) in each(ALL, Quota::per_second(1_000_000)) {
        limiter.drain(KEY);
        clock.set(secs(30 * DAY));
        assert_allowed(limiter.check(KEY, 1), 999_999);
    }
}

#[test]
fn an_overdraft_refuses_even_a_cost_of_zero_until_it_is_repaid() {
    for (limiter, clock) in each(OPEN, FIVE) {
        limiter.drain(KEY);
        assert_allowed(limiter.check(KEY, 0), 0);
        limiter.charge(KEY, 3).unwrap();
        assert_exhausted(limiter.check(KEY, 0), secs(3));
        clock.set(secs(3));
        assert_allowed(limiter.check(KEY, 0), 0);
        clock.set(secs(4) - nanos(1));
        assert_exhausted(limiter.check(KEY, 1), nanos(1));
        clock.set(secs(4));
        assert_allowed(limiter.check(KEY, 1), 0);
    }
}

#[test]
fn an_interval_is_not_rounded_to_microseconds() {
    for (limiter, clock) in each(ALL, Quota::per_second(80_000).with_burst(100_000)) {
        limiter.drain(KEY);
        clock.set(secs(1));
        assert_exhausted(limiter.admits_exactly(KEY, 80_000), nanos(12_500));
    }
}

#[test]
fn an_interval_below_a_nanosecond_still_limits() {
    for (limiter, clock) in each(ALL, Quota::per_second(2_000_000_000).with_burst(1_000)) {
        let send = |_| (0..250).map(|_| u64::from(limiter.check(KEY, 1).is_allowed())).sum();
        assert_eq!(race(4, send), 1_000);
        assert!(!limiter.check(KEY, 1).is_allowed());
        clock.set(nanos(100));
        assert_exhausted(limiter.admits_exactly(KEY, 200), nanos(1));
    }
}

#[test]
fn a_whole_period_refills_the_whole_count_and_no_sooner() {
    for (limiter, clock) in each(ALL, Quota::per_minute(700).with_burst(1_000)) {
        limiter.drain(KEY);
        clock.set(secs(60) - nanos(2));
        assert!(!limiter.check(KEY, 700).is_allowed());
        clock.set(secs(60));
        assert_allowed(limiter.check(KEY, 700), 0);
    }
    for (limiter, clock) in each(ALL, Quota::per_second(600_000_000)) {
        limiter.drain(KEY);
        clock.set(secs(1));
        assert_allowed(limiter.check(KEY, 600_000_000), 0);
        assert!(!limiter.check(KEY, 1).is_allowed());
    }
}

#[test]
fn a_huge_burst_is_counted_up_to_two_to_the_sixtieth() {
    let cases = [
        (Quota::per_day(1).with_burst(u32::MAX.into()), u64::from(u32::MAX)),
        (Quota::per_second(1).with_burst(u64::MAX), 1 << 60),
    ];
    for (quota, burst) in cases {
        for (limiter, _) in each(ALL, quota) {
            assert_allowed(limiter.check(KEY, 1), burst - 1);
            assert_allowed(limiter.check(KEY, burst - 1), 0);
            assert_eq!(limiter.check(KEY, 1).refusal(), Some(Refusal::Exhausted));
        }
    }
}

#[test]
fn a_clock_that_steps_back_and_forth_makes_no_tokens() {
    for (limiter, clock) in each(ALL, FIVE) {
        clock.set(secs(10));
        assert_allowed(limiter.check(KEY, 4), 1);
        let allowed = [5, 10].repeat(10).into_iter().filter(|&at| {
            clock.set(secs(at));
            limiter.check(KEY, 1).is_allowed()
        });
        assert_eq!(allowed.count(), 1);
        clock.set(secs(11));
        assert_exhausted(limiter.admits_exactly(KEY, 1), secs(1));
    }
}

#[test]
fn the_end_of_time_never_admits_more_than_a_burst() {
    let quotas = [FIVE, quota(25_000_000_000, secs(1), u64::MAX), quota(1, nanos(u64::MAX), 2)];
    for quota in quotas {
        for (limiter, clock) in each(ALL, quota) {
            clock.set(Duration::MAX);
            limiter.drain(KEY);
            clock.advance(Duration::MAX);
            assert_eq!(limiter.check(KEY, 1).refusal(), Some(Refusal::Exhausted));
        }
    }
}

#[test]
fn a_peek_reports_what_is_there_and_takes_nothing() {
    for (limiter, _) in each(ALL, FIVE) {
        assert_allowed(limiter.peek(KEY, 5), 5);
        assert_allowed(limiter.check(KEY, 3), 2);
        assert_allowed(limiter.peek(KEY, 2), 2);
        assert_exhausted(limiter.peek(KEY, 3), secs(1));
        assert_exhausted(limiter.admits_exactly(KEY, 2), secs(1));
    }
}
