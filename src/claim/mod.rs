//! A request as a value, and what can be done with one or several.

mod all;
mod hold;
mod lists;

use std::fmt;

pub use self::all::{Claims, check_all};
pub use self::hold::Hold;
use crate::engine::map::Key;
use crate::engine::word::Ask;
use crate::limiter::store::{OpenStore, Store};
use crate::{Decision, Limiter, Quota, Refusal};

/// A request that has not been made yet: a limiter, a key and a cost.
///
/// Each limiter's `claim` method makes one. Pass several to [`check_all`], or give one a quota of
/// its own and then check, peek, charge, hold or wait.
///
/// ```
/// use dripgate::{Limiter, Quota};
///
/// let tenants = Limiter::<String>::new(Quota::per_day(100));
/// let pro = Quota::per_day(10_000);
///
/// let hold = tenants.claim("acme", 500).with_quota(pro).hold().unwrap();
/// hold.settle(120)?;
/// assert_eq!(tenants.claim("acme", 1).with_quota(pro).peek().remaining(), 9_880);
/// # Ok::<(), dripgate::Refusal>(())
/// ```
#[must_use = "a claim does nothing until it is checked"]
pub struct Claim<'a, L, Q: ?Sized> {
    pub(crate) limiter: &'a L,
    pub(crate) key: Key<'a, Q>,
    pub(crate) cost: u64,
    pub(crate) quota: Option<Quota>,
}

impl<'a, L: Store<Q>, Q: ?Sized> Claim<'a, L, Q> {
    #[inline(always)]
    pub(crate) fn new(limiter: &'a L, key: &'a Q, cost: u64) -> Self {
        Self { limiter, key: limiter.key(key), cost, quota: None }
    }

    /// Takes the cost if it is all there, and otherwise nothing.
    #[inline(always)]
    pub fn check(&self) -> Decision {
        self.ask(Ask::take(self.cost))
    }

    /// Tells whether the cost is there, and takes nothing.
    #[inline]
    pub fn peek(&self) -> Decision {
        self.ask(Ask::peek(self.cost))
    }

    #[inline(always)]
    pub(crate) fn ask(&self, ask: Ask) -> Decision {
        self.limiter.decide(self.key, self.quota.as_ref(), ask)
    }
}

impl<L: OpenStore<Q>, Q: ?Sized> Claim<'_, L, Q> {
    /// Takes the cost whether or not it is there. See [`Limiter::charge`].
    ///
    /// # Errors
    ///
    /// [`Refusal::AtCapacity`] if the key is new and there is no room, so nothing was recorded.
    pub fn charge(&self) -> Result<(), Refusal> {
        self.limiter.overdraw(self.key, self.quota.as_ref(), self.cost)
    }
}

impl<K, Q: ?Sized> Claim<'_, Limiter<K>, Q> {
    /// Judges the request by `quota`, as [`Limiter::check_with`] does.
    #[inline(always)]
    pub fn with_quota(self, quota: Quota) -> Self {
        Self { quota: Some(quota), ..self }
    }
}

impl<L, Q: ?Sized> Clone for Claim<'_, L, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L, Q: ?Sized> Copy for Claim<'_, L, Q> {}

impl<L, Q: ?Sized> fmt::Debug for Claim<'_, L, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("cost", &self.cost)
            .field("quota", &self.quota)
            .finish_non_exhaustive()
    }
}
