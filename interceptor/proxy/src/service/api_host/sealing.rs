//! Adds handles to the authorization of a request, and plans the sealing of its response.

use http::request::Parts;
use smallvec::smallvec;

use super::ApiHost;
use crate::authz::{BodyHandling, Permit, method_override};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::AuthField;
use crate::service::http_api::HttpApi;
use crate::service::seal::{self, SealPlan, SealedRequest};

type HandleFields<'a> = Vec<(&'a HttpApi, AuthField)>;

impl<'a> ApiHost<'a> {
    /// Returns the host `origin`, if it isn't one of the `hosts` of `api` but accepts its handles.
    pub fn for_handles(origin: &'a Origin, api: &'a HttpApi) -> Option<Self> {
        let is_handle_host = origin.is_tls
            && (api.settings.sealing.list_hosts()).any(|it| *it == origin.endpoint)
            && !api.settings.hosts.contains(&origin.endpoint);
        is_handle_host.then(|| Self {
            origin,
            services: smallvec![api],
            handle_fields: &[],
            is_handle_host,
        })
    }

    /// Returns the permit for `head`, and the plan for its response unless the body is parsed first.
    pub fn authorize(&self, head: &Parts) -> Result<(Permit, Option<Box<SealPlan>>), Refusal> {
        let mut permit = match self.authorize_fields(head) {
            // Only now, so that other requests aren't searched for these fields.
            Err(refusal) if refusal.reason == Reason::PlaceholderMisuse => {
                let fields = self
                    .collect_fields(|api| seal::list_head_handle_fields(api, self.origin, head));
                self.with_handle_fields(&fields).authorize_fields(head)?
            }
            result => result?,
        };
        if (self.services.iter()).any(|api| api.settings.sealing.depends_on_method()) {
            permit.depends_on_method = true;
            method_override::check_query(&head.uri)?;
        }
        let requests = self.list_sealed_requests(head);
        let must_read_body = requests.filter_map(|it| it.must_read_body(&permit)).max();
        if must_read_body == Some(true) {
            permit.body = BodyHandling::Parse(self.services[0].context.get_parse_limit());
        }
        let plan = match (must_read_body, permit.body) {
            (None, _) | (_, BodyHandling::Parse(_)) => None,
            _ => SealPlan::for_requests(self.list_sealed_requests(head), &permit, None),
        };
        Ok((permit, plan))
    }

    /// Checks the decoded `document`, and adds its authentication fields to `permit`. Returns the
    /// plan for the response.
    pub fn authorize_body(
        &self,
        head: &Parts,
        document: &[u8],
        permit: &mut Permit,
    ) -> Result<Option<Box<SealPlan>>, Refusal> {
        let fields = self.collect_fields(|api| seal::list_body_handle_fields(api, head, document));
        (self.with_handle_fields(&fields)).authorize_body_fields(head, document, permit)?;
        let requests = self.list_sealed_requests(head);
        Ok(SealPlan::for_requests(requests, permit, Some(document)))
    }

    fn collect_fields(&self, list_fields: impl Fn(&HttpApi) -> Vec<AuthField>) -> HandleFields<'a> {
        let services = self.services.iter();
        (services.flat_map(|&api| list_fields(api).into_iter().map(move |it| (api, it)))).collect()
    }

    fn with_handle_fields<'f>(&'f self, handle_fields: &'f HandleFields<'f>) -> ApiHost<'f> {
        ApiHost {
            origin: self.origin,
            services: self.services.iter().copied().collect(),
            handle_fields,
            is_handle_host: self.is_handle_host,
        }
    }

    fn list_sealed_requests<'r>(
        &'r self,
        head: &'r Parts,
    ) -> impl Iterator<Item = SealedRequest<'r>> {
        let origin = self.origin;
        (self.services.iter()).map(move |api| SealedRequest { api, origin, head })
    }
}
