//! One shared limit after local ones.

use dripgate::fleet::Outage;
use dripgate::{Bucket, Limiter, ManualClock, Refusal};

use crate::server::Server;
use crate::support::*;

fn clients(burst: u64) -> Limiter<String> {
    Limiter::builder(slow(burst)).clock(ManualClock::new()).build()
}

#[tokio::test]
async fn either_every_limit_is_taken_or_none() {
    let server = Server::start();
    let store = server.store().await;
    let (clients, overall) = (clients(2), node(&store, slow(5)).build());
    for (client, expected, binding) in [("x", 2, 0), ("y", 2, 0), ("z", 1, 1)] {
        for sent in 0..10 {
            let decision = overall.claim(&(), 1).check_after(clients.claim(client, 1)).await;
            assert_eq!((decision.is_allowed(), decision.index()), (sent < expected, binding));
        }
    }
    assert_eq!(clients.peek("z").remaining(), 1);
    // Five admissions and one refusal. Local and remembered refusals made no call.
    assert_eq!(store.stats().calls, 6);
}

#[tokio::test]
async fn local_tokens_go_back_when_the_future_is_dropped() {
    let server = Server::start();
    let (clients, overall) = (clients(2), node(&server.store().await, slow(5)).build());
    let mut check = Box::pin(overall.claim(&(), 1).check_after(clients.claim("a", 1)));
    assert!(futures_util::poll!(&mut check).is_pending());
    assert_eq!(clients.peek("a").remaining(), 1);
    drop(check);
    assert_eq!(clients.peek("a").remaining(), 2);
}

#[tokio::test]
async fn an_outage_policy_takes_the_place_of_the_shared_limit() {
    let mut server = Server::start();
    let (clients, store) = (clients(2), server.store().await);
    server.kill();
    for (policy, refusal, left) in
        [(Outage::Refuse, Some(Refusal::Unavailable), 2), (Outage::Allow, None, 1)]
    {
        let overall = node(&store, slow(5)).on_outage(policy).build();
        let decision = overall.claim(&(), 1).check_after(clients.claim("a", 1)).await;
        assert_eq!((decision.refusal(), decision.is_fallback()), (refusal, true));
        assert_eq!(clients.peek("a").remaining(), left);
    }
}

#[tokio::test]
async fn a_combined_check_can_be_spawned() {
    let server = Server::start();
    let overall = node(&server.store().await, slow(1)).build();
    let (clients, route) = (clients(5), Bucket::new(slow(5)));
    let task = tokio::spawn(async move {
        let local = (clients.claim("a", 1), vec![route.claim(1)]);
        overall.claim("tenant", 1).check_after(local).await
    });
    let decision = task.await.unwrap();
    assert_allowed(decision, 0);
    assert_eq!(decision.index(), 2);
}
