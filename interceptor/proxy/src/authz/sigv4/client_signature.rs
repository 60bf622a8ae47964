//! Parses and verifies the signature in a request's `Authorization` header or presigned URL.

use std::time::{Duration, SystemTime};

use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::canonical;
use crate::authz::head::strip_scheme;
use crate::base::refusal::{Reason, Refusal};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const ASYMMETRIC_ALGORITHM: &str = "AWS4-ECDSA-P256-SHA256";
pub(super) const DATE_HEADER: &str = "x-amz-date";
pub(super) const TOKEN_HEADER: &str = "x-amz-security-token";
/// The parameters of a presigned URL. All but the last are required.
const PARAMETERS: [&str; 7] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-SignedHeaders",
    "X-Amz-Signature",
    "X-Amz-Security-Token",
];
const MAX_EXPIRES_SECONDS: u64 = 7 * 24 * 60 * 60;
/// `aws-sigv4` puts the encoded query into a `Uri`, and panics if that exceeds 64 KiB.
const MAX_ENCODED_URL_BYTES: usize = 60_000;

/// The signature that a client has made, not yet verified.
#[derive(Debug)]
pub struct ClientSignature {
    pub access_key_id: String,
    pub region: String,
    pub service: String,
    pub session_tokens: Vec<String>,
    /// `None` unless the signature is in a presigned URL.
    pub expires_at: Option<SystemTime>,
    /// As in `20130524T000000Z`.
    pub(super) timestamp: String,
    pub(super) time: SystemTime,
    pub(super) signed_headers: Vec<String>,
    pub(super) signature: String,
}

/// Returns whether `name` is one of the parameters that make a URL presigned.
pub fn is_signature_parameter(name: &str) -> bool {
    PARAMETERS
        .iter()
        .any(|known| known.eq_ignore_ascii_case(name))
}

fn refuse_malformed(cause: &str) -> Refusal {
    Reason::MalformedRequest.with_message(format!("the AWS signature can't be used: {cause}"))
}

fn refuse_asymmetric() -> Refusal {
    refuse_malformed("Signature Version 4A is not supported. Use a regional endpoint")
}

fn refuse_version_2() -> Refusal {
    refuse_malformed(
        "Signature Version 2 is not supported. Keep the kit's AWS_CONFIG_FILE, or set \
         signature_version to s3v4",
    )
}

impl ClientSignature {
    /// Returns the signature of `head`, or `None` if it has none of AWS's.
    pub fn parse(head: &Parts) -> Result<Option<Self>, Refusal> {
        let mut values = head.headers.get_all(AUTHORIZATION).iter();
        let signature = match (values.next(), values.next()) {
            (None, _) => Self::parse_query(head.uri.query().unwrap_or_default())?,
            (Some(value), None) => Self::parse_header(head, value.as_bytes())?,
            _ => None,
        };
        Ok(signature.map(|mut signature| {
            let tokens = head.headers.get_all(TOKEN_HEADER).iter();
            let tokens = tokens.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
            signature.session_tokens.extend(tokens);
            signature
        }))
    }

    fn parse_header(head: &Parts, value: &[u8]) -> Result<Option<Self>, Refusal> {
        let Some(fields) = strip_scheme(value, ALGORITHM) else {
            return match [ASYMMETRIC_ALGORITHM, "AWS"].map(|it| strip_scheme(value, it)) {
                [Some(_), _] => Err(refuse_asymmetric()),
                [_, Some(_)] => Err(refuse_version_2()),
                _ => Ok(None),
            };
        };
        let fields = str::from_utf8(fields).unwrap_or_default().split(',');
        let mut fields = Vec::from_iter(fields.map(|it| it.trim().split_once('=')));
        fields.sort_unstable();
        let [
            Some(("Credential", credential)),
            Some(("Signature", signature)),
            Some(("SignedHeaders", signed_headers)),
        ] = fields[..]
        else {
            return Err(refuse_malformed(
                "Authorization needs exactly Credential, SignedHeaders and Signature",
            ));
        };
        let timestamp = head
            .headers
            .get(DATE_HEADER)
            .and_then(|it| it.to_str().ok());
        Self::new(
            credential,
            timestamp.unwrap_or_default(),
            signed_headers,
            signature,
        )
        .map(Some)
    }

