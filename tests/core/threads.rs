//! Threads racing on the real map and table. The clock stands still during each race, so the right
//! counts are exact however the threads are scheduled.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dripgate::{Bucket, Clock, FixedLimiter, Limiter, ManualClock, Quota, check_all};

use crate::any::{ALL, Any, KEYED, Kind, OPEN};
use crate::support::*;

/// How many of `keys` pass with one request each.
fn send(limiter: &Any, keys: impl IntoIterator<Item = u64>) -> u64 {
    keys.into_iter().map(|key| u64::from(limiter.check(key, 1).is_allowed())).sum()
}

#[test]
fn racing_threads_share_exactly_the_burst() {
    for (limiter, _) in each(ALL, Quota::per_hour(20_000)) {
        assert_eq!(race(4, |_| send(&limiter, std::iter::repeat_n(KEY, 10_000))), 20_000);
    }
}

#[test]
fn four_first_requests_on_the_real_clock_all_pass_and_a_fifth_does_not() {
    const KEYS: u64 = 100_000;
    let quota = Quota::per_minute(1).with_burst(4);
    for &kind in ALL {
        let keyed = Any::new(kind, quota, 2 * KEYS as usize, Clock::default());
        // Released together again and again, so that the threads stay on the same keys.
        for start in (0..KEYS).step_by(1_000) {
            let limiter = |_| match kind {
                Kind::Bucket => Any::Bucket(Bucket::new(quota)),
                _ => keyed.clone(),
            };
            let limiters: Vec<_> = (0..1_000).map(limiter).collect();
            let send_all = |_| limiters.iter().zip(start..).map(|(it, key)| send(it, [key])).sum();
            assert_eq!((race(4, send_all), send_all(0)), (4_000, 0), "{kind:?}");
        }
    }
}

#[test]
fn every_key_gets_exactly_its_burst_while_it_is_being_evicted() {
    const KEYS: u64 = 150;
    for (limiter, clock) in each_sized(KEYED, Quota::per_second(3), 3 * KEYS as usize) {
        let rounds = || {
            for round in 0..60 {
                // All keys go idle. Half of them come back, and new ones compete for their slots.
                clock.advance(secs(1));
                let requests: Vec<_> = (0..KEYS).map(|key| (round * KEYS / 2 + key, 1)).collect();
                let admitted: Vec<_> = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
                let count = |index: usize, allowed: bool| {
                    admitted[index].fetch_add(allowed.into(), Relaxed);
                };
                race(4, |thread| {
                    if thread == 0 {
                        limiter.check_batch(&requests, |index, it| count(index, it.is_allowed()));
                    } else {
                        for (index, &(key, cost)) in requests.iter().enumerate() {
                            count(index, limiter.check(key, cost).is_allowed());
                        }
                    }
                    0
                });
                assert!(admitted.iter().all(|count| count.load(Relaxed) == 3), "{admitted:?}");
            }
        };
        while_repeating(|| limiter.sweep(), rounds);
    }
}

/// Keeps changing the quota and sweeping while `work` runs.
fn while_replanning<T>(limiter: &Any, plans: &[Quota], work: impl FnOnce() -> T) -> T {
    let mut plans = plans.iter().cycle();
    let meddle = || {
        if let Any::Keyed(limiter) = limiter {
            limiter.set_quota(*plans.next().unwrap());
            limiter.sweep();
        }
    };
    while_repeating(meddle, work)
}

#[test]
fn changing_quotas_under_load_neither_mints_nor_loses_a_token() {
    let plans = [Quota::per_hour(50), Quota::per_day(7), Quota::per_second(30)];
    for (limiter, clock) in each(&[Kind::Keyed], plans[0]) {
        while_replanning(&limiter, &plans, || {
            for _ in 0..30 {
                clock.advance(secs(30 * DAY));
                let with = |plan, turn: u64| limiter.keyed().check_with(&(turn % 8), plan, 1);
                let raced = race(4, |thread| match plans.get(thread as usize) {
                    Some(&plan) => {
                        (0..120).map(|turn| u64::from(with(plan, turn).is_allowed())).sum()
                    }
                    None => send(&limiter, (0..120).map(|turn| turn % 8)),
                });
                let rest = (0..8 * 51).filter(|&turn| with(plans[0], turn).is_allowed()).count();
                assert_eq!(raced + rest as u64, 8 * 50);
            }
        });
    }
}

#[test]
fn refunds_charges_and_holds_all_count_under_eviction_and_quota_changes() {
    const BURST: u64 = 1_000_000;
    let plans = [Quota::per_second(1).with_burst(BURST), Quota::per_minute(7).with_burst(BURST)];
    for (limiter, _) in each(OPEN, plans[0]) {
        // Without `keep`, the key is idle again and again, and so is evicted.
        for keep in [0, 1] {
            let turns = |_| {
                for _ in 0..1_000 {
                    assert!(limiter.check(KEY, 3).is_allowed());
                    limiter.charge(KEY, 2).unwrap();
                    limiter.refund(KEY, 5 - keep);
                    limiter.hold(KEY, 4).unwrap().settle(keep).unwrap();
                }
                2_000 * keep
            };
            let kept = while_replanning(&limiter, &plans, || race(4, turns));
            assert_eq!(limiter.peek(KEY, 1).remaining(), BURST - kept);
        }
    }
}

#[test]
fn racing_combined_checks_spend_on_every_limit_or_on_none() {
    for _ in 0..40 {
        let clock = ManualClock::new();
        let users = Limiter::<u64>::builder(Quota::per_hour(100)).clock(clock.clone()).build();
        let edge =
            FixedLimiter::<u64>::builder(Quota::per_hour(2), 400).clock(clock.clone()).build();
        let overall = Bucket::with_clock(Quota::per_hour(1_000), clock);
        let admitted = race(4, |user| {
            let check =
                |ip| check_all((edge.claim(&ip, 1), users.claim(&user, 1), overall.claim(1)));
            (0..100).map(|ip| u64::from(check(ip).is_allowed())).sum()
        });
        assert_eq!(admitted, 200);
        assert_eq!(overall.peek().remaining(), 800);
        assert_eq!((0..4).map(|user| users.peek(&user).remaining()).sum::<u64>(), 200);
    }
}

#[test]
fn racing_newcomers_fill_the_cap_and_never_pass_it() {
    const CAP: u64 = 300;
    for (limiter, clock) in each_sized(&[Kind::Keyed], Quota::per_second(1), CAP as usize) {
        let rounds = || {
            for round in 0..30 {
                clock.advance(secs(1));
                let keys = |thread| (0..CAP / 2).map(move |key| (round * 5 + thread) * CAP + key);
                // A newcomer does not wait for another thread's sweep, so one more comes after.
                let raced = race(4, |thread| send(&limiter, keys(thread)));
                let late = send(&limiter, (0..CAP).map(|key| (round * 5 + 4) * CAP + key));
                assert_eq!((raced + late, limiter.len()), (CAP, CAP as usize));
            }
        };
        while_repeating(|| assert!(limiter.len() <= CAP as usize), rounds);
    }
}
