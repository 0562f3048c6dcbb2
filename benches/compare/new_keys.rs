//! A flood of keys that never return.

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::harness::contenders::{ALL, Contender, GOVERNOR, GOVERNOR_AHASH, Plan, SKETCH, build};
use crate::harness::keys::{Key, ipv4, scatter};
use crate::harness::median::median;
use crate::harness::time_threads;
use crate::table::{Table, threads_label};

/// The keys in debt at once, with each in debt for 50 ms, at 20 million a second.
const CAPACITY: usize = 1_000_000;

/// Long enough for several clean-ups.
const SPELL: Duration = Duration::from_millis(300);

const CLEAN_UP_EVERY: Duration = Duration::from_millis(100);

/// Overwrites a key with the `n`th, which costs far less than making one.
type Rewrite<K> = fn(&mut K, u64);

fn rewrite_ipv4(key: &mut IpAddr, n: u64) {
    *key = ipv4(n);
}

fn rewrite_text(key: &mut String, n: u64) {
    let letters = (scatter(n) & 0x7f7f_7f7f_7f7f_7f7f).to_ne_bytes();
    key.truncate(24);
    key.push_str(str::from_utf8(&letters).unwrap());
}

/// Nanoseconds a decision during one spell, after an untimed one of half the length.
fn spell<K: Key>(contender: &Contender<K>, blank: &K, rewrite: Rewrite<K>, threads: usize) -> f64 {
    let flood = |first: u64, length| {
        let (start, mut keys, mut next, mut allowed) =
            (Instant::now(), vec![blank.clone(); 512], first, 0);
        while start.elapsed() < length {
            keys.iter_mut().zip(next..).for_each(|(key, n)| rewrite(key, n));
            allowed += (contender.decide)(&keys) as u64;
            next += keys.len() as u64;
        }
        let sent = next - first;
        assert!(
            contender.name == SKETCH || allowed >= sent - sent / 10_000,
            "{} refused new keys",
            contender.name
        );
        sent as usize
    };
    let (stop, stopped) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        if let Some(clean_up) = &contender.clean_up {
            scope.spawn(move || {
                while stopped.recv_timeout(CLEAN_UP_EVERY) == Err(RecvTimeoutError::Timeout) {
                    clean_up();
                }
            });
        }
        let first = |thread: usize, half: u64| (2 * thread as u64 + half) << 29;
        let (time, sent) = time_threads(
            threads,
            |thread| _ = flood(first(thread, 0), SPELL / 2),
            |thread| flood(first(thread, 1), SPELL),
        );
        drop(stop);
        time.as_nanos() as f64 / sent as f64
    })
}

fn rows<K: Key>(table: &mut Table, label: &str, blank: K, rewrite: Rewrite<K>) {
    for threads in [1, 2] {
        let mut samples = vec![Vec::new(); ALL.len()];
        for _ in 0..3 {
            for (name, samples) in ALL.into_iter().zip(&mut samples) {
                samples.push(spell(&build(name, Plan::BRIEF, CAPACITY), &blank, rewrite, threads));
            }
        }
        table.row(
            &format!("{label}, {}", threads_label(threads)),
            samples.into_iter().map(median).collect(),
        );
    }
}

pub fn flood() {
    let mut table =
        Table::new("All-new keys, governor cleaning up every 100 ms", "wall ns a decision", &ALL);
    rows(&mut table, "IPv4", ipv4(0), rewrite_ipv4);
    rows(&mut table, "32-byte strings", "k".repeat(32), rewrite_text);
    table.speed_against(GOVERNOR);
    table.speed_against(GOVERNOR_AHASH);
}