    fn parse_query(query: &str) -> Result<Option<Self>, Refusal> {
        if !query.contains("X-Amz-Credential=") {
            return match query.contains("AWSAccessKeyId=") {
                true => Err(refuse_version_2()),
                false => Ok(None),
            };
        }
        let mut values = [const { None }; PARAMETERS.len()];
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            if let Some(index) = PARAMETERS
                .iter()
                .position(|it| it.eq_ignore_ascii_case(&name))
                && values[index].replace(value).is_some()
            {
                return Err(refuse_malformed(&format!(
                    "{} is repeated",
                    PARAMETERS[index]
                )));
            }
        }
        let [
            algorithm,
            credential,
            timestamp,
            expires,
            signed_headers,
            signature,
            token,
        ] = values.map(Option::unwrap_or_default);
        match &*algorithm {
            ALGORITHM => {}
            ASYMMETRIC_ALGORITHM => return Err(refuse_asymmetric()),
            _ => return Err(refuse_malformed("X-Amz-Algorithm must be AWS4-HMAC-SHA256")),
        }
        let seconds = expires.parse().ok().filter(|it| *it <= MAX_EXPIRES_SECONDS);
        let seconds = seconds.ok_or_else(|| {
            refuse_malformed("X-Amz-Expires must be a number of seconds, at most 604800")
        })?;
        let mut parsed = Self::new(&credential, &timestamp, &signed_headers, &signature)?;
        parsed.expires_at = Some(parsed.time + Duration::from_secs(seconds));
        parsed.session_tokens.push(token.into_owned());
        Ok(Some(parsed))
    }

    fn new(
        credential: &str,
        timestamp: &str,
        signed_headers: &str,
        signature: &str,
    ) -> Result<Self, Refusal> {
        let time = parse_timestamp(timestamp)
            .ok_or_else(|| refuse_malformed("X-Amz-Date must have the form 20130524T000000Z"))?;
        let is_name = |name: &str| {
            name.len() <= 64
                && name
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || it == b'-')
        };
        let (access_key_id, region, service) = match Vec::from_iter(credential.split('/'))[..] {
            [id, date, region, service, "aws4_request"]
                if date == &timestamp[..8] && is_name(region) && is_name(service) =>
            {
                (id, region, service)
            }
            _ => {
                return Err(refuse_malformed(
                    "Credential must be KEY/DATE/REGION/SERVICE/aws4_request, with the date of \
                     X-Amz-Date",
                ));
            }
        };
        let signed_headers = Vec::from_iter(signed_headers.split(';').map(str::to_owned));
        // A repeated name would multiply the size of the canonical request.
        if !signed_headers.is_sorted_by(|left, right| left < right)
            || signed_headers
                .iter()
                .any(|name| name.contains(char::is_uppercase))
            || !(signed_headers.iter()).any(|name| name == "host" || name == ":authority")
        {
            return Err(refuse_malformed(
                "SignedHeaders must be sorted, in lower case, and include host",
            ));
        }
        Ok(Self {
            access_key_id: access_key_id.to_owned(),
            region: region.to_owned(),
            service: service.to_owned(),
            session_tokens: Vec::new(),
            expires_at: None,
            timestamp: timestamp.to_owned(),
            time,
            signed_headers,
            signature: signature.to_owned(),
        })
    }

    pub(super) fn is_for_s3(&self) -> bool {
        self.service == "s3"
    }

    /// Fails unless `secret_key` has made this signature of `head` and `payload_hash`. Returns the
    /// path to sign: for S3, that is the raw path or its canonical encoding, as the client chose.
    pub fn verify(
        &self,
        head: &Parts,
        secret_key: &str,
        payload_hash: &str,
    ) -> Result<String, Refusal> {
        let (raw_path, query) = (head.uri.path(), canonical::encode_query(head));
        let encoded_path = match self.is_for_s3() {
            true => canonical::encode_s3_path(raw_path),
            false => canonical::encode_path(raw_path),
        };
        let raw_length = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
        if raw_length + encoded_path.len() + query.len() > MAX_ENCODED_URL_BYTES {
            return Err(refuse_malformed(&format!(
                "the URL and its canonical form exceed {MAX_ENCODED_URL_BYTES} bytes"
            )));
        }
        let headers = canonical::encode_headers(head, &self.signed_headers);
        let (names, scope) = (
            self.signed_headers.join(";"),
            self.format_scope(&self.timestamp),
        );
        let key = generate_signing_key(secret_key, self.time, &self.region, &self.service);
        let is_signed = |path: &str| {
            let lines = [head.method.as_str(), path, &query].map(str::as_bytes);
            let lines = [
                &lines[..],
                &[&headers, names.as_bytes(), payload_hash.as_bytes()],
            ];
            let hash = canonical::hash_payload(&lines.concat().join(&b'\n'));
            let text = format!("{ALGORITHM}\n{}\n{scope}\n{hash}", self.timestamp);
            // The sandbox knows the key, so the comparison needs no constant time.
            calculate_signature(&key, text.as_bytes()) == self.signature
        };
        match self.is_for_s3() {
            true if is_signed(raw_path) => Ok(raw_path.to_owned()),
            true if is_signed(&encoded_path) => Ok(encoded_path),
            false if is_signed(&encoded_path) => Ok(raw_path.to_owned()),
            _ => Err(refuse_mismatch("the request")),
        }
    }

    /// Returns the credential scope for a signature at `timestamp`.
    pub(super) fn format_scope(&self, timestamp: &str) -> String {
        format!(
            "{}/{}/{}/aws4_request",
            &timestamp[..8],
            self.region,
            self.service
        )
    }
}

/// Returns the refusal for a signature that doesn't match `subject`.
pub(super) fn refuse_mismatch(subject: &str) -> Refusal {
    Reason::ForeignCredential.with_message(format!(
        "the AWS signature doesn't match {subject}. Either that changed after it was signed, or \
         the secret access key isn't the one that this sandbox was given"
    ))
}

fn parse_timestamp(text: &str) -> Option<SystemTime> {
    let text = Some(text).filter(|it| it.is_ascii() && it.len() == "20130524T000000Z".len())?;
    let (year, month, day_and_hour) = (&text[..4], &text[4..6], &text[6..11]);
    let (minute, second) = (&text[11..13], &text[13..]);
    humantime::parse_rfc3339(&format!("{year}-{month}-{day_and_hour}:{minute}:{second}")).ok()
}
