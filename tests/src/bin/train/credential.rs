//! Puts a sandbox's placeholder in a request.

use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac;
use bytes::Bytes;
use http::Request;
use interceptor_tests::Sandbox;

pub const AWS_REGION: &str = "eu-north-1";

/// The field that takes a placeholder.
#[derive(Clone, Copy)]
pub enum Credential {
    None,
    /// The variable that has the placeholder, for `Authorization: Bearer`.
    Bearer(&'static str),
    /// The variable that has the placeholder, for `X-Api-Key`.
    ApiKey(&'static str),
    /// The variable that has the placeholder, for the query parameter `key`.
    Query(&'static str),
    /// The signing name of an AWS service.
    Aws(&'static str),
}

impl Credential {
    /// Adds the placeholder of `sandbox` to `request`, which is for `host`.
    pub fn add_to_request(self, request: &mut Request<Bytes>, host: &str, sandbox: &Sandbox) {
        match self {
            Self::None => {}
            Self::Bearer(variable) => {
                let value = format!("Bearer {}", sandbox.env(variable));
                set_header(request, "authorization", &value);
            }
            Self::ApiKey(variable) => set_header(request, "x-api-key", sandbox.env(variable)),
            Self::Query(variable) => {
                let target = format!("{}&key={}", request.uri(), sandbox.env(variable));
                *request.uri_mut() = target.parse().unwrap();
            }
            Self::Aws(service) => {
                sign_request(request, host, service, sandbox.env("AWS_ACCESS_KEY_ID"));
            }
        }
    }
}

fn set_header(request: &mut Request<Bytes>, name: &'static str, value: &str) {
    request.headers_mut().insert(name, value.parse().unwrap());
}

/// Signs `request` with Signature Version 4. It must have no query, and no escape in its path.
/// `placeholder` is both the key's id and the secret key.
fn sign_request(request: &mut Request<Bytes>, host: &str, service: &str, placeholder: &str) {
    const SIGNED_HEADERS: &str = "host;x-amz-content-sha256;x-amz-date";
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    let timestamp = now.to_string().replace(['-', ':'], "");
    let scope = format!("{}/{AWS_REGION}/{service}/aws4_request", &timestamp[..8]);
    let body_hash = encode_hex(digest(&SHA256, request.body()).as_ref());
    let canonical_request = format!(
        "{}\n{}\n\nhost:{host}\nx-amz-content-sha256:{body_hash}\nx-amz-date:{timestamp}\n\n\
         {SIGNED_HEADERS}\n{body_hash}",
        request.method(),
        request.uri().path()
    );
    let request_hash = encode_hex(digest(&SHA256, canonical_request.as_bytes()).as_ref());
    let signed_text = format!("AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{request_hash}");
    let mut key = format!("AWS4{placeholder}").into_bytes();
    for input in scope.split('/').chain([signed_text.as_str()]) {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), input.as_bytes());
        key = tag.as_ref().to_vec();
    }
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={placeholder}/{scope}, SignedHeaders={SIGNED_HEADERS}, \
         Signature={}",
        encode_hex(&key)
    );
    set_header(request, "authorization", &authorization);
    set_header(request, "x-amz-content-sha256", &body_hash);
    set_header(request, "x-amz-date", &timestamp);
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
