//! Buckets in a concurrent map, with exact keys, eviction and changes of quota.
//!
//! An entry is a word and the meter that the word is on. Its meter never changes.
//!
//! **Invariant.** A key has at most one linked entry, and an entry is unlinked or replaced only
//! after its word is *retired*: marked, with its value kept. Nothing writes a retired word, so its
//! value is the key's final state on that entry.
//!
//! **Roles.**
//! - *Check, refund, charge, reset:* find the entry and run the ordinary attempt on its word. They
//!   take effect as any word's do.
//! - *Insert:* link a blank word, then do the same. A blank word is always judged with an ordered
//!   reading, which is later than the eviction that made room for it.
//! - *Evict* (`sweep.rs`): retire an idle word, then unlink that same entry, never the key.
//! - *Change of quota:* retire the word, then replace that same entry with one that carries the
//!   debt over to the new meter and has the caller's own request in it. That request takes effect
//!   at the replacement.
//! - *Whoever meets a retired word* replaces its entry in the same way. It need not know why the
//!   word was retired: an idle word carries nothing over.
//!
//! **Collisions.**
//! 1. *Retire against a check.* Both CAS the word. If the check wins, the retire fails. If the
//!    retire wins, the check fails, meets the mark and goes on in a new entry.
//! 2. *Two inserts.* The map links one. The other uses that entry and gives its room back.
//! 3. *Unlink against replace, or two replaces.* Each names the old entry, so exactly one succeeds.
//!    An unlink happens only once the debt is zero, so either order keeps all debt.
//! 4. *A check against `set_rate`.* The limiter's rate is read after the entry is found, so a
//!    stalled check never moves a key back to a rate that another check has moved it off.
//!
//! **At the cap** a newcomer can be refused while another thread is descheduled in the middle of
//! the insert or sweep that would have let it in. It waits briefly for that, but never for long.
//!
//! **ABA.** Entries are compared by address under a guard, which keeps an address from being
//! reused.
//!
//! Models: `loom-tests/src/models/map.rs`.

pub mod carry;
mod meters;
mod room;
mod sweep;

use std::borrow::Borrow;

use self::meters::{MeterRef, Meters};
use self::room::Room;
use self::sweep::Sweeper;
use super::meter::{Meter, Outcome, Taken};
use super::scale::{Rate, Step};
use super::time::{Now, Tick, TickLength, Time};
use super::word::{Ask, Mode, Seen, Word, retry};
use crate::sync::{Collector, Guard, Linked, Shards};

/// Keys that a batch looks up together.
pub const RUN: usize = 32;

struct Entry {
    word: Word,
    meter: MeterRef,
}

/// A key as the caller spelled it, and its hash.
#[derive(Debug)]
pub struct Key<'k, Q: ?Sized> {
    pub hash: u64,
    pub key: &'k Q,
}

impl<Q: ?Sized> Clone for Key<'_, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q: ?Sized> Copy for Key<'_, Q> {}

/// A new key found no room.
#[derive(Debug)]
pub struct NoRoom;

/// The map.
pub struct Map<K> {
    collector: Collector,
    shards: Shards<K, Entry>,
    meters: Meters,
    room: Room,
    sweeper: Sweeper,
}

impl<K> Map<K> {
    /// The keys held, idle ones included.
    pub fn len(&self) -> usize {
        self.room.len()
    }

    /// The limiter's rate.
    pub fn rate(&self) -> Rate {
        self.meters.get(self.meters.current(&self.collector.pin())).scale.rate
    }

    /// Changes the limiter's rate. Each key moves over at its next check. False if it is the same.
    pub fn set_rate(&self, rate: Rate) -> bool {
        self.meters.set_current(rate, &self.collector.pin())
    }
}

