//! Calls to the server, and what happens when they fail.
//!
//! The first failure takes the connection out of use, so later calls fail at once. One background
//! task then probes the server, and puts a connection back when it takes a write in time. No
//! request waits for a probe.

use std::future::Future;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::Duration;

use redis::{Cmd, ErrorKind, ServerErrorKind};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::FleetError;
use super::error::Kind;
use super::link::{Link, Source};
use super::script::{Call, Reply};
use super::stats::Counters;
use crate::Quota;

/// The time to connect, log in and find the primary or the slots.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The longest pause between probes. Each is at least half of it, at random, to spread a fleet out.
pub(super) const PAUSE: Duration = Duration::from_millis(500);

/// How often an idle connection is used, so that servers and load balancers keep it open.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Keys tried at start-up. With this many, some belong to another node if the server is a cluster.
const TRIAL_KEYS: u8 = 8;

#[derive(Clone)]
enum State {
    Up(Arc<dyn Link>),
    Down(Arc<Failure>),
}

/// The start of an outage.
struct Failure {
    /// The connection that failed, which may yet recover.
    link: Option<Arc<dyn Link>>,
    /// A key that is never stored, on the same node of a cluster as the key that failed.
    probe_key: Vec<u8>,
    /// Whether the server answered but would not run the script, which a mere write cannot test.
    rejected: bool,
    /// Held by the task that probes. If its runtime ends, the next call starts another.
    prober: Arc<Mutex<()>>,
}

pub(super) struct Remote {
    pub prefix: String,
    pub timeout: Duration,
    pub counters: Counters,
    source: Source,
    state: RwLock<State>,
    /// Held by the task that looks into a doubt.
    doubter: Arc<Mutex<()>>,
}

impl Remote {
    pub async fn start(
        source: Source,
        prefix: String,
        timeout: Duration,
        start_offline: bool,
    ) -> Result<Arc<Self>, FleetError> {
        let trial = within(CONNECT_TIMEOUT.max(timeout), async {
            let link = source.open().await?;
            try_out(&*link, &prefix).await?;
            Ok(link)
        });
        let counters = Counters::new();
        let state = match trial.await {
            Ok(link) => State::Up(link),
            Err(error) if start_offline && !error.is_config() => {
                log::warn!("starting under the outage policy: {error}");
                counters.outages.add_one();
                State::down(None, probe_key(&prefix, b"0"), &error)
            }
            Err(error) => return Err(error),
        };
        let (state, doubter) = (state.into(), Arc::default());
        let remote = Arc::new(Self { prefix, timeout, counters, source, state, doubter });
        let _ = remote.link();
        tokio::spawn(keep_alive(Arc::downgrade(&remote)));
        Ok(remote)
    }

    pub fn is_available(&self) -> bool {
        matches!(self.state(), State::Up(_))
    }

    /// Runs the script once on `key`, within the timeout.
    pub async fn call(
        self: &Arc<Self>,
        key: &[u8],
        quota: Quota,
        call: Call,
    ) -> Result<Reply, FleetError> {
        let link = self.link()?;
        self.counters.calls.add_one();
        let mut doubt = Doubt { remote: self, link: Some(&link), key };
        let result = within(self.timeout, run(&*link, key, quota, call)).await;
        // A denial may be of this key or of the script.
        doubt.link.take_if(|_| {
            !result.as_ref().is_err_and(|error| error.is_for_one_key() && error.is_rejection())
        });
        result.inspect_err(|error| {
            self.counters.errors.add_one();
            if !error.is_for_one_key() {
                self.fail(&link, key, error);
            }
        })
    }

    fn state(&self) -> State {
        self.state.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The connection in use. In an outage, makes sure that a task is probing.
    fn link(self: &Arc<Self>) -> Result<Arc<dyn Link>, FleetError> {
        let failure = match self.state() {
            State::Up(link) => return Ok(link),
            State::Down(failure) => failure,
        };
        if let Ok(turn) = Arc::clone(&failure.prober).try_lock_owned() {
            let remote = Arc::downgrade(self);
            tokio::spawn(async move {
                recover(remote, &failure).await;
                drop(turn);
            });
        }
        Err(Kind::Paused.into())
    }

    /// Starts an outage, unless `link` is out of use already.
    fn fail(self: &Arc<Self>, link: &Arc<dyn Link>, key: &[u8], error: &FleetError) {
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        if matches!(&*state, State::Up(current) if Arc::ptr_eq(current, link)) {
            *state = State::down(Some(Arc::clone(link)), probe_key(&self.prefix, key), error);
            drop(state);
            self.counters.outages.add_one();
            log::warn!("the outage policy decides until Redis answers again: {error}");
            let _ = self.link();
        }
    }

    /// A connection that takes a write in time: the old one, or else a new one.
    async fn find_link(&self, failure: &Failure) -> Result<Arc<dyn Link>, FleetError> {
        let test = |link: Arc<dyn Link>| async {
            within(self.timeout, probe(&*link, &failure.probe_key)).await?;
            if failure.rejected {
                within(CONNECT_TIMEOUT, try_out(&*link, &self.prefix)).await?;
            }
            Ok(link)
        };
        if let Some(link) = &failure.link
            && let Ok(link) = test(Arc::clone(link)).await
        {
            return Ok(link);
        }
        test(within(CONNECT_TIMEOUT, async { Ok(self.source.open().await?) }).await?).await
    }
}

/// A call that leaves the server's health in doubt if it is dropped with `link` still set.
///
/// Callers whose own deadline is shorter than the timeout would otherwise never see a frozen
/// server fail. One background call at a time settles it.
struct Doubt<'a> {
    remote: &'a Arc<Remote>,
    link: Option<&'a Arc<dyn Link>>,
    key: &'a [u8],
}

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        if let Some(link) = self.link.cloned()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Ok(turn) = Arc::clone(&self.remote.doubter).try_lock_owned()
        {
            let (remote, key) = (Arc::clone(self.remote), self.key.to_vec());
            runtime.spawn(async move {
                let (probe_key, quota) = (probe_key(&remote.prefix, &key), Quota::per_second(1));
                let peeked =
                    within(remote.timeout, run(&*link, &probe_key, quota, Call::Peek)).await;
                if let Err(error) = peeked
                    && (error.is_rejection() || !error.is_for_one_key())
                {
                    remote.fail(&link, &key, &error);
                }
                drop(turn);
            });
        }
    }
}

