//! The answer to a request.

use std::cmp::Ordering;
use std::fmt;
use std::time::Duration;

use crate::Quota;
use crate::engine::meter::{Outcome, Taken};
use crate::engine::scale::{MAX_BURST, Rate, Scale, Step, Verdict};

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// The bucket has too few tokens now.
    Exhausted,
    /// The cost is above the burst, so it can never pass.
    TooLarge,
    /// The key is new and the limiter has no room for it.
    AtCapacity,
    /// A fleet's server did not answer, and its outage policy is to refuse.
    Unavailable,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exhausted => "too few tokens are left",
            Self::TooLarge => "the cost is above the burst",
            Self::AtCapacity => "the limiter has no room for a new key",
            Self::Unavailable => "the shared store is unavailable",
        })
    }
}

impl std::error::Error for Refusal {}

/// Whether a request may go ahead, and the state of its bucket.
///
/// The figures are worked out when you ask for them, so a caller that only needs
/// [`is_allowed`](Self::is_allowed) pays for nothing else.
///
/// ```
/// use std::time::Duration;
/// use dripgate::{Bucket, ManualClock, Quota, Refusal};
///
/// let bucket = Bucket::with_clock(Quota::per_second(1).with_burst(5), ManualClock::new());
/// assert_eq!(bucket.check_n(4).remaining(), 1);
///
/// let later = bucket.check_n(3);
/// assert_eq!(later.refusal(), Some(Refusal::Exhausted));
/// assert_eq!(later.retry_after(), Some(Duration::from_secs(2)));
/// assert_eq!(later.reset_after(), Duration::from_secs(4));
///
/// let never = bucket.check_n(6);
/// assert_eq!(never.refusal(), Some(Refusal::TooLarge));
/// assert_eq!(never.retry_after(), None);
/// ```
#[derive(Clone, Copy)]
#[must_use = "a refused request must not go ahead"]
pub struct Decision {
    scale: Scale,
    // A `Step`, laid flat so that the fields after it fit in its padding.
    debt: u64,
    detail: u64,
    verdict: Verdict,
    fallback: bool,
    index: u32,
}

impl Decision {
    /// The decision of no limit at all. Any other binds before it.
    pub(crate) const UNLIMITED: Self = Self::new(
        Scale::new(Rate { tokens: 25, period: 1, burst: MAX_BURST + 1 }),
        Step { verdict: Verdict::Untracked, debt: 0, detail: 0 },
    );

    #[inline(always)]
    pub(crate) const fn new(scale: Scale, step: Step) -> Self {
        let Step { verdict, debt, detail } = step;
        Self { scale, debt, detail, verdict, fallback: false, index: 0 }
    }

    /// Whether the request may go ahead.
    #[inline(always)]
    pub fn is_allowed(&self) -> bool {
        matches!(self.verdict, Verdict::Allowed | Verdict::Untracked)
    }

