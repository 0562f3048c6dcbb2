//! Timing contenders side by side.

use crate::harness::contenders::{Contender, SKETCH};
use crate::harness::median::median;
use crate::harness::time_threads;

/// Rounds in a race. Each contender runs once a round, and its median counts.
pub const ROUNDS: usize = 7;

/// Timed requests in a round, for each of two threads. As many untimed ones warm the caches first.
pub const ROUND: usize = 150_000;

/// Requests to draw for one thread, so that no round repeats another.
pub const DRAWN: usize = 2 * ROUNDS * ROUND;

/// Nanoseconds of wall time for each decision, over all threads, for each contender.
///
/// `requests` has one list for each thread. Every exact contender must admit that `share` of them.
pub fn race<K: Sync>(contenders: &[Contender<K>], requests: &[Vec<K>], share: f64) -> Vec<f64> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for round in 0..ROUNDS {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            let part = |thread: usize, half: usize| {
                (contender.decide)(requests[thread].chunks(ROUND).nth(2 * round + half).unwrap())
            };
            let (time, allowed) = time_threads(
                requests.len(),
                |thread| _ = part(thread, 0),
                |thread| part(thread, 1),
            );
            let decisions = (ROUND * requests.len()) as f64;
            let off = (allowed as f64 / decisions - share).abs();
            assert!(
                off < 1e-4 || contender.name == SKETCH,
                "{} admitted {allowed} of {decisions}",
                contender.name
            );
            samples.push(time.as_nanos() as f64 / decisions);
        }
    }
    samples.into_iter().map(median).collect()
}
