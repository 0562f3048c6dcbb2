//! A fleet's limit behind a gate.

use super::limit::{Sealed, take_all};
use super::{Charge, Key, Limit};
use crate::fleet::{FleetKey, FleetLimiter};
use crate::{Claims, Decision, Limiter};

impl Sealed for FleetLimiter {}

impl<K: Key + FleetKey> Limit<K> for FleetLimiter {
    type Local = Limiter<K>;
    const TAKES_QUOTA: bool = true;
    const SHARED: bool = true;

    #[inline(always)]
    fn local(&self) -> Option<&Limiter<K>> {
        None
    }

    #[inline(always)]
    fn must_suspend(&self, charge: &Charge<K>) -> bool {
        charge.key.is_some()
    }

    async fn check_after<C>(&self, charge: &Charge<K>, index: usize, local: C) -> Decision
    where
        C: Claims<Taken: Send> + Send,
    {
        let Some(key) = &charge.key else { return take_all(&local) };
        let (claim, last) = (self.claim(key, charge.cost), local.count());
        let claim = charge.quota.map_or(claim, |quota| claim.with_quota(quota));
        let decision = claim.check_after(local).await;
        if decision.index() < last {
            return decision;
        }
        // The fleet numbers its limit last, wherever it stands in the gate.
        let renumbered = Decision::from(decision.outcome()).after(index);
        if decision.is_fallback() { renumbered.as_fallback() } else { renumbered }
    }
}
