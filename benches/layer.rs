//! The time that the layer adds to a call, beside tower_governor with its headers on.
//!
//! ```sh
//! cargo bench --features tower --bench layer
//! ```
//!
//! Each call builds a request as axum would hand it over, polls the service to its response and
//! drops that. "Added" is the median over interleaved rounds of that time, less the same round's
//! time with no layer. With `serve LAYER` this is the server for `layer_wrk.sh`.

#[path = "harness/median.rs"]
mod median;

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use self::median::median;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, ServiceExt};
use dripgate::tower::RateLimitLayer;
use dripgate::{FixedLimiter, Limiter, Quota};
use governor::middleware::StateInformationMiddleware;
use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tower::util::{MapResponse, MapResponseLayer};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::PeerIpKeyExtractor;

const ROUNDS: usize = 41;
const CALLS: u32 = 20_000;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    /// One token refills in this time.
    interval: Duration,
    burst: u32,
    status: StatusCode,
}

/// A bucket is full again before its client returns, so dripgate is free to drop it.
const IDLE: Case = Case {
    name: "admitted, idle",
    interval: Duration::from_nanos(10),
    burst: 1_000,
    status: StatusCode::OK,
};
const IN_DEBT: Case = Case { name: "admitted, in debt", interval: Duration::from_secs(60), ..IDLE };
/// Figures of five digits or more are allocated.
const LARGE: Case = Case { name: "admitted, burst 1M", burst: 1_000_000, ..IN_DEBT };
const REFUSED: Case = Case {
    name: "refused",
    interval: Duration::from_secs(3_600),
    burst: 1,
    status: StatusCode::TOO_MANY_REQUESTS,
};

impl Case {
    fn quota(self) -> Quota {
        Quota::new(1, self.interval).unwrap().with_burst(self.burst.into())
    }

    fn governor(self) -> GovernorLayer<PeerIpKeyExtractor, StateInformationMiddleware, Body> {
        let mut config = GovernorConfigBuilder::default();
        let config = config.period(self.interval).burst_size(self.burst).use_headers().finish();
        GovernorLayer::new(config.unwrap())
    }
}

fn results() -> Response<Body> {
    let mut response = Response::new(Body::from(r#"{"results":[]}"#));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, const { HeaderValue::from_static("application/json") });
    response
}

/// Times a round of calls from `clients` addresses, in nanoseconds a call.
type Round = Box<dyn FnMut() -> f64>;

fn round<S, B>(mut service: S, clients: u32, expected: StatusCode) -> Round
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    let mut next = 0;
    let mut call = move || {
        next = if next + 1 < clients { next + 1 } else { 0 };
        let peer = SocketAddr::from((Ipv4Addr::from_bits(next.wrapping_mul(0x9e37_79b1)), 4_000));
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(peer));
        let mut context = Context::from_waker(Waker::noop());
        assert!(service.poll_ready(&mut context).is_ready());
        let future = pin!(service.call(black_box(request)));
        let Poll::Ready(Ok(response)) = future.poll(&mut context) else { panic!("not ready") };
        black_box(response).status()
    };
    (0..clients).for_each(|_| assert_eq!(call(), StatusCode::OK));
    Box::new(move || {
        let start = Instant::now();
        (0..CALLS).for_each(|_| assert_eq!(call(), expected));
        start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
    })
}

fn compare(case: Case, clients: u32) {
    let handler = service_fn(|request: Request<Body>| {
        drop(black_box(request));
        ready(Ok::<_, Infallible>(results()))
    });
    let limiter = || RateLimitLayer::per_client(Limiter::new(case.quota()));
    let fixed = RateLimitLayer::per_client(FixedLimiter::new(case.quota(), clients as usize));
    let mut rounds = [
        round(handler, clients, StatusCode::OK),
        round(case.governor().layer(handler), clients, case.status),
        round(limiter().layer(handler), clients, case.status),
        round(fixed.layer(handler), clients, case.status),
        round(limiter().expose_decision().layer(handler), clients, case.status),
    ];
    // Each takes its turn at going first.
    let mut times = vec![[0.0; 5]; ROUNDS];
    for (turn, time) in times.iter_mut().enumerate() {
        for layer in (turn..turn + rounds.len()).map(|layer| layer % 5) {
            time[layer] = rounds[layer]();
        }
    }
    let bare = median(times.iter().map(|time| time[0]));
    let added = |layer: usize| median(times.iter().map(|time| time[layer] - time[0]));
    let ours = [2, 3, 4].map(|it| format!("{:>11.0} ({:.2})", added(it), added(it) / added(1)));
    println!("{:<19} {clients:>7} {bare:>9.0} {:>15.0}{}", case.name, added(1), ours.concat());
}

/// One thread, so that wrk has the other core of a two-core machine.
#[tokio::main(flavor = "current_thread")]
async fn serve(layer: &str) -> std::io::Result<()> {
    let app = Router::new().route("/", get(async || results()));
    let limit = RateLimitLayer::per_client(Limiter::new(IDLE.quota()));
    match layer {
        "none" => run(app).await,
        "headers" => run(app.layer(MapResponseLayer::new(constant_headers))).await,
        "dripgate" => run(app.layer(limit)).await,
        "governor" => run(app.layer(IDLE.governor())).await,
        "dripgate-around" => run_service(limit.layer(app.with_state(()))).await,
        "governor-around" => run_service(IDLE.governor().layer(app.with_state(()))).await,
        _ => panic!("layer_wrk.sh lists the layers, and {layer:?} is not one"),
    }
}

/// What sending the headers costs, with no limiter at all.
fn constant_headers(mut response: Response<Body>) -> Response<Body> {
    let headers = response.headers_mut();
    headers.insert(
        const { HeaderName::from_static("x-ratelimit-remaining") },
        const { HeaderValue::from_static("999") },
    );
    headers.insert(
        const { HeaderName::from_static("x-ratelimit-limit") },
        const { HeaderValue::from_static("1000") },
    );
    headers.insert(
        const { HeaderName::from_static("x-ratelimit-reset") },
        const { HeaderValue::from_static("1") },
    );
    response
}

/// `with_state` builds the routes once, as the router's own `into_make_service` does.
async fn run(app: Router) -> std::io::Result<()> {
    run_service(app.with_state(())).await
}

async fn run_service<S, B: 'static>(service: S) -> std::io::Result<()>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static,
    Response<B>: IntoResponse,
{
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}/", listener.local_addr()?);
    let service = MapResponse::new(service, IntoResponse::into_response);
    axum::serve(listener, service.into_make_service_with_connect_info::<SocketAddr>()).await
}

fn main() -> std::io::Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if let [command, layer, ..] = &args[..]
        && command == "serve"
    {
        return serve(layer);
    }
    println!("nanoseconds a call with no layer, then added by each (share of tower_governor's)");
    println!(
        "case                clients  no layer  tower_governor           Limiter      FixedLimiter  + expose_decision"
    );
    for (case, clients) in [
        (IDLE, &[1, 1_000, 100_000][..]),
        (IN_DEBT, &[1_000, 100_000]),
        (LARGE, &[1_000]),
        (REFUSED, &[1, 1_000, 100_000]),
    ] {
        clients.iter().for_each(|&clients| compare(case, clients));
    }
    Ok(())
}
