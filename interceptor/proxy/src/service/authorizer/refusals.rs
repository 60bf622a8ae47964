//! Explains the refusal of a host that the policy lacks, and selects the format of a refusal.

use http::request::Parts;

use super::Authorizer;
use crate::base::host::Host;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::AwsEndpoint;
use crate::service::aws::{self, Aws};
use crate::service::context::ErrorResponse;
use crate::service::http_service::HttpService;
use crate::service::remedy;

impl Authorizer {
    /// Returns `refusal` of a request for `path` at `origin` in its service's error format, if any.
    pub(crate) fn render_refusal(
        &self,
        origin: &Origin,
        refusal: &Refusal,
        message: &str,
        path: &str,
    ) -> Option<ErrorResponse> {
        match self.find_service_at(origin) {
            Some(HttpService::Aws(_)) | None => {
                let (_, endpoint) = self.find_aws_endpoint(origin)?;
                Some(aws::render_refusal(
                    endpoint.apis[0],
                    refusal,
                    message,
                    path,
                ))
            }
            Some(service) => service.render_refusal(refusal, message, path),
        }
    }

    /// Returns the first AWS service, if there is one and `origin` is any endpoint of AWS.
    fn find_aws_endpoint<'o>(&self, origin: &'o Origin) -> Option<(&Aws, AwsEndpoint<'o>)> {
        let aws = self.services.iter().find_map(HttpService::as_aws)?;
        Some((aws, AwsEndpoint::identify(&origin.endpoint.host)?))
    }

    /// Returns the refusal for the lookup of `host`, which the policy doesn't list.
    pub(crate) fn refuse_lookup(&self, host: &Host) -> Refusal {
        let origin = Origin::tls(host.clone(), 443);
        // Only its request shows whether a storage host is for AWS or for Snowflake.
        let aws = (self.find_aws_endpoint(&origin)).filter(|_| !remedy::is_cloud_storage(host));
        aws.and_then(|(aws, endpoint)| aws.check_host(&endpoint).err())
            .unwrap_or_else(|| remedy::refuse_origin(&origin))
    }

    pub(super) fn refuse_unlisted(&self, origin: &Origin, head: &Parts) -> Refusal {
        let host = &origin.endpoint.host;
        if !origin.is_tls && (self.find_service_at(&Origin::tls(host.clone(), 443))).is_some() {
            let misuse = self.placeholders().check_head(head, &[]).err();
            return misuse.unwrap_or_else(|| {
                Reason::HostNotAllowed
                    .with_message(format!("{host} may be reached over HTTPS only"))
            });
        }
        let may_be_service_storage = remedy::is_cloud_storage(host)
            && (self.services.iter()).any(|it| matches!(it, HttpService::Snowflake(_)));
        if let Some((aws, endpoint)) = self.find_aws_endpoint(origin)
            && (!may_be_service_storage || self.placeholders().check_head(head, &[]).is_err())
            && let Err(refusal) = aws.check_host(&endpoint)
        {
            return refusal;
        }
        let address = remedy::format_address(&origin.endpoint, !origin.has_default_port());
        let mut refusal = remedy::refuse_origin(origin);
        refusal.remedy = remedy::suggest_host_entry(&address, head)
            .filter(|_| !may_be_service_storage && self.placeholders().check_path(head).is_ok())
            .filter(|_| (self.redact_path(origin, &head.method, head.uri.path())).is_none())
            .map(Into::into);
        refusal
    }
}
