//! Reads the response to a signed request: seals the keys that it issues, and removes the parts of
//! an error that repeat the session token or the signature.

use std::ops::Range;

use http::StatusCode;
use zeroize::Zeroizing;

use super::signed_request::SESSION_TOKEN_PLACEHOLDER;
use crate::authz::{HandleIssuer, HandleKind, IssuedSecret};
use crate::base::aws_response::{find_fields, find_keys};
use crate::base::json_rewriter::refuse_unreadable_response;
use crate::base::refusal::Refusal;

const MAX_BUFFERED_BYTES: usize = 512 * 1024;
/// The elements of S3's errors that repeat a part of the signed request.
const ECHO_ELEMENTS: [&str; 7] = [
    "CanonicalRequest",
    "CanonicalRequestBytes",
    "PreviousSignature",
    "SignatureProvided",
    "StringToSign",
    "StringToSignBytes",
    "Token-0",
];
/// Other errors quote the canonical request or the `Authorization` header.
const ECHO_PREFIXES: [&str; 2] = ["x-amz-security-token:", "Signature="];

/// How the keys in a successful response are sealed.
pub(crate) struct KeySealing {
    pub handles: HandleIssuer,
    /// Whether a response in which no keys are found is withheld.
    pub expects_keys: bool,
}

/// Buffers a response that may need a change.
pub(crate) struct AwsResponseHandler {
    sealing: Option<KeySealing>,
    /// `None` once an error is known to be too long to be one of AWS's own.
    buffer: Option<Zeroizing<Vec<u8>>>,
}

impl AwsResponseHandler {
    /// Without `sealing`, only errors are read.
    pub fn new(sealing: Option<KeySealing>) -> Self {
        let buffer = Some(Zeroizing::default());
        Self { sealing, buffer }
    }

    /// Returns whether the body of a response with `status` must be read.
    pub fn set_status(&mut self, status: StatusCode) -> bool {
        self.sealing.take_if(|_| !status.is_success());
        self.sealing.is_some() || status.is_client_error()
    }

    /// Reads the next `decoded` bytes of the body.
    pub fn process_chunk(&mut self, decoded: &[u8], output: &mut Vec<u8>) -> Result<(), Refusal> {
        let Some(buffer) = &mut self.buffer else {
            output.extend_from_slice(decoded);
            return Ok(());
        };
        buffer.extend_from_slice(decoded);
        if buffer.len() > MAX_BUFFERED_BYTES {
            if self.sealing.is_some() {
                let cause = format_args!("it is longer than {MAX_BUFFERED_BYTES} bytes");
                return Err(refuse_unreadable_response(cause));
            }
            output.extend_from_slice(buffer);
            self.buffer = None;
        }
        Ok(())
    }

    /// Writes the body to `output`, and adds the keys that it has sealed to `issued`.
    pub fn finish(
        &mut self,
        output: &mut Vec<u8>,
        issued: &mut Vec<IssuedSecret>,
    ) -> Result<(), Refusal> {
        let body = self.buffer.take().unwrap_or_default();
        let mut edits = match (&self.sealing, str::from_utf8(&body)) {
            (Some(sealing), Ok(text)) => sealing.seal_keys(text, issued)?,
            (Some(_), Err(_)) => return Err(refuse_unreadable_response("it isn't UTF-8")),
            (None, Ok(text)) => Vec::from_iter(list_echoes(text).map(|it| (it, String::new()))),
            // In CBOR a string's length precedes it, so that must not change.
            (None, Err(_)) => {
                let text = String::from_iter(body.iter().map(|byte| char::from(*byte.min(&0x7f))));
                Vec::from_iter(list_echoes(&text).map(|it| (it.clone(), "x".repeat(it.len()))))
            }
        };
        edits.sort_by_key(|(range, _)| range.start);
        let mut offset = 0;
        for (range, replacement) in edits {
            output.extend_from_slice(&body[offset..range.start.max(offset)]);
            output.extend_from_slice(replacement.as_bytes());
            offset = offset.max(range.end);
        }
        output.extend_from_slice(&body[offset..]);
        Ok(())
    }

    /// Returns how many bytes have been read, and are not in the output yet.
    pub fn buffered_bytes(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| buffer.len())
    }
}

type Edit = (Range<usize>, String);

impl KeySealing {
    fn seal_keys(&self, body: &str, issued: &mut Vec<IssuedSecret>) -> Result<Vec<Edit>, Refusal> {
        let keys = match find_keys(body).map_err(refuse_unreadable_response)? {
            Some(keys) => keys,
            None if self.expects_keys => return Err(refuse_unreadable_response("it has no keys")),
            None => return Ok(Vec::new()),
        };
        let handle = self
            .handles
            .issue(HandleKind::AwsKeys, "", &keys.token, issued);
        let replacements = [handle.clone(), handle, SESSION_TOKEN_PLACEHOLDER.to_owned()];
        Ok(keys.ranges.into_iter().zip(replacements).collect())
    }
}

/// The ranges depend on the error's structure alone, so they reveal nothing about the token.
fn list_echoes(error: &str) -> impl Iterator<Item = Range<usize>> {
    let elements = ECHO_ELEMENTS
        .iter()
        .flat_map(|name| find_fields(error, name));
    let mut ranges = Vec::from_iter(elements.map(|field| field.range));
    for prefix in ECHO_PREFIXES {
        let mut end = 0;
        while let Some(index) = error[end..].find(prefix) {
            let start = end + index + prefix.len();
            end = start + measure_base64(&error.as_bytes()[start..]);
            ranges.push(start..end);
        }
    }
    ranges.into_iter()
}

/// Returns the length of the base64 that starts `text`, including JSON escapes of its characters.
fn measure_base64(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += match &text[length..] {
            [b'\\', b'/', ..] => 2,
            [b'\\', b'u', b'0', b'0', b'2' | b'3', digit, ..] if digit.is_ascii_hexdigit() => 6,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"+/=-_".contains(byte) => 1,
            _ => return length,
        };
    }
}
