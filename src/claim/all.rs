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
/// it gives them back.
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

/// What [`check_all`] takes: a [`Claim`], a tuple of up to six of these, an `Option` of one, or a
/// slice or `Vec` of them. They nest. A `None` counts towards [`Decision::index`] as one limit.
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
    fn take(&self, probed: bool) -> Result<(Decision, Self::Taken), Decision>;

    /// Undoes a take.
    #[doc(hidden)]
    fn give_back(&self, taken: Self::Taken);
}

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
        let decision = self.check();
        if decision.is_allowed() { Ok((decision, decision)) } else { Err(decision) }
    }

    fn give_back(&self, taken: Decision) {
        // A rollback is not the user's choice, so it must never add to what can be admitted, even
        // after other rollbacks. It takes all the refill since to have gone to its own tokens.
        self.limiter.give_back(self.key, self.cost, &taken.owing_only(self.cost));
    }
}

/// Takes `first` and then `last`. `merge` joins their decisions.
#[inline(always)]
fn take_in_turn<A: Claims, B: Claims>(
    first: &A,
    last: &B,
    probed: bool,
    merge: impl Fn(Decision, Decision) -> Decision,
) -> Result<(Decision, A::Taken, B::Taken), Decision> {
    if !probed {
        let refusal = last.probe();
        if !refusal.is_allowed() {
            return Err(merge(first.probe(), refusal));
        }
    }
    let (one, taken) = first.take(probed).map_err(|refusal| merge(refusal, Decision::UNLIMITED))?;
    match last.take(true) {
        Ok((other, also_taken)) => Ok((merge(one, other), taken, also_taken)),
        Err(refusal) => {
            first.give_back(taken);
            Err(merge(Decision::UNLIMITED, refusal))
        }
    }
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
    fn take(&self, probed: bool) -> Result<(Decision, Self::Taken), Decision> {
        let merge = |a: Decision, b: Decision| a.or_stricter(b.after(self.0.count()));
        if A::FIXED == 0 {
            take_in_turn(&self.0, &self.1, probed, merge).map(|(decision, a, b)| (decision, (a, b)))
        } else {
            let taken = take_in_turn(&self.1, &self.0, probed, |b, a| merge(a, b));
            taken.map(|(decision, b, a)| (decision, (a, b)))
        }
    }

    fn give_back(&self, (a, b): Self::Taken) {
        self.0.give_back(a);
        self.1.give_back(b);
    }
}

/// Implements [`Claims`] for `$type` by viewing it as `$view`, which has them already.
macro_rules! claims_as {
    ([$($generics:tt)*] $type:ty, $view:ty, |$this:pat_param| $as_view:expr) => {
        impl<$($generics)*> Sealed for $type {}

        impl<$($generics)*> Claims for $type {
            const FIXED: usize = <$view>::FIXED;
            type Taken = <$view as Claims>::Taken;

            #[inline(always)]
            fn count(&self) -> usize {
                let $this = self;
                <_ as Claims>::count($as_view)
            }

            #[inline(always)]
            fn probe(&self) -> Decision {
                let $this = self;
                <_ as Claims>::probe($as_view)
            }

            #[inline(always)]
            fn take(&self, probed: bool) -> Result<(Decision, Self::Taken), Decision> {
                let $this = self;
                <_ as Claims>::take($as_view, probed)
            }

            fn give_back(&self, taken: Self::Taken) {
                let $this = self;
                <_ as Claims>::give_back($as_view, taken);
            }
        }
    };
}

claims_as!([C: Claims + ?Sized] &C, C, |this| &**this);
claims_as!([C: Claims] Vec<C>, [C], |this| this.as_slice());
claims_as!([C: Claims, const N: usize] [C; N], [C], |this| this.as_slice());
claims_as!([A: Claims, B: Claims, C: Claims] (A, B, C), (A, (B, C)), |(a, b, c)| &(a, (b, c)));
claims_as!(
    [A: Claims, B: Claims, C: Claims, D: Claims] (A, B, C, D),
    (A, (B, C, D)),
    |(a, b, c, d)| &(a, (b, c, d))
);
claims_as!(
    [A: Claims, B: Claims, C: Claims, D: Claims, E: Claims] (A, B, C, D, E),
    (A, (B, C, D, E)),
    |(a, b, c, d, e)| &(a, (b, c, d, e))
);
claims_as!(
    [A: Claims, B: Claims, C: Claims, D: Claims, E: Claims, F: Claims] (A, B, C, D, E, F),
    (A, (B, C, D, E, F)),
    |(a, b, c, d, e, f)| &(a, (b, c, d, e, f))
);

impl<C> Sealed for Option<C> {}

impl<C: Claims> Claims for Option<C> {
    const FIXED: usize = C::FIXED;
    type Taken = Option<C::Taken>;

    #[inline(always)]
    fn count(&self) -> usize {
        self.as_ref().map_or(1, C::count)
    }

    #[inline]
    fn probe(&self) -> Decision {
        self.as_ref().map_or(Decision::UNLIMITED, C::probe)
    }

    #[inline(always)]
    fn take(&self, probed: bool) -> Result<(Decision, Self::Taken), Decision> {
        match self {
            Some(claims) => claims.take(probed).map(|(decision, taken)| (decision, Some(taken))),
            None => Ok((Decision::UNLIMITED, None)),
        }
    }

    fn give_back(&self, taken: Self::Taken) {
        if let Some((claims, taken)) = self.as_ref().zip(taken) {
            claims.give_back(taken);
        }
    }
}

impl<C> Sealed for [C] {}

impl<C: Claims> Claims for [C] {
    /// A list may be of any length, so one such limit in it counts as too many.
    const FIXED: usize = 2 * C::FIXED;
    type Taken = Vec<C::Taken>;

    fn count(&self) -> usize {
        self.iter().map(C::count).sum()
    }

    fn probe(&self) -> Decision {
        let probes = with_offsets(self).map(|(claims, offset)| claims.probe().after(offset));
        probes.fold(Decision::UNLIMITED, Decision::or_stricter)
    }

    fn take(&self, probed: bool) -> Result<(Decision, Self::Taken), Decision> {
        if !probed && let Some(refusal) = Some(self.probe()).filter(|probe| !probe.is_allowed()) {
            return Err(refusal);
        }
        let (mut binding, mut all) = (Decision::UNLIMITED, Vec::with_capacity(self.len()));
        for (claims, offset) in with_offsets(self) {
            match claims.take(true) {
                Ok((decision, taken)) => {
                    binding = binding.or_stricter(decision.after(offset));
                    all.push(taken);
                }
                Err(refusal) => {
                    self.give_back(all);
                    return Err(refusal.after(offset));
                }
            }
        }
        Ok((binding, all))
    }

    fn give_back(&self, taken: Self::Taken) {
        self.iter().zip(taken).for_each(|(claims, taken)| claims.give_back(taken));
    }
}

/// Each item with the number of limits before it.
fn with_offsets<C: Claims>(list: &[C]) -> impl Iterator<Item = (&C, usize)> {
    list.iter()
        .scan(0, |next, claims| Some((claims, std::mem::replace(next, *next + claims.count()))))
}
