//! Replaces a stage's credentials with handles, and resolves those in requests to the stage's own
//! hosts.

use std::ops::Range;

use bytes::Bytes;
use http::Method;
use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use super::account::Snowflake;
use super::stage::StageInfo;
use crate::authz::head::{AUTHORIZATION_LABEL, strip_scheme};
use crate::authz::sigv4::ClientSignature;
use crate::authz::{HandleKind, Injection, InjectionTarget, IssuedSecret, query};
use crate::base::aws_keys::AwsKeys;
use crate::base::host::Endpoint;
use crate::base::json_rewriter::{Edits, refuse_unreadable_response};
use crate::base::refusal::{Reason, Refusal};
use crate::service::aws::{SESSION_TOKEN_PLACEHOLDER, SignedRequest, list_buckets};

/// In Azure's SAS tokens, and in versions 4 and 2 of Google Cloud Storage's signed URLs.
const SIGNATURE_PARAMETERS: [&str; 3] = ["sig", "X-Goog-Signature", "Signature"];
const STORAGE_METHODS: [Method; 5] = [
    Method::GET,
    Method::HEAD,
    Method::PUT,
    Method::POST,
    Method::DELETE,
];

/// What a [`StageCredential`] is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CredentialKind {
    /// An Azure SAS token, or a presigned URL.
    SignedUrl,
    GcsToken,
    AwsKeyId,
    AwsSecretKey,
    AwsSessionToken,
}

/// A credential in a stage's `creds`, or a presigned URL. It has no `Debug`, so that it can't be logged.
pub(super) struct StageCredential {
    pub kind: CredentialKind,
    pub text: String,
    /// The range of its JSON string in the response.
    pub range: Range<u64>,
}

impl Snowflake {
    /// Replaces the `credentials` of `stage` with handles that work only at the stage's hosts.
    pub(super) fn seal_stage_credentials(
        &self,
        stage: &StageInfo,
        credentials: Vec<StageCredential>,
        edits: &mut Edits,
        issued: &mut Vec<IssuedSecret>,
    ) -> Result<(), Refusal> {
        let locations = stage.list_locations();
        let endpoints = Vec::from_iter(locations.iter().map(|(endpoint, _)| endpoint.to_string()));
        let audience = endpoints.join(" ");
        let handles = &self.context.handles;
        let aws_handle = join_aws_keys(&credentials)?.map(|keys| {
            handles.issue(
                HandleKind::AwsKeys,
                &format_s3_audience(stage),
                &keys,
                issued,
            )
        });
        let mut issue = |kind, secret: &str| handles.issue(kind, &audience, secret, issued);
        for StageCredential { kind, text, range } in credentials {
            let sealed = match kind {
                CredentialKind::SignedUrl => {
                    replace_signatures(&text, |it| issue(HandleKind::UrlSignature, it))?
                }
                CredentialKind::GcsToken => issue(HandleKind::GcsToken, &text),
                CredentialKind::AwsKeyId | CredentialKind::AwsSecretKey => {
                    aws_handle.clone().unwrap_or_default()
                }
                CredentialKind::AwsSessionToken => SESSION_TOKEN_PLACEHOLDER.to_owned(),
            };
            edits.replace_string(range, &sealed);
        }
        Ok(())
    }

