//! Requests, routers and servers for the HTTP tests.

#![allow(dead_code, reason = "two test binaries share this, and each uses a part")]

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::body::Body;
use axum::routing::any;
use axum::{Extension, Router};
use bytes::Bytes;
use dripgate::http::{Gate, Key, PeerAddr};
use dripgate::tower::RateLimitLayer;
use dripgate::{Decision, Limiter, ManualClock, Quota};
use http::request::Builder;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tower::ServiceExt;

pub const ALICE: &str = "192.0.2.1";
pub const BOB: &str = "192.0.2.2";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// One token in `seconds`.
pub fn every(seconds: u64, burst: u64) -> Quota {
    Quota::new(1, secs(seconds)).unwrap().with_burst(burst)
}

pub fn limiter<K: Key>(quota: Quota, clock: &ManualClock) -> Limiter<K> {
    Limiter::builder(quota).clock(clock.clone()).build()
}

/// A limiter whose clock stands still.
pub fn frozen<K: Key>(quota: Quota) -> Limiter<K> {
    limiter(quota, &ManualClock::new())
}

/// Answers any request with the tokens that its decision says are left.
pub fn handler() -> Router {
    Router::new().fallback(any(async |decision: Option<Extension<Decision>>| {
        decision.map_or("no decision".to_owned(), |it| format!("{} left", it.remaining()))
    }))
}

pub fn app(gate: Gate) -> Router {
    handler().layer(RateLimitLayer::new(gate).expose_decision())
}

pub fn from(peer: &str) -> Builder {
    Request::get("/").extension(PeerAddr(ip(peer)))
}

#[derive(Debug)]
pub struct Answer(pub Response<String>);

impl Answer {
    pub async fn read(response: Response<impl http_body::Body<Error: std::fmt::Debug>>) -> Self {
        let (head, body) = response.into_parts();
        let body: Bytes = body.collect().await.unwrap().to_bytes();
        Self(Response::from_parts(head, String::from_utf8(body.into()).unwrap()))
    }

    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    pub fn body(&self) -> &str {
        self.0.body()
    }

    /// The header's one value, or `-`.
    pub fn header(&self, name: &str) -> &str {
        assert!(self.0.headers().get_all(name).iter().count() <= 1, "{name} is repeated");
        self.0.headers().get(name).map_or("-", |value| value.to_str().unwrap())
    }

    /// The status, then Limit, Remaining, Reset and Retry-After.
    pub fn summary(&self) -> String {
        let names =
            ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"];
        format!("{} {}", self.status(), names.map(|name| self.header(name)).join(" "))
    }
}

pub async fn send(app: &Router, request: Builder) -> Answer {
    Answer::read(app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap()).await
}

/// How many of `count` requests from `peer` get a 200.
pub async fn admitted(app: &Router, peer: &str, count: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..count {
        admitted += usize::from(send(app, from(peer)).await.status() == 200);
    }
    admitted
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    (listener, url)
}

/// Serves `app` on loopback until the test ends, and gives its URL.
pub async fn serve(app: Router) -> String {
    let (listener, url) = listen().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

pub fn client(http2: bool) -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).http2_only(http2).build_http()
}

pub async fn fetch(client: &Client<HttpConnector, Body>, request: Builder) -> Answer {
    Answer::read(client.request(request.body(Body::empty()).unwrap()).await.unwrap()).await
}
