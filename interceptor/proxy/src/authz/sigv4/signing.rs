//! The part of a permit that says how to sign a request again.

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use super::client_signature::{ClientSignature, TOKEN_HEADER, is_signature_parameter};
use crate::authz::query::set_path_and_query;
use crate::base::refusal::{Reason, Refusal};

const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
/// Each is compared with the headers of its name.
const MAX_HEADER_PARAMETERS: usize = 128;

/// How a body is framed and signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PayloadForm {
    Plain,
    UnsignedChunks,
    SignedChunks,
    SignedChunksAndTrailer,
}

/// A client's signature, and what verifying it has established.
#[derive(Debug)]
pub struct Signing {
    pub(super) client: ClientSignature,
    pub(super) payload_form: PayloadForm,
    /// `None` until the signature has been verified. Nothing is signed until then.
    pub(super) verified: Option<Verified>,
}

#[derive(Debug)]
pub(super) struct Verified {
    pub path: String,
    pub payload_hash: String,
}

impl Signing {
    /// Verifies the `client` signature of `head`, unless that needs the hash of the body.
    pub(crate) fn new(client: ClientSignature, head: &Parts) -> Result<Self, Refusal> {
        let mut values = head.headers.get_all(PAYLOAD_HEADER).iter();
        let declared_hash = match (values.next(), values.next()) {
            (None, _) if client.is_for_s3() && client.expires_at.is_some() => {
                Some(UNSIGNED_PAYLOAD)
            }
            (None, _) => None,
            (Some(value), None) => Some(value.to_str().unwrap_or_default()),
            _ => Some(""),
        };
        let payload_form = match declared_hash {
            None | Some(UNSIGNED_PAYLOAD) => PayloadForm::Plain,
            Some("STREAMING-UNSIGNED-PAYLOAD-TRAILER") => PayloadForm::UnsignedChunks,
            Some("STREAMING-AWS4-HMAC-SHA256-PAYLOAD") => PayloadForm::SignedChunks,
            Some("STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER") => {
                PayloadForm::SignedChunksAndTrailer
            }
            Some(hash) if hash.len() == 64 && hash.bytes().all(|it| it.is_ascii_hexdigit()) => {
                PayloadForm::Plain
            }
            Some(_) => {
                return Err(Reason::MalformedRequest.with_message(
                    "x-amz-content-sha256 must be one hash, UNSIGNED-PAYLOAD or an aws-chunked \
                     form. Signed event streams are not supported",
                ));
            }
        };
        let mut signing = Self {
            client,
            payload_form,
            verified: None,
        };
        if let Some(hash) = declared_hash {
            signing.verify(head, hash.to_owned())?;
        }
        Ok(signing)
    }

    /// Returns whether [`Self::verify`] must still be called with the hash of the body.
    pub(crate) fn needs_payload_hash(&self) -> bool {
        self.verified.is_none()
    }

    /// Returns whether the body has `aws-chunked` framing.
    pub(crate) fn is_chunked(&self) -> bool {
        self.payload_form != PayloadForm::Plain
    }

    /// Fails unless the client has signed `head` and `payload_hash`.
    pub(crate) fn verify(&mut self, head: &Parts, payload_hash: String) -> Result<(), Refusal> {
        let path = (self.client).verify(head, &self.client.access_key_id, &payload_hash)?;
        self.verified = Some(Verified { path, payload_hash });
        Ok(())
    }
}

impl ClientSignature {
    /// Removes this signature from `head`. Returns the names of the headers that it adds: S3 takes
    /// `x-amz-` parameters for headers in a presigned URL, which the request then no longer is.
    pub(crate) fn remove_from(&self, head: &mut Parts) -> Result<Vec<HeaderName>, Refusal> {
        head.headers.remove(AUTHORIZATION);
        head.headers.remove(TOKEN_HEADER);
        let mut added_names = Vec::new();
        if self.expires_at.is_none() {
            return Ok(added_names);
        }
        let mut kept_pairs = Vec::new();
        for pair in head.uri.query().unwrap_or_default().split('&') {
            let Some((name, value)) = form_urlencoded::parse(pair.as_bytes()).next() else {
                continue;
            };
            let name = name.to_ascii_lowercase();
            if is_signature_parameter(&name) || name == PAYLOAD_HEADER {
                continue;
            }
            // The JavaScript SDK puts the checksum of an empty body into the URL of every upload.
            if !self.is_for_s3() || !name.starts_with("x-amz-") || name.contains("checksum") {
                kept_pairs.push(pair);
                continue;
            }
            if added_names.len() == MAX_HEADER_PARAMETERS {
                return Err(Reason::MalformedRequest.with_message(format!(
                    "the URL has more than {MAX_HEADER_PARAMETERS} x-amz- parameters"
                )));
            }
            let header = HeaderName::try_from(name).ok();
            let header = header.zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, value) = header.ok_or_else(refuse_parameter)?;
            if !head.headers.get_all(&name).iter().any(|it| it == value) {
                (head.headers.try_append(&name, value)).map_err(|_| refuse_parameter())?;
            }
            added_names.push(name);
        }
        if self.is_for_s3() {
            let name = HeaderName::from_static(PAYLOAD_HEADER);
            (head.headers.entry(&name)).or_insert(HeaderValue::from_static(UNSIGNED_PAYLOAD));
            added_names.push(name);
        }
        let separator = if kept_pairs.is_empty() { "" } else { "?" };
        let target = format!("{}{separator}{}", head.uri.path(), kept_pairs.join("&"));
        set_path_and_query(&mut head.uri, target.into()).map_err(|_| refuse_parameter())?;
        Ok(added_names)
    }
}

fn refuse_parameter() -> Refusal {
    Reason::MalformedRequest.with_message("an x-amz- parameter of the URL is not a valid header")
}