    /// Returns `head` if it is signed with the handle of an S3 stage at `endpoint`.
    pub fn find_stage_signature(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Result<Option<SignedRequest>, Refusal> {
        // A signature in another form is not ours, as in a result's URL.
        let Ok(Some(signature)) = ClientSignature::parse(head) else {
            return Ok(None);
        };
        let (key_id, handles) = (signature.access_key_id.as_bytes(), &self.context.handles);
        let is_audience = |audience: &str| {
            let path_bucket = list_buckets(None, head)
                .ok()
                .and_then(|it| it.into_iter().next());
            let path_style = format!("{endpoint}/{}", path_bucket.unwrap_or_default());
            has_endpoint(audience, endpoint) || audience.split(' ').any(|it| it == path_style)
        };
        let Some(issued) = handles.resolve(key_id, HandleKind::AwsKeys, is_audience)? else {
            return Ok(None);
        };
        let request = SignedRequest::new(&self.context, signature, Some(issued), head)?;
        // The keys of an external stage may read far more than the stage.
        if request.signature.service != "s3" || list_buckets(Some(""), head)?.len() > 1 {
            return Err(Reason::RouteNotAllowed
                .with_message("a stage's keys sign only requests to S3 that have no copy source"));
        }
        Ok(Some(request))
    }

    /// Returns the injection for a stage's handle in `head`, if that was issued for `endpoint`.
    pub fn find_stage_injection(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
    ) -> Result<Option<Injection>, Refusal> {
        if !STORAGE_METHODS.contains(&head.method) {
            return Ok(None);
        }
        let (context, handles) = (&self.context, &self.context.handles);
        let is_audience = |audience: &str| has_endpoint(audience, endpoint);
        let header = head.headers.get(AUTHORIZATION);
        if let Some(token) = header.and_then(|value| strip_scheme(value.as_bytes(), "Bearer"))
            && let Some(issued) = handles.resolve(token, HandleKind::GcsToken, is_audience)?
        {
            let target = InjectionTarget::Header(AUTHORIZATION);
            let parts = (Bytes::from_static(b"Bearer "), Bytes::new());
            let injection = context.create_injection(target, AUTHORIZATION_LABEL, parts);
            return Ok(Some(injection.with_issued(issued)));
        }
        // A server that splits only at `&` would read a signature beside `;` as part of a value.
        let url = query::get_path_and_query(&head.uri);
        let parameter = query::parse_parameters(&head.uri).find(|parameter| {
            is_signature_parameter(&parameter.name)
                && !url[..parameter.range.start].ends_with(';')
                && !url[parameter.range.end..].starts_with(';')
        });
        let Some(parameter) = parameter else {
            return Ok(None);
        };
        let signature = parameter.value.as_bytes();
        let issued = handles.resolve(signature, HandleKind::UrlSignature, is_audience)?;
        Ok(issued.map(|issued| {
            let query = Bytes::copy_from_slice(head.uri.query().unwrap_or_default().as_bytes());
            let parts = (
                query.slice(..parameter.value_range.start),
                query.slice(parameter.value_range.end..),
            );
            let label = format!("query:{}", parameter.name);
            (context.create_injection(InjectionTarget::Query, label, parts)).with_issued(issued)
        }))
    }
}

/// Returns the bucket's own hosts, and each shared host followed by `/` and the bucket.
fn format_s3_audience(stage: &StageInfo) -> String {
    let location = stage.location.as_deref().unwrap_or_default();
    let bucket = location.split(['/', ' ']).next().unwrap_or_default();
    let locations = stage.list_locations();
    let entries = locations.iter().map(|(endpoint, _)| {
        let is_subdomain_of =
            |shared: &Endpoint| endpoint.to_string() == format!("{bucket}.{shared}");
        match locations.iter().any(|(shared, _)| is_subdomain_of(shared)) {
            true => endpoint.to_string(),
            false => format!("{endpoint}/{bucket}"),
        }
    });
    // Drivers switch to this host if the bucket has Transfer Acceleration.
    let accelerated_host = format!("{bucket}.s3-accelerate.amazonaws.com");
    Vec::from_iter(entries.chain([accelerated_host])).join(" ")
}

fn has_endpoint(audience: &str, endpoint: &Endpoint) -> bool {
    audience.split(' ').any(|it| it == endpoint.to_string())
}

/// Returns the AWS keys among `credentials` as one token, if they have a secret access key.
fn join_aws_keys(credentials: &[StageCredential]) -> Result<Option<Zeroizing<String>>, Refusal> {
    let find = |kind| {
        credentials
            .iter()
            .find(|it| it.kind == kind)
            .map(|it| it.text.as_str())
    };
    let Some(secret_access_key) = find(CredentialKind::AwsSecretKey) else {
        return Ok(None);
    };
    let keys = AwsKeys {
        access_key_id: find(CredentialKind::AwsKeyId).unwrap_or_default(),
        secret_access_key,
        session_token: find(CredentialKind::AwsSessionToken),
    };
    let cause = "the stage's AWS keys have no ID, or aren't visible ASCII";
    keys.to_token()
        .map(Some)
        .ok_or_else(|| refuse_unreadable_response(cause))
}

fn is_signature_parameter(name: &str) -> bool {
    (SIGNATURE_PARAMETERS.iter()).any(|it| it.eq_ignore_ascii_case(name))
}

/// Returns the URL or query `signed_text` with each signature replaced by the result of `replace`. The other
/// parameters stay, because drivers parse them, and they grant nothing without the signature.
fn replace_signatures(
    signed_text: &str,
    mut replace: impl FnMut(&str) -> String,
) -> Result<String, Refusal> {
    let mut has_signature = false;
    let (prefix, query) = signed_text.split_at(signed_text.find('?').map_or(0, |index| index + 1));
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((name, value)) if is_signature_parameter(name) => {
            has_signature = true;
            let signature = percent_decode_str(value).decode_utf8_lossy();
            format!("{name}={}", replace(&signature))
        }
        _ => pair.to_owned(),
    });
    let sealed = prefix.to_owned() + &Vec::from_iter(pairs).join("&");
    match has_signature {
        true => Ok(sealed),
        false => Err(refuse_unreadable_response(
            "the stage's SAS token or presigned URL has no signature parameter",
        )),
    }
}
