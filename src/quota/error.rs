//! Why a quota cannot be had.

use std::fmt;
use std::time::Duration;

/// A quota that is malformed or out of range. Its message names the bad part and shows a good form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaError(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    ZeroPeriod,
    LongPeriod(Duration),
    FastRate { tokens: u64, period: Duration },
}

impl From<Kind> for QuotaError {
    fn from(kind: Kind) -> Self {
        Self(kind)
    }
}

impl fmt::Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::ZeroPeriod => write!(f, "the period is zero; give one as in `10/15m`"),
            Kind::LongPeriod(period) => {
                write!(f, "the period {period:?} is over 584 years; give one as in `10/30d`")
            }
            Kind::FastRate { tokens, period } => {
                write!(f, "{tokens} per {period:?} is above the fastest rate, `25000000000/s`")
            }
        }
    }
}

impl std::error::Error for QuotaError {}
