//! Why a request could not be judged.

use std::fmt;

use super::MissingPeer;

/// A request that got no decision, and the limit that could give none.
#[derive(Debug)]
pub struct Fault {
    pub(super) index: usize,
    cause: Cause,
}

#[derive(Debug)]
pub enum Cause {
    MissingPeer(MissingPeer),
    QuotaIsFixed,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    Store(Box<dyn std::error::Error + Send + Sync>),
}

impl Fault {
    /// The same fault, for a limit that has `count` others before it.
    pub(super) fn after(self, count: usize) -> Self {
        Self { index: self.index + count, ..self }
    }

    /// A mistake in the set-up is spelt out, so that the first request shows it even with no logger.
    /// What a store said is for the log alone.
    pub(super) fn for_client(&self) -> String {
        match self.cause {
            Cause::Store(_) => "rate limiter failed".to_owned(),
            _ => format!("rate limiter failed: {self}"),
        }
    }
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self { index: 0, cause }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::MissingPeer(missing) => missing.fmt(f),
            Cause::QuotaIsFixed => f.write_str(
                "the key function gave a quota, but a FixedLimiter or a Bucket has only its own: \
                 use a Limiter",
            ),
            Cause::Store(error) => error.fmt(f),
        }
    }
}
