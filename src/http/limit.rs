//! The limiters that can stand behind a gate.

use std::future::ready;

use super::{Charge, Key};
use crate::limiter::store::Store;
use crate::{Bucket, Claim, Claims, Decision, FixedLimiter, Limiter};

/// A limiter that a [`Gate`](super::Gate) can use with keys of type `K`: a [`Limiter`], a
/// [`FixedLimiter`], a [`Bucket`] (whose key is `()`), a `Delay` or a `FleetLimiter`.
///
/// The items of this trait are not public API, and it cannot be implemented outside the crate.
pub trait Limit<K: Key>: Sealed + Send + Sync + 'static {
    /// The limiter in this process.
    #[doc(hidden)]
    type Local: Store<K> + Sync + 'static;

    /// Whether a request may bring its own quota.
    #[doc(hidden)]
    const TAKES_QUOTA: bool = false;

    /// Whether a request may wait in line.
    #[doc(hidden)]
    const DELAYS: bool = false;

    /// Whether the buckets are on a server. Such a limit has no local one.
    #[doc(hidden)]
    const SHARED: bool = false;

    #[doc(hidden)]
    fn local(&self) -> Option<&Self::Local>;

    /// Whether the request must go through [`Self::wait`] or [`Self::check_after`], even if the local
    /// tokens are there.
    #[doc(hidden)]
    #[inline(always)]
    fn must_suspend(&self, _: &Charge<K>) -> bool {
        false
    }

    /// Whether this limit would answer a request that got `refusal` with a wait.
    #[doc(hidden)]
    fn would_delay(&self, _refusal: &Decision) -> bool {
        false
    }

    /// Waits in line, if this limit delays. In shadow mode it only acts as if it had.
    #[doc(hidden)]
    fn wait(&self, _: &Charge<K>, _shadow: bool) -> impl Future<Output = Option<Decision>> + Send {
        ready(None)
    }

    /// Takes `local`, and then this limit, which is number `index`, if it is shared.
    #[doc(hidden)]
    fn check_after<C: Claims<Taken: Send> + Send>(
        &self,
        _: &Charge<K>,
        _index: usize,
        local: C,
    ) -> impl Future<Output = Decision> + Send {
        ready(take_all(&local))
    }
}

pub trait Sealed {}

/// [`check_all`](crate::check_all), but leaving it to the gate's builder to say what does not build.
#[inline(always)]
pub(super) fn take_all(claims: &impl Claims) -> Decision {
    claims.take(false).map_or_else(|refusal| refusal, |(admission, _)| admission)
}

/// What `charge` asks of the local limiter, if anything.
#[inline(always)]
pub(super) fn claim<'a, K: Key, L: Limit<K>>(
    limit: &'a L,
    charge: &'a Charge<K>,
) -> Option<Claim<'a, L::Local, K>> {
    let claim = Claim::new(limit.local()?, charge.key.as_ref()?, charge.cost);
    Some(Claim { quota: charge.quota, ..claim })
}

macro_rules! local_limit {
    ([$($generics:tt)*] $type:ty, key: $key:ty, takes_quota: $takes_quota:expr) => {
        impl<$($generics)*> Sealed for $type {}

        impl<$($generics)*> Limit<$key> for $type {
            type Local = Self;
            const TAKES_QUOTA: bool = $takes_quota;

            #[inline(always)]
            fn local(&self) -> Option<&Self> {
                Some(self)
            }
        }
    };
}

local_limit!([K: Key] Limiter<K>, key: K, takes_quota: true);
local_limit!([K: Key] FixedLimiter<K>, key: K, takes_quota: false);
local_limit!([] Bucket, key: (), takes_quota: false);
