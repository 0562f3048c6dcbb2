//! Several limits, all or nothing.
//!
//! Look at every limit but the one that is taken first, then take each in turn. Tokens go back only
//! after a lost race. A `FixedLimiter` cannot give back, so it is taken last.

use crate::engine::word::Ask;
use crate::limiter::store::Store;
use crate::{Claim, Decision};

/// Takes the cost of every claim, or of none.
///
/// The decision describes the limit that binds, and [`Decision::index`] says which that is: on a
/// refusal the one with the longest wait, and otherwise the one with the fewest tokens left.
///
/// A check that loses a race with another thread holds the other limits' tokens for a moment before
/// it gives them back. Name each bucket once: two claims on one are judged apart, so add up their
/// costs yourself.
///
/// ```
/// use dripgate::{Bucket, Limiter, Quota, check_all};
///
/// let per_client = Limiter::<String>::new(Quota::per_minute(2));
/// let overall = Bucket::new(Quota::per_minute(3));
/// let check = |client| check_all((per_client.claim(client, 1), overall.claim(1)));
///
/// assert!(check("alice").is_allowed() && check("alice").is_allowed());
/// assert!(check("bob").is_allowed());
///
/// let refused = check("bob");
/// assert!(!refused.is_allowed());
/// assert_eq!(refused.index(), 1);
/// assert_eq!(per_client.peek("bob").remaining(), 1);
/// ```
///
/// # At most one `FixedLimiter`
///
/// It may stand anywhere in the list:
///
/// ```
/// # use dripgate::{FixedLimiter, Limiter, Quota, check_all};
/// let a = FixedLimiter::<u32>::new(Quota::per_second(1), 10);
/// let b = Limiter::<u32>::new(Quota::per_second(1));
/// assert!(check_all((a.claim(&1, 1), b.claim(&1, 1))).is_allowed());
/// ```
///
/// A second one does not build, because neither could give its tokens back:
///
/// ```compile_fail,E0080
/// # use dripgate::{FixedLimiter, Quota, check_all};
/// let a = FixedLimiter::<u32>::new(Quota::per_second(1), 10);
/// let b = FixedLimiter::<u32>::new(Quota::per_second(1), 10);
/// assert!(check_all((a.claim(&1, 1), b.claim(&1, 1))).is_allowed());
/// ```
#[inline]
pub fn check_all<C: Claims>(claims: C) -> Decision {
    const { assert!(C::FIXED <= 1, "a combined check can have at most one FixedLimiter") };
    match claims.take(false) {
        Ok((decision, _)) | Err(decision) => decision,
    }
}

/// What [`check_all`] takes: a [`Claim`], a tuple of up to six of these, an `Option` of one, or an
/// array, slice or `Vec` of them. They nest. A `None` counts towards [`Decision::index`] as one
/// limit. Only a slice or a `Vec` allocates.
///
/// The items of this trait are not public API, and it cannot be implemented outside the crate.
pub trait Claims: Sealed {
    /// How many of the limits cannot give back.
    #[doc(hidden)]
    const FIXED: usize;

    /// What is needed to undo a take.
    #[doc(hidden)]
    type Taken;

    /// How many limits there are.
    #[doc(hidden)]
    fn count(&self) -> usize;

    /// The decision that a take would come to.
    #[doc(hidden)]
    fn probe(&self) -> Decision;

    /// Takes all or nothing. `probed` says that a probe has just passed.
    #[doc(hidden)]
    fn take(&self, probed: bool) -> Take<Self>;

    /// Probes, hands the result to `between`, and unless that fails, takes all or nothing.
    #[doc(hidden)]
    #[inline(always)]
    fn take_after<T>(
        &self,
        between: impl FnOnce(Decision) -> Result<T, Decision>,
    ) -> Result<(T, Take<Self>), Decision> {
        Ok((between(self.probe())?, self.take(true)))
    }

    /// Undoes a take.
    #[doc(hidden)]
    fn give_back(&self, taken: Self::Taken);
}

