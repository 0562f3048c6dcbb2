//! Counters of a store's work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What a [`Store`](super::Store) has done since it was made, over all its limiters.
///
/// With the `metrics` feature each is also reported as the counter `dripgate_fleet_<field>_total`,
/// to the recorder that is installed when the store is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Operations sent to the server.
    pub calls: u64,
    /// Those that failed or timed out.
    pub errors: u64,
    /// The times that the node has stopped asking.
    pub outages: u64,
    /// Decisions that an outage policy made.
    pub fallbacks: u64,
}

pub(super) struct Counters {
    pub calls: Counter,
    pub errors: Counter,
    pub outages: Counter,
    pub fallbacks: Counter,
}

impl Counters {
    pub fn new() -> Self {
        Self {
            calls: Counter::new("dripgate_fleet_calls_total"),
            errors: Counter::new("dripgate_fleet_errors_total"),
            outages: Counter::new("dripgate_fleet_outages_total"),
            fallbacks: Counter::new("dripgate_fleet_fallbacks_total"),
        }
    }

    pub fn read(&self) -> Stats {
        let [calls, errors, outages, fallbacks] =
            [&self.calls, &self.errors, &self.outages, &self.fallbacks]
                .map(|counter| counter.count.load(Relaxed));
        Stats { calls, errors, outages, fallbacks }
    }
}

pub(super) struct Counter {
    count: AtomicU64,
    #[cfg(feature = "metrics")]
    metric: metrics::Counter,
}

impl Counter {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    fn new(name: &'static str) -> Self {
        Self {
            count: AtomicU64::new(0),
            #[cfg(feature = "metrics")]
            metric: metrics::counter!(name),
        }
    }

    pub fn add_one(&self) {
        self.count.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        self.metric.increment(1);
    }
}
