//! papaya maps on one collector, behind the few operations that the engine needs.
//!
//! The caller hashes a key once. The high half of the hash chooses the shard, and the low half is
//! stored with the key and places it there. So a resize or an eviction runs none of the key's own
//! code, which could be slow or panic half-way.

use std::borrow::Borrow;
use std::hash::{BuildHasherDefault, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use papaya::{Compute, Equivalent, HashMap, Operation, ResizeMode};
use seize::Guard as _;

use super::prefetch;

/// Retired objects that a thread collects before it frees them. Each batch costs a `membarrier`.
const BATCH: usize = 256;

/// The keys in a table of 8,192 slots at 75%.
const SMALL_SHARD: usize = 6_144;

/// Decides when an unlinked entry can be freed.
pub struct Collector(Arc<seize::Collector>);

impl Collector {
    pub fn new() -> Self {
        Self(Arc::new(seize::Collector::new().batch_size(BATCH)))
    }

    #[inline(always)]
    pub fn pin(&self) -> Guard<'_> {
        Guard(self.0.enter())
    }
}

/// Keeps every entry that is found through it alive.
pub struct Guard<'c>(seize::LocalGuard<'c>);

impl Guard<'_> {
    /// Hands over what this thread has retired without waiting for a full batch.
    pub fn flush(&self) {
        self.0.flush();
    }
}

/// An entry that was in the map at some time under a guard.
pub struct Linked<'g, K, V> {
    key: &'g Stored<K>,
    value: &'g V,
}

impl<K, V> Clone for Linked<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Linked<'_, K, V> {}

impl<'g, K, V> Linked<'g, K, V> {
    #[inline(always)]
    pub fn key(self) -> &'g K {
        &self.key.key
    }

    #[inline(always)]
    pub fn value(self) -> &'g V {
        self.value
    }
}

type Shard<K, V> = HashMap<Stored<K>, V, BuildHasherDefault<Prehashed>>;

/// A power of two of maps. Each is built at its first insert, since an empty one costs a cache
/// line for every CPU. They live until all are dropped: dropping one frees what its siblings have
/// retired, whether or not it is still being read.
pub struct Shards<K, V> {
    maps: Box<[OnceLock<Shard<K, V>>]>,
    collector: Arc<seize::Collector>,
}

impl<K: Eq + Clone + Send + 'static, V: Send + 'static> Shards<K, V> {
    pub fn new(count: usize, collector: &Collector) -> Self {
        Self {
            maps: (0..count).map(|_| OnceLock::new()).collect(),
            collector: Arc::clone(&collector.0),
        }
    }

