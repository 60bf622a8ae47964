//! The interface between the request pipeline and the kinds of services. The set of kinds is
//! closed, so each type here is an enum.

use std::sync::Arc;

use http::HeaderMap;
use http::request::Parts;
use serde::{Deserialize, Serialize};

use super::api_host::ApiHost;
use super::aws::{self, Aws, SignedRequest};
use super::context::{ErrorResponse, RuleDescription, ServiceContext, SharedPolicy, StorageAccess};
use super::http_api::{self, HttpApi};
use super::postgres::Postgres;
use super::response::{HandlerKind, ResponseHandler};
use super::seal::{SealHandler, SealPlan};
use super::snowflake::{self, Snowflake};
use crate::authz::{HandleIssuer, Injection, Permit, PushRule, Scope, SecretRef};
use crate::base::host::{Endpoint, Host};
use crate::base::origin::Origin;
use crate::base::refusal::Refusal;
use crate::policy::{PostgresTarget, Service, ServiceKind};

/// What the supervisor has determined about a service, beyond its policy.
#[derive(Serialize, Deserialize)]
pub enum ServiceBinding {
    Api { handle_epoch: u64 },
    Snowflake(snowflake::Binding, snowflake::ReplicaUpdate),
    Postgres(PostgresTarget),
}

/// A change to the proxy's copy of a service's stored state.
#[derive(Serialize, Deserialize)]
pub enum ReplicaUpdate {
    Snowflake(snowflake::ReplicaUpdate),
}

/// A request that has passed every check that precedes sending.
pub struct AuthorizedRequest {
    pub(crate) permit: Permit,
    /// `None` for a request whose body and response need no service-specific handling.
    kind: Option<RequestKind>,
}

enum RequestKind {
    /// A request to AWS whose response has temporary keys.
    IssuesAwsKeys,
    Sealed(Box<SealPlan>),
    Snowflake(snowflake::RequestKind),
}

/// The part of a permit that is compared after a policy update.
pub(crate) struct Grant {
    pub scope: Scope,
    /// The indexes of the other services whose secret the operation carries.
    pub other_services: Vec<usize>,
    pub(super) scans_body: bool,
    pub(super) push_rules: Vec<PushRule>,
}

/// One service of one sandbox.
pub(crate) enum HttpService {
    Api(Box<HttpApi>),
    Aws(Box<Aws>),
    Snowflake(Arc<Snowflake>),
    /// It serves no HTTP host. `Authorizer::authorize_session` is its entry point.
    Postgres(Box<Postgres>),
}

impl AuthorizedRequest {
    /// Returns the permit.
    pub fn permit(&self) -> &Permit {
        &self.permit
    }

    /// Returns whether the response has temporary AWS keys.
    pub(super) fn issues_aws_keys(&self) -> bool {
        matches!(self.kind, Some(RequestKind::IssuesAwsKeys))
    }

    /// Records that the sandbox sent `trailers` after the body.
    pub(crate) fn add_trailers(&mut self, trailers: &HeaderMap) {
        if let Some(RequestKind::Sealed(plan)) = &mut self.kind {
            plan.add_trailers(trailers);
        }
    }

    /// Returns the memory that copies of the request use until its response has ended.
    pub(crate) fn retained_bytes(&self) -> usize {
        match &self.kind {
            Some(RequestKind::Sealed(plan)) => plan.retained_bytes(),
            _ => 0,
        }
    }
}

impl From<(Permit, Option<Box<SealPlan>>)> for AuthorizedRequest {
    fn from((permit, plan): (Permit, Option<Box<SealPlan>>)) -> Self {
        let kind = plan.map(RequestKind::Sealed);
        Self { permit, kind }
    }
}

impl From<Permit> for AuthorizedRequest {
    fn from(permit: Permit) -> Self {
        Self { permit, kind: None }
    }
}

