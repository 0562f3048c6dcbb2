//! A Pingora proxy that limits each client address. Building it needs cmake.
//!
//! ```sh
//! cargo run --release --manifest-path examples/pingora/Cargo.toml -- --upstream 127.0.0.1:8080
//! ```

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use async_trait::async_trait;
use clap::Parser;
use dripgate::http::{ClientIp, Fields, Gate, Verdict, per_client};
use dripgate::{FixedLimiter, Quota};
use pingora_core::Result;
use pingora_core::server::Server;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{ProxyHttp, Session, http_proxy_service};

/// Forwards requests, with a rate limit for each client.
#[derive(Parser)]
struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8082")]
    listen: SocketAddr,

    /// The server to forward to
    #[arg(long, value_name = "ADDR")]
    upstream: SocketAddr,

    /// What each client may send
    #[arg(long, default_value = "5/s burst 20")]
    quota: Quota,

    /// Proxies whose X-Forwarded-For is believed (repeatable)
    #[arg(long, value_name = "CIDR")]
    trust: Vec<String>,
}

struct Proxy {
    gate: Gate,
    upstream: SocketAddr,
}

fn peer(session: &Session) -> Option<IpAddr> {
    session.client_addr()?.as_inet().map(SocketAddr::ip)
}

#[async_trait]
impl ProxyHttp for Proxy {
    /// The rate-limit headers, on their way from the request to its response.
    type CTX = Fields;

    fn new_ctx(&self) -> Fields {
        Fields::default()
    }

    async fn request_filter(&self, session: &mut Session, ctx: &mut Fields) -> Result<bool> {
        match self.gate.check(session.req_header(), peer(session)).await {
            Verdict::Pass { fields, .. } => {
                *ctx = fields;
                Ok(false)
            }
            // The reply has its Content-Length, so the connection stays open for the next request.
            Verdict::Reply(reply) => {
                let (head, body) = reply.into_parts();
                session.write_response_header(Box::new(head.into()), body.is_empty()).await?;
                if !body.is_empty() {
                    session.write_response_body(Some(body), true).await?;
                }
                Ok(true)
            }
        }
    }

    async fn upstream_peer(&self, _: &mut Session, _: &mut Fields) -> Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.upstream, false, String::new())))
    }

    /// Without this entry, an upstream that trusts the proxy would believe the client's own.
    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestHeader,
        _: &mut Fields,
    ) -> Result<()> {
        let entry = peer(session).map_or("unknown".into(), |peer| peer.to_canonical().to_string());
        request.append_header("x-forwarded-for", entry).map(drop)
    }

    async fn response_filter(
        &self,
        _: &mut Session,
        response: &mut ResponseHeader,
        fields: &mut Fields,
    ) -> Result<()> {
        for (name, value) in fields.edits(response) {
            match value {
                Some(value) => response.insert_header(name, value)?,
                None => _ = response.remove_header(&name),
            }
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    env_logger::init();
    let Err(error) = serve(Args::parse());
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn serve(args: Args) -> Result<std::convert::Infallible, Box<dyn std::error::Error>> {
    let gate = Gate::builder(FixedLimiter::new(args.quota, 1_000_000), per_client)
        .client_ip(ClientIp::x_forwarded_for().trust(&args.trust.join(","))?)
        .build();

    let mut server = Server::new(None)?;
    server.bootstrap();
    let mut proxy =
        http_proxy_service(&server.configuration, Proxy { gate, upstream: args.upstream });
    proxy.add_tcp(&args.listen.to_string());
    server.add_service(proxy);
    server.run_forever()
}
