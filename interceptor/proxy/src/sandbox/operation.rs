//! One request, tunnel or database session. It owns its quota slot, its revocation and its one
//! audit event.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;

use super::activity::Activity;
use super::snapshot::PolicySnapshot;
use super::state::Sandbox;
use crate::audit::{AuditEntry, Decision, Event, EventKind};
use crate::authz::{Permit, Scope};
use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::quota::Reservation;
use crate::base::refusal::{Reason, Refusal};
use crate::service::Grant;

/// One connection from a sandbox, as its operations and its listener share it.
pub(crate) struct Connection {
    pub sandbox: Arc<Sandbox>,
    /// The worker that serves it.
    pub worker_index: usize,
    pub activity: Activity<Operation>,
    is_draining: AtomicBool,
    closing_token: OnceLock<tokio_util::task::task_tracker::TaskTrackerToken>,
    /// Wakes the connection's task.
    pub waker: AtomicWaker,
}

impl Connection {
    pub fn new(sandbox: Arc<Sandbox>, worker_index: usize) -> Arc<Self> {
        Arc::new(Self {
            sandbox,
            worker_index,
            activity: Activity::default(),
            is_draining: AtomicBool::new(false),
            closing_token: OnceLock::new(),
            waker: AtomicWaker::new(),
        })
    }

    /// Asks the connection to close once its operations have ended.
    pub fn start_draining(&self) {
        self.is_draining.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// Like [`Self::start_draining`], and makes a stopping process wait for the connection.
    pub fn start_closing(&self) {
        let tracker = &self.sandbox.resources.closing_connections;
        self.closing_token.get_or_init(|| tracker.token());
        self.start_draining();
    }

    /// Returns whether [`Self::start_draining`] has been called.
    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Acquire)
    }
}

/// What an operation asks of its origin.
pub(crate) enum Target {
    /// `url` is as the sandbox sent it, so it never holds an injected secret.
    Request {
        method: Method,
        url: Uri,
        /// The path to log, if that of `url` has an authentication field.
        redacted_path: Option<String>,
    },
    Tunnel,
    /// A PostgreSQL session, or a request to cancel a statement in one.
    Session {
        method: &'static str,
        path: String,
        /// The role of the engine's login. A cancel request has none.
        user: OnceLock<String>,
    },
}

/// One use of a sandbox's access. However it ends, it writes exactly one audit event.
pub(crate) struct Operation {
    pub connection: Arc<Connection>,
    pub origin: Origin,
    target: Target,
    started: Instant,
    outcome: Mutex<Outcome>,
    /// Set by [`Self::admit`].
    admission: OnceLock<Admission>,
    pub request_bytes: AtomicU64,
    pub response_bytes: AtomicU64,
    /// Whether the response has no data to send, in which case its reader isn't stalling.
    pub is_awaiting_upstream: AtomicBool,
    is_recorded: AtomicBool,
    /// `None` if the quota was full.
    quota_slot: Option<Reservation>,
}

/// The authorization under which an operation went upstream.
struct Admission {
    snapshot: Arc<PolicySnapshot>,
    grant: Grant,
    injected_at: Option<Cow<'static, str>>,
    /// The names of the services that the operation uses, if there are several.
    service_names: Vec<String>,
}

impl Admission {
    fn new(snapshot: &Arc<PolicySnapshot>, permit: &Permit) -> Self {
        let grant = Grant::from(permit);
        let mut service_names = Vec::new();
        if !grant.other_services.is_empty() {
            let services = snapshot.authorizer.services();
            let names = permit
                .list_services()
                .map(|it| &services[it].context().name);
            service_names.extend(names.map(|name| name.to_string()));
        }
        let audited = permit.injections.iter().filter(|it| it.is_audited());
        let labels = audited.map(|it| it.label.clone());
        Self {
            snapshot: snapshot.clone(),
            grant,
            injected_at: labels.reduce(|all, label| format!("{all},{label}").into()),
            service_names,
        }
    }
}

#[derive(Default)]
struct Outcome {
    status: Option<StatusCode>,
    refusal: Option<Refusal>,
    journal_entry: Option<AuditEntry>,
    /// `response_bytes` when the reader was first seen stalled, and the time of that.
    stalled_at: Option<(u64, Instant)>,
}

impl Operation {
    /// Registers an operation on `connection`. A request takes one of `max_streams` quota slots.
    /// Any other is alone on its connection, so the connection's slot bounds it.
    pub fn begin(
        connection: &Arc<Connection>,
        origin: Origin,
        target: Target,
        max_streams: usize,
    ) -> Arc<Self> {
        let streams = &connection.sandbox.streams;
        let has_event_backlog = connection.sandbox.pending_events.used() >= max_streams;
        let operation = Arc::new(Self {
            quota_slot: match target {
                Target::Request { .. } if has_event_backlog => None,
                Target::Request { .. } => streams.try_reserve(1, max_streams),
                Target::Tunnel | Target::Session { .. } => Some(streams.empty_reservation()),
            },
            connection: connection.clone(),
            origin,
            target,
            started: Instant::now(),
            outcome: Mutex::default(),
            admission: OnceLock::new(),
            request_bytes: AtomicU64::new(0),
            response_bytes: AtomicU64::new(0),
            is_awaiting_upstream: AtomicBool::new(false),
            is_recorded: AtomicBool::new(false),
        });
        connection.activity.insert(&operation);
        operation
    }

