//! Keys as papaya sees them: already hashed.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

use papaya::Equivalent;

#[derive(Clone, PartialEq, Eq)]
pub struct Stored<K> {
    pub hash: u32,
    /// See `Shards::halve`.
    pub is_filler: bool,
    pub key: K,
}

impl<K> Stored<K> {
    #[inline(always)]
    pub fn new(hash: u64, key: K) -> Self {
        Self { hash: hash as u32, is_filler: false, key }
    }

    #[inline(always)]
    pub fn is<Q: Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        !self.is_filler && self.key.borrow() == key
    }
}

impl<K> Hash for Stored<K> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u32(self.hash);
    }
}

/// Finds the first entry with about this hash whose key passes a test.
pub struct Sought<F>(pub u32, pub F);

impl<F> Hash for Sought<F> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u32(self.0);
    }
}

impl<K, F: Fn(&Stored<K>) -> bool> Equivalent<Stored<K>> for Sought<F> {
    #[inline(always)]
    fn equivalent(&self, stored: &Stored<K>) -> bool {
        (self.1)(stored)
    }
}

/// Passes a stored hash through. papaya takes the slot from the low bits and a tag from the top
/// seven, so it goes in both halves.
#[derive(Default)]
pub struct Prehashed(u64);

impl Hasher for Prehashed {
    #[inline(always)]
    fn write_u32(&mut self, hash: u32) {
        self.0 = u64::from(hash) << 32 | u64::from(hash);
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("every key here hashes as one u32");
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}
