//! A batch is its checks, in order.

use dripgate::{FixedLimiter, Limiter, Quota};
use fastrand::Rng;

use crate::any::{KEYED, Kind};
use crate::support::*;

const FIVE: Quota = Quota::per_second(1).with_burst(5);

#[test]
fn a_batch_of_any_length_decides_as_single_checks_do() {
    let mut rng = Rng::with_seed(4);
    for ((batched, one), (single, other)) in each(KEYED, FIVE).zip(each(KEYED, FIVE)) {
        for len in (0..70).chain([127, 128, 129, 1_000]) {
            let requests: Vec<_> = (0..len).map(|_| (rng.u64(..40), rng.u64(..7))).collect();
            let mut decisions = Vec::new();
            batched.check_batch(&requests, |index, decision| decisions.push((index, decision)));
            let expected = requests.iter().map(|&(key, cost)| single.check(key, cost));
            assert_eq!(decisions, expected.enumerate().collect::<Vec<_>>());

            one.advance(millis(rng.u64(..3_000)));
            other.set(one.elapsed());
        }
    }
}

#[test]
fn a_batch_ends_at_the_first_gap_in_its_iterator() {
    let gapped = || {
        let mut items = [Some((&1, 1)), None, Some((&2, 1))].into_iter();
        std::iter::from_fn(move || items.next()?)
    };
    let mut calls = 0;
    Limiter::<u64>::new(FIVE).check_batch(gapped(), |_, _| calls += 1);
    FixedLimiter::<u64>::new(FIVE, 10).check_batch(gapped(), |_, _| calls += 1);
    assert_eq!(calls, 2);
}

#[test]
fn a_callback_may_check_the_keys_that_are_still_to_come() {
    for (limiter, _) in each(KEYED, FIVE) {
        assert!((0..40).all(|key| limiter.check(key, 1).is_allowed()));
        let requests: Vec<_> = (0..80).map(|key| (key, 1)).collect();
        limiter.check_batch(&requests, |index, decision| {
            assert_eq!(decision.is_allowed(), index == 0, "key {index}");
            let next = index as u64 + 1;
            let there = limiter.peek(next, 1).remaining();
            limiter.check_batch(&[(next, there)], |_, inner| assert_allowed(inner, 0));
        });
    }
}

#[test]
fn a_callback_may_reset_evict_and_replan_the_keys_that_are_still_to_come() {
    for (limiter, _) in each(&[Kind::Keyed], FIVE) {
        (0..4).for_each(|key| limiter.drain(key));
        let mut remaining = Vec::new();
        limiter.check_batch(&[(0, 1), (1, 1), (2, 1), (3, 1)], |index, decision| {
            remaining.push(decision.is_allowed().then(|| decision.remaining()));
            match index {
                0 => limiter.refund(1, 2),
                1 => {
                    limiter.reset(2);
                    limiter.sweep();
                }
                _ => limiter.keyed().set_quota(FIVE.with_burst(9)),
            }
        });
        assert_eq!(remaining, [None, Some(1), Some(4), Some(3)]);
        assert_allowed(limiter.peek(2, 1), 8);
    }
}
