//! The server that limiters share, and the ways to reach it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::Client;
use redis::aio::ConnectionLike;
use redis::cluster::ClusterClientBuilder;
use redis::sentinel::SentinelClient;

use super::error::Kind;
use super::link::{Direct, Source};
use super::remote::Remote;
use super::{FleetError, Stats, key};

/// A Redis or Valkey deployment: one pipelined connection, its timeout and its health.
///
/// Make one for the process and give it to every [`FleetLimiter`](super::FleetLimiter). Clones
/// share it. It needs a tokio runtime with I/O and time enabled, so a server that forks makes it
/// after the fork.
///
/// ```no_run
/// use std::time::Duration;
/// use dripgate::fleet::Store;
///
/// # async fn run() -> Result<(), dripgate::fleet::FleetError> {
/// let store = Store::builder()
///     .timeout(Duration::from_millis(50))
///     .connect("redis://127.0.0.1:6379")
///     .await?;
/// assert!(store.is_available());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Store(pub(super) Arc<Remote>);

impl Store {
    /// Connects to one server with the default options.
    ///
    /// # Errors
    ///
    /// As for [`StoreBuilder::connect`].
    pub async fn connect(url: &str) -> Result<Self, FleetError> {
        Self::builder().connect(url).await
    }

    /// Starts a store with other options, or on Cluster, Sentinel or a connection of your own.
    pub fn builder() -> StoreBuilder {
        StoreBuilder {
            prefix: "dripgate".into(),
            timeout: Duration::from_millis(100),
            start_offline: false,
        }
    }

    /// Whether the server is being asked. It is not from a failure until it answers again.
    pub fn is_available(&self) -> bool {
        self.0.is_available()
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.0.counters.read()
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("prefix", &self.0.prefix)
            .field("is_available", &self.is_available())
            .finish_non_exhaustive()
    }
}

/// Options for a [`Store`]. Each way to connect ends by trying the script and a write, so that a
/// wrong setting shows at start-up.
///
/// If the program has installed no default crypto provider for rustls, a TLS address, a cluster or
/// Sentinel installs `ring`. Install your own before connecting.
#[derive(Clone, Debug)]
#[must_use]
pub struct StoreBuilder {
    prefix: String,
    timeout: Duration,
    start_offline: bool,
}

impl StoreBuilder {
    /// What every key on the server starts with, before a colon. The default is `dripgate`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = key::prefix(prefix);
        self
    }

    /// The longest that an operation waits for the server. The default is 100 ms. Missing it starts
    /// an outage, so leave room above the worst ordinary round trip. A request in a lease's line may
    /// wait for several calls, and at most four times this.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Starts in an outage if the server cannot be reached, so that a proxy can restart during one.
    /// By default that is an error, because a mistyped host looks the same.
    pub fn start_offline(mut self, allow: bool) -> Self {
        self.start_offline = allow;
        self
    }

    /// Connects to one server: `redis://[[user]:password@]host[:port][/db]`, `rediss://` for TLS
    /// with the system's roots, or `unix:///path`.
    ///
    /// # Errors
    ///
    /// If the URL, the password or the user's permissions are wrong, or the server does not take
    /// writes within 3 seconds.
    pub async fn connect(self, url: &str) -> Result<Store, FleetError> {
        self.client(Client::open(url.trim()).map_err(Kind::Url)?).await
    }

    /// Connects to one server through `client`, such as one from [`Client::build_with_tls`].
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn client(self, client: Client) -> Result<Store, FleetError> {
        self.start(Source::single(client)).await
    }

    /// Connects to a cluster. The builder's retries, timeouts and TCP settings are replaced.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn cluster(self, nodes: ClusterClientBuilder) -> Result<Store, FleetError> {
        let source = Source::cluster(nodes, self.timeout).map_err(Kind::Url)?;
        self.start(source).await
    }

    /// Connects to the primary that the sentinels name, and asks them again after each failure.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn sentinel(self, sentinels: SentinelClient) -> Result<Store, FleetError> {
        self.start(Source::sentinel(sentinels)).await
    }

    /// Uses a connection of your own, whose clones must share it.
    ///
    /// It has to reconnect by itself, and must not resend a command, which could be charged twice.
    /// A [`ConnectionManager`](redis::aio::ConnectionManager) qualifies. A `ClusterConnection`
    /// resends by default, so use [`cluster`](Self::cluster) instead.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn connection<C>(self, connection: C) -> Result<Store, FleetError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        self.start(Source::Given(Arc::new(Direct(connection)))).await
    }

    async fn start(self, source: Source) -> Result<Store, FleetError> {
        if self.timeout.is_zero() {
            return Err(Kind::ZeroTimeout.into());
        }
        // Boxed, because this future nests deeply enough to overflow a caller's recursion limit.
        let started: std::pin::Pin<Box<dyn Future<Output = _> + Send>> =
            Box::pin(Remote::start(source, self.prefix, self.timeout, self.start_offline));
        started.await.map(Store)
    }
}
