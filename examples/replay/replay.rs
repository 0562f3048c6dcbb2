//! Runs traffic through a limiter whose clock follows the log.

use std::time::Duration;

use dripgate::{FixedLimiter, ManualClock, Quota, Refusal};

use crate::traffic::Traffic;

/// What came of one client's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub allowed: usize,
    pub refused: usize,
}

/// A tally for each client.
///
/// A table may, rarely, have no room for a client. That is not the quota's doing and must not be
/// counted, so the replay then starts again with a larger one.
pub fn replay(traffic: &Traffic, quota: Quota, mut capacity: usize) -> Vec<Tally> {
    loop {
        match try_replay(traffic, quota, capacity) {
            Some(tallies) => return tallies,
            None => capacity = capacity * 2 + 1,
        }
    }
}

fn try_replay(traffic: &Traffic, quota: Quota, capacity: usize) -> Option<Vec<Tally>> {
    let clock = ManualClock::new();
    let limiter = FixedLimiter::<usize>::builder(quota, capacity).clock(clock.clone()).build();
    let start = traffic.requests.first().map_or(0, |first| first.nanos);
    let mut tallies = vec![Tally::default(); traffic.clients.len()];
    for moment in traffic.requests.chunk_by(|a, b| a.nanos == b.nanos) {
        clock.set(Duration::from_nanos(moment[0].nanos - start));
        for request in moment {
            match limiter.check(&request.client).refusal() {
                None => tallies[request.client].allowed += 1,
                Some(Refusal::AtCapacity) => return None,
                Some(_) => tallies[request.client].refused += 1,
            }
        }
    }
    Some(tallies)
}
