//! Why a request could not be judged.

use std::fmt;

use super::MissingPeer;

/// A mistake in the set-up that left a request with no decision, and the limit that it is in.
#[derive(Debug)]
pub struct Fault {
    pub(super) index: usize,
    cause: Cause,
}

#[derive(Debug)]
pub enum Cause {
    MissingPeer(MissingPeer),
    QuotaIsFixed,
}

impl Fault {
    /// The same fault, for a limit that has `count` others before it.
    pub(super) fn after(self, count: usize) -> Self {
        Self { index: self.index + count, ..self }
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
        }
    }
}
