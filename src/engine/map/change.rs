//! Refunds and charges. The protocol is described in `mod.rs`.

use std::borrow::Borrow;

use super::meters::MeterRef;
use super::{Entry, Key, Map, NoRoom};
use crate::engine::meter::{Meter, Taken};
use crate::engine::scale::Rate;
use crate::engine::time::{Tick, Time};
use crate::engine::word::{Seen, retry};
use crate::sync::{Guard, Linked};

impl<K: Eq + Clone + Send + Sync + 'static> Map<K> {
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
        retry(|| match self.find(key, guard) {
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
        retry(|| {
            let found = self.find(key, guard);
            let wanted = self.meters.wanted(rate, guard);
            match found {
                Some(linked) => {
                    self.attempt_change(key.hash, linked, wanted, change, time, guard)?
                }
                None if !self.has_room(key, time, guard)? => return Some(Err(NoRoom)),
                None => {
                    let debt = self.meters.get(wanted).scale.charged(0, tokens);
                    self.insert(key, (debt, wanted), time, guard)?;
                }
            }
            Some(Ok(()))
        })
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
        if word.full_at() < seen.full_at() || seen == Seen::BLANK {
            self.note_idle_at(hash, meter, word);
        }
        Some(())
    }
}
