//! Connections, and how each kind is made.
//!
//! A command that may have reached the server is never sent again. The `redis` crate's multiplexed
//! connection and `ConnectionManager` keep to that. Its cluster client resends after a dropped
//! connection or a timeout, so its retries are turned off and redirects are followed here.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::cluster::{ClusterClient, ClusterClientBuilder};
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::SingleNodeRoutingInfo;
use redis::io::tcp::TcpSettings;
use redis::sentinel::SentinelClient;
use redis::{AsyncConnectionConfig, Client, Cmd, ConnectionAddr, RedisResult, Value};
use rustls::crypto::CryptoProvider;
use tokio::sync::Mutex;

/// How long one node of a cluster gets to connect and describe itself, so that a frozen one does
/// not use up the whole attempt.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

/// Redirects to follow for one command.
const REDIRECTS: usize = 4;

/// Commands that can wait for the connection's task. The crate's 50 would park a busy proxy's
/// callers one by one.
const QUEUE: usize = 1024;

type Sending<'a> = Pin<Box<dyn Future<Output = RedisResult<Value>> + Send + 'a>>;

/// A connection of any kind.
pub(super) trait Link: Send + Sync {
    /// Sends `command` once. An error reply is an `Err`.
    fn send<'a>(&'a self, command: &'a Cmd) -> Sending<'a>;
}

/// A connection that is used as it is.
pub(super) struct Direct<C>(pub C);

impl<C: ConnectionLike + Clone + Send + Sync> Link for Direct<C> {
    fn send<'a>(&'a self, command: &'a Cmd) -> Sending<'a> {
        Box::pin(async { self.0.clone().req_packed_command(command).await?.extract_error() })
    }
}

struct Cluster(ClusterConnection);

impl Link for Cluster {
    fn send<'a>(&'a self, command: &'a Cmd) -> Sending<'a> {
        Box::pin(async move {
            let mut cluster = self.0.clone();
            let mut result = command.query_async(&mut cluster).await;
            // A redirected command has not run.
            for _ in 0..REDIRECTS {
                let Err(error) = &result else { break };
                result = match (error.code(), error.redirect_node()) {
                    // The client reloads its map of slots before it sends anything else.
                    (Some("MOVED"), _) => command.query_async(&mut cluster).await,
                    (Some("ASK"), Some((node, _))) => {
                        match ask(&mut cluster, node, command).await {
                            Some(result) => result,
                            None => break,
                        }
                    }
                    _ => break,
                };
            }
            match result {
                // From a plain connection this would mean a wrong setting.
                Err(error) if error.code() == Some("MOVED") => {
                    Err((redis::ErrorKind::Io, "the cluster's node for this key cannot be reached")
                        .into())
                }
                result => result,
            }
        })
    }
}

/// Sends `command` to the node that is importing its slot. `None` if the client has no connection
/// to it, as for a node that owns no slot yet.
async fn ask(
    cluster: &mut ClusterConnection,
    node: &str,
    command: &Cmd,
) -> Option<RedisResult<Value>> {
    let (host, port) = node.rsplit_once(':')?;
    let route = SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse().ok()? };
    let mut both = redis::pipe();
    both.cmd("ASKING").add_command(command.clone());
    match cluster.route_pipeline(both, 0, 2, route).await {
        Ok(mut replies) => Some(replies.pop()?.extract_error()),
        Err(error) if error.kind() == redis::ErrorKind::ClusterConnectionNotFound => None,
        Err(error) => Some(Err(error)),
    }
}

/// Where connections come from.
pub(super) enum Source {
    Single(Client),
    Cluster(ClusterClient),
    Sentinel(Mutex<SentinelClient>),
    /// The user's connection, which has to reconnect by itself.
    Given(Arc<dyn Link>),
}

impl Source {
    pub fn single(client: Client) -> Self {
        if matches!(client.get_connection_info().addr(), ConnectionAddr::TcpTls { .. }) {
            provide_crypto();
        }
        Self::Single(client)
    }

    pub fn cluster(builder: ClusterClientBuilder, timeout: Duration) -> RedisResult<Self> {
        provide_crypto();
        let builder = builder.tcp_settings(TcpSettings::default().set_nodelay(true));
        let builder = builder.retries(0).connection_timeout(NODE_TIMEOUT);
        let builder = builder.response_timeout(timeout.max(NODE_TIMEOUT));
        builder.overall_response_timeout(None).build().map(Self::Cluster)
    }

    pub fn sentinel(client: SentinelClient) -> Self {
        provide_crypto();
        Self::Sentinel(Mutex::new(client))
    }

    /// Makes a connection. The caller limits the time.
    pub async fn open(&self) -> RedisResult<Arc<dyn Link>> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(QUEUE);
        let client = match self {
            Self::Single(client) => client.clone(),
            Self::Sentinel(sentinels) => sentinels.lock().await.async_get_client().await?,
            Self::Cluster(client) => {
                return Ok(Arc::new(Cluster(client.get_async_connection().await?)));
            }
            Self::Given(link) => return Ok(Arc::clone(link)),
        };
        let client = without_delay(&client)?;
        Ok(Arc::new(Direct(client.get_multiplexed_async_connection_with_config(&config).await?)))
    }
}

/// Turns off Nagle's algorithm, which holds a command back until the one before is acknowledged.
fn without_delay(client: &Client) -> RedisResult<Client> {
    let info = client.get_connection_info().clone();
    let tcp = info.tcp_settings().clone().set_nodelay(true);
    Client::open(info.set_tcp_settings(tcp))
}

/// rustls panics if the program has chosen no provider and was built with both of its own.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
fn provide_crypto() {
    if CryptoProvider::get_default().is_none() {
        // It fails only if another thread has just installed one.
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
}
