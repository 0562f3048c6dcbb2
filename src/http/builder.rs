//! A gate's limits and options.

use std::fmt;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use http::Response;

use super::report::Reporter;
use super::rules::{Rule, Rules};
use super::{Charge, ClientIp, Gate, Key, Limit, MissingPeer, Refused, RequestHead};
use crate::Decision;

type Edit = Box<dyn Fn(&Decision, &mut Response<Bytes>) + Send + Sync>;

#[derive(Default)]
pub(super) struct Options {
    pub(super) client_ip: ClientIp,
    pub(super) hide_fields: bool,
    pub(super) draft10: bool,
    pub(super) edit_reply: Option<Edit>,
    pub(super) reporter: Reporter,
    pub(super) shadow: AtomicBool,
}

/// The limits and options of a [`Gate`], from [`Gate::builder`].
#[must_use]
pub struct GateBuilder<R> {
    rules: R,
    options: Options,
}

impl Gate {
    /// Starts a gate that charges each request to `limit`, as the function `key` says.
    /// [`per_client`](super::per_client) is one such function; see [`Charge`] to write your own.
    pub fn builder<K, L, F>(limit: L, key: F) -> GateBuilder<Rule<K, L, F>>
    where
        K: Key,
        L: Limit<K>,
        F: Fn(&RequestHead<'_>) -> Result<Charge<K>, MissingPeer> + Send + Sync + 'static,
    {
        let mut options = Options::default();
        options.reporter.names.push("default".to_owned());
        GateBuilder { rules: Rule::new(limit, key), options }
    }
}

impl<R: Rules> GateBuilder<R> {
    /// Adds a limit. A request takes from all of them or from none, and its headers describe the
    /// one that binds.
    ///
    /// At most one limit may be a `FixedLimiter` or a `FleetLimiter`, since each must be taken
    /// last. A second one does not build.
    ///
    /// ```
    /// use dripgate::http::{Charge, Gate, per_client};
    /// use dripgate::{Bucket, FixedLimiter, Quota};
    ///
    /// let gate = Gate::builder(FixedLimiter::new(Quota::per_second(5), 1_000), per_client)
    ///     .and(Bucket::new(Quota::per_second(100)), |_| Ok(Charge::to(())))
    ///     .build();
    /// ```
    ///
    /// ```compile_fail,E0080
    /// # use dripgate::http::{Charge, Gate, per_client};
    /// # use dripgate::{FixedLimiter, Quota};
    /// let gate = Gate::builder(FixedLimiter::new(Quota::per_second(5), 1_000), per_client)
    ///     .and(FixedLimiter::new(Quota::per_second(100), 1), |_| Ok(Charge::to(())))
    ///     .build();
    /// ```
    pub fn and<K, L, F>(mut self, limit: L, key: F) -> GateBuilder<(R, Rule<K, L, F>)>
    where
        K: Key,
        L: Limit<K>,
        F: Fn(&RequestHead<'_>) -> Result<Charge<K>, MissingPeer> + Send + Sync + 'static,
    {
        self.options.reporter.names.push(format!("limit-{}", R::COUNT + 1));
        GateBuilder { rules: (self.rules, Rule::new(limit, key)), options: self.options }
    }

    /// Names the limit that was added last, for the IETF fields, the counters and the hook. Without
    /// it they are `default`, `limit-2`, `limit-3` and so on.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.options.reporter.names[R::COUNT - 1] = name.into();
        self
    }

    /// How to find the client's address. By default it is the socket's peer.
    pub fn client_ip(mut self, client_ip: ClientIp) -> Self {
        self.options.client_ip = client_ip;
        self
    }

    /// Whether to describe the limit in response headers, as is the default. A refusal has its
    /// `Retry-After` either way.
    pub fn fields(mut self, on: bool) -> Self {
        self.options.hide_fields = !on;
        self
    }

    /// Whether those headers include `RateLimit` and `RateLimit-Policy`, as in revision -10 of the
    /// IETF draft. See [`Fields::with_draft10`](super::Fields::with_draft10).
    pub fn ietf_draft10(mut self, on: bool) -> Self {
        self.options.draft10 = on;
        self
    }

    /// Changes the reply to each refusal. `edit` gets it with its status, headers and body in
    /// place. It is not called for gRPC, whose clients read no body.
    ///
    /// ```
    /// use dripgate::http::{Gate, per_client};
    /// use dripgate::{Limiter, Quota};
    /// use http::{HeaderValue, header::CONTENT_TYPE};
    ///
    /// let gate = Gate::builder(Limiter::new(Quota::per_second(5)), per_client)
    ///     .reply(|_decision, reply| {
    ///         reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    ///         *reply.body_mut() = r#"{"error":"slow down"}"#.into();
    ///     })
    ///     .build();
    /// ```
    pub fn reply(
        mut self,
        edit: impl Fn(&Decision, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.options.edit_reply = Some(Box::new(edit));
        self
    }

    /// Calls `hook` for each refusal, also in shadow mode. It runs on the request's task, and as
    /// often as a flood likes, so keep it short.
    pub fn on_refusal(mut self, hook: impl Fn(&Refused<'_>) + Send + Sync + 'static) -> Self {
        self.options.reporter.hook = Some(Box::new(hook));
        self
    }

    /// Whether to start in shadow mode. See [`Gate::set_shadow`].
    pub fn shadow(mut self, on: bool) -> Self {
        self.options.shadow = AtomicBool::new(on);
        self
    }

    /// Builds the gate.
    pub fn build(self) -> Gate {
        const { assert!(R::LAST <= 1, "a gate can have at most one FixedLimiter or FleetLimiter") };
        Gate::new(self.rules, self.options)
    }
}

impl<R> fmt::Debug for GateBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = &self.options.reporter.names;
        f.debug_struct("GateBuilder").field("limits", names).finish_non_exhaustive()
    }
}
