//! Waits that suspend a tokio task.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::ControlFlow::{Break, Continue};
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

use super::{Patience, Waiter};
use crate::limiter::store::OpenStore;
use crate::{Bucket, Claim, Decision, Limiter, WaitError};

impl<L: OpenStore<Q>, Q: ?Sized> Claim<'_, L, Q> {
    /// Waits until the cost is there, and takes it. Dropping the future costs nothing.
    ///
    /// Waits for one key are served in the order in which they were first polled, whatever their
    /// costs, and at most 65,536 stand in line by default. A future that is kept but no longer
    /// polled holds up those behind it. A plain check does not stand in line, so it can take tokens
    /// that a waiter is waiting for.
    ///
    /// Tokio's timers tick once a millisecond. To pace faster than 1,000 a second, allow a burst of
    /// a few milliseconds' worth.
    ///
    /// # Errors
    ///
    /// At once, if waiting cannot help or the line is full. See [`WaitError`].
    ///
    /// # Panics
    ///
    /// If it has to sleep outside a tokio runtime that has its timer enabled.
    pub async fn wait(self) -> Result<Decision, WaitError> {
        self.suspend(Patience::Endless).await
    }

    /// Like [`wait`](Self::wait), for at most `timeout` on the limiter's clock.
    ///
    /// # Errors
    ///
    /// Also if the timeout passes first, which costs nothing.
    pub async fn wait_timeout(self, timeout: Duration) -> Result<Decision, WaitError> {
        self.suspend(Patience::Timeout(timeout)).await
    }

    pub(crate) async fn suspend(self, patience: Patience) -> Result<Decision, WaitError> {
        // A loop of waits that never have to sleep must still let other tasks run.
        tokio::task::coop::consume_budget().await;
        let mut waiter = Waiter::new(self, patience);
        let mut timer = pin!(None);
        poll_fn(|context| {
            loop {
                match waiter.step(context.waker()) {
                    Break(result) => return Poll::Ready(result),
                    Continue(sleep) => timer.set(sleep.map(tokio::time::sleep)),
                }
                ready!(
                    timer.as_mut().as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(context))
                );
            }
        })
        .await
    }
}

impl Bucket {
    /// Waits until `cost` tokens are there, and takes them. See [`Claim::wait`].
    ///
    /// # Errors
    ///
    /// At once, if waiting cannot help or the line is full.
    pub async fn wait(&self, cost: u64) -> Result<Decision, WaitError> {
        self.claim(cost).wait().await
    }

    /// Like [`wait`](Self::wait), for at most `timeout`.
    ///
    /// # Errors
    ///
    /// Also if the timeout passes first, which costs nothing.
    pub async fn wait_timeout(&self, cost: u64, timeout: Duration) -> Result<Decision, WaitError> {
        self.claim(cost).wait_timeout(timeout).await
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Limiter<K> {
    /// Waits until the key has `cost` tokens, and takes them. See [`Claim::wait`].
    ///
    /// # Errors
    ///
    /// At once, if waiting cannot help or the line is full.
    ///
    /// ```
    /// use std::time::Duration;
    /// use dripgate::{Clock, Limiter, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), dripgate::WaitError> {
    /// let hosts = Limiter::builder(Quota::per_second(10).with_burst(1)).clock(Clock::tokio()).build();
    /// let start = tokio::time::Instant::now();
    /// for _ in 0..3 {
    ///     hosts.wait("example.com", 1).await?;
    /// }
    /// assert_eq!(start.elapsed(), Duration::from_millis(200));
    /// # Ok(()) }
    /// ```
    pub async fn wait<Q>(&self, key: &Q, cost: u64) -> Result<Decision, WaitError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.claim(key, cost).wait().await
    }

    /// Like [`wait`](Self::wait), for at most `timeout`.
    ///
    /// # Errors
    ///
    /// Also if the timeout passes first, which costs nothing.
    pub async fn wait_timeout<Q>(
        &self,
        key: &Q,
        cost: u64,
        timeout: Duration,
    ) -> Result<Decision, WaitError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.claim(key, cost).wait_timeout(timeout).await
    }
}
