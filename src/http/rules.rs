//! A gate's limits with their key functions, and the order in which a request meets them.
//!
//! The limits form a tree of pairs, so that a check over all of them is dispatched statically and
//! keeps its keys on the stack. A request takes from the local limits that shed, then waits in the
//! lines of those that delay, and asks a shared one last. A refusal at any stage gives back what the
//! earlier ones took.

use std::marker::PhantomData;

use super::fault::{Cause, Fault};
use super::key::AnyKey;
use super::limit::{claim, take_all};
use super::{Charge, Key, Limit, MissingPeer, RequestHead};
use crate::{Claim, Claims, Decision};

/// A limit and its key function.
#[derive(Debug)]
pub struct Rule<K, L, F> {
    limit: L,
    key: F,
    key_type: PhantomData<K>,
}

/// Which local limits to claim from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Among {
    All,
    Undelayed,
    Nothing,
}

/// One [`Rule`], or a pair of these.
pub trait Rules: Send + Sync + 'static {
    const COUNT: usize;
    const DELAYS: bool;
    const SHARED: bool;
    /// How many of the limits must be taken last: a `FixedLimiter` or a shared one.
    const LAST: usize;

    /// What each key function said.
    type Charges: Send + Sync + 'static;
    /// What is needed to give each limit's tokens back.
    type Taken: Default + Send;
    type Claims<'a>: Claims<Taken = Self::Taken> + Send;

    fn charges(&self, request: &RequestHead<'_>) -> Result<Self::Charges, Fault>;

    /// The key of limit `index`, unless the request is exempt from it.
    fn key(charges: &Self::Charges, index: usize) -> Option<&dyn AnyKey>;

    fn claims<'a>(&'a self, charges: &'a Self::Charges, among: Among) -> Self::Claims<'a>;

    /// Takes from all local limits or from none.
    #[inline(always)]
    fn check(&self, charges: &Self::Charges) -> Decision {
        take_all(&self.claims(charges, Among::All))
    }

    fn must_suspend(&self, charges: &Self::Charges) -> bool;

    /// The strictest of the local limits as they stand, leaving out any that would only delay.
    fn would_refuse(&self, charges: &Self::Charges) -> Decision;

    /// Waits in each line in turn, and stops at a refusal. Admissions are noted in `taken`.
    fn wait(
        &self,
        charges: &Self::Charges,
        shadow: bool,
        taken: &mut Self::Taken,
    ) -> impl Future<Output = Decision> + Send;

    /// Takes `local`, and then the shared limit if there is one. `index` is that of the first limit.
    fn check_after<C: Claims<Taken: Send> + Send>(
        &self,
        charges: &Self::Charges,
        index: usize,
        local: C,
    ) -> impl Future<Output = Decision> + Send;
}

impl<K, L, F> Rule<K, L, F> {
    pub(super) fn new(limit: L, key: F) -> Self {
        Self { limit, key, key_type: PhantomData }
    }
}

