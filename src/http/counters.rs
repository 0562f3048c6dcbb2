//! One limit's counters in the `metrics` facade.

use metrics::{Counter, counter, describe_counter};

use super::report::Outcome;

const NAME: &str = "dripgate_requests_total";

/// For each outcome, the ordinary counter and the one for a fleet's fallback decisions.
pub(super) struct Counters([[Counter; 2]; 4]);

impl Counters {
    /// Registers every series, so that each shows as 0 before its first event.
    pub(super) fn register(limit: &str) -> Self {
        describe_counter!(NAME, "Requests that met a rate limit, by the limit that bound them");
        Self(["allowed", "refused", "would_refuse", "error"].map(|outcome| {
            ["false", "true"].map(|fallback| {
                counter!(NAME, "limit" => limit.to_owned(), "outcome" => outcome, "fallback" => fallback)
            })
        }))
    }

    #[inline]
    pub(super) fn count(&self, outcome: Outcome, fallback: bool) {
        self.0[outcome as usize][usize::from(fallback)].increment(1);
    }
}