impl State {
    fn down(link: Option<Arc<dyn Link>>, probe_key: Vec<u8>, error: &FleetError) -> Self {
        let rejected = error.is_rejection();
        Self::Down(Arc::new(Failure { link, probe_key, rejected, prober: Arc::default() }))
    }
}

/// Probes until the outage that began with `failure` is over, or the store is dropped.
async fn recover(remote: Weak<Remote>, failure: &Arc<Failure>) {
    let mut last_error = String::new();
    loop {
        let random = ahash::RandomState::new().hash_one(()) as u8;
        sleep(PAUSE - PAUSE * u32::from(random) / 512).await;
        let Some(remote) = remote.upgrade() else { return };
        if !matches!(remote.state(), State::Down(current) if Arc::ptr_eq(&current, failure)) {
            return;
        }
        match remote.find_link(failure).await.map_err(|error| error.to_string()) {
            Ok(link) => {
                *remote.state.write().unwrap_or_else(PoisonError::into_inner) = State::Up(link);
                return log::info!("Redis answers again");
            }
            Err(error) if error == last_error => {}
            Err(error) => {
                log::warn!("Redis is still unavailable: {error}");
                last_error = error;
            }
        }
    }
}

/// Pings an idle connection, so that its loss is noticed before a request needs it.
async fn keep_alive(remote: Weak<Remote>) {
    let mut calls = 0;
    loop {
        sleep(HEARTBEAT).await;
        let Some(remote) = remote.upgrade() else { return };
        let before = std::mem::replace(&mut calls, remote.counters.read().calls);
        if before == calls
            && let Ok(link) = remote.link()
            && let Err(error) =
                within(remote.timeout, async { Ok(link.send(&redis::cmd("PING")).await?) }).await
            && !error.is_for_one_key()
        {
            remote.fail(&link, b"0", &error);
        }
    }
}

async fn run(link: &dyn Link, key: &[u8], quota: Quota, call: Call) -> Result<Reply, Kind> {
    let reply = match link.send(&call.command(key, quota, true)).await {
        // Nothing ran. `EVAL` loads the script on the one node that needs it.
        Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
            link.send(&call.command(key, quota, false)).await
        }
        reply => reply,
    };
    Reply::parse(&reply?, quota).ok_or(Kind::BadReply)
}

/// Uses everything that decisions need, on keys that do not exist.
async fn try_out(link: &dyn Link, prefix: &str) -> Result<(), Kind> {
    let (key, quota) = (probe_key(prefix, b"0"), Quota::per_second(1));
    // Inside a script, a missing permission has no error code of its own. Other failures may be a
    // proxy's, which passes scripts through but not these commands.
    for command in [redis::cmd("TIME"), Cmd::get(&key), Cmd::del(&key)] {
        if let Err(error @ Kind::Denied) = link.send(&command).await.map_err(Kind::from) {
            return Err(error);
        }
    }
    link.send(&Call::Peek.command(&key, quota, false)).await?;
    for number in 0..TRIAL_KEYS {
        run(link, &probe_key(prefix, &[b'0' + number]), quota, Call::Peek).await?;
    }
    probe(link, &key).await
}

/// A write that changes nothing. Unlike `PING`, it fails on a replica or a server that is full.
async fn probe(link: &dyn Link, key: &[u8]) -> Result<(), Kind> {
    link.send(redis::cmd("SET").arg(key).arg("").arg("XX")).await?;
    Ok(())
}

/// A key in the cluster slot of `key`. No bucket has braces in its name, so it does not exist.
fn probe_key(prefix: &str, key: &[u8]) -> Vec<u8> {
    [prefix.as_bytes(), b":{", key, b"}"].concat()
}

/// Runs `work` for at most `limit`, counted in quarters. A stall of this process then uses up one
/// quarter and not the whole, so it is not taken for the server's.
pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Kind>>,
) -> Result<T, FleetError> {
    let mut work = std::pin::pin!(work);
    for _ in 0..4 {
        if let Ok(result) = tokio::time::timeout(limit / 4, &mut work).await {
            return Ok(result?);
        }
    }
    Err(Kind::Timeout(limit).into())
}