impl<K, L, F> Rules for Rule<K, L, F>
where
    K: Key,
    L: Limit<K>,
    F: Fn(&RequestHead<'_>) -> Result<Charge<K>, MissingPeer> + Send + Sync + 'static,
{
    const COUNT: usize = 1;
    const DELAYS: bool = L::DELAYS;
    const SHARED: bool = L::SHARED;
    const LAST: usize = L::SHARED as usize + <Claim<'static, L::Local, K>>::FIXED;

    type Charges = Charge<K>;
    type Taken = Option<Decision>;
    type Claims<'a> = Option<Claim<'a, L::Local, K>>;

    #[inline(always)]
    fn charges(&self, request: &RequestHead<'_>) -> Result<Self::Charges, Fault> {
        match (self.key)(request) {
            Err(missing) => Err(Cause::MissingPeer(missing).into()),
            Ok(Charge { key: Some(_), quota: Some(_), .. }) if !L::TAKES_QUOTA => {
                Err(Cause::QuotaIsFixed.into())
            }
            Ok(charge) => Ok(charge),
        }
    }

    #[inline(always)]
    fn key(charge: &Self::Charges, _: usize) -> Option<&dyn AnyKey> {
        charge.key.as_ref().map(|key| key as _)
    }

    #[inline(always)]
    fn claims<'a>(&'a self, charge: &'a Self::Charges, among: Among) -> Self::Claims<'a> {
        let is_among = among == Among::All || among == Among::Undelayed && !L::DELAYS;
        claim(&self.limit, charge).filter(|_| is_among)
    }

    /// The same as the default, without its copies of the decision.
    #[inline(always)]
    fn check(&self, charge: &Self::Charges) -> Decision {
        match &claim(&self.limit, charge) {
            Some(claim) => claim.check(),
            None => Decision::UNLIMITED,
        }
    }

    #[inline(always)]
    fn must_suspend(&self, charge: &Self::Charges) -> bool {
        self.limit.must_suspend(charge)
    }

    fn would_refuse(&self, charge: &Self::Charges) -> Decision {
        let probe = claim(&self.limit, charge).probe();
        if self.limit.would_delay(&probe) { Decision::UNLIMITED } else { probe }
    }

    async fn wait(
        &self,
        charge: &Self::Charges,
        shadow: bool,
        taken: &mut Self::Taken,
    ) -> Decision {
        let decision = self.limit.wait(charge, shadow).await;
        *taken = decision.filter(Decision::is_allowed);
        decision.unwrap_or(Decision::UNLIMITED)
    }

    fn check_after<C: Claims<Taken: Send> + Send>(
        &self,
        charge: &Self::Charges,
        index: usize,
        local: C,
    ) -> impl Future<Output = Decision> + Send {
        self.limit.check_after(charge, index, local)
    }
}

impl<A: Rules, B: Rules> Rules for (A, B) {
    const COUNT: usize = A::COUNT + B::COUNT;
    const DELAYS: bool = A::DELAYS || B::DELAYS;
    const SHARED: bool = A::SHARED || B::SHARED;
    const LAST: usize = A::LAST + B::LAST;

    type Charges = (A::Charges, B::Charges);
    type Taken = (A::Taken, B::Taken);
    type Claims<'a> = (A::Claims<'a>, B::Claims<'a>);

    #[inline(always)]
    fn charges(&self, request: &RequestHead<'_>) -> Result<Self::Charges, Fault> {
        Ok((self.0.charges(request)?, self.1.charges(request).map_err(|it| it.after(A::COUNT))?))
    }

    #[inline(always)]
    fn key((a, b): &Self::Charges, index: usize) -> Option<&dyn AnyKey> {
        if index < A::COUNT { A::key(a, index) } else { B::key(b, index - A::COUNT) }
    }

    #[inline(always)]
    fn claims<'a>(&'a self, (a, b): &'a Self::Charges, among: Among) -> Self::Claims<'a> {
        (self.0.claims(a, among), self.1.claims(b, among))
    }

    #[inline(always)]
    fn must_suspend(&self, (a, b): &Self::Charges) -> bool {
        self.0.must_suspend(a) || self.1.must_suspend(b)
    }

    fn would_refuse(&self, (a, b): &Self::Charges) -> Decision {
        self.0.would_refuse(a).or_stricter(self.1.would_refuse(b).after(A::COUNT))
    }

    async fn wait(
        &self,
        (a, b): &Self::Charges,
        shadow: bool,
        taken: &mut Self::Taken,
    ) -> Decision {
        let first = self.0.wait(a, shadow, &mut taken.0).await;
        if !first.is_allowed() {
            return first;
        }
        first.or_stricter(self.1.wait(b, shadow, &mut taken.1).await.after(A::COUNT))
    }

    async fn check_after<C: Claims<Taken: Send> + Send>(
        &self,
        (a, b): &Self::Charges,
        index: usize,
        local: C,
    ) -> Decision {
        if A::SHARED {
            self.0.check_after(a, index, local).await
        } else {
            self.1.check_after(b, index + A::COUNT, local).await
        }
    }
}

/// The decision, after any lines and any server.
pub(super) async fn decide_later<R: Rules>(
    rules: &R,
    charges: &R::Charges,
    shadow: bool,
) -> Decision {
    let loan = || Loan { rules, charges, taken: R::Taken::default() };
    let (mut ahead, mut waited) = (loan(), loan());
    let (mut decision, mut last) = (Decision::UNLIMITED, Among::Undelayed);
    if R::DELAYS {
        // The other limits go before the line, or one client could fill a shared line with requests
        // that its own limit will refuse. A `FixedLimiter` could not give back, so it only looks.
        let others = rules.claims(charges, Among::Undelayed);
        decision = if <R::Claims<'_>>::FIXED > 0 {
            Some(others.probe()).filter(|probe| !probe.is_allowed()).unwrap_or(decision)
        } else {
            last = Among::Nothing;
            others.take(false).map_or_else(
                |refusal| refusal,
                |(admission, taken)| {
                    ahead.taken = taken;
                    admission
                },
            )
        };
        if decision.is_allowed() {
            decision = decision.or_stricter(rules.wait(charges, shadow, &mut waited.taken).await);
        }
        if !decision.is_allowed() {
            drop((ahead, waited));
            return decision.or_stricter(rules.would_refuse(charges));
        }
    }
    let rest = rules.check_after(charges, 0, rules.claims(charges, last)).await;
    if rest.is_allowed() {
        (ahead.taken, waited.taken) = Default::default();
    }
    decision.or_stricter(rest)
}

/// Tokens that go back if the request is then refused or dropped.
struct Loan<'a, R: Rules> {
    rules: &'a R,
    charges: &'a R::Charges,
    taken: R::Taken,
}

impl<R: Rules> Drop for Loan<'_, R> {
    fn drop(&mut self) {
        self.rules.claims(self.charges, Among::All).give_back(std::mem::take(&mut self.taken));
    }
}
