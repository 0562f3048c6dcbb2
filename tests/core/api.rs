//! The shape of the public types.

use std::net::IpAddr;

use dripgate::{Bucket, Decision, FixedLimiter, Hold, Limiter, Quota, WaitError};

use crate::any::ALL;
use crate::support::*;

#[test]
fn a_decision_is_56_bytes_and_an_option_of_one_no_more() {
    assert_eq!((size_of::<Decision>(), size_of::<Option<Decision>>()), (56, 56));
}

/// Holds if it compiles.
const _: () = {
    const fn handle<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    const fn value<T: Copy + Eq + Send + Sync>() {}
    const fn owned<T: Send + Sync + 'static>() {}
    handle::<Bucket>();
    handle::<Limiter<String>>();
    handle::<FixedLimiter<IpAddr>>();
    value::<Decision>();
    value::<Quota>();
    value::<WaitError>();
    owned::<Hold>();
};

#[test]
fn clones_share_their_buckets() {
    for (limiter, _) in each(ALL, Quota::per_hour(2)) {
        assert_allowed(limiter.clone().check(KEY, 1), 1);
        assert_allowed(limiter.check(KEY, 1), 0);
    }
}

#[test]
fn borrowed_and_owned_keys_name_one_bucket() {
    let (quota, owned) = (Quota::per_day(3), String::from("alice"));
    let map = Limiter::<String>::new(quota);
    assert_allowed(map.check("alice"), 2);
    assert_allowed(map.check(&owned), 1);
    assert_allowed(map.peek("alice"), 1);
    assert_allowed(map.check("Alice"), 2);

    let table = FixedLimiter::<String>::new(quota, 10);
    assert_allowed(table.check("alice"), 2);
    assert_allowed(table.check(&owned), 1);
    assert_allowed(table.peek("alice"), 1);
    assert_allowed(table.check("Alice"), 2);
}

#[test]
fn a_table_too_large_to_allocate_is_an_error() {
    assert!(FixedLimiter::<u64>::builder(Quota::per_second(1), usize::MAX).try_build().is_err());
}
