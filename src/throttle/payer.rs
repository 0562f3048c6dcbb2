//! Pays for any amount, a turn at a time.
//!
//! A wrapper cannot tell that its caller has stopped polling, and a wait that is not polled would
//! stay at the head of a line that others share. So a task of its own does the waiting: it takes one
//! turn's tokens and leaves the line, whether or not anybody comes for them.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::JoinHandle;

use super::limit::Limit;
use crate::{Decision, Quota, WaitError};

/// The most tokens in a turn. As bytes, it is tokio's own buffer for a copy.
const MAX_TURN: u64 = 8 * 1024;

/// Tokens that were taken, and the decision that took them.
pub(super) struct Payment {
    pub tokens: u64,
    taken: Decision,
}

pub(super) struct Payer {
    limit: Arc<dyn Limit>,
    waiting: Option<JoinHandle<Result<Payment, WaitError>>>,
    /// The last payment needed the line. One timer tick can serve a whole line, and whoever ran
    /// first would then take the rest of that tick's refill, every time. So a payer goes on taking
    /// turns until there is plenty again.
    takes_turns: bool,
}

impl Payer {
    pub fn new(limit: Arc<dyn Limit>) -> Self {
        Self { limit, waiting: None, takes_turns: false }
    }

    /// Takes from 1 to `wanted` tokens, or what an earlier call that is still pending wanted.
    pub fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        wanted: u64,
    ) -> Poll<Result<Payment, WaitError>> {
        if self.waiting.is_none()
            && let Some(payment) = self.pay_now(wanted)
        {
            return Poll::Ready(Ok(payment));
        }
        self.takes_turns = true;
        let start = || tokio::spawn(take_turn(Arc::clone(&self.limit), wanted));
        let ended = ready!(Pin::new(self.waiting.get_or_insert_with(start)).poll(context));
        self.waiting = None;
        match ended.map_err(|error| error.try_into_panic()) {
            Ok(result) => Poll::Ready(result),
            Err(Ok(panic)) => resume_unwind(panic),
            // Its runtime has shut down. The next poll starts again on the caller's.
            Err(Err(_cancelled)) => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    /// Gives back what `payment` has above `used`.
    pub fn settle(&mut self, payment: &Payment, used: u64) {
        // The end of a turn wakes the caller, so two stalled writers in one task would spin.
        self.takes_turns &= used > 0;
        if used < payment.tokens {
            self.limit.give_back(payment.tokens - used, &payment.taken);
        }
    }

    /// Takes all that is wanted, or else all that is there if that is worth a turn.
    fn pay_now(&mut self, wanted: u64) -> Option<Payment> {
        if self.takes_turns {
            let standing = self.limit.peek();
            if standing.remaining() < refill(standing.quota(), Duration::from_millis(100)) {
                return None;
            }
            self.takes_turns = false;
        }
        let mut tokens = wanted;
        let mut taken = self.limit.check_if_first(tokens)?;
        if !taken.is_allowed() && taken.remaining() >= turn(taken.quota()) {
            tokens = taken.remaining().min(wanted);
            taken = self.limit.check_if_first(tokens)?;
        }
        taken.is_allowed().then_some(Payment { tokens, taken })
    }
}

impl Drop for Payer {
    fn drop(&mut self) {
        if let Some(task) = &self.waiting {
            task.abort();
        }
    }
}

async fn take_turn(limit: Arc<dyn Limit>, wanted: u64) -> Result<Payment, WaitError> {
    let mut tokens = wanted.min(turn(limit.peek().quota()));
    loop {
        match Arc::clone(&limit).wait(tokens).await {
            Ok(taken) => return Ok(Payment { tokens, taken }),
            Err(error) => match turn(error.decision().quota()) {
                // The quota was lowered during the wait.
                fewer if fewer < tokens => tokens = fewer,
                _ => return Err(error),
            },
        }
    }
}

/// The tokens to wait for at once: few enough that others get their turn and a slow transfer keeps
/// moving.
fn turn(quota: Quota) -> u64 {
    refill(quota, Duration::from_secs(1)).clamp(1, MAX_TURN)
}

/// The tokens that refill in `time`, up to half the burst. Timers fire late, and a bucket that is
/// nearly full when one is due spills the refill of that delay.
fn refill(quota: Quota, time: Duration) -> u64 {
    let tokens = u128::from(quota.tokens()) * time.as_nanos() / quota.period().as_nanos();
    u64::try_from(tokens).unwrap_or(u64::MAX).min(quota.burst() / 2)
}
