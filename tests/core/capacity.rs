//! What happens when there is no room for a new key.

use dripgate::{FixedLimiter, Limiter, ManualClock, Quota, Refusal};

use crate::any::{Any, KEYED, Kind};
use crate::support::*;

const TWO: Quota = Quota::per_hour(1).with_burst(2);

/// Sends one request for each of 1,000 new keys, and returns how many passed.
fn flood(limiter: &Any) -> usize {
    (1_000..2_000).filter(|&key| limiter.check(key, 1).is_allowed()).count()
}

#[test]
fn a_flood_at_the_cap_does_not_push_out_a_key_in_debt() {
    for (limiter, clock) in each_sized(KEYED, TWO, 20) {
        limiter.drain(KEY);
        clock.set(secs(1));
        let admitted = flood(&limiter);
        assert_eq!(limiter.len(), admitted + 1);
        clock.set(secs(2));
        assert_exhausted(limiter.check(KEY, 1), secs(3_598));
    }
}

#[test]
fn a_limiter_holds_exactly_its_cap() {
    for cap in [0, 1, 20, 5_000] {
        for (limiter, _) in each_sized(&[Kind::Keyed], TWO, cap) {
            for key in 0..cap + 1_000 {
                let expected = (key >= cap).then_some(Refusal::AtCapacity);
                assert_eq!(limiter.check(key as u64, 1).refusal(), expected);
                assert_eq!(limiter.len(), cap.min(key + 1));
            }
        }
    }
}

#[test]
fn a_newcomer_is_told_when_there_will_be_room() {
    for (limiter, clock) in each_sized(KEYED, TWO, 20) {
        flood(&limiter);
        clock.set(secs(600));
        let refusal = limiter.check(KEY, 1);
        assert_refused(refusal, Refusal::AtCapacity, Some(secs(3_000)));
        assert_eq!((refusal.remaining(), refusal.limit()), (0, 2));
        assert_eq!(limiter.peek(KEY, 1), refusal);

        clock.set(secs(3_600) - nanos(1));
        assert_refused(limiter.check(KEY, 1), Refusal::AtCapacity, Some(nanos(1)));
        clock.set(secs(3_600));
        assert_allowed(limiter.check(KEY, 1), 1);
    }
}

#[test]
fn the_hint_is_enough_when_the_held_keys_have_spent_more_since() {
    for (limiter, clock) in each_sized(KEYED, TWO, 20) {
        flood(&limiter);
        flood(&limiter);
        clock.set(secs(3_600));
        assert_refused(limiter.check(KEY, 1), Refusal::AtCapacity, Some(secs(3_600)));
    }
}

#[test]
fn there_is_no_hint_where_no_room_can_come() {
    for (limiter, _) in each_sized(KEYED, Quota::per_second(0).with_burst(1), 20) {
        flood(&limiter);
        assert_refused(limiter.check(KEY, 1), Refusal::AtCapacity, None);
    }
    for (limiter, _) in each_sized(&[Kind::Keyed], TWO, 0) {
        assert_refused(limiter.check(KEY, 1), Refusal::AtCapacity, None);
    }
}

#[test]
fn a_cost_that_can_never_pass_is_too_large_even_at_the_cap() {
    for (limiter, _) in each_sized(KEYED, TWO, 20) {
        flood(&limiter);
        assert_refused(limiter.check(KEY, 3), Refusal::TooLarge, None);
    }
}

#[test]
fn one_idle_key_in_any_shard_makes_room_for_one_newcomer() {
    const CAP: u64 = 8_192;
    for (limiter, clock) in each_sized(&[Kind::Keyed], quota(1, secs(1), 10_000), CAP as usize) {
        assert!((0..CAP).all(|key| limiter.check(key, key + 1).is_allowed()));
        for second in 1..50 {
            clock.set(secs(second));
            limiter.drain(CAP + second);
            assert_eq!(limiter.check(u64::MAX, 1).refusal(), Some(Refusal::AtCapacity));
        }
    }
}

#[test]
fn a_charge_that_finds_no_room_says_so() {
    for (limiter, clock) in each_sized(&[Kind::Keyed], TWO, 1) {
        let hold = limiter.hold(1, 1).unwrap();
        assert_eq!(limiter.charge(2, 1), Err(Refusal::AtCapacity));
        assert_eq!(limiter.hold(2, 1).unwrap_err().refusal(), Some(Refusal::AtCapacity));

        clock.set(secs(3_600));
        assert_eq!(limiter.charge(2, 1), Ok(()));
        assert_eq!(hold.settle(2), Err(Refusal::AtCapacity));
        assert_eq!(limiter.len(), 1);
    }
}

fn lenient() -> [Any; 2] {
    let map = Limiter::builder(TWO).max_keys(20).clock(ManualClock::new());
    let table = FixedLimiter::builder(TWO, 20).clock(ManualClock::new());
    [
        Any::Keyed(map.allow_at_capacity(true).build()),
        Any::Fixed(table.allow_at_capacity(true).build()),
    ]
}

#[test]
fn newcomers_can_be_let_through_unrecorded_while_known_keys_stay_limited() {
    for limiter in lenient() {
        limiter.drain(KEY);
        assert_eq!(flood(&limiter), 1_000);
        let held = limiter.len();
        for _ in 0..5 {
            assert_allowed(limiter.check(1, 1), 1);
        }
        assert_allowed(limiter.peek(1, 1), 2);
        assert_refused(limiter.check(1, 3), Refusal::TooLarge, None);
        assert_exhausted(limiter.check(KEY, 1), secs(3_600));

        let mut allowed = Vec::new();
        limiter.check_batch(&[(1, 2), (KEY, 1), (1, 2)], |_, it| allowed.push(it.is_allowed()));
        assert_eq!(allowed, [true, false, true]);
        assert_eq!(limiter.len(), held);
    }
}

#[test]
fn a_hold_that_was_let_through_unrecorded_gives_back_nothing() {
    let [limiter, _] = lenient();
    flood(&limiter);
    let (free, owing) = (limiter.hold(KEY, 2).unwrap(), limiter.hold(KEY, 2).unwrap());
    assert_eq!(limiter.charge(KEY, 1), Err(Refusal::AtCapacity));

    limiter.reset(1_000);
    limiter.drain(KEY);
    free.settle(0).unwrap();
    assert_exhausted(limiter.check(KEY, 1), secs(3_600));
    owing.settle(1).unwrap();
    assert_exhausted(limiter.check(KEY, 1), secs(7_200));
}

#[test]
fn a_cost_of_zero_needs_room_but_takes_none() {
    let limiter = dripgate::Limiter::builder(Quota::per_day(1)).max_keys(1).build();
    assert!(limiter.check_n("first", 0).is_allowed());
    assert!(limiter.check("second").is_allowed());
    assert_eq!(limiter.check_n("first", 0).refusal(), Some(Refusal::AtCapacity));
}
