//! Why the server gave no answer.

use std::fmt;
use std::time::Duration;

use redis::{ErrorKind, RedisError};

/// A store could not be set up, or could not carry out an operation.
///
/// The message never contains the URL, a password or a user's key.
///
/// ```
/// use dripgate::fleet::Store;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let error = Store::connect("rediz://:hunter2@localhost").await.unwrap_err();
/// assert!(error.is_config());
/// assert!(!error.to_string().contains("hunter2"));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FleetError(Kind);

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Url(RedisError),
    ZeroTimeout,
    /// The server did not accept the user or the password.
    Login(RedisError),
    /// A plain connection was redirected.
    IsCluster,
    /// The user may not run the script, or not on this key.
    Denied,
    Foreign,
    /// The key's slot is on its way to a node that cannot be reached yet.
    Migrating,
    Timeout(Duration),
    /// Nothing was sent, because of an earlier failure.
    Paused,
    BadReply,
    Failed(RedisError),
}

impl FleetError {
    /// Whether the settings are at fault: the URL, the password, the user's permissions or the kind
    /// of server. Waiting will not help.
    pub fn is_config(&self) -> bool {
        use Kind::{Denied, IsCluster, Login, Url, ZeroTimeout};
        matches!(self.0, Url(_) | ZeroTimeout | Login(_) | IsCluster | Denied)
    }

    /// Whether the server did not answer in time. It may still carry the operation out, so sending
    /// it again could count twice.
    pub fn is_timeout(&self) -> bool {
        matches!(self.0, Kind::Timeout(_))
    }

    /// Whether the key holds a value that this release does not know. The value is left as it is,
    /// and other keys are unaffected.
    pub fn is_foreign_value(&self) -> bool {
        matches!(self.0, Kind::Foreign)
    }

    /// Whether the server answered, and would not run the call.
    pub(super) fn is_rejection(&self) -> bool {
        match &self.0 {
            Kind::Denied => true,
            Kind::Failed(error) => error.code().is_some(),
            _ => false,
        }
    }

    /// Whether the server works, and only this key does not.
    pub(super) fn is_for_one_key(&self) -> bool {
        matches!(self.0, Kind::Foreign | Kind::Denied | Kind::Migrating | Kind::BadReply)
    }
}

impl From<Kind> for FleetError {
    fn from(kind: Kind) -> Self {
        Self(kind)
    }
}

impl From<RedisError> for Kind {
    fn from(error: RedisError) -> Self {
        match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                Self::Login(error)
            }
            (ErrorKind::InvalidClientConfig, _) => Self::Url(error),
            _ if error.detail().is_some_and(|it| it.contains("DB index is out of range")) => {
                Self::Url(error)
            }
            (_, Some("NOPERM")) => Self::Denied,
            (_, Some("FOREIGN")) => Self::Foreign,
            (_, Some("MOVED")) => Self::IsCluster,
            (_, Some("ASK")) => Self::Migrating,
            _ => Self::Failed(error),
        }
    }
}

impl fmt::Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Url(cause) => write!(
                f,
                "the Redis address is not valid ({cause}); write it as \
                 redis://[[user]:password@]host[:port][/db], or rediss:// for TLS, with any \
                 punctuation in the password percent-encoded"
            ),
            Kind::ZeroTimeout => f.write_str("the Redis timeout must be above zero"),
            Kind::Login(cause) => write!(f, "Redis needs another user or password ({cause})"),
            Kind::IsCluster => {
                f.write_str("Redis redirected a key; a cluster needs StoreBuilder::cluster")
            }
            // The server's own words would name the key.
            Kind::Denied => f.write_str(
                "the Redis user lacks a permission; it needs EVAL, EVALSHA, GET, SET, DEL and \
                 TIME, on every key under the prefix",
            ),
            Kind::Foreign => {
                f.write_str("the Redis key holds a value that is not a dripgate bucket of format 1")
            }
            Kind::Migrating => f.write_str("the key is moving to a new node of the Redis cluster"),
            Kind::Timeout(limit) => write!(f, "Redis did not answer within {limit:?}"),
            Kind::Paused => f.write_str("Redis failed a moment ago and is not being asked"),
            Kind::BadReply => f.write_str("the reply from Redis describes no valid bucket"),
            Kind::Failed(cause) => write!(f, "Redis failed: {cause}"),
        }
    }
}

impl std::error::Error for FleetError {}
