//! What each thread of a model has done. It is kept in `std` types, so it orders nothing.

use std::cell::{Cell, RefCell};
use std::fmt::Write as _;
use std::panic::Location;

/// The retries of a thread after which its loads are no longer stale. Loom would otherwise feed a
/// retry loop the same old value for ever, which no hardware does.
const STALE_RETRIES: u32 = 2;

#[derive(Default)]
struct Role {
    number: Cell<Option<usize>>,
    retries: Cell<u32>,
    writes: Cell<u32>,
}

struct Event {
    role: usize,
    what: &'static str,
    value: u64,
    at: &'static Location<'static>,
}

loom::thread_local! {
    static ROLE: Role = Role::default();
}

std::thread_local! {
    static COUNT: Cell<usize> = const { Cell::new(0) };
    static STALE_LOADS_LEFT: Cell<usize> = const { Cell::new(0) };
    static TRACE: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}

/// Starts an execution of a race between `count` roles.
pub fn reset(count: usize, stale_loads: usize) {
    STALE_LOADS_LEFT.set(stale_loads);
    COUNT.set(count);
    TRACE.with_borrow_mut(Vec::clear);
    super::atomic::reset();
}

/// Runs `act` as one of the roles.
pub fn play<T>(number: usize, act: impl FnOnce() -> T) -> T {
    ROLE.with(|role| {
        role.number.set(Some(number));
        role.retries.set(0);
        role.writes.set(0);
    });
    let result = act();
    ROLE.with(|role| role.number.set(None));
    result
}

pub(super) fn count() -> usize {
    COUNT.get()
}

pub(super) fn number() -> Option<usize> {
    ROLE.with(|role| role.number.get())
}

/// The atomics that this thread has written.
pub fn writes() -> u32 {
    ROLE.with(|role| role.writes.get())
}

/// The steps of the roles in the latest execution, one a line.
pub fn trace() -> String {
    TRACE.with_borrow(|events| {
        events.iter().fold(String::new(), |mut text, Event { role, what, value, at }| {
            let file = at.file().rsplit("src/").next().unwrap_or_default();
            let _ = writeln!(text, "  role {role} {what} {value:#x} ({file}:{})", at.line());
            text
        })
    })
}

pub(super) fn retry() {
    ROLE.with(|role| role.retries.set(role.retries.get() + 1));
}

pub(super) fn may_read_stale() -> bool {
    STALE_LOADS_LEFT.get() > 0 && ROLE.with(|role| role.retries.get() < STALE_RETRIES)
}

pub(super) fn read_stale() {
    STALE_LOADS_LEFT.set(STALE_LOADS_LEFT.get().saturating_sub(1));
}

#[track_caller]
pub(super) fn record(what: &'static str, value: u64, wrote: bool) {
    let at = Location::caller();
    ROLE.with(|role| {
        role.writes.set(role.writes.get() + u32::from(wrote));
        if let Some(role) = role.number.get() {
            TRACE.with_borrow_mut(|events| events.push(Event { role, what, value, at }));
        }
    });
}