    /// Registers a PostgreSQL operation on `database` at `endpoint`, which is logged as `method`.
    pub fn begin_session(
        connection: &Arc<Connection>,
        endpoint: Endpoint,
        method: &'static str,
        database: &str,
    ) -> Arc<Self> {
        let origin = Origin::tls(endpoint.host, endpoint.port);
        let (path, user) = (format!("/{database}"), OnceLock::new());
        let target = Target::Session { method, path, user };
        Self::begin(connection, origin, target, 0)
    }

    /// Sets the role as which a session logs in. Call it before [`Self::admit`].
    pub fn set_database_user(&self, name: &str) {
        if let Target::Session { user, .. } = &self.target {
            user.get_or_init(|| name.to_owned());
        }
    }

    /// Returns the operation's sandbox.
    pub fn sandbox(&self) -> &Arc<Sandbox> {
        &self.connection.sandbox
    }

    /// Returns the path of a request with no credential in it, or the empty string.
    pub fn path(&self) -> &str {
        match &self.target {
            Target::Request {
                url, redacted_path, ..
            } => redacted_path.as_deref().unwrap_or(url.path()),
            Target::Tunnel => "",
            Target::Session { path, .. } => path,
        }
    }

    /// Fails if the operation got no quota slot.
    pub fn check_quota(&self) -> Result<(), Refusal> {
        match self.quota_slot {
            Some(_) => Ok(()),
            None => Err(Reason::LimitExceeded.with_message("too many requests are in flight")),
        }
    }

    /// The last step before anything goes upstream. It journals the audit event, and makes the
    /// operation subject to [`Self::reauthorize`]. `snapshot` is the one that issued `permit`.
    pub fn admit(&self, snapshot: &Arc<PolicySnapshot>, permit: &Permit) -> Result<(), Refusal> {
        let admission = Admission::new(snapshot, permit);
        let (audit, mut outcome) = (&self.sandbox().audit, self.outcome.lock());
        // Its one event has been written, and says that it never went upstream.
        if self.is_recorded.load(Ordering::Relaxed) {
            return Err(refuse_abandoned());
        }
        match self.target {
            Target::Request { .. } => {
                outcome.journal_entry = Some(audit.begin(&self.build_event(Some(&admission), ""))?);
            }
            Target::Session { .. } => {
                let address = self.origin.endpoint.format_with_port();
                let event = self.build_event(Some(&admission), &address);
                outcome.journal_entry = Some(audit.begin(&event)?);
            }
            // A tunnel carries no credential, and is logged as soon as it is open.
            Target::Tunnel => audit.check_writable()?,
        }
        self.admission.get_or_init(|| admission);
        drop(outcome);
        // Either an update sees the admission, or this thread sees the update.
        fence(Ordering::SeqCst);
        // Storage gets no token, so nothing has checked its credential for a revocation yet.
        if matches!(permit.scope, Scope::Storage(_)) || !self.sandbox().is_current(snapshot) {
            self.reauthorize(&self.sandbox().load_snapshot())?;
        }
        Ok(())
    }

    /// Fails, and sets the refusal, if `current` has revoked or no longer permits the operation.
    /// The caller must then end it. An operation that isn't admitted yet will use `current` anyway.
    pub fn reauthorize(&self, current: &PolicySnapshot) -> Result<(), Refusal> {
        let Some(Admission {
            snapshot, grant, ..
        }) = self.admission.get()
        else {
            return Ok(());
        };
        let (authorizer, earlier) = (&current.authorizer, &snapshot.authorizer);
        let scope = match &self.target {
            Target::Request { method, url, .. } => {
                authorizer.reauthorize((earlier, grant), &self.origin, method, url)
            }
            Target::Tunnel => authorizer
                .authorize_tunnel(&self.origin.endpoint)
                .ok()
                .map(|it| it.scope),
            Target::Session { user, .. } => {
                authorizer.reauthorize_session((earlier, grant), user.get())
            }
        };
        let same_services = (grant.list_credentials())
            .filter_map(|index| authorizer.find_service(&earlier.services()[index].context().name));
        let mut credential_indexes = (same_services.map(|service| service.context().index))
            .chain(scope.and_then(Scope::credential_index));
        let is_revoked = |index: usize| current.credentials[index].is_revoked();
        let refusal = if credential_indexes.any(is_revoked) {
            (Reason::CredentialUnavailable.with_message("the credential was revoked")).permanent()
        } else if scope.is_none() {
            Reason::RouteNotAllowed.with_message(
                "the sandbox was detached, or its policy no longer allows this request",
            )
        } else {
            return Ok(());
        };
        Err(self.set_refusal(refusal))
    }

