//! Shorthand that the tests share.

use std::time::{Duration, Instant};

use dripgate::fleet::{FleetBuilder, FleetLimiter, Store};
use dripgate::{Decision, ManualClock, Quota};

use crate::server::PATIENCE;

/// The timeout of tests that wait for it to pass. A loaded machine stays below it.
pub const TIMEOUT: Duration = Duration::from_secs(1);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A quota that does not refill during a test.
pub const fn slow(burst: u64) -> Quota {
    Quota::per_hour(1).with_burst(burst)
}

/// A limiter named `test` whose own clock stands still, so that what it remembers does not expire.
pub fn node(store: &Store, quota: Quota) -> FleetBuilder {
    FleetLimiter::builder(store, "test", quota).clock(ManualClock::new())
}

/// Waits until `condition` holds.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(millis(10)).await;
    }
}

/// Asserts an admission by the server.
#[track_caller]
pub fn assert_allowed(decision: Decision, remaining: u64) {
    let figures = (decision.is_allowed(), decision.is_fallback(), decision.remaining());
    assert_eq!(figures, (true, false, remaining), "{decision:?}");
}

/// Sends `each` requests from each of `tasks` tasks, and counts the admissions.
pub async fn flood(limiter: &FleetLimiter, key: &'static str, tasks: usize, each: usize) -> u64 {
    let mut running = tokio::task::JoinSet::new();
    for limiter in vec![limiter.clone(); tasks] {
        running.spawn(async move {
            let mut admitted = 0;
            for _ in 0..each {
                let decision = limiter.check(key).await;
                assert!(!decision.is_fallback());
                admitted += u64::from(decision.is_allowed());
            }
            admitted
        });
    }
    running.join_all().await.into_iter().sum()
}
