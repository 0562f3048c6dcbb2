//! What is sent to `bucket.lua`, and what its reply means.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script, Value};

use crate::engine::map::carry;
use crate::engine::scale::{Rate, Scale};
use crate::{Decision, Quota};

const SOURCE: &str = include_str!("bucket.lua");

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The largest burst that the script's doubles count exactly.
const MAX_BURST: u64 = 1 << 53;

/// `quota` as the script can enforce it.
pub(super) fn fit(quota: Quota) -> Quota {
    quota.with_burst(quota.burst().min(MAX_BURST))
}

/// An operation on one bucket.
#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    /// Takes nothing unless `least` is there. Then takes up to `most`, and up to `spare` on top.
    Take {
        least: u64,
        most: u64,
        spare: u64,
    },
    Peek,
    Charge(u64),
    Refund(u64),
}

impl Call {
    /// Takes `cost` or nothing.
    pub fn take(cost: u64) -> Self {
        // As a double, a cost just above the largest burst would round down to it.
        let cost = if cost > MAX_BURST { u64::MAX } else { cost };
        Self::Take { least: cost, most: cost, spare: 0 }
    }

    /// The command, which names the script by its hash if the server is thought to have it.
    pub fn command(self, key: &[u8], quota: Quota, loaded: bool) -> Cmd {
        let (op, least, most, spare) = match self {
            Self::Take { least, most, spare } => (1, least, most, spare),
            Self::Peek => (2, 0, 0, 0),
            Self::Charge(tokens) => (3, 0, tokens, 0),
            Self::Refund(tokens) => (4, 0, tokens, 0),
        };
        let [tokens, period] = rate_as_sent(quota);
        let figures = [tokens, period, quota.burst(), least, most, spare];
        let mut packed = [op; 49];
        for (bytes, figure) in packed[1..].chunks_exact_mut(8).zip(figures) {
            bytes.copy_from_slice(&(figure as f64).to_be_bytes());
        }
        let (name, script) = if loaded { ("EVALSHA", SCRIPT.get_hash()) } else { ("EVAL", SOURCE) };
        let mut command = Cmd::with_capacity(5, 8 + script.len() + key.len() + packed.len());
        command.arg(name).arg(script).arg("1").arg(key).arg(&packed[..]);
        command
    }
}

/// The tokens and the period in lowest terms, so that the script knows equal rates however they
/// were written, and rounded to doubles.
fn rate_as_sent(quota: Quota) -> [u64; 2] {
    let Rate { tokens, period, .. } = quota.0;
    let common = gcd(tokens, period);
    [tokens, period].map(|figure| (figure / common) as f64 as u64)
}

fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}

/// The script's answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub granted: u64,
    /// The bucket before the operation.
    pub before: Reading,
}

impl Reply {
    /// Reads the answer to a call under `quota`. `None` if the script cannot have sent it.
    pub fn parse(reply: &Value, quota: Quota) -> Option<Self> {
        let bytes = match reply {
            Value::BulkString(bytes) => bytes,
            &Value::Int(granted) => {
                let full = Reading { scale: Scale::new(quota.0), debt: 0 };
                return Some(Self { granted: granted.try_into().ok()?, before: full });
            }
            _ => return None,
        };
        let (&[granted, owed, part, tokens, period], []) = bytes.as_chunks() else { return None };
        let [granted, owed, part, tokens, period] =
            [granted, owed, part, tokens, period].map(|bytes| f64::from_be_bytes(bytes) as u64);
        let rate = if [tokens, period] == rate_as_sent(quota) {
            quota
        } else {
            // The old burst is not stored. It only sizes the units, and the debt does that too.
            Quota::new(tokens, Duration::from_nanos(period)).ok()?.with_burst(owed)
        };
        let scale = Scale::new(rate.0);
        let refilled = u128::from(part) * u128::from(scale.unit.get()) / u128::from(period);
        let debt = scale.charged(0, owed).saturating_sub(refilled as u64);
        Some(Self { granted, before: Reading { scale, debt } })
    }
}

/// A shared bucket at one instant: its debt, on the rate that it refills at.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub scale: Scale,
    pub debt: u64,
}

impl Reading {
    /// The decision on `cost`, by the test that the script applies. Its figures include the cost if
    /// it is allowed and `spend` is set.
    #[inline]
    pub fn judge(&self, quota: Quota, cost: u64, spend: bool) -> Decision {
        if self.scale.rate == quota.0 {
            return Decision::new(self.scale, self.scale.judge(self.debt, cost, spend));
        }
        let wanted = Scale::new(quota.0);
        Decision::new(wanted, carry::preview(self.debt, &self.scale, &wanted, cost))
    }

    /// Whether a check under `quota` would move the bucket to another rate.
    #[inline]
    pub fn would_move(&self, quota: Quota) -> bool {
        self.scale.rate != quota.0
            && !carry::must_stay(self.debt, &self.scale, &Scale::new(quota.0))
    }

    pub fn charged(self, tokens: u64) -> Self {
        Self { debt: self.scale.charged(self.debt, tokens), ..self }
    }

    pub fn refunded(self, tokens: u64) -> Self {
        Self { debt: self.scale.refunded(self.debt, tokens), ..self }
    }
}
