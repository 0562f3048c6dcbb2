//! Lock-free rate limiting for proxies and gateways.

mod claim;
mod clock;
mod decision;
mod engine;
mod limiter;
mod quota;
mod sync;
mod wait;

#[cfg(feature = "redis")]
pub mod fleet;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "tokio")]
pub mod throttle;
#[cfg(feature = "tower")]
pub mod tower;

pub use self::claim::{Claim, Claims, Hold, check_all};
pub use self::clock::{Clock, ManualClock};
pub use self::decision::{Decision, Refusal};
pub use self::limiter::{Bucket, Builder, FixedLimiter, Limiter};
pub use self::quota::{Quota, QuotaError};
pub use self::wait::WaitError;

/// Runs the examples in the manual.
#[cfg(doctest)]
mod manual {
    #[cfg(feature = "tokio")]
    #[doc = include_str!("../docs/recipes.md")]
    struct Recipes;

    #[cfg(feature = "tower")]
    #[doc = include_str!("../docs/http.md")]
    struct Http;

    #[cfg(all(feature = "redis", feature = "tower"))]
    #[doc = include_str!("../docs/fleet.md")]
    struct Fleet;

    #[doc = include_str!("../docs/quotas.md")]
    struct Quotas;
}