impl<K: Eq + Clone + Send + Sync + 'static> Map<K> {
    pub fn new(rate: Rate, max_keys: usize, tick: TickLength) -> Self {
        // More shards mean shorter sweeps, and more memory for an empty map.
        let most = if max_keys > 8_000_000 { 512 } else { 256 };
        let shards = (max_keys / 1024).clamp(1, most).next_power_of_two();
        let collector = Collector::new();
        Self {
            shards: Shards::new(shards, &collector),
            meters: Meters::new(rate, tick, &collector),
            room: Room::new(max_keys),
            sweeper: Sweeper::new(shards, max_keys, tick),
            collector,
        }
    }

    /// Decides for `key` under `rate`, or under the limiter's rate if there is none.
    #[inline(always)]
    pub fn decide<Q>(
        &self,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        ask: Ask,
        time: &impl Time,
    ) -> Outcome
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let guard = self.collector.pin();
        if let Some(entry) = self.shards.get(key.hash, key.key, &guard).map(Linked::value)
            && let Some((seen, meter)) = self.usable(entry, rate, &guard)
            && let Some(step) = entry.word.attempt(seen, Now::quick(time), meter, ask)
        {
            return Outcome { scale: meter.scale, step };
        }
        self.decide_again(key, rate, ask, time, &guard)
    }

    /// Takes each `(key, cost)` of a run of at most [`RUN`], in order. The cache misses overlap,
    /// and one guard and one reading of the clock serve the whole run.
    #[inline]
    pub fn take_run<Q>(
        &self,
        run: &[(Key<'_, Q>, u64)],
        time: &impl Time,
        mut each: impl FnMut(Outcome, u64),
    ) where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let guard = self.collector.pin();
        // Each pass starts the cache misses that the next one needs.
        let mut likely = [None; RUN];
        for (likely, (key, _)) in likely.iter_mut().zip(run) {
            *likely = self.shards.guess(key.hash, &guard);
        }
        let mut hits = [None; RUN];
        for ((hit, likely), (key, _)) in hits.iter_mut().zip(likely).zip(run) {
            let linked = match likely {
                Some(guess) if guess.key().borrow() != key.key => {
                    self.shards.get(key.hash, key.key, &guard)
                }
                right_or_absent => right_or_absent,
            };
            *hit = linked.map(|linked| (linked.value(), linked.value().word.load()));
        }
        let now = Now::ordered(time);
        for (hit, &(key, cost)) in hits.into_iter().zip(run) {
            if let Some((entry, before)) = hit
                && let Some((seen, meter)) = self.usable(entry, None, &guard)
                && let Some(step) = entry.word.attempt_in_run(before, seen, now, meter, cost)
            {
                each(Outcome { scale: meter.scale, step }, cost);
            } else {
                each(self.decide_again(key, None, Ask::take(cost), time, &guard), cost);
            }
        }
    }

    /// The value of the entry's word and its meter, if it is in use under an unchanged quota.
    #[inline(always)]
    fn usable<'g>(
        &'g self,
        entry: &'g Entry,
        rate: Option<&Rate>,
        guard: &Guard<'_>,
    ) -> Option<(Seen, &'g Meter)> {
        let (seen, meter) = (entry.word.load(), self.meters.get(&entry.meter));
        (seen.is_in_use() && self.meters.serves(meter, rate, guard)).then_some((seen, meter))
    }

    #[inline(never)]
    fn decide_again<Q>(
        &self,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        ask: Ask,
        time: &impl Time,
        guard: &Guard<'_>,
    ) -> Outcome
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut inserted = false;
        let outcome = retry(|| {
            let found = self.shards.get(key.hash, key.key, guard);
            let wanted = self.meters.wanted(rate, guard);
            let scale = self.meters.get(wanted).scale;
            let step = match found {
                Some(linked) => self.attempt(key.hash, linked, wanted, ask, time, guard)?,
                None => {
                    let fresh = scale.judge(0, ask.cost, ask.mode == Mode::Take);
                    if !fresh.is_allowed() || ask.cost == 0 {
                        fresh
                    } else if !self.make_room(time, guard) {
                        // The last room may just have gone to this very key.
                        let absent = self.shards.get(key.hash, key.key, guard).is_none();
                        absent.then(|| Step::at_capacity(self.retry_hint(&scale, time, guard)))?
                    } else if ask.spends() {
                        let linked = self.insert(key, wanted, guard)?;
                        inserted = true;
                        self.attempt(key.hash, linked, wanted, ask, time, guard)?
                    } else {
                        fresh
                    }
                }
            };
            Some(Outcome { scale, step })
        });
        if inserted {
            self.after_insert(key.hash, time, guard);
        }
        outcome
    }

    /// One try at a decision on an entry, whatever its state and meter.
    #[inline]
    fn attempt(
        &self,
        hash: u64,
        linked: Linked<'_, K, Entry>,
        wanted: &MeterRef,
        ask: Ask,
        time: &impl Time,
        guard: &Guard<'_>,
    ) -> Option<Step> {
        let entry = linked.value();
        let seen = entry.word.load();
        let now = Now::ordered(time);
        let (old, new) = (self.meters.get(&entry.meter), self.meters.get(wanted));

        if !seen.is_marked() && old.scale.rate == new.scale.rate {
            let step = entry.word.attempt(seen, now, old, ask)?;
            if seen == Seen::BLANK {
                self.note_idle_at(hash, old, entry.word.load());
            }
            return Some(step);
        }
        let debt = seen.debt(old.reading(now.tick));
        if ask.mode == Mode::Peek || carry::must_stay(debt, &old.scale, &new.scale) {
            return Some(carry::preview(debt, &old.scale, &new.scale, ask.cost));
        }
        // The new entry starts with this request in it, or two callers with different quotas could
        // move the key back and forth for ever without deciding.
        let step = new.scale.judge(new.scale.import_up(debt, &old.scale), ask.cost, ask.spends());
        let word = Seen::owing(step.debt, new.reading(now.tick));
        self.renew(hash, linked, seen, (word, wanted), guard).then_some(step.at(now.tick))
    }

    /// Retires the entry's word, if it is still `seen`, and replaces the entry with one that has
    /// this word and meter. False if another thread got there first.
    #[cold]
    fn renew(
        &self,
        hash: u64,
        linked: Linked<'_, K, Entry>,
        seen: Seen,
        (word, meter): (Seen, &MeterRef),
        guard: &Guard<'_>,
    ) -> bool {
        let entry = Entry { word: Word::new(word), meter: meter.clone() };
        let renewed =
            linked.value().word.retire(seen) && self.shards.replace(hash, linked, entry, guard);
        if renewed {
            self.note_idle_at(hash, self.meters.get(meter), word);
        }
        renewed
    }

    /// Links a blank entry. `None` if the room or the key went to another thread first.
    #[inline]
    fn insert<'g, Q>(
        &'g self,
        key: Key<'_, Q>,
        meter: &MeterRef,
        guard: &'g Guard<'_>,
    ) -> Option<Linked<'g, K, Entry>>
    where
        Q: ToOwned<Owned = K> + ?Sized,
    {
        let owned = key.key.to_owned();
        let reserved = self.room.reserve()?;
        let entry = Entry { word: Word::new(Seen::BLANK), meter: meter.clone() };
        let linked = self.shards.insert(key.hash, owned, entry, guard)?;
        reserved.keep();
        Some(linked)
    }

    /// Gives back `tokens`, on the meter that the key has.
    pub fn refund<Q>(&self, key: Key<'_, Q>, tokens: u64, time: &impl Time)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.lower(key, time, |meter, debt, _| meter.scale.refunded(debt, tokens));
    }

    /// Gives back `tokens` of an admission, less what has refilled since.
    pub fn give_back<Q>(&self, key: Key<'_, Q>, tokens: u64, taken: &Taken, time: &impl Time)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.lower(key, time, |meter, debt, now| {
            debt.saturating_sub(meter.returnable(tokens, taken, now, time.tick_length()))
        });
    }

    fn lower<Q>(&self, key: Key<'_, Q>, time: &impl Time, change: impl Fn(&Meter, u64, Tick) -> u64)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let guard = &self.collector.pin();
        retry(|| match self.shards.get(key.hash, key.key, guard) {
            Some(linked) => {
                self.attempt_change(key.hash, linked, &linked.value().meter, &change, time, guard)
            }
            None => Some(()),
        });
    }

    /// Spends `tokens` whether or not they are there. A key in debt stays on its meter; any other
    /// starts on `rate`, or on the limiter's.
    pub fn charge<Q>(
        &self,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        tokens: u64,
        time: &impl Time,
    ) -> Result<(), NoRoom>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        if tokens == 0 {
            return Ok(());
        }
        let guard = &self.collector.pin();
        let change = |meter: &Meter, debt, _| meter.scale.charged(debt, tokens);
        let mut inserted = false;
        let result = retry(|| {
            let found = self.shards.get(key.hash, key.key, guard);
            let wanted = self.meters.wanted(rate, guard);
            let linked = match found {
                Some(linked) => linked,
                None if self.make_room(time, guard) => {
                    self.insert(key, wanted, guard).inspect(|_| inserted = true)?
                }
                None => {
                    return self
                        .shards
                        .get(key.hash, key.key, guard)
                        .is_none()
                        .then_some(Err(NoRoom));
                }
            };
            self.attempt_change(key.hash, linked, wanted, change, time, guard).map(Ok)
        });
        if inserted {
            self.after_insert(key.hash, time, guard);
        }
        result
    }

    /// One try at setting an entry's debt to `change(meter, debt, tick)`. A full bucket is the same
    /// as none, so it first moves to the meter `if_full`.
    fn attempt_change(
        &self,
        hash: u64,
        linked: Linked<'_, K, Entry>,
        if_full: &MeterRef,
        change: impl Fn(&Meter, u64, Tick) -> u64,
        time: &impl Time,
        guard: &Guard<'_>,
    ) -> Option<()> {
        let entry = linked.value();
        let seen = entry.word.load();
        let now = time.now_ordered();
        let meter = self.meters.get(&entry.meter);
        let debt = seen.debt(meter.reading(now));
        let wanted = if debt == 0 { if_full } else { &entry.meter };
        let new = self.meters.get(wanted);
        if seen.is_marked() || new.scale.rate != meter.scale.rate {
            let word = Seen::owing(change(new, debt, now), new.reading(now));
            return self.renew(hash, linked, seen, (word, wanted), guard).then_some(());
        }
        let word = entry.word.attempt_change(seen, now, meter, |debt| change(meter, debt, now))?;
        self.note_idle_at(hash, meter, word);
        Some(())
    }
}
