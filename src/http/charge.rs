//! What a key function answers.

use std::net::IpAddr;

use super::{Key, MissingPeer, RequestHead};
use crate::Quota;

/// What a request is charged under one limit: a key, and perhaps a cost and a quota.
///
/// ```
/// use dripgate::Quota;
/// use dripgate::http::{Charge, MissingPeer, RequestHead};
///
/// /// Attached by an earlier layer, which has verified the caller.
/// #[derive(Clone)]
/// struct Account(u64);
///
/// fn by_account(request: &RequestHead) -> Result<Charge<String>, MissingPeer> {
///     Ok(match request.extensions().get() {
///         _ if request.uri().path() == "/health" => Charge::exempt(),
///         Some(Account(id)) => Charge::to(format!("account {id}")).quota(Quota::per_second(100)),
///         None => Charge::to(request.client()?.to_string()).cost(2),
///     })
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Charge<K> {
    /// `None` for an exemption.
    pub(super) key: Option<K>,
    pub(super) cost: u64,
    pub(super) quota: Option<Quota>,
}

impl<K: Key> Charge<K> {
    /// One token from the bucket of `key`, which is [bounded](Key::bounded) in size first.
    #[inline]
    pub fn to(key: K) -> Self {
        Self { key: Some(key.bounded()), cost: 1, quota: None }
    }

    /// This limit does not apply. A request to which no limit applies gets no headers and no
    /// decision, and is not counted.
    #[inline]
    pub fn exempt() -> Self {
        Self { key: None, cost: 0, quota: None }
    }

    /// Takes `cost` tokens instead of one.
    #[inline]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Judges the request by `quota`, as [`Limiter::check_with`](crate::Limiter::check_with) does.
    ///
    /// A `FixedLimiter` or a `Bucket` cannot, and the request fails with a 500 that says so.
    #[inline]
    pub fn quota(self, quota: Quota) -> Self {
        Self { quota: Some(quota), ..self }
    }
}

/// The key function that charges one token to the [client's address](RequestHead::client).
///
/// # Errors
///
/// If the request has no peer address.
#[inline]
pub fn per_client(request: &RequestHead<'_>) -> Result<Charge<IpAddr>, MissingPeer> {
    request.client().map(Charge::to)
}
