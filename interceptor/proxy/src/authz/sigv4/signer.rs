//! Signs a request with real keys. This is the last change to a request.

use std::collections::HashSet;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4::SigningParams;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};

use super::canonical::get_authority;
use super::chunked::{ChunkedPayload, SignatureChain};
use super::client_signature::DATE_HEADER;
use super::signing::{PayloadForm, Signing};
use crate::base::aws_keys::AwsKeys;
use crate::base::refusal::{Reason, Refusal};

/// Headers that are set by signing, or that the upstream connection or a gateway may change.
const UNSIGNED_HEADERS: [&str; 7] = [
    "connection",
    "cookie",
    "expect",
    "host",
    "te",
    "upgrade",
    DATE_HEADER,
];

/// The parts of a request that a signature covers.
pub struct SigningInput<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub query: &'a str,
    /// Must include `host`.
    pub headers: &'a [(&'a str, &'a str)],
    pub payload_hash: &'a str,
    pub region: &'a str,
    pub service: &'a str,
    pub time: SystemTime,
}

/// Returns the headers that sign `input` with `keys`, and the signature. Returns `None` if a part
/// of `input` is invalid in HTTP.
pub fn compute_headers(input: &SigningInput<'_>, keys: AwsKeys<'_>) -> Option<(HeaderMap, String)> {
    let mut settings = SigningSettings::default();
    if input.service == "s3" {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    }
    let session_token = keys.session_token.map(str::to_owned);
    let (id, secret) = (keys.access_key_id, keys.secret_access_key);
    let identity = Credentials::new(id, secret, session_token, None, "interceptor").into();
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(input.region)
        .name(input.service)
        .time(input.time)
        .settings(settings)
        .build();
    let request = SignableRequest::new(
        input.method.as_str(),
        // The host is taken from the headers.
        format!("https://host{}?{}", input.path, input.query),
        input.headers.iter().copied(),
        SignableBody::Precomputed(input.payload_hash.to_owned()),
    );
    let (instructions, signature) = sign(request.ok()?, &parameters.ok()?.into())
        .ok()?
        .into_parts();
    let mut headers = HeaderMap::new();
    for header in instructions.into_parts().0 {
        let mut value = HeaderValue::from_str(header.value()).ok()?;
        // Keeps it out of the HPACK table, where the sandbox's headers could probe it.
        value.set_sensitive(true);
        headers.insert(header.name(), value);
    }
    Some((headers, signature))
}

fn refuse_unsignable() -> Refusal {
    Reason::MalformedRequest.with_message("the request can't be signed")
}

impl Signing {
    /// Replaces the sandbox's signature in `head` with one of the same headers, by `keys` at `time`.
    /// Returns what the body must pass through, if that has `aws-chunked` framing.
    pub(in crate::authz) fn sign(
        &self,
        keys: AwsKeys<'_>,
        head: &mut Parts,
        time: SystemTime,
    ) -> Result<Option<Box<ChunkedPayload>>, Refusal> {
        let (client, verified) = (
            &self.client,
            self.verified.as_ref().ok_or_else(refuse_unsignable)?,
        );
        let added_names = client.remove_from(head)?;
        let added_names = added_names.iter().map(|name| name.as_str());
        let names = client
            .signed_headers
            .iter()
            .map(String::as_str)
            .chain(added_names);
        let names: HashSet<_> = names
            .filter(|name| !UNSIGNED_HEADERS.contains(name))
            .collect();
        let mut headers = vec![(HOST.as_str(), get_authority(head).unwrap_or_default())];
        for (name, value) in head
            .headers
            .iter()
            .filter(|(name, _)| names.contains(name.as_str()))
        {
            let value = str::from_utf8(value.as_bytes()).map_err(|_| {
                Reason::MalformedRequest
                    .with_message(format!("the signed {name} header isn't UTF-8"))
            })?;
            headers.push((name.as_str(), value));
        }
        let input = SigningInput {
            method: &head.method,
            path: &verified.path,
            query: head.uri.query().unwrap_or_default(),
            headers: &headers,
            payload_hash: &verified.payload_hash,
            region: &client.region,
            service: &client.service,
            time,
        };
        let (headers, signature) = compute_headers(&input, keys).ok_or_else(refuse_unsignable)?;
        head.headers.extend(headers);

        let chains = match self.payload_form {
            PayloadForm::Plain => return Ok(None),
            PayloadForm::UnsignedChunks => None,
            PayloadForm::SignedChunks | PayloadForm::SignedChunksAndTrailer => {
                let timestamp = head.headers[DATE_HEADER]
                    .to_str()
                    .map_err(|_| refuse_unsignable())?;
                let (client_time, seed) =
                    ((client.time, &*client.timestamp), client.signature.clone());
                Some([
                    SignatureChain::new(client, &client.access_key_id, client_time, seed),
                    SignatureChain::new(
                        client,
                        keys.secret_access_key,
                        (time, timestamp),
                        signature,
                    ),
                ])
            }
        };
        let has_signed_trailer = self.payload_form == PayloadForm::SignedChunksAndTrailer;
        Ok(Some(Box::new(ChunkedPayload::new(
            chains,
            has_signed_trailer,
        ))))
    }
}
