//! What claims, holds and waits need from a limiter. Users cannot name these traits.

use crate::engine::map::Key;
use crate::engine::queue::Queue;
use crate::engine::word::Ask;
use crate::{Clock, Decision, Quota, Refusal};

/// A limiter whose keys can be looked up as `Q`.
pub trait Store<Q: ?Sized> {
    /// Whether [`Self::give_back`] does anything.
    const GIVES_BACK: bool;

    /// Hashes a key, once for all that follows.
    fn key<'k>(&self, key: &'k Q) -> Key<'k, Q>;

    /// Decides under `quota`, which only a `Limiter` is ever given, or under its own.
    fn decide(&self, key: Key<'_, Q>, quota: Option<&Quota>, ask: Ask) -> Decision;

    /// Probes `cost`, hands the result to `between`, and unless that fails, takes it.
    #[inline(always)]
    fn take_after<T>(
        &self,
        key: Key<'_, Q>,
        quota: Option<&Quota>,
        cost: u64,
        between: impl FnOnce(Decision) -> Result<T, Decision>,
    ) -> Result<(T, Decision), Decision> {
        let value = between(self.decide(key, quota, Ask::probe(cost)))?;
        Ok((value, self.decide(key, quota, Ask::take(cost))))
    }

    /// Returns `tokens` of what the decision `taken` took, less what has refilled since.
    fn give_back(&self, key: Key<'_, Q>, tokens: u64, taken: &Decision);
}

/// A limiter that can give tokens back, and so can also hold and wait.
pub trait OpenStore<Q: ?Sized>: Store<Q> + Clone + Send + Sync + 'static {
    /// Spends `tokens` whether or not they are there.
    fn overdraw(&self, key: Key<'_, Q>, quota: Option<&Quota>, tokens: u64) -> Result<(), Refusal>;

    fn queue(&self) -> &Queue;

    fn clock(&self) -> &Clock;
}