impl From<&Permit> for Grant {
    fn from(permit: &Permit) -> Self {
        Self {
            scope: permit.scope,
            other_services: permit.list_services().skip(1).collect(),
            scans_body: permit.scans_body,
            push_rules: permit.push_rules.clone(),
        }
    }
}

impl Grant {
    /// Returns the index of each service whose revocation ends the operation.
    pub fn list_credentials(&self) -> impl Iterator<Item = usize> {
        let others = self.other_services.iter().copied();
        self.scope.credential_index().into_iter().chain(others)
    }
}

/// Returns the host of the HTTP APIs among `services` that list `origin`. There must be one.
pub(super) fn get_api_host<'a>(services: &'a [HttpService], origin: &'a Origin) -> ApiHost<'a> {
    ApiHost::new(origin, services.iter().filter_map(HttpService::as_api))
}

impl HttpService {
    /// Returns the service at `index` in the policy, or `None` if it has no placeholder.
    pub(super) fn new(
        index: usize,
        service: Service,
        binding: Option<ServiceBinding>,
        policy: &Arc<SharedPolicy>,
    ) -> Option<Self> {
        let placeholder = policy.placeholders.placeholders().get(&service.name)?;
        let handle_epoch = match &binding {
            Some(ServiceBinding::Api { handle_epoch }) => *handle_epoch,
            Some(ServiceBinding::Snowflake(binding, _)) => binding.epoch(),
            Some(ServiceBinding::Postgres(_)) | None => 0,
        };
        let handle_key = policy.placeholders.handle_key();
        let create_context = |misuse_advice: &str| ServiceContext {
            index,
            name: service.name.clone(),
            secret: SecretRef::allocate(),
            placeholder: placeholder.clone(),
            handles: HandleIssuer::new(handle_key.clone(), service.name.clone(), handle_epoch),
            misuse_advice: misuse_advice.into(),
            policy: policy.clone(),
        };
        Some(match service.kind {
            ServiceKind::Aws(settings) => {
                let context = create_context(aws::MISUSE_ADVICE);
                Self::Aws(Box::new(Aws { context, settings }))
            }
            ServiceKind::Http(settings) => Self::Api(Box::new(HttpApi {
                context: create_context(&http_api::format_misuse_advice(&service.name)),
                settings,
                token_prefix: service.placeholder_prefix,
            })),
            ServiceKind::Snowflake(settings) => {
                let context = create_context(snowflake::MISUSE_ADVICE);
                let binding = match binding {
                    Some(ServiceBinding::Snowflake(binding, state)) => Some((binding, state)),
                    _ => None,
                };
                Self::Snowflake(Arc::new(Snowflake::new(context, settings, binding)))
            }
            ServiceKind::Postgres(settings) => {
                let target = match binding {
                    Some(ServiceBinding::Postgres(target)) => Some(target),
                    _ => None,
                };
                Self::Postgres(Box::new(Postgres::new(
                    create_context(""),
                    settings,
                    target,
                )))
            }
        })
    }

    /// Returns the service's identity.
    pub fn context(&self) -> &ServiceContext {
        match self {
            Self::Api(api) => &api.context,
            Self::Aws(aws) => &aws.context,
            Self::Snowflake(snowflake) => &snowflake.context,
            Self::Postgres(postgres) => &postgres.context,
        }
    }

    /// Returns the service as an HTTP API, if it is one.
    pub(super) fn as_api(&self) -> Option<&HttpApi> {
        match self {
            Self::Api(api) => Some(api),
            _ => None,
        }
    }

    /// Returns the service as an AWS service, if it is one.
    pub(super) fn as_aws(&self) -> Option<&Aws> {
        match self {
            Self::Aws(aws) => Some(aws),
            _ => None,
        }
    }

