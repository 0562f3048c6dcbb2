//! Ten minutes of churn, spikes, quota changes and cancelled waits, with no clean-up call.
//! Run one at a time, each in a process of its own:
//!
//! `cargo test --release --features tokio --test memory -- --ignored --nocapture soak::usual`
//!
//! A run has three cycles of 20 periods, and a key is in debt for one period. In the first, the heap
//! must be flat after five periods. The others open with a spike, and must end with two thirds of
//! what it added given back. The rest is tables, which shrink slowly as new keys pass through them.
//!
//! The load is paced in real time, but it moves the limiter's clock itself, so a busy machine makes
//! the run longer and leaves the number of keys in debt as it is.
//! `DRIPGATE_SOAK_SECONDS` sets another length, with the same keys in it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use dripgate::{Limiter, ManualClock, Quota, Refusal};
use futures_util::future::join_all;

use crate::counting;

const CYCLE: u32 = 20;
const PERIODS: u32 = 3 * CYCLE;
/// Load is sent in this many slices a period, with a sleep after each.
const SLICES: u32 = 100;
const THREADS: u64 = 2;
/// New keys between two steps of the clock.
const STEP: u64 = 50;
/// The new keys in the period of a spike, as a multiple of the usual number.
const SPIKE: u64 = 8;

#[test]
#[ignore = "takes ten minutes"]
fn usual() {
    soak(100_000, 4_000_000);
}

#[test]
#[ignore = "takes ten minutes"]
fn tenfold() {
    soak(1_000_000, 40_000_000);
}

#[test]
#[ignore = "takes ten minutes"]
fn at_the_cap() {
    soak(200_000, 100_000);
}

/// Sends `keys` new keys in each period to a limiter that holds at most `cap`.
fn soak(keys: u64, cap: usize) {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let seconds = std::env::var("DRIPGATE_SOAK_SECONDS").map_or(600, |it| it.parse().unwrap());
    let period = Duration::from_secs(seconds) / PERIODS;
    let (admitted, refused, before) = (Timings::new(), Timings::new(), counting::total());
    let (quota, clock) = (Quota::new(1, period).unwrap(), ManualClock::new());
    let limiter = Limiter::builder(quota).max_keys(cap).clock(clock.clone()).build();
    let (start, next_slice) = (Instant::now(), AtomicU32::new(0));
    let run = &Run { limiter, clock, keys, period, start, next_slice, admitted, refused };

    let (peaks, cancelled) = thread::scope(|scope| {
        let waits = scope.spawn(|| run.cancel_waits());
        let peaks = scope.spawn(|| run.replan_and_watch(cap, before));
        let churners: Vec<_> = (0..THREADS).map(|it| scope.spawn(move || run.churn(it))).collect();
        let panics = churners.into_iter().filter_map(|churner| churner.join().err()).count();
        if panics > 0 {
            // Lets the threads that follow the clock come to an end.
            run.clock.set(Duration::MAX);
            panic!("a check failed");
        }
        (peaks.join().unwrap(), waits.join().unwrap())
    });

    println!("{cancelled} waits cancelled");
    println!("admitted newcomers: {}", run.admitted);
    println!("refused newcomers: {}", run.refused);
    assert!(cancelled > 0);
    let is_at_cap = keys as usize > cap;
    if is_at_cap {
        let room = cap as u64 * u64::from(PERIODS);
        println!("{}% of the room was used", 100 * run.admitted.count() / room);
        assert!(run.admitted.count() > room * 8 / 10, "idle keys held on to their room");
        assert!(run.refused.percentile(50) < 4 * run.admitted.percentile(50), "refusing is dear");
    } else {
        assert_eq!(run.refused.count(), 0);
    }

    let peak = |periods: &[isize]| *periods.iter().max().unwrap();
    let calm = |cycle: &[isize]| peak(&cycle[cycle.len() - 3..]);
    let (steady, spiked) = peaks.split_at(CYCLE as usize);
    let (warm, later) = (peak(&steady[5..10]), calm(steady));
    println!("{warm} KiB after warm-up, {later} KiB ten periods on");
    assert!(later < warm + warm / 10, "the heap grows under a steady load");
    for cycle in spiked.chunks(CYCLE as usize) {
        let (spike, after) = (peak(cycle), calm(cycle));
        println!("{spike} KiB in a spike, {after} KiB after it");
        if is_at_cap {
            assert!(spike < warm + warm / 4, "the cap did not hold the heap down");
        } else {
            assert!(spike > 2 * warm, "the spike did not show");
            assert!(after - warm < (spike - warm) / 3, "the heap did not come back");
        }
    }
}

struct Run {
    limiter: Limiter<u64>,
    clock: ManualClock,
    keys: u64,
    period: Duration,
    start: Instant,
    next_slice: AtomicU32,
    admitted: Timings,
    refused: Timings,
}

impl Run {
    fn start_of(&self, slice: u32) -> Duration {
        self.period * slice / SLICES
    }

