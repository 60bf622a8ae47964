//! A policy bound to one sandbox. It decides which destination serves a request.

mod hosts;
mod reauthorization;
mod refusals;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use http::Method;
use http::request::Parts;

use super::api_host::ApiHost;
use super::aws::AwsResponseHandler;
use super::context::{SharedPolicy, StorageAccess};
use super::http_service::{AuthorizedRequest, HttpService, ReplicaUpdate, ServiceBinding};
use super::path_redaction::PathRedactor;
use super::response::{HandlerKind, ResponseHandler};
use super::{allowed_hosts, remedy, seal};
use crate::authz::{
    BodyInspector, HandleKey, Injection, Permit, PlaceholderScanner, PushInspector, Scope,
    SecretRef, head, override_header,
};
use crate::base::cipher::Key;
use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{Limits, Placeholder, Policy};

/// Authorizes the operations of one sandbox under one version of its policy. No I/O.
pub struct Authorizer {
    pub(super) policy: Arc<SharedPolicy>,
    /// In the order of the policy's services.
    services: Box<[HttpService]>,
    path_redactor: PathRedactor,
}

/// The result of authorizing a request's head.
#[expect(
    clippy::large_enum_variant,
    reason = "it is matched at once, and a box costs an allocation"
)]
pub enum Authorization<'a> {
    /// The request may be sent, with its body scanned as it streams.
    Complete(Box<AuthorizedRequest>),
    /// Nothing may be sent until the whole body has been inspected.
    Pending(PendingRequest<'a>),
}

/// Withholds a request's permit until its body has passed [`Self::inspector`].
pub struct PendingRequest<'a> {
    pub inspector: BodyInspector<'a>,
    authorizer: &'a Authorizer,
    pub(super) request: Box<AuthorizedRequest>,
}

impl PendingRequest<'_> {
    /// Completes the authorization, after the whole body that follows `head` has been inspected.
    pub fn finish(self, head: &Parts) -> Result<Box<AuthorizedRequest>, Refusal> {
        let authorizer = self.authorizer;
        self.end_body()?.authorize(authorizer, head)
    }

    /// The first half of [`Self::finish`]. Its result borrows nothing, so it can change threads.
    pub(crate) fn end_body(mut self) -> Result<InspectedRequest, Refusal> {
        Ok(InspectedRequest {
            payload_hash: self.inspector.take_payload_hash(),
            document: self.inspector.finish()?,
            request: self.request,
        })
    }
}

/// Withholds a request's permit until its service has parsed its body, if it must.
pub(crate) struct InspectedRequest {
    document: Option<Vec<u8>>,
    payload_hash: Option<String>,
    request: Box<AuthorizedRequest>,
}

impl InspectedRequest {
    /// The second half of [`PendingRequest::finish`]. `authorizer` must be the one that began it.
    pub fn authorize(
        mut self,
        authorizer: &Authorizer,
        head: &Parts,
    ) -> Result<Box<AuthorizedRequest>, Refusal> {
        if let Some((signing, hash)) = self
            .request
            .permit
            .aws_signing
            .as_mut()
            .zip(self.payload_hash)
        {
            signing.verify(head, hash)?;
        }
        if let Some(document) = self.document
            && let Some(service) = authorizer.get_service(self.request.permit.scope)
        {
            service.authorize_body(&authorizer.services, head, &document, &mut self.request)?;
        }
        Ok(self.request)
    }
}

impl Authorizer {
    /// Returns the authorizer for `policy`. `placeholders` and `bindings` are by service name.
    pub fn new(
        policy: Policy,
        placeholders: BTreeMap<Arc<str>, Placeholder>,
        handle_key: Arc<HandleKey>,
        mut bindings: BTreeMap<Arc<str>, ServiceBinding>,
    ) -> anyhow::Result<Self> {
        let path_redactor = PathRedactor::new(&policy.services);
        let shared = Arc::new(SharedPolicy {
            placeholders: PlaceholderScanner::new(placeholders, handle_key),
            allow: policy.allow,
            limits: policy.limits,
        });
        let services = (policy.services.into_iter().enumerate()).map(|(index, service)| {
            let binding = bindings.remove(&service.name);
            HttpService::new(index, service, binding, &shared)
        });
        let services = services.collect::<Option<_>>();
        Ok(Self {
            services: services.context("a service has no placeholder")?,
            policy: shared,
            path_redactor,
        })
    }

    /// Returns the authorizer for `policy` alone, with new placeholders and no stored state.
    pub fn offline(policy: Policy) -> anyhow::Result<Self> {
        let mut placeholders = BTreeMap::new();
        policy.add_missing_placeholders(&mut placeholders);
        Self::new(
            policy,
            placeholders,
            HandleKey::new(&Key::random()),
            BTreeMap::new(),
        )
    }