/// An admission and what is needed to undo it, or a refusal.
pub type Take<C> = Result<(Decision, <C as Claims>::Taken), Decision>;

pub trait Sealed {}

impl<L, Q: ?Sized> Sealed for Claim<'_, L, Q> {}

impl<L: Store<Q>, Q: ?Sized> Claims for Claim<'_, L, Q> {
    const FIXED: usize = !L::GIVES_BACK as usize;
    type Taken = Decision;

    #[inline(always)]
    fn count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn probe(&self) -> Decision {
        self.ask(Ask::probe(self.cost))
    }

    #[inline(always)]
    fn take(&self, _: bool) -> Result<(Decision, Decision), Decision> {
        taken(self.check())
    }

    #[inline(always)]
    fn take_after<T>(
        &self,
        between: impl FnOnce(Decision) -> Result<T, Decision>,
    ) -> Result<(T, Take<Self>), Decision> {
        let (value, decision) =
            self.limiter.take_after(self.key, self.quota.as_ref(), self.cost, between)?;
        Ok((value, taken(decision)))
    }

    fn give_back(&self, taken: Decision) {
        // A rollback is not the user's choice, so it must never add to what can be admitted, even
        // after other rollbacks. It takes all the refill since to have gone to its own tokens.
        self.limiter.give_back(self.key, self.cost, &taken.owing_only(self.cost));
    }
}

/// For one claim, the admission is all that is needed to undo it.
#[inline(always)]
fn taken(decision: Decision) -> Result<(Decision, Decision), Decision> {
    if decision.is_allowed() { Ok((decision, decision)) } else { Err(decision) }
}

/// Takes `first` and then `last`, whose limits are counted from the two `offsets`.
#[inline(always)]
fn take_in_turn<A: Claims, B: Claims>(
    first: &A,
    last: &B,
    offsets: [usize; 2],
    probed: bool,
) -> Result<(Decision, A::Taken, B::Taken), Decision> {
    let ((one, taken), last_taken) = if probed {
        (first.take(true).map_err(|refusal| refusal.after(offsets[0]))?, last.take(true))
    } else {
        last.take_after(
            #[inline(always)]
            |probe| match probe.is_allowed() {
                true => first.take(false).map_err(|refusal| refusal.after(offsets[0])),
                false => Err(merge([first.probe(), probe], offsets)),
            },
        )?
    };
    match last_taken {
        Ok((other, also_taken)) => Ok((merge([one, other], offsets), taken, also_taken)),
        Err(refusal) => {
            first.give_back(taken);
            Err(refusal.after(offsets[1]))
        }
    }
}

/// The one of two decisions that binds. On a tie, the one that stands first.
#[inline(always)]
fn merge([a, b]: [Decision; 2], offsets: [usize; 2]) -> Decision {
    let (a, b) = (a.after(offsets[0]), b.after(offsets[1]));
    if offsets[0] <= offsets[1] { a.or_stricter(b) } else { b.or_stricter(a) }
}

impl<A, B> Sealed for (A, B) {}

impl<A: Claims, B: Claims> Claims for (A, B) {
    const FIXED: usize = A::FIXED + B::FIXED;
    type Taken = (A::Taken, B::Taken);

    #[inline(always)]
    fn count(&self) -> usize {
        self.0.count() + self.1.count()
    }

    #[inline]
    fn probe(&self) -> Decision {
        self.0.probe().or_stricter(self.1.probe().after(self.0.count()))
    }

    #[inline(always)]
    fn take(&self, probed: bool) -> Take<Self> {
        let count = self.0.count();
        if A::FIXED == 0 {
            let (decision, a, b) = take_in_turn(&self.0, &self.1, [0, count], probed)?;
            Ok((decision, (a, b)))
        } else {
            let (decision, b, a) = take_in_turn(&self.1, &self.0, [count, 0], probed)?;
            Ok((decision, (a, b)))
        }
    }

    fn give_back(&self, (a, b): Self::Taken) {
        self.0.give_back(a);
        self.1.give_back(b);
    }
}
