//! A search API that limits each client address.
//!
//! ```sh
//! cargo run --release --features tower --example search_api
//! for i in $(seq 30); do curl -s -o /dev/null -w '%{http_code} ' 127.0.0.1:8080/v1/search; done
//! ```

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use clap::Parser;
use dripgate::http::{ClientIp, Gate, Limit, per_client};
use dripgate::tower::RateLimitLayer;
use dripgate::{Limiter, Quota};
use tokio::net::TcpListener;

/// Serves GET /v1/search, with a rate limit for each client.
#[derive(Parser)]
struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// What each client may send
    #[arg(long, default_value = "5/s burst 20")]
    quota: Quota,

    /// Proxies whose X-Forwarded-For is believed (repeatable)
    #[arg(long, value_name = "CIDR")]
    trust: Vec<String>,

    /// Share the quota with other instances through this Redis or Valkey server
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("info"));
    let Err(error) = serve(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn serve(args: Args) -> Result<(), Box<dyn Error>> {
    let clients = ClientIp::x_forwarded_for().trust(&args.trust.join(","))?;
    let layer = match &args.redis {
        None => layer(Limiter::new(args.quota), clients),
        #[cfg(feature = "redis")]
        Some(url) => {
            use dripgate::fleet::{FleetLimiter, Store};
            layer(FleetLimiter::new(&Store::connect(url).await?, "search", args.quota), clients)
        }
        #[cfg(not(feature = "redis"))]
        Some(_) => return Err("--redis needs a build with --features tower,redis".into()),
    };
    let search = async || ([(CONTENT_TYPE, "application/json")], r#"{"results":[]}"#);
    let app = Router::new().route("/v1/search", get(search)).layer(layer);

    let listener = TcpListener::bind(args.listen)
        .await
        .map_err(|error| format!("cannot listen on {}: {error}", args.listen))?;
    println!("listening on http://{} with {} for each client", listener.local_addr()?, args.quota);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

fn layer(limit: impl Limit<IpAddr>, clients: ClientIp) -> RateLimitLayer {
    RateLimitLayer::new(Gate::builder(limit, per_client).client_ip(clients).build())
}
