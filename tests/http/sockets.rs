//! Real clients and servers on loopback.

use std::time::Duration;

use dripgate::http::{ClientIp, Gate, per_client};
use dripgate::tower::RateLimitLayer;
use dripgate::{ManualClock, Quota};
use futures_util::future::join_all;
use http::{Request, Version};
use http_body::Body;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;

use crate::support::*;

#[tokio::test]
async fn http1_and_http2_clients_are_refused_and_get_through_after_the_wait() {
    for (http2, version) in [(false, Version::HTTP_11), (true, Version::HTTP_2)] {
        let clock = ManualClock::new();
        let limiter = limiter(every(10, 1), &clock);
        let url = serve(handler().layer(RateLimitLayer::per_client(limiter.clone()))).await;
        let client = client(http2);
        assert_eq!(fetch(&client, Request::get(&url)).await.summary(), "200 1 0 10 -");
        assert_eq!(limiter.peek(&ip("127.0.0.1")).remaining(), 0);

        let refusal = fetch(&client, Request::get(&url).header("x-forwarded-for", BOB)).await;
        assert_eq!((&*refusal.summary(), refusal.body()), ("429 1 0 10 10", "rate limit exceeded"));
        assert_eq!((refusal.0.version(), refusal.header("content-length")), (version, "19"));
        let head = fetch(&client, Request::head(&url)).await;
        assert_eq!((head.status(), head.body()), (429, ""));

        clock.advance(secs(10));
        assert_eq!(fetch(&client, Request::get(&url)).await.status(), 200);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn racing_connections_and_streams_get_exactly_the_burst() {
    let url = serve(handler().layer(RateLimitLayer::per_client(frozen(every(60, 25))))).await;
    let clients = [client(false), client(true)];
    let answers = join_all((0..60).map(|n| fetch(&clients[n % 2], Request::get(&url)))).await;
    let count = |status| answers.iter().filter(|answer| answer.status() == status).count();
    assert_eq!((count(200), count(429)), (25, 35));
}

#[tokio::test]
async fn a_tonic_client_sees_resource_exhausted_and_when_to_retry() {
    for whole_server in [true, false] {
        let clock = ManualClock::new();
        let layer = RateLimitLayer::per_client(limiter(Quota::per_second(4).with_burst(1), &clock));
        let (_reporter, health) = tonic_health::server::health_reporter();
        let (listener, url) = listen().await;
        let incoming = TcpIncoming::from(listener);
        if whole_server {
            tokio::spawn(Server::builder().layer(layer).serve_with_incoming(health, incoming));
        } else {
            tokio::spawn(Server::builder().serve_with_incoming(layer.layer(health), incoming));
        }
        let channel = Channel::from_shared(url.clone()).unwrap().connect().await.unwrap();
        let mut health = HealthClient::new(channel);
        let served = health.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(served.metadata().get("x-ratelimit-remaining").unwrap(), "0");

        let unary = health.check(HealthCheckRequest::default()).await.unwrap_err();
        let stream = health.watch(HealthCheckRequest::default()).await.unwrap_err();
        for status in [unary, stream] {
            assert_eq!(
                (status.code(), status.message()),
                (Code::ResourceExhausted, "rate limit exceeded")
            );
            assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "250");
        }
        let call = Request::post(url).header("content-type", "application/grpc");
        let raw = client(true).request(call.body(Default::default()).unwrap()).await.unwrap();
        assert!(raw.body().is_end_stream(), "the headers end the stream");

        clock.advance(Duration::from_millis(250));
        health.check(HealthCheckRequest::default()).await.unwrap();
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_proxy_on_a_unix_socket_names_the_client() {
    use hyper_util::rt::TokioIo;
    use tokio::net::{UnixListener, UnixStream};

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let clients = ClientIp::x_forwarded_for().trust_peer();
    let app = app(Gate::builder(frozen(every(60, 1)), per_client).client_ip(clients).build());
    tokio::spawn(axum::serve(UnixListener::bind(&path).unwrap(), app).into_future());

    let stream = TokioIo::new(UnixStream::connect(&path).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    for (client, status) in [(ALICE, 200), (ALICE, 429), (BOB, 200), ("unix:", 500)] {
        let request = Request::get("/").header("x-forwarded-for", client).body(String::new());
        sender.ready().await.unwrap();
        let answer = Answer::read(sender.send_request(request.unwrap()).await.unwrap()).await;
        assert_eq!(answer.status(), status);
    }
}
