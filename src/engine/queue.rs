//! Lines of waiters, first come, first served for each key.
//!
//! Only the head of a line asks for tokens, and it reserves nothing, so leaving costs nothing.
//! Lines are found by the hash of the key; two keys with one hash would merely share a line.
//!
//! **No lost wake-up.** A waiter joins, fences, and then looks at its bucket. A refund or a change
//! of quota writes, fences, and then looks for a head to wake. By the two fences, the waiter sees
//! the tokens or the giver sees the waiter. A head stores its waker before each look, and a waiter
//! that leaves wakes the next head, both under the stripe's lock.
//!
//! Models: `loom-tests/src/models/queue.rs`.

use std::collections::{BTreeMap, btree_map};
use std::sync::PoisonError;
use std::task::Waker;

use crate::sync::{AtomicBool, CachePadded, Mutex, MutexGuard, OnceLock, Ordering, fence};

/// Enough that a key with waiters rarely sends another key's waits through a lock.
const STRIPES: usize = 64;

#[derive(Debug)]
struct Waiter {
    cost: u64,
    waker: Waker,
}

#[derive(Debug, Default)]
struct Line {
    waiters: BTreeMap<u64, Waiter>,
    /// The sum of the waiters' costs.
    cost: u128,
}

impl Line {
    fn head(&self) -> Option<Waker> {
        self.waiters.values().next().map(|head| head.waker.clone())
    }
}

#[derive(Debug, Default)]
struct Stripe {
    /// Whether `lines` has any. `Relaxed`: written under the lock, and ordered by the fences.
    busy: AtomicBool,
    lines: Mutex<BTreeMap<u64, Line>>,
}

impl Stripe {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Line>> {
        // Only a waker's `clone` can panic under the lock, and that breaks no line.
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The lines of one limiter. Allocates nothing until somebody has to wait.
#[derive(Debug)]
pub struct Queue {
    stripes: OnceLock<Box<[CachePadded<Stripe>]>>,
    max_waiters: usize,
}

/// A line that is at its bound.
#[derive(Debug)]
pub struct Full {
    /// The tokens that it is waiting for.
    pub ahead: u128,
}

impl Queue {
    /// A queue that holds at most `max_waiters` for each key.
    pub fn new(max_waiters: usize) -> Self {
        Self { stripes: OnceLock::new(), max_waiters }
    }

    fn busy_stripe(&self, hash: u64) -> Option<&Stripe> {
        let stripe = &self.stripes.get()?[hash as usize % STRIPES];
        stripe.busy.load(Ordering::Relaxed).then_some(stripe)
    }

    /// Whether anybody is waiting for this key. It takes a lock only if the key's stripe is in use.
    #[inline]
    pub fn has_waiters(&self, hash: u64) -> bool {
        self.busy_stripe(hash).is_some_and(|stripe| stripe.lock().contains_key(&hash))
    }

    /// Joins the back of the key's line.
    pub fn join(&self, hash: u64, cost: u64, waker: &Waker) -> Result<Place<'_>, Full> {
        let stripes =
            self.stripes.get_or_init(|| (0..STRIPES).map(|_| Default::default()).collect());
        let stripe = &stripes[hash as usize % STRIPES];
        let waker = waker.clone();
        let mut lines = stripe.lock();
        let (waiters, ahead) =
            lines.get(&hash).map_or((0, 0), |line| (line.waiters.len(), line.cost));
        if waiters >= self.max_waiters {
            return Err(Full { ahead });
        }
        let line = lines.entry(hash).or_default();
        let ticket = line.waiters.last_key_value().map_or(0, |(last, _)| last + 1);
        line.waiters.insert(ticket, Waiter { cost, waker });
        line.cost += u128::from(cost);
        stripe.busy.store(true, Ordering::Relaxed);
        drop(lines);
        // Pairs with the fences in `wake` and `wake_all`.
        fence(Ordering::SeqCst);
        Ok(Place { stripe, hash, ticket, ahead })
    }

    /// Wakes the head of the key's line. Call it after giving tokens back.
    pub fn wake(&self, hash: u64) {
        fence(Ordering::SeqCst);
        let head = self.busy_stripe(hash).and_then(|stripe| stripe.lock().get(&hash)?.head());
        head.into_iter().for_each(Waker::wake);
    }

    /// Wakes the head of every line. Call it after changing the quota.
    pub fn wake_all(&self) {
        fence(Ordering::SeqCst);
        for stripe in (0..STRIPES as u64).filter_map(|hash| self.busy_stripe(hash)) {
            let heads: Vec<Waker> = stripe.lock().values().filter_map(Line::head).collect();
            heads.into_iter().for_each(Waker::wake);
        }
    }
}

/// A place in a line. Dropping it leaves the line.
#[derive(Debug)]
pub struct Place<'q> {
    stripe: &'q Stripe,
    hash: u64,
    ticket: u64,
    /// The tokens that the line was waiting for when this waiter joined.
    pub ahead: u128,
}

impl Place<'_> {
    /// The tokens that the whole line is waiting for now.
    pub fn line_cost(&self) -> u128 {
        self.stripe.lock().get(&self.hash).map_or(0, |line| line.cost)
    }

    /// Stores the waker to call next, and tells whether this waiter is the head.
    pub fn is_head(&self, waker: &Waker) -> bool {
        // Declared before the lock, so that the old waker is dropped after it.
        let mut waker = waker.clone();
        let mut lines = self.stripe.lock();
        lines.get_mut(&self.hash).is_some_and(|line| {
            if let Some(waiter) = line.waiters.get_mut(&self.ticket) {
                std::mem::swap(&mut waiter.waker, &mut waker);
            }
            line.waiters.keys().next() == Some(&self.ticket)
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.stripe.lock();
        let btree_map::Entry::Occupied(mut entry) = lines.entry(self.hash) else { return };
        let line = entry.get_mut();
        let was_head = line.waiters.keys().next() == Some(&self.ticket);
        let left = line.waiters.remove(&self.ticket);
        line.cost -= left.as_ref().map_or(0, |waiter| u128::from(waiter.cost));
        let next = if was_head { line.head() } else { None };
        if line.waiters.is_empty() {
            entry.remove();
        }
        if lines.is_empty() {
            // An emptied tree keeps its last node.
            *lines = BTreeMap::new();
            self.stripe.busy.store(false, Ordering::Relaxed);
        }
        // Wakers run and drop outside the lock: either may drop another waiter.
        drop(lines);
        next.into_iter().for_each(Waker::wake);
    }
}