    /// The shard of a hash.
    #[inline(always)]
    pub fn index(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.maps.len() - 1)
    }

    #[inline]
    fn open(&self, hash: u64) -> &Shard<K, V> {
        self.maps[self.index(hash)].get_or_init(|| {
            // An incremental resize moves on only with writes, and until it ends lookups crawl
            // through a full table. A shard is small enough to copy at once, and readers never wait.
            let builder = HashMap::builder()
                .hasher(BuildHasherDefault::new())
                .resize_mode(ResizeMode::Blocking);
            builder.shared_collector(Arc::clone(&self.collector)).build()
        })
    }

    #[inline(always)]
    pub fn get<'g, Q>(&self, hash: u64, key: &Q, guard: &'g Guard<'_>) -> Option<Linked<'g, K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.find(hash, |stored| stored.key.borrow() == key, guard)
    }

    #[inline(always)]
    fn find<'g>(
        &self,
        hash: u64,
        test: impl Fn(&Stored<K>) -> bool,
        guard: &'g Guard<'_>,
    ) -> Option<Linked<'g, K, V>> {
        let map = self.maps[self.index(hash)].get()?;
        let (key, value) = map.get_key_value(&Sought(hash as u32, test), &guard.0)?;
        Some(Linked { key, value })
    }

    /// Starts loading the entry that the key with this hash most likely has, without waiting to
    /// compare keys. `None` means that it has none.
    #[inline(always)]
    pub fn guess<'g>(&self, hash: u64, guard: &'g Guard<'_>) -> Option<Linked<'g, K, V>> {
        let linked = self.find(hash, |_| true, guard)?;
        prefetch(linked.key);
        prefetch(linked.value);
        Some(linked)
    }

    /// Grows the shard before papaya would, which is when probes have become long.
    #[cold]
    pub fn grow_early(&self, shard: usize, guard: &Guard<'_>) {
        if let Some(map) = self.maps[shard].get() {
            // `reserve` keeps a table under 75% full. Small ones are cheap to keep under 50%.
            map.reserve((map.len() / 2).min(SMALL_SHARD.saturating_sub(map.len())), &guard.0);
        }
    }

    /// Links a new entry, unless the key has one.
    #[inline]
    pub fn insert<'g>(
        &self,
        hash: u64,
        key: K,
        value: V,
        guard: &'g Guard<'_>,
    ) -> Option<Linked<'g, K, V>> {
        self.write(hash, key, value, guard, |held| held.is_none())
    }

    /// Links an entry in place of any that the key has.
    pub fn set<'g>(&self, hash: u64, key: K, value: V, guard: &'g Guard<'_>) -> &'g V
    where
        V: Clone,
    {
        let key = Stored { hash: hash as u32, key };
        self.open(hash).update_or_insert(key, |_| value.clone(), value.clone(), &guard.0)
    }

    /// Links an entry in place of `old`, unless that very entry has gone.
    pub fn replace(&self, hash: u64, old: Linked<'_, K, V>, value: V, guard: &Guard<'_>) -> bool {
        let is_old = |held: Option<&V>| held.is_some_and(|held| std::ptr::eq(held, old.value));
        self.write(hash, old.key.key.clone(), value, guard, is_old).is_some()
    }

    #[inline]
    fn write<'g>(
        &self,
        hash: u64,
        key: K,
        value: V,
        guard: &'g Guard<'_>,
        accept: impl Fn(Option<&V>) -> bool,
    ) -> Option<Linked<'g, K, V>> {
        // If papaya asks twice, the value may be gone. That counts as a lost race.
        let mut value = Some(value);
        let decide =
            |held: Option<(_, &V)>| match value.take_if(|_| accept(held.map(|(_, held)| held))) {
                Some(value) => Operation::Insert(value),
                None => Operation::Abort(()),
            };
        match self.open(hash).compute(Stored { hash: hash as u32, key }, decide, &guard.0) {
            Compute::Inserted(key, value) | Compute::Updated { new: (key, value), .. } => {
                Some(Linked { key, value })
            }
            Compute::Removed(..) | Compute::Aborted(()) => None,
        }
    }

    /// Unlinks `entry`, unless that very entry has gone.
    #[inline]
    pub fn remove(&self, shard: usize, entry: Linked<'_, K, V>, guard: &Guard<'_>) -> bool {
        let same_key = Sought(entry.key.hash, |stored: &Stored<K>| std::ptr::eq(stored, entry.key));
        // papaya matches the key once; if the slot changes after that, only the closure is asked.
        let is_entry = |_: &_, held: &V| std::ptr::eq(held, entry.value);
        let map = self.maps[shard].get();
        map.is_some_and(|map| matches!(map.remove_if(&same_key, is_entry, &guard.0), Ok(Some(_))))
    }

    /// Every entry that the shard has for the whole of the walk, and perhaps others.
    pub fn iter<'g>(
        &self,
        shard: usize,
        guard: &'g Guard<'_>,
    ) -> impl Iterator<Item = Linked<'g, K, V>> {
        let entries = self.maps[shard].get().map(|map| map.iter(&guard.0));
        entries.into_iter().flatten().map(|(key, value)| Linked { key, value })
    }

    pub fn len(&self, shard: usize) -> usize {
        self.maps[shard].get().map_or(0, HashMap::len)
    }
}

#[derive(PartialEq, Eq)]
struct Stored<K> {
    hash: u32,
    key: K,
}

impl<K> Hash for Stored<K> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u32(self.hash);
    }
}

/// Finds the first entry with about this hash whose key passes a test.
struct Sought<F>(u32, F);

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
struct Prehashed(u64);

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
