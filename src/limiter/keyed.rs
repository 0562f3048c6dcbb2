//! A bucket for each key, in a map that grows and shrinks.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::batch::in_runs;
use super::store::{OpenStore, Store};
use crate::engine::map::{Key, Map, NoRoom, RUN};
use crate::engine::queue::Queue;
use crate::engine::time::Time;
use crate::engine::word::Ask;
use crate::{Builder, Claim, Clock, Decision, Hold, Quota, Refusal};

/// A bucket for each key, with exact keys and every operation. Clones share the buckets.
///
/// It holds at most 4,000,000 keys unless [`Builder::max_keys`] says otherwise. A key in debt is
/// never forgotten. Idle keys are dropped as new ones arrive, so there is nothing to clean up.
///
/// A decision on a known key takes no lock and allocates nothing. A new key, or a key whose quota
/// has changed, allocates and may wait for another thread that is resizing the same shard.
///
/// ```
/// use dripgate::{Limiter, Quota};
///
/// let users = Limiter::<String>::new(Quota::per_minute(1));
/// assert!(users.check("alice").is_allowed());
/// assert!(!users.check("alice").is_allowed());
/// assert!(users.check("bob").is_allowed());
/// ```
pub struct Limiter<K>(Arc<Shared<K>>);

struct Shared<K> {
    map: Map<K>,
    hasher: ahash::RandomState,
    clock: Clock,
    queue: Queue,
    allow_at_capacity: bool,
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Builder<Limiter<K>> {
    /// The most keys to hold. The default is 4,000,000. Memory is taken only as keys arrive.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.keys = max_keys;
        self
    }

    /// The most waits that can be in line for one key. The default is 65,536.
    pub fn max_waiters(mut self, max_waiters: usize) -> Self {
        self.max_waiters = max_waiters;
        self
    }

    /// Builds the limiter.
    pub fn build(self) -> Limiter<K> {
        let clock = self.clock.unwrap_or_default();
        Limiter(Arc::new(Shared {
            map: Map::new(self.quota.0, self.keys, clock.tick_length()),
            hasher: ahash::RandomState::new(),
            clock,
            queue: Queue::new(self.max_waiters),
            allow_at_capacity: self.allow_at_capacity,
        }))
    }
}

impl<K> Limiter<K> {
    /// The quota of every check that brings none of its own.
    pub fn quota(&self) -> Quota {
        Quota(self.0.map.rate())
    }

    /// Changes the quota. Applying the same one again does nothing.
    ///
    /// What a key has spent stays spent. It moves over at its next check, and refills at its old
    /// rate until then. A key that has spent more than the new burst first repays the excess at the
    /// faster of the two rates, so it is neither forgiven nor locked out for weeks.
    ///
    /// Only a check moves a key; a peek, refund or charge does not. So keys that never return keep
    /// their room until the old rate has refilled them.
    ///
    /// ```
    /// use dripgate::{Limiter, Quota};
    ///
    /// let users = Limiter::<String>::new(Quota::per_day(10));
    /// assert_eq!(users.check_n("alice", 4).remaining(), 6);
    /// users.set_quota(Quota::per_day(5));
    /// assert_eq!(users.peek("alice").remaining(), 1);
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        if self.0.map.set_rate(quota.0) {
            self.0.queue.wake_all();
        }
    }

    /// The keys held, counting idle ones that have not been dropped yet.
    pub fn len(&self) -> usize {
        self.0.map.len()
    }

    /// Whether no key is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Limiter<K> {
    /// A limiter on the real clock, for at most 4,000,000 keys.
    pub fn new(quota: Quota) -> Self {
        Self::builder(quota).build()
    }

    /// Starts a limiter with other options.
    pub fn builder(quota: Quota) -> Builder<Self> {
        Builder::new(quota, 4_000_000)
    }

    /// Takes one token from the key's bucket if there is one.
    #[inline]
    pub fn check<Q>(&self, key: &Q) -> Decision
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.check_n(key, 1)
    }

    /// Takes `cost` tokens if they are all there, and otherwise none.
    #[inline]
    pub fn check_n<Q>(&self, key: &Q, cost: u64) -> Decision
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.decide(self.key(key), None, Ask::take(cost))
    }

    /// Like [`check_n`](Self::check_n), under a quota that comes with the call.
    ///
    /// A key has one bucket whatever the quota, and moves between quotas as it does for
    /// [`set_quota`](Self::set_quota). To peek, hold or wait under a quota, use
    /// [`Claim::with_quota`].
    ///
    /// ```
    /// use dripgate::{Limiter, Quota};
    ///
    /// const FREE: Quota = Quota::per_day(100);
    /// const PRO: Quota = Quota::per_day(1_000);
    /// let tenants = Limiter::<String>::new(FREE);
    /// assert_eq!(tenants.check_with("acme", FREE, 100).remaining(), 0);
    /// assert_eq!(tenants.check_with("acme", PRO, 1).remaining(), 899);
    /// ```
    #[inline]
    pub fn check_with<Q>(&self, key: &Q, quota: Quota, cost: u64) -> Decision
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.decide(self.key(key), Some(&quota), Ask::take(cost))
    }

    /// Checks each `(key, cost)` in order, as [`check_n`](Self::check_n) would, and calls `each`
    /// with its index and decision.
    ///
    /// This is faster than single checks, because up to 32 keys are looked up together and share a
    /// reading of the clock. Keep `each` short: that reading ages while it runs.
    ///
    /// ```
    /// use dripgate::{Limiter, Quota};
    ///
    /// let users = Limiter::<String>::new(Quota::per_minute(1));
    /// let mut allowed = [false; 3];
    /// let requests = [("alice", 1), ("bob", 1), ("alice", 1)];
    /// users.check_batch(requests, |index, decision| allowed[index] = decision.is_allowed());
    /// assert_eq!(allowed, [true, true, false]);
    /// ```
    #[inline]
    pub fn check_batch<'k, Q>(
        &self,
        requests: impl IntoIterator<Item = (&'k Q, u64)>,
        mut each: impl FnMut(usize, Decision),
    ) where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
    {
        let Shared { map, clock, allow_at_capacity, .. } = &*self.0;
        let mut index = 0;
        in_runs::<RUN, _>(requests.into_iter().map(|(key, cost)| (self.key(key), cost)), |run| {
            map.take_run(run, clock, |outcome, cost| {
                each(index, Decision::from(outcome).or_untracked(*allow_at_capacity, cost));
                index += 1;
            });
        });
    }

    /// Tells whether one token is there. It takes nothing and never adds the key.
    #[inline]
    pub fn peek<Q>(&self, key: &Q) -> Decision
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.peek_n(key, 1)
    }

    /// Tells whether `cost` tokens are there. It takes nothing and never adds the key.
    #[inline]
    pub fn peek_n<Q>(&self, key: &Q, cost: u64) -> Decision
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.decide(self.key(key), None, Ask::peek(cost))
    }

    /// Gives `tokens` back to the key, never past full.
    pub fn refund<Q>(&self, key: &Q, tokens: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let key = self.key(key);
        self.0.map.refund(key, tokens, &self.0.clock);
        self.0.queue.wake(key.hash);
    }

    /// Takes `tokens` whether or not they are there. Nothing passes until an overdraft has refilled.
    ///
    /// A key in debt is charged under the quota that it is on, and any other under the limiter's.
    ///
    /// # Errors
    ///
    /// [`Refusal::AtCapacity`] if the key is new and there is no room, so nothing was recorded.
    pub fn charge<Q>(&self, key: &Q, tokens: u64) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.claim(key, tokens).charge()
    }

    /// Fills the key's bucket.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.refund(key, u64::MAX);
    }

    /// Takes `estimate` tokens now, to be settled to the real cost later. See [`Hold`].
    ///
    /// # Errors
    ///
    /// The refusal, if the tokens are not there.
    pub fn hold<Q>(&self, key: &Q, estimate: u64) -> Result<Hold, Decision>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'static,
    {
        self.claim(key, estimate).hold()
    }

    /// Describes a request without making it, to give it a quota of its own or to combine it with
    /// others. See [`Claim`].
    #[inline]
    pub fn claim<'a, Q>(&'a self, key: &'a Q, cost: u64) -> Claim<'a, Self, Q>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Claim::new(self, key, cost)
    }

    /// Drops every idle key now. New keys do this bit by bit anyway, so call it only to get memory
    /// back when none are coming.
    pub fn sweep(&self) {
        self.0.map.sweep(&self.0.clock);
    }
}

