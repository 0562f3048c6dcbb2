//! Checks and peeks. The protocol is described in `mod.rs`.

use std::borrow::Borrow;

use super::meters::MeterRef;
use super::{Entry, Key, Map, RUN, carry};
use crate::engine::meter::{Meter, Outcome};
use crate::engine::scale::{Rate, Step};
use crate::engine::time::{Now, Time};
use crate::engine::word::{Ask, Mode, Seen, Word, retry};
use crate::sync::{Guard, Linked};

/// A known key under an unchanged quota: its word, what that held, and the time after that.
#[derive(Clone, Copy)]
struct Hit<'g> {
    word: &'g Word,
    seen: Seen,
    meter: &'g Meter,
    now: Now,
}

impl<K: Eq + Clone + Send + Sync + 'static> Map<K> {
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
        self.decide_on(self.hit(key, rate, time, &guard), key, rate, ask, time)
    }

    /// Probes `cost`, hands the result to `between`, and unless that fails, takes it. One lookup and
    /// one reading of the clock serve both, so to the word it is a check that stalled meanwhile.
    #[inline(always)]
    pub fn take_after<Q, T, E>(
        &self,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        cost: u64,
        time: &impl Time,
        between: impl FnOnce(Outcome) -> Result<T, E>,
    ) -> Result<(T, Outcome), E>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let guard = self.collector.pin();
        let hit = self.hit(key, rate, time, &guard);
        let value = between(self.decide_on(hit, key, rate, Ask::probe(cost), time))?;
        Ok((value, self.decide_on(hit, key, rate, Ask::take(cost), time)))
    }

    /// Decides on a hit if it can, and otherwise starts again.
    #[inline(always)]
    fn decide_on<Q>(
        &self,
        hit: Option<Hit<'_>>,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        ask: Ask,
        time: &impl Time,
    ) -> Outcome
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(Hit { word, seen, meter, now }) = hit
            && let Some(step) = word.attempt(seen, now, meter, ask)
        {
            return Outcome { scale: meter.scale, step };
        }
        // It takes a guard of its own, so that the caller's can stay in registers.
        self.decide_again(key, rate, ask, time)
    }

    #[inline(always)]
    fn hit<'g, Q>(
        &'g self,
        key: Key<'_, Q>,
        rate: Option<&Rate>,
        time: &impl Time,
        guard: &'g Guard<'_>,
    ) -> Option<Hit<'g>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let entry = self.shards.get_usually(key.hash, key.key, guard)?.value();
        let (seen, meter) = self.usable(entry, rate)?;
        Some(Hit { word: &entry.word, seen, meter, now: Now::quick(time) })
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
        for ((hit, likely), (key, _)) in hits.iter_mut().zip(likely.iter().copied()).zip(run) {
            let linked = match likely {
                Some(guess) if !guess.is(key.key) => self.find(*key, &guard),
                right_or_absent => right_or_absent,
            };
            *hit = linked.map(|linked| (linked.value(), linked.value().word.load()));
        }
        let now = Now::ordered(time);
        for (hit, &(key, cost)) in hits.iter().copied().zip(run) {
            if let Some((entry, before)) = hit
                && let Some((seen, meter)) = self.usable(entry, None)
                && let Some(step) = entry.word.attempt_in_run(before, seen, now, meter, cost)
            {
                each(Outcome { scale: meter.scale, step }, cost);
            } else {
                each(self.decide_again(key, None, Ask::take(cost), time), cost);
            }
        }
    }

    /// The value of the entry's word and its meter, if it is in use under an unchanged quota.
    #[inline(always)]
    fn usable<'g>(&'g self, entry: &'g Entry, rate: Option<&Rate>) -> Option<(Seen, &'g Meter)> {
        let seen = entry.word.load();
        seen.is_in_use().then_some(seen).zip(self.meters.serving(&entry.meter, rate))
    }

    /// Decides in every other case.
    #[inline(never)]
    fn decide_again<Q>(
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
        let guard = &self.collector.pin();
        retry(|| {
            let found = self.find(key, guard);
            let wanted = self.meters.wanted(rate, guard);
            let scale = self.meters.get(wanted).scale;
            let fresh = scale.judge(0, ask.cost, ask.spends());
            let step = match found {
                Some(linked) => self.attempt(key.hash, linked, wanted, ask, time, guard)?,
                None if !fresh.is_allowed() => fresh,
                // Even for a cost of 0, which asks whether a later charge may be run up.
                None if !self.has_room(key, time, guard)? => {
                    Step::at_capacity(self.retry_hint(&scale, time, guard))
                }
                None if ask.spends() => {
                    fresh.at(self.insert(key, (fresh.debt, wanted), time, guard)?)
                }
                None => fresh,
            };
            Some(Outcome { scale, step })
        })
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
}
