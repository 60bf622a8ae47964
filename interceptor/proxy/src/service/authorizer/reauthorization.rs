//! Decides whether a request in flight may continue after its policy has changed.

use http::request::Parts;
use http::{Method, Uri};

use super::Authorizer;
use crate::authz::{Scope, head};
use crate::base::origin::Origin;
use crate::service::api_host::ApiHost;
use crate::service::http_service::{Grant, HttpService, get_api_host};

impl Authorizer {
    /// Authorizes a request in flight again, which `earlier` has given `grant`. Returns its scope
    /// under this policy, or `None` if it must end.
    pub(crate) fn reauthorize(
        &self,
        (earlier, grant): (&Self, &Grant),
        origin: &Origin,
        method: &Method,
        url: &Uri,
    ) -> Option<Scope> {
        let head = head::create_without_headers(method, url);
        if let Some(HttpService::Aws(aws)) = earlier.get_service(grant.scope) {
            // `head` lacks the signature that selected the service.
            let aws = self.find_service(&aws.context.name)?.as_aws()?;
            aws.check_destination(&origin.endpoint, &head).ok()?;
            return Some(Scope::Service(aws.context.index));
        }
        if let Some(HttpService::Api(api)) = earlier.get_service(grant.scope)
            && self.find_service_at(origin).is_none()
        {
            // The request has a handle, which `head` lacks.
            let api = self.find_service(&api.context.name)?.as_api()?;
            (ApiHost::for_handles(origin, api)?.check_permission(api, &head)).ok()?;
            let is_scanned = grant.scans_body || api.settings.inert_placeholders;
            return is_scanned.then_some(Scope::Service(api.context.index));
        }
        let permit = self.authorize_head(origin, &head).ok()?.permit;
        // The commands of a push have been sent, so they can't be checked against another rule.
        if !(permit.push_rules.iter()).all(|rule| grant.push_rules.contains(rule)) {
            return None;
        }
        if let Some(HttpService::Api(_)) = self.get_service(permit.scope) {
            return self.reauthorize_api_request((earlier, grant), origin, &head);
        }
        let services = (
            self.get_service(permit.scope),
            earlier.get_service(grant.scope),
        );
        let is_same_service = match services {
            (Some(current), Some(earlier)) => current.continues(earlier),
            (current, earlier) => current.is_none() && earlier.is_none(),
        };
        // A scan can't begin in the middle of a body.
        (is_same_service && (grant.scans_body || !permit.scans_body)).then_some(permit.scope)
    }

    /// Like [`Self::reauthorize`], for a `head` that no HTTP API of `origin` denies. `head` lacks
    /// the fields that selected its services, so `grant` names them.
    fn reauthorize_api_request(
        &self,
        (earlier, grant): (&Self, &Grant),
        origin: &Origin,
        head: &Parts,
    ) -> Option<Scope> {
        let host = get_api_host(&self.services, origin);
        let (mut scope, mut scans_body) = (None, false);
        for index in grant.list_credentials() {
            let name = &earlier.services[index].as_api()?.context.name;
            let api = (host.list_permitting_services(head)).find(|it| it.context.name == *name)?;
            scope.get_or_insert(Scope::Service(api.context.index));
            scans_body |= !api.settings.inert_placeholders;
        }
        scope.filter(|_| grant.scans_body || !scans_body)
    }
}