    /// The number of each slice, once the limiter's clock has come to it.
    fn slices(&self) -> impl Iterator<Item = u32> {
        (0..PERIODS * SLICES).inspect(|&slice| {
            while self.clock.elapsed() < self.start_of(slice) {
                thread::sleep(self.start_of(1) / 4);
            }
        })
    }

    /// Sends slices of new keys, in turn with the other threads, and moves the clock along.
    fn churn(&self, thread: u64) {
        let mut keys = (1 << 32..).map(|index| index * THREADS + thread);
        let slices = std::iter::repeat_with(|| self.next_slice.fetch_add(1, Relaxed));
        for slice in slices.take_while(|&slice| slice < PERIODS * SLICES) {
            thread::sleep(self.start_of(slice).saturating_sub(self.start.elapsed()));
            let is_spike = slice >= CYCLE * SLICES && (slice / SLICES).is_multiple_of(CYCLE);
            let steps = self.keys * if is_spike { SPIKE } else { 1 } / u64::from(SLICES) / STEP;
            for _ in 0..steps {
                keys.by_ref().take(STEP as usize).for_each(|key| self.send(key));
                self.clock.advance(self.start_of(1) / steps as u32);
            }
        }
    }

    /// Checks a new key. Now and then, earlier keys come back under other quotas.
    fn send(&self, key: u64) {
        let start = Instant::now();
        match self.limiter.check(&key).refusal() {
            None => self.admitted.record(start.elapsed()),
            Some(Refusal::AtCapacity) => self.refused.record(start.elapsed()),
            Some(refusal) => panic!("a new key was refused: {refusal}"),
        }
        if key % 64 < THREADS {
            let earlier = key - self.keys / 2;
            let plan = self.limiter.quota().with_burst(key / 64 % 5_000);
            let _ = self.limiter.check_with(&earlier, plan, 0);
            let _ = self.limiter.check_n(&(earlier - THREADS), 0);
        }
    }

    /// Lines form on ever new keys. Some waits time out, and the rest are dropped.
    fn cancel_waits(&self) -> usize {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let patience = self.start_of(1) / 4;
        let cancel = |slice: u32| {
            let wait = |index: u32| async move {
                let key = u64::from(slice * 4 + index % 4);
                let claim =
                    self.limiter.claim(&key, 1).with_quota(Quota::new(1, self.period).unwrap());
                let wait = claim.wait_timeout(patience * (index % 3) / 2);
                let outcome = tokio::time::timeout(patience * 3 / 4, wait).await;
                outcome.map_or(true, |ended| ended.is_err_and(|error| error.is_timeout()))
            };
            runtime.block_on(join_all((0..60).map(wait))).into_iter().filter(|&it| it).count()
        };
        self.slices().map(cancel).sum()
    }

    /// Sets a quota that is new each time, four times a period. Returns each one's peak KiB.
    fn replan_and_watch(&self, cap: usize, before: isize) -> Vec<isize> {
        let mut peaks = vec![0; PERIODS as usize];
        for slice in self.slices() {
            if slice.is_multiple_of(SLICES / 4) {
                self.limiter.set_quota(self.limiter.quota().with_burst(1 + u64::from(slice)));
            }
            let (period, keys) = ((slice / SLICES) as usize, self.limiter.len());
            assert!(keys <= cap);
            peaks[period] = peaks[period].max((counting::total() - before) >> 10);
            if slice % SLICES == SLICES - 1 {
                println!("period {period:2}: {keys:8} keys, peak {:7} KiB", peaks[period]);
            }
        }
        peaks
    }
}

/// A histogram of fixed size, in steps of 10 ns up to a millisecond.
struct Timings {
    steps: Vec<AtomicU64>,
    nanos: AtomicU64,
}

impl Timings {
    fn new() -> Self {
        Self { steps: (0..100_000).map(|_| AtomicU64::new(0)).collect(), nanos: AtomicU64::new(0) }
    }

    fn record(&self, time: Duration) {
        let nanos = time.as_nanos() as u64;
        self.steps[(nanos as usize / 10).min(self.steps.len() - 1)].fetch_add(1, Relaxed);
        self.nanos.fetch_add(nanos, Relaxed);
    }

    fn count(&self) -> u64 {
        self.steps.iter().map(|step| step.load(Relaxed)).sum()
    }

    /// In nanoseconds.
    fn percentile(&self, percent: u64) -> usize {
        let (rank, mut seen) = (self.count() * percent / 100, 0);
        let is_below = |step: &&AtomicU64| {
            seen += step.load(Relaxed);
            seen < rank
        };
        10 * self.steps.iter().take_while(is_below).count()
    }
}

impl std::fmt::Display for Timings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (count, median, p99) = (self.count(), self.percentile(50), self.percentile(99));
        let mean = self.nanos.load(Relaxed) / count.max(1);
        write!(f, "{count}; median {median} ns, mean {mean} ns, 99th percentile {p99} ns")
    }
}
