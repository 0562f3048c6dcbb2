//! Kinds of key, and orders to request them in.

use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    /// Calls `f` with the key as bytes, for a peer that takes nothing else.
    fn with_bytes<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T;
}

impl Key for u64 {
    fn with_bytes<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        f(&self.to_ne_bytes())
    }
}

impl Key for IpAddr {
    fn with_bytes<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        match self {
            Self::V4(address) => f(&address.octets()),
            Self::V6(address) => f(&address.octets()),
        }
    }
}

impl Key for String {
    fn with_bytes<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        f(self.as_bytes())
    }
}

/// A different number for each `n`, all over the range.
pub fn scatter(n: u64) -> u64 {
    n.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn ipv4(n: u64) -> IpAddr {
    Ipv4Addr::from_bits(scatter(n) as u32).into()
}

pub fn ipv6(n: u64) -> IpAddr {
    Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(scatter(n))).into()
}

pub fn text<const LEN: usize>(n: u64) -> String {
    format!("{:0LEN$x}", scatter(n))
}

/// How often each key is requested.
#[derive(Clone, Copy)]
pub enum Spread {
    Uniform,
    /// The key of rank `r` in proportion to about `1/r`.
    Zipf,
}

/// `count` requests among `keys` keys. They are drawn ahead and laid out in order, because a server
/// has the key in cache when it asks.
pub fn draw<K>(key: fn(u64) -> K, keys: u64, spread: Spread, count: usize, seed: u64) -> Vec<K> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rank = || match spread {
        Spread::Uniform => random.u64(..keys),
        Spread::Zipf => ((keys + 1) as f64).powf(random.f64()) as u64 - 1,
    };
    (0..count).map(|_| key(rank())).collect()
}
