//! Authorizes a request to a host of one or several HTTP API services.
//!
//! - The authentication fields of every service are checked, whichever service the request uses.
//! - The denials of every service apply, and so does its `git_push`.
//! - Each secret needs the permission of its own service. A request with no secret needs the
//!   permission of any one service.

mod body_fields;
mod findings;
mod git_routes;
mod head_fields;
mod sealing;

use http::request::Parts;
use smallvec::SmallVec;

use self::findings::Findings;
use super::http_api::HttpApi;
use super::{allowed_hosts, remedy, routes};
use crate::authz::{BodyHandling, Permit, Scope};
use crate::base::origin::Origin;
use crate::base::refusal::Refusal;
use crate::policy::{AllowedHost, AuthField, PathField};

/// The services that list one origin, in the policy's order.
pub(super) struct ApiHost<'a> {
    origin: &'a Origin,
    /// Never empty.
    services: SmallVec<[&'a HttpApi; 4]>,
    /// The fields that accept only a handle, which one request has one in.
    handle_fields: &'a [(&'a HttpApi, AuthField)],
    /// Whether only a `seal` entry of the one service lists the origin.
    is_handle_host: bool,
}

impl<'a> ApiHost<'a> {
    /// Returns the host of those of `services` that list `origin`. There must be one.
    pub fn new(origin: &'a Origin, services: impl Iterator<Item = &'a HttpApi>) -> Self {
        let services = services.filter(|api| api.settings.hosts.contains(&origin.endpoint));
        Self {
            origin,
            services: services.collect(),
            handle_fields: &[],
            is_handle_host: false,
        }
    }

    /// Returns the permit for `head`.
    fn authorize_fields(&self, head: &Parts) -> Result<Permit, Refusal> {
        let context = &self.services[0].context;
        let mut findings = Findings::new(self.origin, head, self.is_handle_host);
        self.find_head_fields(head, &mut findings);
        findings.check_handles()?;
        (context.policy.placeholders).check_head(head, &findings.injections)?;

        let mut permit = Permit::new(self.origin.endpoint.clone(), Scope::Service(context.index));
        permit.injections = findings.into_injections()?;
        permit.allows_http2_and_websocket = true;
        permit.is_host_shared = self.services.len() > 1;
        permit.depends_on_method =
            (self.find_allow_entry()).is_some_and(|it| it.routes.depends_on_method());
        for api in &self.services {
            permit.depends_on_method |= api.settings.routes.depends_on_method();
            if permit.is_host_shared {
                let denials = api.settings.routes.to_denials();
                routes::check_route(&denials, self.origin, head, || None)?;
            }
        }
        self.assign_services(head, &mut permit)?;
        self.apply_git_rules(head, &mut permit)?;
        if self.list_body_fields(head).next().is_some() {
            permit.body = BodyHandling::Parse(context.get_parse_limit());
        }
        Ok(permit)
    }

    /// Checks the decoded `document`, and adds its authentication fields to `permit`.
    fn authorize_body_fields(
        &self,
        head: &Parts,
        document: &[u8],
        permit: &mut Permit,
    ) -> Result<(), Refusal> {
        if document.is_empty() {
            return Ok(());
        }
        let mut findings = Findings::new(self.origin, head, self.is_handle_host);
        let body = self.find_body_fields(head, document, &mut findings)?;
        findings.check_handles()?;
        let injection_count = findings.injections.len();
        permit.injections.append(&mut findings.injections);
        if injection_count > 0 {
            self.assign_services(head, permit)?;
        }
        if permit.scans_body {
            let injections = &permit.injections[permit.injections.len() - injection_count..];
            let primary = self.services.iter().find(|api| api.is_in_scope(permit));
            body.check_placeholders(&primary.unwrap_or(&self.services[0]).context, injections)?;
        }
        findings.into_injections().map(drop)
    }

    /// Sets the scope of `permit`. Fails unless each service whose secret it has allows `head`.
    fn assign_services(&self, head: &Parts, permit: &mut Permit) -> Result<(), Refusal> {
        let Some(first) = permit.injections.first() else {
            let api = self.find_permitting_service(head)?;
            permit.scope = Scope::Service(api.context.index);
            permit.scans_body = !api.settings.inert_placeholders;
            return Ok(());
        };
        permit.scope = Scope::Service(first.service_index);
        permit.scans_body = false;
        for api in &self.services {
            if (permit.injections.iter()).any(|it| it.service_index == api.context.index) {
                self.check_permission(api, head)?;
                permit.scans_body |= !api.settings.inert_placeholders;
            }
        }
        Ok(())
    }

    /// Returns the first service that allows `head`, or else the first service's refusal.
    fn find_permitting_service(&self, head: &Parts) -> Result<&'a HttpApi, Refusal> {
        let first = self.services[0];
        let Err(refusal) = self.check_permission(first, head) else {
            return Ok(first);
        };
        let mut others = self.services[1..].iter().copied();
        (others.find(|api| self.check_permission(api, head).is_ok())).ok_or(refusal)
    }

    /// Refuses `head` unless the routes of `api` allow it.
    pub fn check_permission(&self, api: &HttpApi, head: &Parts) -> Result<(), Refusal> {
        if let Some(entry) = self.find_allow_entry() {
            routes::check_route(&api.settings.routes.to_denials(), self.origin, head, || {
                None
            })?;
            return allowed_hosts::authorize(entry, self.origin, head).map(drop);
        }
        let host = &self.origin.endpoint.host;
        routes::check_route(&api.settings.routes, self.origin, head, || {
            // The line would exempt this write from `git_push`.
            if api.settings.git_push.is_some() && self.could_move_ref(head) {
                return None;
            }
            let route_host = (api.settings.hosts.len() > 1 && !self.is_handle_host).then_some(host);
            let mut route = remedy::suggest_route(route_host, head)?;
            // The next sandbox has another placeholder, and any other value is refused.
            for (_, field) in self.list_fields() {
                if let AuthField::Path(template) = field
                    && let path = head.uri.path()
                    && let PathField::At(range) = template.locate_field(&head.method, host, path)
                {
                    route = route.replace(&path[range], "*");
                }
            }
            let name = &api.context.name;
            Some(format!("[service.{name}] routes.allow = [{route}]"))
        })
    }

    /// Returns the `[allow] hosts` entry whose routes apply, on a host that accepts only handles.
    fn find_allow_entry(&self) -> Option<&'a AllowedHost> {
        let api = self.is_handle_host.then(|| self.services[0])?;
        allowed_hosts::find_entry(&api.context.policy.allow, self.origin)
    }

    /// Returns the services that allow `head`.
    pub fn list_permitting_services(&self, head: &Parts) -> impl Iterator<Item = &'a HttpApi> {
        let services = self.services.iter().copied();
        services.filter(|api| self.check_permission(api, head).is_ok())
    }

    /// Returns each authentication field of the host, with its service.
    fn list_fields(&self) -> impl Iterator<Item = (&'a HttpApi, &'a AuthField)> + Clone {
        let services = self.services.iter().copied();
        let listed =
            services.flat_map(|api| api.settings.inject.iter().map(move |field| (api, field)));
        listed.chain(self.handle_fields.iter().map(|(api, field)| (*api, field)))
    }
}
