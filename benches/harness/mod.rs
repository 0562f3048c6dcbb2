//! What the benchmarks of single decisions share: keys, contenders and a stopwatch.

#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod contenders;
pub mod keys;
pub mod median;

use std::sync::Barrier;
use std::time::{Duration, Instant};

/// Runs `work(thread)` on that many threads, after an untimed `warm_up(thread)`. Returns the time
/// from the first start to the last finish, and the sum of the results.
pub fn time_threads(
    threads: usize,
    warm_up: impl Fn(usize) + Sync,
    work: impl Fn(usize) -> usize + Sync,
) -> (Duration, usize) {
    let barrier = Barrier::new(threads);
    let run = |thread| {
        warm_up(thread);
        barrier.wait();
        let start = Instant::now();
        let count = work(thread);
        (start, Instant::now(), count)
    };
    let spans: Vec<_> = std::thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|thread| scope.spawn(move || run(thread))).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).collect()
    });
    let start = spans.iter().map(|span| span.0).min().unwrap();
    let end = spans.iter().map(|span| span.1).max().unwrap();
    (end - start, spans.iter().map(|span| span.2).sum())
}
