//! [`Claims`] for references, longer tuples, options and lists.

use super::all::{Claims, Sealed, Take};
use crate::Decision;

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
            fn take(&self, probed: bool) -> Take<Self> {
                let $this = self;
                <_ as Claims>::take($as_view, probed)
            }

            #[inline(always)]
            fn take_after<T>(
                &self,
                between: impl FnOnce(Decision) -> Result<T, Decision>,
            ) -> Result<(T, Take<Self>), Decision> {
                let $this = self;
                <_ as Claims>::take_after($as_view, between)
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
    fn take(&self, probed: bool) -> Take<Self> {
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
    type Taken = Vec<Option<C::Taken>>;

    fn count(&self) -> usize {
        self.iter().map(C::count).sum()
    }

    fn probe(&self) -> Decision {
        let probes = with_offsets(self).map(|(claims, offset)| claims.probe().after(offset));
        probes.fold(Decision::UNLIMITED, Decision::or_stricter)
    }

    fn take(&self, probed: bool) -> Take<Self> {
        let mut taken: Vec<_> = self.iter().map(|_| None).collect();
        Ok((take_each(self, probed, &mut taken)?, taken))
    }

    fn give_back(&self, mut taken: Self::Taken) {
        give_each_back(self, &mut taken);
    }
}

impl<C, const N: usize> Sealed for [C; N] {}

/// As for a slice, without allocating.
impl<C: Claims, const N: usize> Claims for [C; N] {
    const FIXED: usize = <[C]>::FIXED;
    type Taken = [Option<C::Taken>; N];

    fn count(&self) -> usize {
        Claims::count(self.as_slice())
    }

    fn probe(&self) -> Decision {
        self.as_slice().probe()
    }

    fn take(&self, probed: bool) -> Take<Self> {
        let mut taken = [const { None }; N];
        Ok((take_each(self, probed, &mut taken)?, taken))
    }

    fn give_back(&self, mut taken: Self::Taken) {
        give_each_back(self, &mut taken);
    }
}

/// Takes every item or none, noting each in `taken`. Returns the decision that binds.
fn take_each<C: Claims>(
    list: &[C],
    probed: bool,
    taken: &mut [Option<C::Taken>],
) -> Result<Decision, Decision> {
    if !probed && let Some(refusal) = Some(list.probe()).filter(|probe| !probe.is_allowed()) {
        return Err(refusal);
    }
    let mut binding = Decision::UNLIMITED;
    for (index, (claims, offset)) in with_offsets(list).enumerate() {
        let (decision, one) = claims.take(true).map_err(|refusal| {
            give_each_back(list, taken);
            refusal.after(offset)
        })?;
        (binding, taken[index]) = (binding.or_stricter(decision.after(offset)), Some(one));
    }
    Ok(binding)
}

fn give_each_back<C: Claims>(list: &[C], taken: &mut [Option<C::Taken>]) {
    for (claims, taken) in list.iter().zip(taken) {
        taken.take().into_iter().for_each(|taken| claims.give_back(taken));
    }
}

/// Each item with the number of limits before it.
fn with_offsets<C: Claims>(list: &[C]) -> impl Iterator<Item = (&C, usize)> {
    list.iter()
        .scan(0, |next, claims| Some((claims, std::mem::replace(next, *next + claims.count()))))
}
