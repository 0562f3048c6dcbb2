//! From a request to its verdict.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, RETRY_AFTER};
use http::{Response, request};

use super::builder::Options;
use super::digits::number;
use super::fault::Fault;
use super::fields::retry_seconds;
use super::key::AnyKey;
use super::reply::Protocol;
use super::rules::{Rules, decide_later};
use super::{Fields, RequestHead};
use crate::Decision;

/// Limits, key functions and options, ready to judge requests. Clones share everything.
///
/// Start one with [`Gate::builder`]. The [module](super) has an example.
#[derive(Clone)]
pub struct Gate(Arc<Shared<dyn Judge>>);

struct Shared<J: ?Sized> {
    options: Options,
    judge: J,
}

/// What to do with a request.
#[derive(Debug)]
#[must_use = "a refused request must not go ahead"]
pub enum Verdict {
    /// Serve it.
    Pass {
        /// The decision of the limit that binds, or `None` if there was none. In shadow mode it may
        /// be a refusal.
        decision: Option<Decision>,
        /// The headers to add to its response.
        fields: Fields,
    },
    /// Send this instead: a refusal, or a 500 if the request could not be judged.
    Reply(Response<Bytes>),
}

/// A verdict that waits for a line or a server.
pub(crate) type Later = Pin<Box<dyn Future<Output = Verdict> + Send>>;

pub(crate) enum Start {
    Now(Verdict),
    Later(Later),
}

impl Gate {
    pub(super) fn new<R: Rules>(rules: R, options: Options) -> Self {
        Self(Arc::new(Shared { options, judge: Arc::new(rules) }))
    }

    /// Judges a request that came from `peer`. With `None`, the peer is looked for in the request's
    /// extensions (see [`PeerAddr`](super::PeerAddr)).
    ///
    /// It suspends only for a `Delay` or a `FleetLimiter`, and otherwise needs no runtime. A reply
    /// with a body has its `Content-Length`.
    pub async fn check(&self, request: &request::Parts, peer: Option<IpAddr>) -> Verdict {
        let request::Parts { method, uri, headers, extensions, .. } = request;
        let client_ip = &self.0.options.client_ip;
        let start = self.start(&RequestHead { method, uri, headers, extensions, peer, client_ip });
        let mut verdict = match start {
            Start::Now(verdict) => verdict,
            Start::Later(later) => later.await,
        };
        if let Verdict::Reply(reply) = &mut verdict {
            let length = number(reply.body().len() as u64);
            reply.headers_mut().insert(CONTENT_LENGTH, length);
        }
        verdict
    }

    /// Like [`Self::check`], but with no future unless one is needed.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn start_request<B>(&self, request: &http::Request<B>) -> Start {
        self.start(&RequestHead {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            peer: None,
            client_ip: &self.0.options.client_ip,
        })
    }

    #[inline]
    fn start(&self, request: &RequestHead<'_>) -> Start {
        self.0.judge.start(self, request)
    }

    /// Turns shadow mode on or off, for every clone, from the next request on.
    ///
    /// In shadow mode the gate decides, counts and calls its hook, but clients see nothing: every
    /// request passes, with no headers and no time in line, even one that could not be judged.
    pub fn set_shadow(&self, on: bool) {
        // Relaxed, here and in the load: the flag publishes nothing else.
        self.0.options.shadow.store(on, Relaxed);
    }

    /// Whether the gate is in shadow mode.
    #[inline]
    pub fn is_shadow(&self) -> bool {
        self.0.options.shadow.load(Relaxed)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("limits", &self.0.options.reporter.names)
            .field("shadow", &self.is_shadow())
            .finish_non_exhaustive()
    }
}

/// [`Rules`] with their types erased, so that a gate can be named.
trait Judge: Send + Sync {
    fn start(&self, gate: &Gate, request: &RequestHead<'_>) -> Start;
}

impl<R: Rules> Judge for Arc<R> {
    fn start(&self, gate: &Gate, request: &RequestHead<'_>) -> Start {
        let (options, shadow) = (&gate.0.options, gate.is_shadow());
        let protocol = || Protocol::of(request.method, request.headers);
        // Borrowed where they lie: a copy of freshly written fields stalls the processor.
        let owned = self.charges(request);
        let charges = match &owned {
            Ok(charges) => charges,
            Err(fault) => return Start::Now(options.fail(fault, shadow, protocol())),
        };
        if (0..R::COUNT).all(|index| R::key(charges, index).is_none()) {
            return Start::Now(unjudged());
        }
        if !self.must_suspend(charges) {
            let decision = self.check(charges);
            if decision.is_allowed() || !R::DELAYS {
                let key = R::key(charges, decision.index());
                return Start::Now(options.conclude(decision, key, shadow, protocol));
            }
        }
        let Ok(charges) = owned else { unreachable!("a fault has returned") };
        let (rules, gate, protocol) = (Arc::clone(self), gate.clone(), protocol());
        Start::Later(Box::pin(async move {
            let decision = decide_later(&*rules, &charges, shadow).await;
            gate.0
                .options
                .conclude(decision, R::key(&charges, decision.index()), shadow, || protocol)
        }))
    }
}

fn unjudged() -> Verdict {
    Verdict::Pass { decision: None, fields: Fields::default() }
}

impl Options {
    #[inline(always)]
    fn conclude(
        &self,
        decision: Decision,
        key: Option<&dyn AnyKey>,
        shadow: bool,
        protocol: impl FnOnce() -> Protocol,
    ) -> Verdict {
        if !decision.is_allowed() {
            self.reporter.refused(decision, key, shadow);
            if shadow {
                return Verdict::Pass { decision: Some(decision), fields: Fields::default() };
            }
            return Verdict::Reply(self.refuse(decision, protocol()));
        }
        self.reporter.allowed(&decision);
        // The usual case is built in place, and not merged with the others and then copied.
        if !(shadow || self.hide_fields || self.draft10) {
            return Verdict::Pass { decision: Some(decision), fields: Fields::new(&decision) };
        }
        let fields = if shadow { Fields::default() } else { self.fields(decision) };
        Verdict::Pass { decision: Some(decision), fields }
    }

    #[inline(never)]
    fn fields(&self, decision: Decision) -> Fields {
        match (self.hide_fields, self.draft10) {
            (true, _) => Fields::default(),
            (false, false) => Fields::new(&decision),
            (false, true) => {
                Fields::with_draft10(&decision, &self.reporter.names[decision.index()])
            }
        }
    }

    fn refuse(&self, decision: Decision, protocol: Protocol) -> Response<Bytes> {
        let mut reply = protocol.refusal(&decision);
        self.fields(decision).write(&mut reply);
        if self.hide_fields
            && let Some(seconds) = retry_seconds(&decision)
        {
            reply.headers_mut().insert(RETRY_AFTER, number(seconds));
        }
        if let (Some(edit), Protocol::Http) = (&self.edit_reply, protocol) {
            edit(&decision, &mut reply);
        }
        reply
    }

    #[cold]
    fn fail(&self, fault: &Fault, shadow: bool, protocol: Protocol) -> Verdict {
        self.reporter.failed(fault);
        if shadow { unjudged() } else { Verdict::Reply(protocol.failure(fault)) }
    }
}