    /// Fails, and sets the refusal, if the client has read none of the response for `timeout`.
    /// An HTTP/2 client can stop reading one response while its socket stays active.
    pub fn check_reader(&self, timeout: Duration, now: Instant) -> Result<(), Refusal> {
        let mut outcome = self.outcome.lock();
        let has_body = (outcome.status).is_some_and(|it| it != StatusCode::SWITCHING_PROTOCOLS);
        let is_stalled = has_body && !self.is_awaiting_upstream.load(Ordering::Relaxed);
        let sent_bytes = self.response_bytes.load(Ordering::Relaxed);
        let unchanged = outcome.stalled_at.filter(|(bytes, _)| *bytes == sent_bytes);
        outcome.stalled_at = is_stalled.then(|| unchanged.unwrap_or((sent_bytes, now)));
        if outcome
            .stalled_at
            .is_none_or(|(_, since)| now - since <= timeout)
        {
            return Ok(());
        }
        let refusal = Reason::LimitExceeded.with_message("the client stopped reading the response");
        Err(outcome.refusal.get_or_insert(refusal).clone())
    }

    /// Returns whether the response has begun.
    pub fn has_status(&self) -> bool {
        self.outcome.lock().status.is_some()
    }

    /// Sets the status of the response that the sandbox gets.
    pub fn set_status(&self, status: StatusCode) {
        self.outcome.lock().status = Some(status);
    }

    /// Sets the refusal in the audit event, and returns it. The first one is kept, because it is
    /// the cause of any that follow.
    pub fn set_refusal(&self, refusal: Refusal) -> Refusal {
        self.outcome.lock().refusal.get_or_insert(refusal).clone()
    }

    /// Logs the `refusal` of one message, which the session outlives.
    pub fn record_refusal(&self, refusal: &Refusal) {
        self.sandbox().audit.record(&Event {
            decision: Decision::Rejected,
            refusal: Some(refusal),
            injected_at: None,
            ..self.build_event(
                self.admission.get(),
                &self.origin.endpoint.format_with_port(),
            )
        });
    }

    /// Writes the audit event, unless that has been done. Dropping the operation calls it.
    pub fn record_event(&self, now: Instant) {
        if self.is_recorded.swap(true, Ordering::Relaxed) {
            return;
        }
        let outcome = std::mem::take(&mut *self.outcome.lock());
        let (sandbox, admission) = (self.sandbox(), self.admission.get());
        let refusal = (outcome.refusal).or_else(|| admission.is_none().then(refuse_abandoned));
        let current = admission.is_none().then(|| sandbox.load_snapshot());
        let address = match self.target {
            Target::Request { .. } => String::new(),
            Target::Tunnel | Target::Session { .. } => self.origin.endpoint.format_with_port(),
        };
        let mut event = Event {
            refusal: refusal.as_ref(),
            status: outcome.status.map(|status| status.as_u16()),
            duration: now - self.started,
            request_bytes: self.request_bytes.load(Ordering::Relaxed),
            response_bytes: self.response_bytes.load(Ordering::Relaxed),
            ..self.build_event(admission, &address)
        };
        if refusal.is_some() {
            event.decision = Decision::Rejected;
        }
        if let Some(current) = &current {
            let service = current.authorizer.find_service_at(&self.origin);
            let database = || current.authorizer.find_database_at(&self.origin.endpoint);
            let context = (service.map(|it| it.context())).or_else(|| Some(&database()?.context));
            event.service = context.map(|context| &*context.name);
        }
        match outcome.journal_entry {
            Some(entry) => sandbox.audit.finish(entry, &event),
            None => sandbox.audit.record(&event),
        }
    }

    /// Returns the part of the audit event that is known before the operation goes upstream.
    fn build_event<'a>(&'a self, admission: Option<&'a Admission>, address: &'a str) -> Event<'a> {
        let injected_at = admission.and_then(|admission| admission.injected_at.as_deref());
        let service = admission.and_then(|it| it.snapshot.authorizer.get_service(it.grant.scope));
        let (kind, host, method) = match &self.target {
            Target::Request { method, .. } => (
                EventKind::Request,
                self.origin.endpoint.host.as_str(),
                method.as_str(),
            ),
            Target::Tunnel => (EventKind::Connection, address, ""),
            Target::Session { method, .. } => (EventKind::Connection, address, *method),
        };
        Event {
            kind,
            service: service.map(|service| &*service.context().name),
            host,
            method,
            path: self.path(),
            decision: match injected_at {
                Some(_) => Decision::Injected,
                None => Decision::Forwarded,
            },
            services: admission.map_or(&[], |admission| &admission.service_names),
            injected_at,
            ..Event::default()
        }
    }
}

fn refuse_abandoned() -> Refusal {
    Reason::MalformedRequest.with_message("the client left before its request was complete")
}

impl Drop for Operation {
    fn drop(&mut self) {
        let now = Instant::now();
        self.connection.activity.remove(self, now);
        self.record_event(now);
    }
}
