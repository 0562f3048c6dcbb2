//! Waiting for tokens. One state machine, driven by a thread or by a task.

mod blocking;
mod error;
#[cfg(feature = "tokio")]
mod task;

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

use self::error::Kind;
pub use self::error::WaitError;
use crate::clock::Alarm;
use crate::engine::queue::Place;
use crate::engine::time::{Tick, Time, saturate};
use crate::engine::word::Ask;
use crate::limiter::store::OpenStore;
use crate::{Claim, Decision, Refusal};

/// How long a caller will wait.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience {
    Endless,
    /// Until this much time has passed, since a refund may come at any moment.
    Timeout(Duration),
    /// The same, but not at all if the refill cannot serve the line and this waiter in time.
    #[cfg_attr(not(feature = "tower"), allow(dead_code))]
    Bounded(Duration),
}

struct Waiter<'a, L, Q: ?Sized> {
    claim: Claim<'a, L, Q>,
    patience: Patience,
    /// The place in line, and when it was taken.
    line: Option<(Place<'a>, Tick)>,
    alarm: Option<Alarm<'a>>,
}

/// The end of a wait, or how long to sleep unless woken (`None`: until woken).
type Next = ControlFlow<Result<Decision, WaitError>, Option<Duration>>;

impl<'a, L: OpenStore<Q>, Q: ?Sized> Waiter<'a, L, Q> {
    fn new(claim: Claim<'a, L, Q>, patience: Patience) -> Self {
        Self { claim, patience, line: None, alarm: None }
    }

    /// Goes as far as it can without sleeping. `waker` is called when it is worth trying again.
    fn step(&mut self, waker: &Waker) -> Next {
        let line = match self.line.take() {
            Some(line) => line,
            None => self.join(waker)?,
        };
        let (place, start) = self.line.insert(line);
        let (claim, clock) = (&self.claim, self.claim.limiter.clock());
        let now = clock.now();

        let mut refusal = None;
        if place.is_head(waker) {
            let decision = claim.check();
            // A key can go idle and lose its room just as its head wakes. The line waits that out.
            let lost_room =
                decision.refusal() == Some(Refusal::AtCapacity) && decision.retry_after().is_some();
            refusal = Some(if lost_room { decision } else { refused(decision)? });
        }
        let mut sleep = refusal.and_then(|refusal| refusal.retry_after());
        if let Patience::Timeout(timeout) | Patience::Bounded(timeout) = self.patience {
            let left = timeout.saturating_sub(clock.since(*start));
            if left.is_zero() {
                let others = saturate(place.line_cost() - u128::from(claim.cost));
                let refusal = refusal.unwrap_or_else(|| claim.peek().behind(others, claim.cost));
                return Break(Err(WaitError::new(Kind::Timeout, refusal)));
            }
            sleep = Some(sleep.map_or(left, |sleep| sleep.min(left)));
        }
        if let Some(manual) = clock.as_manual() {
            self.alarm = sleep.take().map(|_| manual.alarm(now, waker));
        }
        Continue(sleep)
    }

    /// Ends the wait if it needs no line or has no hope, and otherwise joins the line.
    fn join(&self, waker: &Waker) -> ControlFlow<Result<Decision, WaitError>, (Place<'a>, Tick)> {
        let Claim { limiter, key, cost, .. } = self.claim;
        let standing = if limiter.queue().has_waiters(key.hash) {
            let probe = self.claim.ask(Ask::probe(cost));
            if probe.is_allowed() { probe } else { refused(probe)? }
        } else {
            refused(self.claim.check())?
        };
        let fail =
            |kind, ahead| Break(Err(WaitError::new(kind, standing.behind(saturate(ahead), cost))));
        match limiter.queue().join(key.hash, cost, waker) {
            Err(full) => fail(Kind::QueueFull, full.ahead),
            Ok(place) => {
                let wait = standing.behind(saturate(place.ahead), cost).retry_after();
                let is_next = place.ahead == 0 && standing.is_allowed();
                match self.patience {
                    Patience::Bounded(bound)
                        if !is_next && wait.is_none_or(|wait| wait > bound) =>
                    {
                        fail(Kind::Timeout, place.ahead)
                    }
                    _ => Continue((place, limiter.clock().now())),
                }
            }
        }
    }
}

/// Passes on a refusal that time will cure. Any other decision ends the wait.
fn refused(decision: Decision) -> ControlFlow<Result<Decision, WaitError>, Decision> {
    match decision.refusal() {
        None => Break(Ok(decision)),
        Some(Refusal::Exhausted) if decision.retry_after().is_some() => Continue(decision),
        Some(_) => Break(Err(WaitError::new(Kind::Refused, decision))),
    }
}
