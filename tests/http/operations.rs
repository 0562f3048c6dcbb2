//! Shadow mode, the hook and the counters.

use std::net::IpAddr;
use std::sync::mpsc;

use dripgate::http::{Charge, Gate, per_client};
use http::Request;

use crate::support::*;

#[tokio::test]
async fn shadow_mode_decides_unseen_and_can_be_switched() {
    let gate = Gate::builder(frozen(every(60, 1)), per_client).shadow(true).build();
    let app = app(gate.clone());
    for _ in 0..2 {
        let answer = send(&app, from(ALICE)).await;
        assert_eq!((&*answer.summary(), answer.body()), ("200 - - - -", "0 left"));
    }
    assert_eq!(send(&app, Request::get("/")).await.body(), "no decision");

    gate.set_shadow(false);
    assert_eq!(send(&app, from(ALICE)).await.summary(), "429 1 0 60 60");
    gate.set_shadow(true);
    assert_eq!(send(&app, from(ALICE)).await.status(), 200);
}

#[tokio::test]
async fn the_hook_is_told_the_key_of_the_limit_that_refused() {
    let (sender, told) = mpsc::channel();
    let gate = Gate::builder(frozen(every(60, 1)), per_client)
        .and(frozen(every(10, 1)), |request| Ok(Charge::to(request.uri().path().to_owned())))
        .name("path")
        .on_refusal(move |it| {
            let wait = it.decision().retry_after().unwrap();
            let line = format!("{} {:?} {wait:?} {}", it.limit(), it.key(), it.is_shadow());
            sender.send((line, it.key_as::<IpAddr>().copied())).unwrap();
        })
        .build();
    let app = app(gate.clone());
    send(&app, from(ALICE)).await;
    send(&app, from(ALICE).uri("/other")).await;
    gate.set_shadow(true);
    send(&app, from(BOB)).await;
    assert_eq!(
        told.try_iter().collect::<Vec<_>>(),
        [
            ("default 192.0.2.1 60s false".to_owned(), Some(ip(ALICE))),
            (r#"path "/" 10s true"#.to_owned(), None)
        ]
    );
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn counters_tell_outcomes_apart_with_a_recorder_installed_after_the_gate_was_built() {
    let gate = Gate::builder(frozen(every(60, 2)), per_client).name("search").build();
    let app = app(gate.clone());
    let recorder = crate::recorder::Recorder::default();
    let _installed = metrics::set_default_local_recorder(&recorder);

    assert_eq!(admitted(&app, ALICE, 5).await + admitted(&app, BOB, 2).await, 4);
    send(&app, Request::get("/")).await;
    gate.set_shadow(true);
    assert_eq!(admitted(&app, ALICE, 2).await, 2);
    assert_eq!(
        recorder.counts(),
        [
            "limit=search,outcome=allowed,fallback=false 4",
            "limit=search,outcome=error,fallback=false 1",
            "limit=search,outcome=refused,fallback=false 3",
            "limit=search,outcome=would_refuse,fallback=false 2",
        ]
    );
}
