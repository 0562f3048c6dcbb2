//! One bucket, with the types of its limiter and its key hidden.

use std::pin::Pin;
use std::sync::Arc;

use crate::limiter::store::OpenStore;
use crate::{Claim, Decision, Quota, WaitError};

pub(super) type Wait = Pin<Box<dyn Future<Output = Result<Decision, WaitError>> + Send>>;

pub(super) trait Limit: Send + Sync {
    /// Checks `tokens`, or gives `None` if others may be in line for them.
    fn check_if_first(&self, tokens: u64) -> Option<Decision>;

    fn peek(&self) -> Decision;

    fn wait(self: Arc<Self>, tokens: u64) -> Wait;

    /// Returns `tokens` of what `taken` took, less what has refilled since.
    fn give_back(&self, tokens: u64, taken: &Decision);
}

pub(super) struct Keyed<L, K> {
    pub limiter: L,
    pub key: K,
    pub quota: Option<Quota>,
}

impl<L: OpenStore<K>, K> Keyed<L, K> {
    fn claim(&self, tokens: u64) -> Claim<'_, L, K> {
        Claim { quota: self.quota, ..Claim::new(&self.limiter, &self.key, tokens) }
    }
}

impl<L: OpenStore<K>, K: Send + Sync + 'static> Limit for Keyed<L, K> {
    fn check_if_first(&self, tokens: u64) -> Option<Decision> {
        let claim = self.claim(tokens);
        (!self.limiter.queue().has_waiters(claim.key.hash)).then(|| claim.check())
    }

    fn peek(&self) -> Decision {
        self.claim(1).peek()
    }

    fn wait(self: Arc<Self>, tokens: u64) -> Wait {
        Box::pin(async move { self.claim(tokens).wait().await })
    }

    fn give_back(&self, tokens: u64, taken: &Decision) {
        self.limiter.give_back(self.limiter.key(&self.key), tokens, taken);
    }
}
