//! The grid under criterion, for following one cell through a change.
//!
//! `cargo bench --bench decisions -- 'IPv4/100000/1/Fixed$'`. For ratios between limiters use
//! `compare`, which interleaves them.

mod harness;

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use harness::contenders::{ALL, Plan, build, fill};
use harness::keys::{Key, Spread, draw, ipv4, text};
use harness::time_threads;

/// Requests for each thread in one iteration.
const REQUESTS: usize = 1_000_000;

fn cells<K: Key>(criterion: &mut Criterion, label: &str, key: fn(u64) -> K) {
    for keys in [1_000, 100_000, 1_000_000] {
        // Built on first use, so that a filter skips the set-up too.
        let requests =
            LazyCell::new(|| [0, 1].map(|seed| draw(key, keys, Spread::Uniform, REQUESTS, seed)));
        for threads in [1, 2] {
            let mut group = criterion.benchmark_group(format!("{label}/{keys}/{threads}"));
            group
                .throughput(Throughput::Elements((REQUESTS * threads) as u64))
                .sampling_mode(SamplingMode::Flat);
            for name in ALL {
                let contender = LazyCell::new(|| {
                    let contender = build(name, Plan::ROOMY, keys as usize);
                    fill(&contender, key, keys);
                    contender
                });
                group.bench_function(name, |bencher| {
                    let (decide, requests) = (&contender.decide, &*requests);
                    bencher.iter_custom(|iterations| {
                        let work = |thread: usize| {
                            (0..iterations).map(|_| decide(&requests[thread])).sum()
                        };
                        time_threads(threads, |_| {}, work).0
                    });
                });
            }
        }
    }
}

fn grid(criterion: &mut Criterion) {
    cells(criterion, "IPv4", ipv4);
    cells(criterion, "string", text::<32>);
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(2));
    targets = grid
}
criterion_main!(benches);
