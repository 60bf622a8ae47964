//! Authorizes requests to the endpoints of a policy's AWS services, regions and buckets.

use http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;

use super::response::KeySealing;
use super::signed_request::{SignedRequest, check_query, is_credential_parameter};
use super::{actions, s3};
use crate::authz::head::{AUTHORIZATION_LABEL, contains_ignore_case};
use crate::authz::sigv4::ClientSignature;
use crate::authz::{BodyHandling, HandleKind, Permit, Scope};
use crate::base::host::{Endpoint, HTTPS_PORT};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{AwsApi, AwsEndpoint, AwsSettings, is_bucket_name};
use crate::service::context::{RuleDescription, ServiceContext};

/// Ends the refusal of a body that has a placeholder.
pub(crate) const MISUSE_ADVICE: &str = ". AWS takes it only as the key of a signature";

/// One AWS identity of one sandbox.
pub(crate) struct Aws {
    pub context: ServiceContext,
    pub(in crate::service) settings: AwsSettings,
}

/// Authorizes `head` for the one of `services` whose keys have signed it. A request with no
/// signature needs the permission of any one. Also returns whether the response issues keys.
pub(crate) fn authorize_request<'s>(
    services: impl Iterator<Item = &'s Aws> + Clone,
    origin: &Origin,
    head: &Parts,
) -> Result<(Permit, bool), Refusal> {
    if let Some(signature) = ClientSignature::parse(head)? {
        for aws in services.clone() {
            let (context, key_id) = (&aws.context, signature.access_key_id.as_bytes());
            let issued = context
                .handles
                .resolve(key_id, HandleKind::AwsKeys, |_| true)?;
            if issued.is_some() || key_id == context.placeholder.as_str().as_bytes() {
                let request = SignedRequest::new(context, signature, issued, head)?;
                return aws.authorize(origin, head, Some(request));
            }
        }
    }
    let results = (services.filter(|aws| aws.serves(&origin.endpoint))).map(|aws| {
        let context = &aws.context;
        context.policy.placeholders.check_head(head, &[])?;
        if head.headers.contains_key(AUTHORIZATION) {
            return Err(Refusal::foreign_credential(
                "the Authorization header",
                &context.name,
            ));
        }
        check_query(context, head)?;
        aws.authorize(origin, head, None)
    });
    results
        .min_by_key(Result::is_err)
        .expect("a service has the host")
}

impl Aws {
    fn authorize(
        &self,
        origin: &Origin,
        head: &Parts,
        signed: Option<SignedRequest>,
    ) -> Result<(Permit, bool), Refusal> {
        let api = self.check_destination(&origin.endpoint, head)?;
        let issues_keys = actions::check_head(api, head, signed.is_some())?;
        let mut permit = Permit::new(origin.endpoint.clone(), Scope::Service(self.context.index));
        permit.allows_http2_and_websocket = true;
        if api.is_s3() {
            permit.body = BodyHandling::StreamUndecoded;
        } else if !api.credential_actions.is_empty() && may_have_form(api, head) {
            // A server that ignores the header could find an action in the encoded bytes.
            if head.headers.contains_key(CONTENT_ENCODING) {
                let message = format!("a form for {} may have no Content-Encoding", api.name);
                return Err(Reason::MalformedRequest.with_message(message));
            }
            permit.body = BodyHandling::Parse(self.context.get_parse_limit());
        }
        if let Some(request) = signed {
            self.check_scope(api, &request.signature)?;
            request.add_to_permit(head, &mut permit)?;
        }
        Ok((permit, issues_keys))
    }

    /// Checks the form `document` of the request of `permit`. Returns whether its response issues
    /// keys.
    pub fn authorize_body(&self, document: &[u8], permit: &Permit) -> Result<bool, Refusal> {
        self.context.check_body_text(document)?;
        let parameters = actions::parse_form(document);
        if parameters
            .clone()
            .any(|(name, _)| is_credential_parameter(&name))
        {
            return Err(Refusal::foreign_credential("the form", &self.context.name));
        }
        let (api, _) = self.find_api(&permit.upstream)?;
        actions::check_parameters(api, parameters, permit.aws_signing.is_some())
    }

    /// Returns how to seal the response to the request of `permit`, if that may have keys. Every
    /// response of STS may, because it could gain an action.
    pub fn plan_sealing(&self, permit: &Permit, expects_keys: bool) -> Option<KeySealing> {
        let is_sts = || {
            self.find_api(&permit.upstream)
                .is_ok_and(|(api, _)| api.name == "sts")
        };
        (expects_keys || is_sts()).then(|| KeySealing {
            handles: self.context.handles.clone(),
            expects_keys,
        })
    }

    /// Returns whether `endpoint` is one of the policy's.
    pub fn serves(&self, endpoint: &Endpoint) -> bool {
        let identified = AwsEndpoint::identify(&endpoint.host);
        endpoint.port == HTTPS_PORT && identified.is_some_and(|it| self.check_host(&it).is_ok())
    }

