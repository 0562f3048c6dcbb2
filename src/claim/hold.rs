//! Admitting on an estimate and settling later.

use std::borrow::Borrow;
use std::fmt;

use crate::engine::map::Key;
use crate::limiter::store::OpenStore;
use crate::{Claim, Decision, Refusal};

type Settle = dyn FnOnce(u64) -> Result<(), Refusal> + Send + Sync;

/// Tokens taken on an estimate. [`settle`](Self::settle) corrects it to the real cost, and dropping
/// the hold keeps the estimate.
///
/// It owns what it needs, so it can move to another task or thread.
///
/// ```
/// use dripgate::{Limiter, Quota};
///
/// let budget = Limiter::<String>::new(Quota::per_day(10_000));
/// let hold = budget.hold("alice", 4_000).unwrap();
/// assert_eq!(budget.peek("alice").remaining(), 6_000);
///
/// hold.settle(250)?;
/// assert_eq!(budget.peek("alice").remaining(), 9_750);
/// # Ok::<(), dripgate::Refusal>(())
/// ```
pub struct Hold {
    decision: Decision,
    settle: Box<Settle>,
}

impl Hold {
    /// The admission of the estimate.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// Sets the cost to `actual`. A higher one is charged and may overdraw. A lower one is given
    /// back, except for what has refilled in the meantime.
    ///
    /// What has refilled is reckoned from the key's debt when the hold was taken. If a reset, a
    /// refund or an earlier hold's settlement has lowered that debt since, up to as much again can
    /// be given back here. It never gives back more than the estimate.
    ///
    /// # Errors
    ///
    /// [`Refusal::AtCapacity`] if something is owed, the limiter does not hold the key, and there is
    /// no room for it.
    pub fn settle(self, actual: u64) -> Result<(), Refusal> {
        (self.settle)(actual)
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("decision", &self.decision).finish_non_exhaustive()
    }
}

impl<L: OpenStore<Q>, Q> Claim<'_, L, Q>
where
    Q: ToOwned<Owned: Send + Sync> + ?Sized + 'static,
{
    /// Takes the cost as an estimate, to be settled later. See [`Hold`].
    ///
    /// # Errors
    ///
    /// The refusal, if the tokens are not there.
    pub fn hold(&self) -> Result<Hold, Decision> {
        let decision = self.check();
        if !decision.is_allowed() {
            return Err(decision);
        }
        let Self { cost, key: Key { hash, .. }, .. } = *self;
        let (limiter, key) = (self.limiter.clone(), self.key.key.to_owned());
        // A key that was let through at capacity has paid nothing yet.
        let paid = if decision.taken().is_some() { cost } else { 0 };
        let settle = move |actual: u64| {
            let key = Key { hash, key: key.borrow() };
            if actual < paid {
                limiter.give_back(key, paid - actual, &decision);
            }
            // Under the quota that admitted it: a slower one could take weeks to repay the overrun.
            limiter.overdraw(key, Some(&decision.quota()), actual.saturating_sub(paid))
        };
        Ok(Hold { decision, settle: Box::new(settle) })
    }
}