    /// Returns whether `endpoint` is one of the service's own hosts.
    pub(super) fn serves(&self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Api(api) => api.settings.hosts.contains(endpoint),
            Self::Aws(aws) => aws.serves(endpoint),
            Self::Snowflake(snowflake) => snowflake.serves(endpoint),
            Self::Postgres(_) => false,
        }
    }

    /// Returns the hosts and ports that the service can use now, including its storage.
    pub(super) fn list_endpoints(&self) -> Vec<Endpoint> {
        match self {
            Self::Api(api) => api.list_endpoints().cloned().collect(),
            // Its hosts may be many, and clients always name them in SNI.
            Self::Aws(_) => Vec::new(),
            Self::Snowflake(snowflake) => snowflake.list_endpoints(),
            Self::Postgres(it) => Vec::from_iter(it.target.iter().map(|it| it.endpoint.clone())),
        }
    }

    /// Returns whether `is_match` accepts an HTTP host of [`Self::list_endpoints`]. It doesn't allocate.
    pub(super) fn has_endpoint(&self, is_match: impl Fn(&Host, u16) -> bool) -> bool {
        match self {
            Self::Api(api) => api.list_endpoints().any(|it| is_match(&it.host, it.port)),
            Self::Aws(_) => false,
            Self::Snowflake(snowflake) => snowflake.has_endpoint(is_match),
            Self::Postgres(_) => false,
        }
    }

    /// Authorizes `head`, which is for one of the service's own hosts. Others of the policy's
    /// `services` may share that host.
    pub(super) fn authorize(
        &self,
        services: &[Self],
        origin: &Origin,
        head: &Parts,
    ) -> Result<AuthorizedRequest, Refusal> {
        match self {
            Self::Api(_) => get_api_host(services, origin)
                .authorize(head)
                .map(Into::into),
            Self::Aws(_) => {
                let services = services.iter().filter_map(Self::as_aws);
                let (permit, issues_keys) = aws::authorize_request(services, origin, head)?;
                let kind = issues_keys.then_some(RequestKind::IssuesAwsKeys);
                Ok(AuthorizedRequest { permit, kind })
            }
            Self::Snowflake(snowflake) => {
                let (permit, kind) = snowflake.authorize(head)?;
                let kind = Some(RequestKind::Snowflake(kind));
                Ok(AuthorizedRequest { permit, kind })
            }
            Self::Postgres(_) => unreachable!("it serves no HTTP host"),
        }
    }

    /// Authorizes `head` for the service's storage at `endpoint`.
    /// Returns `None` if the service has no storage there.
    pub(super) fn authorize_storage(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Option<StorageAccess> {
        match self {
            Self::Api(_) | Self::Aws(_) | Self::Postgres(_) => None,
            Self::Snowflake(snowflake) => snowflake.authorize_storage(endpoint, head),
        }
    }

    /// Returns the injection for a handle in `head` that the service issued for its storage at
    /// `endpoint`.
    pub(super) fn find_storage_injection(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Result<Option<Injection>, Refusal> {
        match self {
            Self::Api(_) | Self::Aws(_) | Self::Postgres(_) => Ok(None),
            Self::Snowflake(snowflake) => snowflake.find_stage_injection(endpoint, head),
        }
    }

    /// Returns `head` if it is signed with a handle that the service issued for its storage at
    /// `endpoint`.
    pub(super) fn find_storage_signature(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Result<Option<SignedRequest>, Refusal> {
        match self {
            Self::Snowflake(snowflake) => snowflake.find_stage_signature(endpoint, head),
            _ => Ok(None),
        }
    }

    /// Checks the decoded `document` of a request whose permit has `BodyHandling::Parse`.
    pub(super) fn authorize_body(
        &self,
        services: &[Self],
        head: &Parts,
        document: &[u8],
        request: &mut AuthorizedRequest,
    ) -> Result<(), Refusal> {
        let permit = &mut request.permit;
        match (self, &request.kind) {
            (Self::Api(api), _) => {
                let origin = Origin::tls(permit.upstream.host.clone(), permit.upstream.port);
                let host = ApiHost::for_handles(&origin, api)
                    .filter(|_| !services.iter().any(|it| it.serves(&origin.endpoint)))
                    .unwrap_or_else(|| get_api_host(services, &origin));
                request.kind =
                    (host.authorize_body(head, document, permit)?).map(RequestKind::Sealed);
                Ok(())
            }
            (Self::Aws(aws), _) => {
                if aws.authorize_body(document, permit)? {
                    request.kind = Some(RequestKind::IssuesAwsKeys);
                }
                Ok(())
            }
            (Self::Snowflake(snowflake), Some(RequestKind::Snowflake(kind))) => {
                snowflake.authorize_body(kind, head, document, permit)
            }
            (Self::Snowflake(_), _) => unreachable!("`authorize` sets the kind"),
            (Self::Postgres(_), _) => unreachable!("it serves no HTTP host"),
        }
    }

    /// Returns whether requests that `earlier` authorized may continue under this service.
    pub(super) fn continues(&self, earlier: &Self) -> bool {
        self.context().name == earlier.context().name
            && match (self, earlier) {
                (Self::Api(_), Self::Api(_)) => true,
                (Self::Snowflake(current), Self::Snowflake(earlier)) => current.continues(earlier),
                _ => false,
            }
    }

    /// Returns the handler for the response to `request`, if the service must read it.
    pub fn create_response_handler(&self, request: &AuthorizedRequest) -> Option<ResponseHandler> {
        if let Some(RequestKind::Sealed(plan)) = &request.kind {
            let handler = Box::new(SealHandler::new(SealPlan::clone(plan)));
            return Some(ResponseHandler(HandlerKind::Seal(handler)));
        }
        let (Self::Snowflake(snowflake), Some(RequestKind::Snowflake(kind))) =
            (self, &request.kind)
        else {
            return None;
        };
        if let Some(handler) = snowflake::ResultHandler::for_request(snowflake, kind) {
            return Some(ResponseHandler(HandlerKind::SnowflakeResult(Box::new(
                handler,
            ))));
        }
        let handler = snowflake::SessionReplyHandler::for_request(snowflake, kind)?;
        Some(ResponseHandler(HandlerKind::SnowflakeSession(handler)))
    }

    /// Returns `refusal` of a request for `path` in the service's own error format, if it has one.
    pub fn render_refusal(
        &self,
        refusal: &Refusal,
        message: &str,
        path: &str,
    ) -> Option<ErrorResponse> {
        match self {
            Self::Api(api) => api.render_refusal(refusal.reason, message),
            // The format depends on the host: see `Authorizer::render_refusal`.
            Self::Aws(_) => None,
            Self::Snowflake(_) => Some(snowflake::render_refusal(refusal, message, path)),
            Self::Postgres(_) => None,
        }
    }

    /// Returns the upstream to connect to before its first request, if any.
    pub fn get_preconnect_target(&self) -> Option<Endpoint> {
        match self {
            Self::Api(_) | Self::Aws(_) | Self::Postgres(_) => None,
            Self::Snowflake(snowflake) => snowflake.get_upstream(),
        }
    }

    /// Applies the supervisor's `update` to the service's state.
    pub fn apply_update(&self, update: ReplicaUpdate) {
        if let (Self::Snowflake(snowflake), ReplicaUpdate::Snowflake(update)) = (self, update) {
            snowflake.apply_update(update);
        }
    }

    /// Describes the rule that permits `head`.
    pub(super) fn describe_rule(&self, origin: &Origin, head: &Parts) -> RuleDescription {
        match self {
            Self::Api(api) => api.describe_rule(origin, head),
            Self::Aws(aws) => aws.describe_rule(origin, head),
            Self::Snowflake(snowflake) => snowflake.describe_rule(head),
            Self::Postgres(_) => unreachable!("it serves no HTTP host"),
        }
    }
}