    /// Why it may not, or `None` if it may.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        match self.verdict {
            Verdict::Allowed | Verdict::Untracked => None,
            Verdict::Exhausted => Some(Refusal::Exhausted),
            Verdict::TooLarge => Some(Refusal::TooLarge),
            Verdict::AtCapacity => Some(Refusal::AtCapacity),
            Verdict::Unavailable => Some(Refusal::Unavailable),
        }
    }

    /// The whole tokens left in the bucket. A key that found no room has none.
    #[inline]
    pub fn remaining(&self) -> u64 {
        match self.verdict {
            Verdict::AtCapacity | Verdict::Unavailable => 0,
            _ => self.scale.remaining(self.debt),
        }
    }

    /// The burst of the quota.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.scale.rate.burst
    }

    /// The quota that the request was judged by.
    #[inline]
    pub fn quota(&self) -> Quota {
        Quota(self.scale.rate)
    }

    /// The time until the same request would pass, if nothing else spends the tokens first. `None`
    /// if it was allowed, or if waiting cannot help.
    ///
    /// For [`Refusal::AtCapacity`] it is a hint: the time until a key that is held now goes idle.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        match self.verdict {
            Verdict::Allowed | Verdict::Untracked | Verdict::TooLarge => None,
            Verdict::Exhausted => self.scale.duration(self.detail),
            Verdict::AtCapacity | Verdict::Unavailable => {
                (self.detail < u64::MAX).then(|| Duration::from_nanos(self.detail))
            }
        }
    }

    /// The time until the bucket is full, or [`Duration::MAX`] if it never will be.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.scale.duration(self.debt).unwrap_or(Duration::MAX)
    }

    /// Which of the limits given to [`check_all`](crate::check_all) this decision describes,
    /// counting from 0. It is 0 for a single limit.
    #[inline]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// Whether a fleet's outage policy made this decision, because its server did not answer.
    #[inline]
    pub fn is_fallback(&self) -> bool {
        self.fallback
    }

    /// The same decision, made by an outage policy.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) fn as_fallback(self) -> Self {
        Self { fallback: true, ..self }
    }

    /// The same decision, for a limit that has `count` others before it.
    #[inline(always)]
    pub(crate) fn after(self, count: usize) -> Self {
        Self { index: self.index.saturating_add(count as u32), ..self }
    }

    /// The time until `remaining` next rises: zero for a full bucket, `Duration::MAX` for never.
    #[inline(always)]
    pub(crate) fn next_token(&self) -> Duration {
        let units = self.debt.checked_sub(1).map_or(0, |debt| debt % self.scale.unit + 1);
        self.scale.duration(units).unwrap_or(Duration::MAX)
    }

    /// The one of two decisions that binds: a refusal before an admission, then the fewer tokens,
    /// then the longer wait, then `self`.
    #[inline(always)]
    pub(crate) fn or_stricter(self, other: Self) -> Self {
        let wait = |decision: &Self| decision.retry_after().unwrap_or(Duration::MAX);
        let other_binds = match (self.is_allowed(), other.is_allowed()) {
            (true, true) => match other.remaining().cmp(&self.remaining()) {
                Ordering::Equal => other.next_token() > self.next_token(),
                order => order.is_lt(),
            },
            (false, false) => wait(&other) > wait(&self),
            (allowed, _) => allowed,
        };
        Self { fallback: self.fallback | other.fallback, ..if other_binds { other } else { self } }
    }

    /// An admission that records nothing, in place of [`Refusal::AtCapacity`].
    #[inline(always)]
    pub(crate) fn or_untracked(self, allow: bool, spent: u64) -> Self {
        if self.verdict == Verdict::AtCapacity && allow {
            Self { verdict: Verdict::Untracked, debt: self.scale.units(spent), detail: 0, ..self }
        } else {
            self
        }
    }

    /// The same admission, as if the bucket had been full before its `cost`.
    pub(crate) fn owing_only(self, cost: u64) -> Self {
        Self { debt: self.scale.units(cost), ..self }
    }

    /// The refusal for `cost` at the back of a line that wants `ahead` tokens first.
    pub(crate) fn behind(self, ahead: u64, cost: u64) -> Self {
        if !matches!(self.refusal(), None | Some(Refusal::Exhausted)) {
            return self;
        }
        let step = self.scale.judge(self.scale.charged(self.debt, ahead), cost, false);
        let missing = if step.is_allowed() { 1 } else { step.detail };
        Self { verdict: Verdict::Exhausted, debt: step.debt, detail: missing, ..self }
    }

    /// The figures in the engine's terms.
    #[inline]
    pub(crate) fn outcome(&self) -> Outcome {
        let Self { scale, debt, detail, verdict, .. } = *self;
        Outcome { scale, step: Step { verdict, debt, detail } }
    }

    /// What a check took, if it was allowed and recorded.
    pub(crate) fn taken(&self) -> Option<Taken> {
        Some(self.outcome()).filter(|outcome| outcome.step.is_allowed())
    }
}

impl From<Outcome> for Decision {
    #[inline(always)]
    fn from(outcome: Outcome) -> Self {
        Self::new(outcome.scale, outcome.step)
    }
}

/// Decisions are equal if every accessor agrees.
impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        let figures =
            |it: &Self| (it.refusal(), it.remaining(), it.retry_after(), it.reset_after());
        figures(self) == figures(other)
            && (self.quota(), self.index, self.fallback)
                == (other.quota(), other.index, other.fallback)
    }
}

impl Eq for Decision {}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("refusal", &self.refusal())
            .field("remaining", &self.remaining())
            .field("limit", &self.limit())
            .field("retry_after", &self.retry_after())
            .field("reset_after", &self.reset_after())
            .field("index", &self.index)
            .field("is_fallback", &self.fallback)
            .finish()
    }
}
