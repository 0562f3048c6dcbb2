//! Turns any bytes into quotas, costs and times, leaning towards the edges.

use std::time::Duration;

use dripgate::Quota;

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 86_400 * SECOND;

/// The uptime that the limiters are exact for, in nanoseconds.
pub const TEN_YEARS: u64 = 3_653 * DAY;

/// Choices read from bytes. Past the end, every byte is zero.
pub struct Tape<'a>(pub &'a [u8]);

impl Tape<'_> {
    /// A number below `bound`, which is at most 256.
    pub fn below(&mut self, bound: u64) -> u64 {
        u64::from(self.0.split_off_first().copied().unwrap_or(0)) % bound
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len() as u64) as usize]
    }

    /// A number of any magnitude.
    pub fn wide(&mut self) -> u64 {
        let bits = self.below(65) as u32;
        let value = (0..bits.div_ceil(8)).fold(0, |value, _| value << 8 | self.below(256));
        value & u64::MAX.checked_shr(64 - bits).unwrap_or(0)
    }

    pub fn quota(&mut self) -> Quota {
        let (tokens, period) = match self.below(8) {
            0..4 => (self.pick(&[1, 2, 5, 10, 1_000]), self.pick(&[SECOND, 60 * SECOND, DAY])),
            4 => (self.below(256), 1 + self.below(256)),
            5 => (self.pick(&[0, 3, 7, 700, 80_000]), self.pick(&[SECOND, 13 * SECOND, 30 * DAY])),
            6 => self.pick(&[
                (1, 30 * DAY),
                (1, u64::MAX),
                (600_000_000, SECOND),
                (SECOND - 1, SECOND),
                (SECOND + 1, SECOND),
                (25 * SECOND, SECOND),
                (u64::MAX, u64::MAX - 1),
            ]),
            _ => (self.wide(), self.wide().max(1)),
        };
        let burst = match self.below(8) {
            0..5 => self.below(12),
            5 => tokens,
            6 => self.pick(&[u32::MAX.into(), (1 << 60) - 1, 1 << 60, u64::MAX]),
            _ => self.wide(),
        };
        let tokens = tokens.min(period.saturating_mul(25));
        Quota::new(tokens, Duration::from_nanos(period)).expect("in range").with_burst(burst)
    }

    pub fn cost(&mut self, quota: Quota) -> u64 {
        match self.below(16) {
            0..6 => 1,
            6..10 => self.below(5),
            10..13 => quota.burst() / (1 + self.below(4)),
            13 => quota.burst() + 1,
            14 => quota.burst().saturating_sub(1),
            _ => self.pick(&[0, u64::MAX]).wrapping_add(self.pick(&[0, 1]) * self.wide()),
        }
    }

    /// Nanoseconds to let pass: mostly within one of the time that some tokens take.
    pub fn pause(&mut self, quota: Quota) -> u64 {
        let tokens = match self.below(8) {
            0 => return self.below(4),
            1 => return self.wide() % TEN_YEARS,
            2 => quota.burst() / (1 + self.below(3)),
            _ => 1 + self.below(3),
        };
        let whole = u128::from(tokens) * quota.period().as_nanos();
        let nanos = whole / u128::from(quota.tokens().max(1)) / self.pick(&[1, 1, 2, 3]);
        (nanos.min((TEN_YEARS / 8).into()) as u64 + self.below(3)).saturating_sub(1)
    }
}
