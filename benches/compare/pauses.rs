//! The slowest decisions while a limiter grows, goes idle and shrinks, on the system allocator.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::harness::contenders::{Contender, FIXED, GOVERNOR, LIMITER, Plan, build};
use crate::harness::keys::ipv4;
use crate::harness::median::median;
use crate::table::Table;

const SPIKE: u64 = 3_000_000;

/// New keys after the spike has gone idle: enough for a `Limiter` to drop it all.
const TRICKLE: u64 = 300_000;

/// Longer than the spike takes, so that every key of it is in debt at its end.
const PLAN: Plan = Plan { interval: Duration::from_secs(2), burst: 1 };

const RUNS: usize = 3;

/// p99, p99.99 and the maximum in microseconds.
fn run(contender: &Contender<IpAddr>) -> [f64; 3] {
    let mut times = vec![Duration::MAX; (SPIKE + TRICKLE) as usize];
    let mut allowed = 0;
    for (n, time) in (0..).zip(&mut times) {
        if n == SPIKE {
            std::thread::sleep(PLAN.interval);
        }
        let (key, start) = ([ipv4(n)], Instant::now());
        allowed += (contender.decide)(&key);
        *time = start.elapsed();
    }
    assert!(times.len() - allowed <= 3, "{} refused new keys", contender.name);
    times.sort_unstable();
    [0.99, 0.9999, 1.0]
        .map(|rank| times[((times.len() - 1) as f64 * rank) as usize].as_secs_f64() * 1e6)
}

pub fn grow_and_shrink() {
    const IDLE: &str = "the stopwatch alone";
    let names = [IDLE, GOVERNOR, FIXED, LIMITER];
    let make = |name| match name {
        IDLE => Contender::each(name, |_| true),
        _ => build(name, PLAN, SPIKE as usize),
    };
    let runs: Vec<_> = (0..RUNS).map(|_| names.map(|name| run(&make(name)))).collect();
    let columns = ["p99", "p99.99", "maximum", "worst maximum"];
    let mut table = Table::new(
        "Pauses while 3M keys arrive, go idle and are replaced",
        "microseconds",
        &columns,
    )
    .with_decimals(2);
    for (row, name) in names.into_iter().enumerate() {
        let figures = |column: usize| runs.iter().map(move |run| run[row][column]);
        let mut cells: Vec<f64> = (0..3).map(|column| median(figures(column))).collect();
        cells.push(figures(2).fold(0.0, f64::max));
        table.row(name, cells);
    }
}