    /// Refuses `head` unless the policy has `endpoint`, and each bucket that `head` names.
    pub fn check_destination(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Result<&'static AwsApi, Refusal> {
        let (api, host_bucket) = self.find_api(endpoint)?;
        if api.is_s3() {
            for bucket in s3::list_buckets(host_bucket, head)? {
                self.check_bucket(&bucket, Reason::RouteNotAllowed)?;
            }
        }
        Ok(api)
    }

    /// Returns the API and the bucket of `endpoint`, if the policy has those and its region.
    fn find_api<'e>(
        &self,
        endpoint: &'e Endpoint,
    ) -> Result<(&'static AwsApi, Option<&'e str>), Refusal> {
        let identified = AwsEndpoint::identify(&endpoint.host);
        let identified = identified
            .filter(|_| endpoint.port == HTTPS_PORT)
            .ok_or_else(|| {
                Reason::HostNotAllowed.with_message(format!("{endpoint} is no endpoint of AWS"))
            })?;
        Ok((self.check_host(&identified)?, identified.bucket))
    }

    /// Returns the API of `endpoint`, or the refusal that names the key that lacks it.
    pub fn check_host(&self, endpoint: &AwsEndpoint<'_>) -> Result<&'static AwsApi, Refusal> {
        let is_listed = |api: &&&AwsApi| self.settings.apis.iter().any(|it| it.name == api.name);
        let Some(api) = endpoint.apis.iter().find(is_listed) else {
            // Of the APIs that share a host, the one with the shortest name is the usual one.
            let names = endpoint.apis.iter().map(|api| api.name);
            let signing_name = endpoint.apis[0].signing_name;
            let name = names.min_by_key(|name| (*name != signing_name, name.len()));
            return Err(self.refuse_item(Reason::HostNotAllowed, "service", name.unwrap_or("")));
        };
        if let Some(region) = endpoint.region {
            self.check_region(region, Reason::HostNotAllowed)?;
        }
        if let Some(bucket) = endpoint.bucket {
            self.check_bucket(bucket, Reason::HostNotAllowed)?;
        }
        Ok(api)
    }

    fn check_scope(&self, api: &AwsApi, signature: &ClientSignature) -> Result<(), Refusal> {
        if signature.service != api.signing_name {
            return Err(Reason::HostMismatch.with_message(format!(
                "the signature is for the service {}, but the host is for {}",
                signature.service, api.signing_name
            )));
        }
        match api.global_region == Some(&signature.region) {
            true => Ok(()),
            false => self.check_region(&signature.region, Reason::RouteNotAllowed),
        }
    }

    fn check_region(&self, region: &str, reason: Reason) -> Result<(), Refusal> {
        match self.settings.regions.iter().any(|listed| listed == region) {
            true => Ok(()),
            false => Err(self.refuse_item(reason, "region", region)),
        }
    }

    fn check_bucket(&self, bucket: &str, reason: Reason) -> Result<(), Refusal> {
        if self.settings.buckets.iter().any(|listed| listed == bucket) {
            return Ok(());
        }
        Err(match is_bucket_name(bucket) {
            true => self.refuse_item(reason, "bucket", bucket),
            false => reason.with_message("the request names no bucket that a policy can list"),
        })
    }

    /// `noun` is the singular of the policy's key.
    fn refuse_item(&self, reason: Reason, noun: &str, item: &str) -> Refusal {
        let name = &self.context.name;
        reason
            .with_message(format!("the policy doesn't allow the AWS {noun} {item}"))
            .with_remedy(format!("[service.{name}] {noun}s = [\"{item}\"]"))
    }

    /// Describes the rule that permits `head`.
    pub fn describe_rule(&self, origin: &Origin, head: &Parts) -> RuleDescription {
        let mut rule = format!("[service.{}]", self.context.name);
        if let Ok((api, host_bucket)) = self.find_api(&origin.endpoint) {
            rule += &format!(" services = \"{}\"", api.name);
            let buckets = s3::list_buckets(host_bucket, head)
                .ok()
                .filter(|_| api.is_s3());
            if let Some(bucket) = buckets.unwrap_or_default().first() {
                rule += &format!(", buckets = \"{bucket}\"");
            }
        }
        let injection_labels = Some(format!("{AUTHORIZATION_LABEL}, as an AWS signature"));
        RuleDescription {
            rule,
            injection_labels,
        }
    }
}

/// Returns whether the server could read the action of `head` from its body.
fn may_have_form(api: &AwsApi, head: &Parts) -> bool {
    let mut media_types = head.headers.get_all(CONTENT_TYPE).iter();
    matches!(api.protocol, "query" | "ec2")
        || media_types.any(|value| contains_ignore_case(value, "urlencoded"))
}
