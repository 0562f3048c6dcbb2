//! A refused key is refused from memory.

use dripgate::fleet::FleetLimiter;
use dripgate::{ManualClock, Quota, Refusal};

use crate::server::Server;
use crate::support::*;

#[tokio::test]
async fn a_flood_on_a_refused_key_stays_on_the_node() {
    let server = Server::start();
    let limiter = node(&server.store().await, slow(3)).build();
    let before = server.script_calls();
    assert_eq!(flood(&limiter, "a", 1, 10_000).await, 3);
    assert_eq!(limiter.check_n("a", 2).await.refusal(), Some(Refusal::Exhausted));
    assert_eq!(limiter.check_n("a", 4).await.refusal(), Some(Refusal::TooLarge));
    assert!(!limiter.peek("a").await.is_allowed());
    assert_eq!(server.script_calls() - before, 4);
}

#[tokio::test]
async fn a_smaller_cost_or_another_quota_is_asked_for() {
    let server = Server::start();
    let limiter = node(&server.store().await, slow(3)).build();
    assert_allowed(limiter.check_n("a", 2).await, 1);
    assert!(!limiter.check_n("a", 2).await.is_allowed());
    assert_allowed(limiter.check("a").await, 0);
    assert!(!limiter.check("a").await.is_allowed());
    assert_allowed(limiter.check_with("a", slow(4), 1).await, 0);
}

#[tokio::test]
async fn another_nodes_reset_is_seen_after_a_second() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let store = server.store().await;
    let limiter = node(&store, slow(1)).clock(clock.clone()).build();
    assert_allowed(limiter.check("a").await, 0);
    let wait = limiter.check("a").await.retry_after().unwrap();
    FleetLimiter::new(&store, "test", slow(1)).reset("a").await.unwrap();

    clock.set(millis(999));
    assert_eq!(limiter.check("a").await.retry_after(), Some(wait - millis(999)));
    clock.set(secs(1));
    assert_allowed(limiter.check("a").await, 0);
}

#[tokio::test]
async fn this_nodes_refund_or_reset_is_seen_at_once() {
    let server = Server::start();
    let limiter = node(&server.store().await, slow(2)).build();
    assert_eq!(flood(&limiter, "a", 1, 5).await, 2);
    limiter.refund("a", 1).await.unwrap();
    assert_eq!(flood(&limiter, "a", 1, 5).await, 1);
    limiter.reset("a").await.unwrap();
    assert_eq!(flood(&limiter, "a", 1, 5).await, 2);
}

#[tokio::test]
async fn a_refusal_that_arrives_after_a_reset_is_not_remembered() {
    let server = Server::start();
    let limiter = node(&server.store().await, slow(1)).build();
    assert_allowed(limiter.check("a").await, 0);
    let mut early = Box::pin(limiter.check("a"));
    assert!(futures_util::poll!(&mut early).is_pending());
    limiter.reset("a").await.unwrap();
    assert!(!early.await.is_allowed());
    assert_allowed(limiter.check("a").await, 0);
}

#[tokio::test]
async fn many_refused_keys_are_remembered_apart() {
    let server = Server::start();
    let store = server.store().await;
    let limiter = node(&store, Quota::per_hour(0)).build();
    let round = || futures_util::future::join_all((0..2_000).map(|key| limiter.check(&key)));
    assert!(round().await.iter().all(|decision| !decision.is_allowed()));
    assert!(round().await.iter().all(|decision| !decision.is_allowed()));
    // One or two keys may have lost their slot to another.
    assert!((2_000..2_050).contains(&store.stats().calls), "{:?}", store.stats());
}

#[tokio::test]
async fn a_flood_of_refused_peeks_stays_on_the_node() {
    let server = Server::start();
    let limiter = node(&server.store().await, slow(1)).build();
    assert_allowed(limiter.check("a").await, 0);
    let before = server.script_calls();
    for _ in 0..100 {
        assert!(!limiter.peek("a").await.is_allowed());
    }
    assert_eq!(server.script_calls() - before, 1);
}