impl<K, Q> Store<Q> for Limiter<K>
where
    K: Hash + Eq + Clone + Send + Sync + Borrow<Q> + 'static,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    const GIVES_BACK: bool = true;

    #[inline(always)]
    fn key<'k>(&self, key: &'k Q) -> Key<'k, Q> {
        Key { hash: self.0.hasher.hash_one(key), key }
    }

    #[inline(always)]
    fn decide(&self, key: Key<'_, Q>, quota: Option<&Quota>, ask: Ask) -> Decision {
        let outcome = self.0.map.decide(key, quota.map(|quota| &quota.0), ask, &self.0.clock);
        Decision::from(outcome).or_untracked(self.0.allow_at_capacity, ask.spent())
    }

    #[inline(always)]
    fn take_after<T>(
        &self,
        key: Key<'_, Q>,
        quota: Option<&Quota>,
        cost: u64,
        between: impl FnOnce(Decision) -> Result<T, Decision>,
    ) -> Result<(T, Decision), Decision> {
        let Shared { map, clock, allow_at_capacity, .. } = &*self.0;
        let decision =
            |outcome, spent| Decision::from(outcome).or_untracked(*allow_at_capacity, spent);
        let rate = quota.map(|quota| &quota.0);
        let (value, taken) = map.take_after(
            key,
            rate,
            cost,
            clock,
            #[inline(always)]
            |probe| between(decision(probe, 0)),
        )?;
        Ok((value, decision(taken, cost)))
    }

    fn give_back(&self, key: Key<'_, Q>, tokens: u64, taken: &Decision) {
        if let Some(taken) = taken.taken() {
            self.0.map.give_back(key, tokens, &taken, &self.0.clock);
            self.0.queue.wake(key.hash);
        }
    }
}

impl<K, Q> OpenStore<Q> for Limiter<K>
where
    K: Hash + Eq + Clone + Send + Sync + Borrow<Q> + 'static,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    fn overdraw(&self, key: Key<'_, Q>, quota: Option<&Quota>, tokens: u64) -> Result<(), Refusal> {
        let charged = self.0.map.charge(key, quota.map(|quota| &quota.0), tokens, &self.0.clock);
        charged.map_err(|NoRoom| Refusal::AtCapacity)
    }

    fn queue(&self) -> &Queue {
        &self.0.queue
    }

    fn clock(&self) -> &Clock {
        &self.0.clock
    }
}

impl<K> Clone for Limiter<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K> fmt::Debug for Limiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("quota", &self.quota())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
