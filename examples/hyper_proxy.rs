//! A reverse proxy on hyper that limits each client address.
//!
//! ```sh
//! cargo run --release --features tower --example hyper_proxy -- --upstream 127.0.0.1:8080
//! ```

use std::convert::Infallible;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use bytes::Bytes;
use clap::Parser;
use dripgate::http::PeerAddr;
use dripgate::tower::RateLimitLayer;
use dripgate::{FixedLimiter, Quota};
use http::header::{CONNECTION, COOKIE, HOST};
use http::uri::Authority;
use http::{HeaderMap, Request, Response, StatusCode, Uri, Version};
use http_body_util::{Either, Empty};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower::ServiceBuilder;

/// Forwards HTTP/1.1 and HTTP/2 requests, with a rate limit for each client.
#[derive(Parser)]
struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    listen: SocketAddr,

    /// The HTTP/1.1 server to forward to
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    upstream: Authority,

    /// What each client may send
    #[arg(long, default_value = "5/s burst 20")]
    quota: Quota,
}

fn host_and_port(text: &str) -> Result<Authority, &'static str> {
    let authority = text.trim().parse::<Authority>().ok().filter(|it| it.port_u16().is_some());
    authority.ok_or("give a host and a port, as in 127.0.0.1:8080")
}

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::init();
    let Err(error) = serve(Args::parse()).await;
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn serve(args: Args) -> Result<Infallible, Box<dyn Error>> {
    let limit = RateLimitLayer::per_client(FixedLimiter::new(args.quota, 1_000_000));
    let client = Client::builder(TokioExecutor::new()).build_http();
    let upstream = Upstream { client, authority: args.upstream };

    let listener = TcpListener::bind(args.listen)
        .await
        .map_err(|error| format!("cannot listen on {}: {error}", args.listen))?;
    println!("listening on http://{} with {} for each client", listener.local_addr()?, args.quota);
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Most likely out of file descriptors, until some connections close.
                log::error!("cannot accept: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let upstream = upstream.clone();
        let service = ServiceBuilder::new()
            // hyper does not record the peer in the request, so that is left to us.
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(PeerAddr(peer.ip()));
                request
            })
            .layer(limit.clone())
            .service_fn(move |request| upstream.clone().answer(request, peer.ip()));
        tokio::spawn(async move {
            let mut server = auto::Builder::new(TokioExecutor::new());
            server.http1().timer(TokioTimer::new());
            let service = TowerToHyperService::new(service);
            if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
                log::debug!("connection from {peer}: {error}");
            }
        });
    }
}

#[derive(Clone)]
struct Upstream {
    client: Client<HttpConnector, Incoming>,
    authority: Authority,
}

impl Upstream {
    /// A failure is a 502, so that it too gets the rate-limit headers.
    async fn answer(
        self,
        request: Request<Incoming>,
        peer: IpAddr,
    ) -> http::Result<Response<Either<Incoming, Empty<Bytes>>>> {
        match self.forward(request, peer).await {
            Ok(response) => Ok(response.map(Either::Left)),
            Err(error) => {
                log::error!("cannot forward to {}: {error}", self.authority);
                Response::builder()
                    .status(StatusCode::BAD_GATEWAY)
                    .body(Either::Right(Empty::new()))
            }
        }
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        peer: IpAddr,
    ) -> Result<Response<Incoming>, Box<dyn Error + Send + Sync>> {
        let original = std::mem::take(request.uri_mut());
        let path = original.path_and_query().map_or("/", |path| path.as_str());
        let target = Uri::builder().scheme("http").authority(self.authority.clone());
        *request.uri_mut() = target.path_and_query(path).build()?;
        *request.version_mut() = Version::HTTP_11;

        let headers = request.headers_mut();
        drop_hop_by_hop(headers);
        headers.append("x-forwarded-for", peer.to_canonical().to_string().try_into()?);
        // HTTP/2 may split the cookies, and HTTP/1.1 may not (RFC 9113, section 8.2.3).
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(|line| line.as_bytes()).collect();
        if cookies.len() > 1 {
            headers.insert(COOKIE, cookies.join(&b"; "[..]).try_into()?);
        }
        if let Some(host) = original.authority() {
            headers.insert(HOST, host.as_str().try_into()?);
        }
        let mut response = self.client.request(request).await?;
        drop_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::default();
        Ok(response)
    }
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1).
fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let lines: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
    let named = lines.iter().filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(','));
    let always =
        ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];
    for name in named.chain(always) {
        headers.remove(name.trim());
    }
}
