//! Keys that cost bounded memory, however long the request's text was.

use std::any::Any;
use std::fmt::Debug;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// The longest text that is kept as it is. A digest is longer, so no short key can equal one.
const MAX_VERBATIM: usize = 64;

/// A key that can be taken from a request.
///
/// Text of more than 64 bytes is replaced by its SHA-256 digest, so a client cannot make a limiter
/// hold its long headers. To reset or refund such a key yourself, call [`bounded`](Self::bounded)
/// on it first.
///
/// ```
/// use dripgate::http::Key;
///
/// assert_eq!("alice".to_owned().bounded(), "alice");
/// assert_eq!("a".repeat(100_000).bounded().len(), 71);
///
/// // A key of your own needs one line if its size is fixed.
/// #[derive(Clone, Debug, Hash, PartialEq, Eq)]
/// struct UserId(u64);
/// impl Key for UserId {}
/// ```
pub trait Key: Hash + Eq + Clone + Debug + Send + Sync + 'static {
    /// The key as the limiter holds it. A type that holds text calls this on each such field.
    #[must_use]
    #[inline]
    fn bounded(self) -> Self {
        self
    }
}

/// A key of any type, for the refusal hook.
pub trait AnyKey: Any + Debug {}

impl<K: Key> AnyKey for K {}

macro_rules! fixed_size {
    ($($type:ty),*) => { $(impl Key for $type {})* };
}

fixed_size!((), bool, u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
fixed_size!(IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, &'static str);

impl<const N: usize> Key for [u8; N] {}

fn digest(text: &[u8]) -> Option<String> {
    (text.len() > MAX_VERBATIM).then(|| format!("sha256:{:x}", Sha256::digest(text)))
}

impl Key for String {
    fn bounded(self) -> Self {
        digest(self.as_bytes()).unwrap_or(self)
    }
}

impl Key for Box<str> {
    fn bounded(self) -> Self {
        digest(self.as_bytes()).map_or(self, Self::from)
    }
}

impl Key for Arc<str> {
    fn bounded(self) -> Self {
        digest(self.as_bytes()).map_or(self, Self::from)
    }
}

impl Key for Vec<u8> {
    fn bounded(self) -> Self {
        digest(&self).map_or(self, String::into_bytes)
    }
}

impl<K: Key> Key for Option<K> {
    fn bounded(self) -> Self {
        self.map(K::bounded)
    }
}

impl<A: Key, B: Key> Key for (A, B) {
    fn bounded(self) -> Self {
        (self.0.bounded(), self.1.bounded())
    }
}

impl<A: Key, B: Key, C: Key> Key for (A, B, C) {
    fn bounded(self) -> Self {
        (self.0.bounded(), self.1.bounded(), self.2.bounded())
    }
}
