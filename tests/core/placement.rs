//! At its stated capacity, a `FixedLimiter` turns away fewer than one new key in a million.
//!
//! Each table draws a hash seed of its own, so these are samples. The quick ones catch bad mixing or
//! placement. The ignored one is large enough to measure the rate:
//! `cargo test --release --test core -- --ignored --nocapture placement`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use dripgate::{FixedLimiter, ManualClock, Refusal};
use fastrand::Rng;

use crate::support::*;

/// Ways to number clients: in sequence, and in strides that leave the low bits alike.
const PATTERNS: [fn(u32) -> IpAddr; 5] = [
    |n| Ipv4Addr::from(n).into(),
    |n| Ipv4Addr::from(n.rotate_left(8)).into(),
    |n| Ipv4Addr::from(n.reverse_bits()).into(),
    |n| Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(n)).into(),
    |n| Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(n) << 64).into(),
];

/// Fills a table and then replaces all its keys `turnovers` times, with one key going idle for each
/// that arrives. Returns how many were turned away.
fn turned_away(capacity: u32, turnovers: u32, address: fn(u32) -> IpAddr, rng: &mut Rng) -> u64 {
    let clock = ManualClock::new();
    let quota = quota(1, nanos(1), 2 * u64::from(capacity));
    let table =
        FixedLimiter::<IpAddr>::builder(quota, capacity as usize).clock(clock.clone()).build();
    let mut leaving: Vec<u32> = (0..capacity).collect();
    let mut refused = 0;
    for round in 0..=turnovers {
        // Keys leave in the next round, in their order of arrival at first and later at random.
        if round > turnovers / 2 {
            rng.shuffle(&mut leaving);
        }
        for (arrives, leaves) in (0..).zip(&leaving) {
            clock.advance(nanos(1));
            let key = address(round * capacity + arrives);
            let refusal = table.check_n(&key, (capacity - arrives + leaves).into()).refusal();
            assert!(matches!(refusal, None | Some(Refusal::AtCapacity)));
            refused += u64::from(refusal.is_some());
        }
    }
    assert!(table.len() as u64 + refused >= capacity.into(), "the table was not at capacity");
    refused
}

/// Sends at least `keys` keys in each pattern. Returns how many were sent and turned away.
fn sample(capacity: u32, turnovers: u32, keys: u32) -> (u64, u64) {
    let mut rng = Rng::with_seed(capacity.into());
    let each_table = capacity * (turnovers + 1);
    let tables = PATTERNS.repeat(keys.div_ceil(each_table) as usize);
    let refused = tables.iter().map(|&it| turned_away(capacity, turnovers, it, &mut rng)).sum();
    let sent = tables.len() as u64 * u64::from(each_table);
    println!("capacity {capacity}, {turnovers} turnovers: {refused} of {sent} turned away");
    (sent, refused)
}

/// Of about 300,000 keys, a table that just keeps its word turns away more once in a million runs.
const BAD_LUCK: u64 = 5;

#[test]
fn a_table_fills_to_its_capacity() {
    let samples = [1, 13, 20, 64, 100, 1_000, 20_000].map(|capacity| sample(capacity, 0, 5_000).1);
    assert!(samples.iter().sum::<u64>() <= BAD_LUCK);
}

#[test]
fn a_table_at_its_capacity_keeps_finding_room_under_churn() {
    let samples = [20, 64, 100, 1_000, 4_000].map(|capacity| sample(capacity, 5, 8_000).1);
    assert!(samples.iter().sum::<u64>() <= BAD_LUCK);
}

#[test]
#[ignore = "sends 210 million keys; run it with --release"]
fn fewer_than_one_new_key_in_a_million_is_turned_away() {
    let mut missed = Vec::new();
    for capacity in [20, 64, 100, 256, 1_000, 30_000, 1_000_000] {
        for turnovers in [0, 4] {
            let (sent, refused) = sample(capacity, turnovers, 3_000_000);
            missed.extend((refused * 1_000_000 >= sent).then_some((capacity, turnovers)));
        }
    }
    assert_eq!(missed, []);
}
