//! A limit that holds requests back before it refuses them.

use std::time::Duration;

use super::limit::{Sealed, claim};
use super::{Charge, Key, Limit};
use crate::engine::scale::{Step, Verdict};
use crate::limiter::store::OpenStore;
use crate::wait::Patience;
use crate::{Claim, Decision, Refusal};

/// A [`Limiter`](crate::Limiter) or [`Bucket`](crate::Bucket) that delays a request until its
/// tokens are there, as nginx's `limit_req` does.
///
/// A key's requests go on in the order in which they came. One that could not be served within the
/// bound is refused at once, and one whose client goes away leaves the line and costs it nothing.
///
/// ```
/// use std::time::Duration;
/// use dripgate::http::{Delay, Gate, Verdict, per_client};
/// use dripgate::{Clock, Limiter, Quota};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let limiter = Limiter::builder(Quota::per_second(1)).clock(Clock::tokio()).build();
/// let gate = Gate::builder(Delay::new(limiter, Duration::from_secs(2)), per_client).build();
///
/// let (request, ()) = http::Request::new(()).into_parts();
/// let start = tokio::time::Instant::now();
/// for _ in 0..2 {
///     let verdict = gate.check(&request, Some([192, 0, 2, 1].into())).await;
///     assert!(matches!(verdict, Verdict::Pass { .. }));
/// }
/// assert_eq!(start.elapsed(), Duration::from_secs(1));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Delay<L> {
    limiter: L,
    bound: Duration,
}

impl<L> Delay<L> {
    /// Delays each request by at most `bound`.
    pub fn new(limiter: L, bound: Duration) -> Self {
        Self { limiter, bound }
    }
}

impl<L> Sealed for Delay<L> {}

impl<K, L> Limit<K> for Delay<L>
where
    K: Key,
    L: Limit<K> + OpenStore<K>,
{
    type Local = L;
    const TAKES_QUOTA: bool = L::TAKES_QUOTA;
    const DELAYS: bool = true;

    #[inline(always)]
    fn local(&self) -> Option<&L> {
        Some(&self.limiter)
    }

    /// A plain check would take the tokens that the line is waiting for.
    #[inline]
    fn must_suspend(&self, charge: &Charge<K>) -> bool {
        claim(self, charge).is_some_and(|it| self.limiter.queue().has_waiters(it.key.hash))
    }

    fn would_delay(&self, refusal: &Decision) -> bool {
        ends_within(refusal, self.bound)
    }

    async fn wait(&self, charge: &Charge<K>, shadow: bool) -> Option<Decision> {
        let claim = claim(self, charge)?;
        if shadow {
            return Some(borrow(claim, self.bound));
        }
        Some(claim.suspend(Patience::Bounded(self.bound)).await.unwrap_or_else(|it| it.decision()))
    }
}

fn ends_within(refusal: &Decision, bound: Duration) -> bool {
    refusal.refusal() == Some(Refusal::Exhausted)
        && refusal.retry_after().is_some_and(|wait| wait <= bound)
}

/// Admits now what a wait would have admitted later. The overdraft stands for the line, so shadow
/// mode counts as refused only what would have been.
fn borrow<K, L: OpenStore<K>>(claim: Claim<'_, L, K>, bound: Duration) -> Decision {
    let decision = claim.check();
    if !ends_within(&decision, bound) || claim.charge().is_err() {
        return decision;
    }
    let scale = decision.outcome().scale;
    Decision::new(scale, Step { verdict: Verdict::Untracked, debt: scale.capacity(), detail: 0 })
}
