//! A limiter that was built before a `fork` works in the child.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use dripgate::{Bucket, Clock, Quota};

use crate::any::{ALL, Any, KEYED};
use crate::support::*;

#[test]
fn limiters_built_before_a_fork_work_in_the_child() {
    // Other tests' threads may hold locks at the fork, so this test runs in a process of its own.
    const ALONE: &str = "DRIPGATE_FORK_TEST";
    if std::env::var_os(ALONE).is_none() {
        let output = Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "fork::limiters_built_before_a_fork_work_in_the_child",
                "--nocapture",
            ])
            .env(ALONE, "1")
            .output()
            .unwrap();
        let ran = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        return assert!(output.status.success() && ran, "{output:?}");
    }

    let new = |&kind| Any::new(kind, Quota::per_day(10), 1_000, Clock::default());
    let real: Vec<_> = ALL.iter().map(new).collect();
    real.iter().for_each(|limiter| assert_allowed(limiter.check(KEY, 4), 6));
    let churned: Vec<_> = each_sized(KEYED, Quota::per_second(1), 20_000).collect();
    let churn = || {
        for (limiter, clock) in &churned {
            let send = |thread| {
                (0..2_000)
                    .map(|key| u64::from(limiter.check(key * 2 + thread, 1).is_allowed()))
                    .sum()
            };
            assert_eq!(race(2, send), 4_000);
            clock.advance(secs(1));
            limiter.sweep();
            assert_eq!(limiter.len(), 0);
        }
    };
    churn();
    let paced = Bucket::new(Quota::per_second(1_000).with_burst(1));
    let carry_on = || {
        real.iter().for_each(|limiter| assert!(!limiter.admits_exactly(KEY, 6).is_allowed()));
        churn();
        assert!((0..3).all(|_| paced.wait_blocking(1).is_ok()));
    };

    // SAFETY: the only other thread is the harness, which holds no lock while it waits for us.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: takes no pointers. It ends a child that hangs.
        unsafe { libc::alarm(120) };
        let failed = catch_unwind(AssertUnwindSafe(carry_on)).is_err();
        // SAFETY: takes no pointers. The child must not return into the harness.
        unsafe { libc::_exit(failed.into()) };
    }
    assert!(child > 0);
    let mut status = -1;
    // SAFETY: `status` is a valid place for the result.
    assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
    assert_eq!(status, 0);
    // The parent's buckets are its own.
    carry_on();
}
