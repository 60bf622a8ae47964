//! The result of authorization: where a request may go, and which secrets it may carry.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Uri};
use smallvec::SmallVec;

use super::handle::{HandleKind, IssuedSecret};
use super::secret::{Secret, SecretRef};
use super::sigv4::Signing;
use crate::base::host::Endpoint;
use crate::policy::RefPattern;

/// Names the one upstream that an operation may reach, and the fields that get a secret.
///
/// Only this crate can create or change one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Permit {
    pub(crate) upstream: Endpoint,
    pub(crate) scope: Scope,
    pub(crate) injections: SmallVec<[Injection; 1]>,
    pub(crate) overrides: Overrides,
    pub(crate) body: BodyHandling,
    /// False only if the policy sets `inert_placeholders`.
    pub(crate) scans_body: bool,
    /// Whether the upstream connection may use HTTP/2 or WebSocket, besides HTTP/1.1.
    pub(crate) allows_http2_and_websocket: bool,
    /// Whether the routes could refuse the same URL with another method.
    pub(crate) depends_on_method: bool,
    /// Whether other services list the upstream too, so that it could return their secrets.
    pub(crate) is_host_shared: bool,
    /// Empty unless the request is a git push whose commands must be checked before it is sent.
    pub(crate) push_rules: Vec<PushRule>,
    /// `None` unless an injection's target is [`InjectionTarget::AwsSignature`].
    pub(crate) aws_signing: Option<Box<Signing>>,
}

/// The `git_push` list of one service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PushRule {
    pub service_name: Arc<str>,
    pub patterns: Arc<[RefPattern]>,
}

/// The part of the policy that permits an operation. An index is that of a service in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A host of this service. Its responses are scanned for the service's secrets.
    Service(usize),
    /// Storage of this service. It never gets the service's token, but closes if that is revoked.
    Storage(usize),
    /// A destination that depends on no credential, such as an entry of `[allow]`.
    Public,
}

/// One authentication field, split around the placeholder that it held. Several injections
/// with one target are concatenated, in the permit's order.
#[derive(Debug)]
pub struct Injection {
    pub secret: SecretRef,
    /// The index in the policy of the service that has the secret.
    pub service_index: usize,
    pub target: InjectionTarget,
    /// The field's name in the audit log.
    pub label: Cow<'static, str>,
    pub prefix: Bytes,
    pub suffix: Bytes,
    /// The secret itself, if the field held a handle.
    pub issued: Option<IssuedSecret>,
}

impl Injection {
    /// Returns this injection with the secret of a handle, in place of the service's token.
    pub(crate) fn with_issued(mut self, issued: IssuedSecret) -> Self {
        self.secret = issued.secret.reference();
        self.issued = Some(issued);
        self
    }

    /// Returns whether the audit log reports it. A session's use is reported as `forwarded`.
    pub(crate) fn is_audited(&self) -> bool {
        (self.issued.as_ref()).is_none_or(|issued| issued.kind != HandleKind::Session)
    }
}

/// The part of a request that an [`Injection`] replaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InjectionTarget {
    Header(HeaderName),
    /// The decoded `user:password` of `Authorization: Basic`.
    Basic,
    /// All `Cookie` headers, which become one.
    Cookie,
    Path,
    Query,
    /// The URL-encoded body.
    Form,
    /// The JSON body. The secret becomes a JSON string.
    Body,
    /// The request's signature, which is computed after every other change.
    AwsSignature,
    /// The password of a PostgreSQL login, which is no part of a request.
    DatabasePassword,
}

/// Values that the policy sets, whatever the sandbox sent.
#[derive(Debug, Default)]
pub struct Overrides {
    pub target: Option<Uri>,
    pub headers: SmallVec<[(HeaderName, HeaderValue); 2]>,
    /// The body, before its content encoding is applied.
    pub body: Option<Bytes>,
}

/// How much of a request body is checked before any of the request is sent.
#[derive(Clone, Copy, Debug)]
pub enum BodyHandling {
    /// The body is decoded and scanned while it is sent.
    Stream,
    /// Like `Stream`, for a server that stores the bytes whatever their `Content-Encoding` is.
    StreamUndecoded,
    /// The whole body is scanned first.
    Buffer(BodyLimit),
    /// The whole body is parsed by the service first.
    Parse(BodyLimit),
}

/// The maximum size of a buffered body, both encoded and decoded.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimit {
    /// The key in `[limits]` that sets `bytes`.
    pub setting: &'static str,
    pub bytes: usize,
}

impl BodyLimit {
    /// Refuses any body.
    pub const EMPTY: Self = Self {
        setting: "",
        bytes: 0,
    };
}

impl Scope {
    /// Returns the index of the service if this is one of its own hosts.
    pub fn service_index(self) -> Option<usize> {
        match self {
            Self::Service(index) => Some(index),
            Self::Storage(_) | Self::Public => None,
        }
    }

    /// Returns the index of the service whose revocation ends the operation.
    pub fn credential_index(self) -> Option<usize> {
        match self {
            Self::Service(index) | Self::Storage(index) => Some(index),
            Self::Public => None,
        }
    }
}

impl Permit {
    /// Returns a permit for a streamed and scanned HTTP/1.1 request with no secret.
    pub(crate) fn new(upstream: Endpoint, scope: Scope) -> Self {
        Self {
            upstream,
            scope,
            injections: SmallVec::new(),
            overrides: Overrides::default(),
            body: BodyHandling::Stream,
            scans_body: true,
            allows_http2_and_websocket: false,
            depends_on_method: false,
            is_host_shared: false,
            push_rules: Vec::new(),
            aws_signing: None,
        }
    }

    /// Returns the only endpoint that may be dialed.
    pub fn upstream(&self) -> &Endpoint {
        &self.upstream
    }

    /// Returns the part of the policy that permits the operation.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// Returns whether a successful response is an object as it was stored, whatever its
    /// `Content-Encoding` is.
    pub(crate) fn returns_stored_object(&self) -> bool {
        matches!(self.scope, Scope::Storage(_))
            || matches!(self.body, BodyHandling::StreamUndecoded)
    }

    /// Returns the fields that get a secret.
    pub fn injections(&self) -> &[Injection] {
        &self.injections
    }

    /// Returns the secrets of the handles that the request has.
    pub(crate) fn list_issued_secrets(&self) -> impl Iterator<Item = &Arc<Secret>> + Clone {
        (self.injections.iter()).filter_map(|injection| Some(&injection.issued.as_ref()?.secret))
    }

    /// Returns the index of each service that the operation uses: first that of its scope, then
    /// the others whose secret it carries. Storage uses none.
    pub fn list_services(&self) -> impl Iterator<Item = usize> {
        let primary = self.scope.service_index();
        let injections = primary.map_or(&[][..], |_| &self.injections);
        let indexes = injections.iter().map(|it| it.service_index);
        let others = (indexes.clone().enumerate()).filter(move |&(position, index)| {
            Some(index) != primary && !indexes.clone().take(position).any(|it| it == index)
        });
        primary.into_iter().chain(others.map(|(_, index)| index))
    }

    /// Returns the values that the policy sets.
    pub fn overrides(&self) -> &Overrides {
        &self.overrides
    }
}
