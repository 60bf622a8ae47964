//! A request that is signed with the sandbox's placeholder, or with one of its handles.

use std::time::SystemTime;

use bytes::Bytes;
use http::Method;
use http::request::Parts;

use crate::authz::head::AUTHORIZATION_LABEL;
use crate::authz::sigv4::{ClientSignature, Signing, is_signature_parameter};
use crate::authz::{
    BodyHandling, BodyLimit, Injection, InjectionTarget, IssuedSecret, Permit, query,
};
use crate::base::refusal::{Reason, Refusal};
use crate::service::context::ServiceContext;

/// The session token that accompanies a handle. The handle holds the real one.
pub(crate) const SESSION_TOKEN_PLACEHOLDER: &str = "interceptor-session-token";
const PRESIGNED_LABEL: &str = "query:X-Amz-Signature";
/// A server could respond to another method, such as TRACE, with a copy of the request.
const METHODS: [Method; 7] = [
    Method::GET,
    Method::HEAD,
    Method::PUT,
    Method::POST,
    Method::PATCH,
    Method::DELETE,
    Method::OPTIONS,
];

/// A request whose only credential is its signature, which has not been verified yet.
pub(crate) struct SignedRequest {
    pub signature: ClientSignature,
    injection: Injection,
    max_hashed_bytes: usize,
}

/// Returns whether a parameter called `name` authenticates a request to AWS.
pub(super) fn is_credential_parameter(name: &str) -> bool {
    let name = name.trim();
    is_signature_parameter(name)
        || name.eq_ignore_ascii_case("AWSAccessKeyId")
        || name == "Signature"
}

/// Refuses `head` if its query has a credential.
pub(super) fn check_query(context: &ServiceContext, head: &Parts) -> Result<(), Refusal> {
    match query::parse_parameters(&head.uri).any(|it| is_credential_parameter(&it.name)) {
        true => Err(Refusal::foreign_credential("the query", &context.name)),
        false => Ok(()),
    }
}

impl SignedRequest {
    /// Refuses a placeholder or another credential in `head`, outside `signature`. That is by the
    /// placeholder of `context`, or by a handle for `issued`.
    pub fn new(
        context: &ServiceContext,
        signature: ClientSignature,
        issued: Option<IssuedSecret>,
        head: &Parts,
    ) -> Result<Self, Refusal> {
        let mut unsigned_head = head.clone();
        signature.remove_from(&mut unsigned_head)?;
        (context.policy.placeholders).check_head(&unsigned_head, &[])?;
        check_query(context, &unsigned_head)?;
        let own_tokens = ["", SESSION_TOKEN_PLACEHOLDER, &signature.access_key_id];
        if !(signature.session_tokens.iter()).all(|token| own_tokens.contains(&token.as_str())) {
            return Err(Reason::ForeignCredential.with_message(
                "the request has a session token that isn't this sandbox's. Unset AWS_SESSION_TOKEN",
            ));
        }
        if !METHODS.contains(&head.method) {
            let message = format!("a {} request is not signed", head.method);
            return Err(Reason::PlaceholderMisuse.with_message(message));
        }
        let label = signature
            .expires_at
            .map_or(AUTHORIZATION_LABEL, |_| PRESIGNED_LABEL);
        let parts = (Bytes::new(), Bytes::new());
        let injection = context.create_injection(InjectionTarget::AwsSignature, label, parts);
        Ok(Self {
            signature,
            injection: match issued {
                Some(issued) => injection.with_issued(issued),
                None => injection,
            },
            max_hashed_bytes: context.policy.limits.buffered_bytes,
        })
    }

    /// Makes `permit` sign `head`. It verifies the signature, or else has the body hashed for that.
    pub fn add_to_permit(self, head: &Parts, permit: &mut Permit) -> Result<(), Refusal> {
        if let Some(expires_at) = self.signature.expires_at
            && expires_at < SystemTime::now()
        {
            let time = humantime::format_rfc3339_seconds(expires_at);
            let message = format!("the presigned URL expired at {time}");
            return Err(Reason::ForeignCredential.with_message(message));
        }
        let signing = Signing::new(self.signature, head)?;
        match permit.body {
            BodyHandling::Parse(_) | BodyHandling::Buffer(_) if signing.is_chunked() => {
                let message = "this service takes no aws-chunked body";
                return Err(Reason::MalformedRequest.with_message(message));
            }
            BodyHandling::Parse(_) | BodyHandling::Buffer(_) => {}
            _ if signing.is_chunked() => permit.body = BodyHandling::StreamUndecoded,
            _ if signing.needs_payload_hash() => {
                permit.body = BodyHandling::Buffer(BodyLimit {
                    setting: "buffered_bytes",
                    bytes: self.max_hashed_bytes,
                });
            }
            _ => {}
        }
        permit.injections.push(self.injection);
        permit.aws_signing = Some(Box::new(signing));
        Ok(())
    }
}