    /// Authorizes the request `head` on a connection to `origin`.
    pub fn authorize(&self, origin: &Origin, head: &Parts) -> Result<Authorization<'_>, Refusal> {
        head::check_host(origin, head)?;
        let request = self.authorize_head(origin, head).map_err(|refusal| {
            let services = self.services.iter().filter_map(HttpService::as_api);
            seal::explain_misuse(refusal, services, origin, head)
        });
        let request = Box::new(request?);
        override_header::check_headers(head, || {
            self.is_governed_by_routes(origin, request.permit.scope)
                && override_header::is_method_independent(&request.permit, &head.method)
        })?;
        let advice = self.get_misuse_advice(request.permit.scope);
        let inspector =
            BodyInspector::for_request(&request.permit, head, self.placeholders(), advice)?;
        Ok(match inspector {
            None => Authorization::Complete(request),
            Some(inspector) => Authorization::Pending(PendingRequest {
                inspector,
                authorizer: self,
                request,
            }),
        })
    }

    /// Returns whether `scope` at `origin` has no built-in rules besides the policy's routes.
    fn is_governed_by_routes(&self, origin: &Origin, scope: Scope) -> bool {
        match self.get_service(scope) {
            Some(service) => service.as_api().is_some(),
            None => {
                let entry = allowed_hosts::find_entry(&self.policy.allow, origin);
                scope == Scope::Public && entry.is_some_and(|it| !it.routes.depends_on_method())
            }
        }
    }

    /// Returns the inspector that the body must pass first, if `authorization` is that of a git
    /// push to a host with `git_push`.
    pub fn create_push_inspector(
        &self,
        authorization: &Authorization<'_>,
        head: &Parts,
    ) -> Result<Option<Box<PushInspector>>, Refusal> {
        let (Authorization::Complete(request)
        | Authorization::Pending(PendingRequest { request, .. })) = authorization;
        let rules = &request.permit.push_rules;
        if rules.is_empty() {
            return Ok(None);
        }
        let inspector = PushInspector::new(rules.clone(), head, self.limits().parsed_body_bytes)?;
        Ok(Some(Box::new(inspector)))
    }

    /// Authorizes a TCP tunnel to `endpoint`.
    pub(crate) fn authorize_tunnel(&self, endpoint: &Endpoint) -> Result<Permit, Refusal> {
        match self.has_tunnel(endpoint) {
            true => Ok(Permit::new(endpoint.clone(), Scope::Public)),
            false => Err(remedy::refuse_tunnel(endpoint)),
        }
    }

    /// Returns the path of a request to `origin` as it may be logged, if `raw_path` could have a
    /// credential.
    pub fn redact_path(&self, origin: &Origin, method: &Method, raw_path: &str) -> Option<String> {
        let redacted = (self.path_redactor).redact(method, &origin.endpoint.host, raw_path)?;
        // No field is checked there, so the sandbox could hide a forwarded path from the log.
        let is_public = self.find_service_at(origin).is_none()
            && allowed_hosts::find_entry(&self.policy.allow, origin).is_some();
        (!is_public).then_some(redacted)
    }

    /// Selects the destination: a service's own host, then its storage, then `[allow] hosts`.
    fn authorize_head(&self, origin: &Origin, head: &Parts) -> Result<AuthorizedRequest, Refusal> {
        if let Some(service) = self.find_service_at(origin) {
            head::check_structure(head, self.limits())?;
            return service.authorize(&self.services, origin, head);
        }
        if let Some(result) = self.authorize_handle_host(origin, head) {
            return result;
        }
        let storage_access = (self.services.iter().filter(|_| origin.is_tls))
            .filter_map(|service| service.authorize_storage(&origin.endpoint, head))
            .min_by_key(|access| matches!(access, StorageAccess::Unlisted(_)));
        let allowed_host = allowed_hosts::find_entry(&self.policy.allow, origin);
        let permit = match (storage_access, allowed_host) {
            (Some(StorageAccess::Listed(permit)), _) => *permit,
            (_, Some(entry)) => allowed_hosts::authorize(entry, origin, head),
            (Some(StorageAccess::Unlisted(refusal)), None) => Err(refusal),
            (None, None) => return Err(self.refuse_unlisted(origin, head)),
        };
        // These take precedence, because the refusal of a route quotes the path.
        head::check_structure(head, self.limits())?;
        for service in self.services.iter().filter(|_| origin.is_tls) {
            if let Some(signed) = service.find_storage_signature(&origin.endpoint, head)? {
                let mut permit = permit?;
                permit.scope = Scope::Storage(service.context().index);
                signed.add_to_permit(head, &mut permit)?;
                return Ok(permit.into());
            }
        }
        let Some((service_index, injection)) = self.find_storage_injection(origin, head)? else {
            self.placeholders().check_head(head, &[])?;
            return permit.map(Into::into);
        };
        (self.placeholders()).check_head(head, std::slice::from_ref(&injection))?;
        let mut permit = permit?;
        permit.scope = Scope::Storage(service_index);
        permit.injections.push(injection);
        Ok(permit.into())
    }

    /// Authorizes `head` if it has a handle, and `origin` is in the `hosts` of a `seal` entry.
    fn authorize_handle_host(
        &self,
        origin: &Origin,
        head: &Parts,
    ) -> Option<Result<AuthorizedRequest, Refusal>> {
        let services = self.services.iter().filter_map(HttpService::as_api);
        let mut hosts = (services.filter_map(|api| ApiHost::for_handles(origin, api))).peekable();
        hosts.peek()?;
        self.placeholders().check_head(head, &[]).err()?;
        let results = hosts.map(|host| {
            head::check_structure(head, self.limits())?;
            host.authorize(head).map(Into::into)
        });
        // Each other service refuses the handle as misplaced.
        results.min_by_key(|it| {
            matches!(
                it,
                Err(Refusal {
                    reason: Reason::PlaceholderMisuse,
                    ..
                })
            )
        })
    }

    /// Returns the injection for a storage handle in `head`, and the index of its service.
    fn find_storage_injection(
        &self,
        origin: &Origin,
        head: &Parts,
    ) -> Result<Option<(usize, Injection)>, Refusal> {
        for service in self.services.iter().filter(|_| origin.is_tls) {
            if let Some(injection) = service.find_storage_injection(&origin.endpoint, head)? {
                return Ok(Some((service.context().index, injection)));
            }
        }
        Ok(None)
    }

    /// Returns the handler for the response to `request`, if its service must read that.
    pub fn create_response_handler(&self, request: &AuthorizedRequest) -> Option<ResponseHandler> {
        let service = self.get_service(request.permit.scope);
        if request.permit.aws_signing.is_some() {
            let aws = service.and_then(HttpService::as_aws);
            let sealing =
                aws.and_then(|it| it.plan_sealing(&request.permit, request.issues_aws_keys()));
            let handler = Box::new(AwsResponseHandler::new(sealing));
            return Some(ResponseHandler(HandlerKind::Aws(handler)));
        }
        service?.create_response_handler(request)
    }

    /// Returns the policy's limits.
    pub fn limits(&self) -> &Limits {
        &self.policy.limits
    }

    /// Returns the scanner for the sandbox's placeholders.
    pub fn placeholders(&self) -> &PlaceholderScanner {
        &self.policy.placeholders
    }

    /// Returns the services in the policy's order.
    pub(crate) fn services(&self) -> &[HttpService] {
        &self.services
    }

    /// Returns the service of `scope`, if that is one of its own hosts.
    pub(crate) fn get_service(&self, scope: Scope) -> Option<&HttpService> {
        self.services.get(scope.service_index()?)
    }

    /// Returns the service called `name`.
    pub(crate) fn find_service(&self, name: &str) -> Option<&HttpService> {
        (self.services.iter()).find(|service| *service.context().name == *name)
    }

    /// Returns the service that has `origin` as one of its own hosts.
    pub(crate) fn find_service_at(&self, origin: &Origin) -> Option<&HttpService> {
        (self.services.iter()).find(|service| origin.is_tls && service.serves(&origin.endpoint))
    }

    /// Returns the index of each service that has `endpoint` as one of its own hosts.
    pub(crate) fn list_services_at(&self, endpoint: &Endpoint) -> impl Iterator<Item = usize> {
        let services = self.services.iter().filter(|it| it.serves(endpoint));
        services.map(|service| service.context().index)
    }

    /// Returns the text that ends the refusal of a body with a placeholder, sent under `scope`.
    pub(crate) fn get_misuse_advice(&self, scope: Scope) -> &str {
        let service = self.get_service(scope);
        service.map_or(allowed_hosts::MISUSE_ADVICE, |it| {
            &it.context().misuse_advice
        })
    }

    /// Applies the supervisor's `update` to the state of the service `name`.
    pub fn apply_update(&self, name: &str, update: ReplicaUpdate) {
        if let Some(service) = self.find_service(name) {
            service.apply_update(update);
        }
    }

    /// Returns the reference that a secret of the service `name` must have to be injected.
    pub fn get_secret_ref(&self, name: &str) -> Option<SecretRef> {
        Some(self.find_service(name)?.context().secret)
    }
}
