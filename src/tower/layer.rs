//! The layer.

use std::net::IpAddr;

use tower_layer::Layer;

use super::RateLimit;
use crate::http::{Gate, Limit, per_client};

/// Puts a [`Gate`] in front of a service. Every service that it wraps shares the same buckets.
///
/// The [module](super) has an example.
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    gate: Gate,
}

impl RateLimitLayer {
    /// Charges one token a request to the peer's address.
    ///
    /// With axum, serve `app.into_make_service_with_connect_info::<SocketAddr>()`. tonic needs
    /// nothing. Elsewhere, insert a [`PeerAddr`](crate::http::PeerAddr).
    pub fn per_client(limit: impl Limit<IpAddr>) -> Self {
        Self::new(Gate::builder(limit, per_client).build())
    }

    /// Judges each request by `gate`. Keep a clone of it to switch shadow mode later.
    pub fn new(gate: Gate) -> Self {
        Self { gate }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, gate: self.gate.clone() }
    }
}
