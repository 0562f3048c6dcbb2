//! 10,000 tasks waiting on one bucket at 10,000 a second, on the real clock.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use dripgate::{Bucket, Quota};
use tokio::runtime::Builder;
use tokio::sync::oneshot;

const TASKS: usize = 10_000;
const RATE: u32 = 10_000;
const BURST: u64 = 100;

/// When one task was served, and how often it was polled.
struct Served {
    turn: usize,
    at: Instant,
    polls: usize,
}

/// Waits for one token. `joined` is told once the wait has its place in line.
async fn wait(bucket: Bucket, joined: oneshot::Sender<()>, turns: Arc<AtomicUsize>) -> Served {
    let (mut wait, mut joined) = (pin!(bucket.wait(1)), Some(joined));
    let (mut polls, mut turn) = (0, 0);
    let counted = poll_fn(|context| {
        // Drawn before the poll: by its end the next task may be running on another thread.
        (polls, turn) = (polls + 1, turns.fetch_add(1, Relaxed));
        let poll = wait.as_mut().poll(context);
        joined.take().map(|joined| joined.send(()));
        poll
    });
    assert!(counted.await.unwrap().is_allowed());
    Served { turn, at: Instant::now(), polls }
}

async fn run(label: &str) {
    let bucket = Bucket::new(Quota::per_second(RATE).with_burst(BURST));
    // Overdrawn, so that all are in line before the first is served.
    bucket.charge(1_000 * u64::from(RATE));
    let turns = Arc::new(AtomicUsize::new(0));
    let mut tasks = Vec::new();
    for _ in 0..TASKS {
        let (joined, has_joined) = oneshot::channel();
        tasks.push(tokio::spawn(wait(bucket.clone(), joined, Arc::clone(&turns))));
        has_joined.await.unwrap();
    }
    bucket.reset();
    let start = Instant::now();
    let served = futures_util::future::try_join_all(tasks).await.unwrap();

    let time = served.iter().map(|task| task.at).max().unwrap() - start;
    let rate = (TASKS as u64 - BURST) as f64 / time.as_secs_f64();
    let misplaced = served.windows(2).filter(|pair| pair[0].turn > pair[1].turn).count();
    let wakes = served.iter().map(|task| task.polls - 1).sum::<usize>() as f64 / TASKS as f64;
    println!("| {label} | {rate:.0} | {misplaced} | {wakes:.2} |");
}

fn main() {
    println!(
        "| runtime | served a second | out of order | wake-ups a task |\n| --- | ---: | ---: | ---: |"
    );
    Builder::new_current_thread().enable_time().build().unwrap().block_on(run("one thread"));
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_time()
        .build()
        .unwrap()
        .block_on(run("two workers"));
}
