//! A request to S3 that is signed again has no placeholder, and has the signatures that a server
//! computes with the real keys: in its head, and in each `aws-chunked` chunk.
//!
//! The input is an HTTP/1.1 request. `$P` in its head stands for the placeholder. Each `$X` becomes
//! the client's signature at [`CLIENT_TIMESTAMP`], which covers every header but `Authorization`.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::request::Parts;
use interceptor_proxy::authz::sigv4::ChunkedPayload;
use interceptor_proxy::authz::{Secret, apply_permit, head::get_host, sign_request};
use interceptor_proxy::base::aws_keys::AwsKeys;
use interceptor_proxy::base::origin::Origin;
use interceptor_proxy::service::{Authorization, Authorizer};

use crate::aws_reference::{SIGNATURE_MARKER, Signer};
use crate::reference::reveals;
use crate::request::parse_request;

const POLICY: &str = "[service.aws]
token.env = 'T'
regions = ['us-east-1']
services = ['s3']
buckets = ['ours']";
const KEYS: AwsKeys = AwsKeys {
    access_key_id: "AKIAREAL",
    secret_access_key: "real-secret-access-key",
    session_token: Some("real-session-token"),
};
/// In the future, so that a presigned URL has not expired.
const CLIENT_TIMESTAMP: &str = "29990101T000000Z";
const UPSTREAM_TIMESTAMP: &str = "20130524T000000Z";
const UPSTREAM_UNIX_TIME: Duration = Duration::from_secs(1_369_353_600);

static AUTHORIZER: LazyLock<Authorizer> =
    LazyLock::new(|| Authorizer::offline(POLICY.parse().unwrap()).unwrap());

pub fn check(input: &[u8]) -> bool {
    check_request(input).is_some()
}

/// Returns `None` if the request is invalid or refused.
fn check_request(input: &[u8]) -> Option<()> {
    let placeholder = AUTHORIZER.placeholders().placeholders()["aws"].as_str();
    let mut client = Signer::new(placeholder, CLIENT_TIMESTAMP);
    let (head, body) = parse_and_sign(input, placeholder, &mut client)?;
    let (upstream_head, payload) = forward_head(&head, &body)?;
    let mut upstream = Signer::new(KEYS.secret_access_key, UPSTREAM_TIMESTAMP);
    check_head(&upstream_head, &body, placeholder, &mut upstream);

    let Some(payload) = payload else {
        return Some(());
    };
    let is_rewritten = payload.is_rewritten();
    let sent = (client.sign_chunks(&body)).map_or(body.to_vec(), |[signed, _]| signed);
    let actual = transcode(payload, &sent, usize::MAX);
    let (_, payload) = forward_head(&head, &body).unwrap();
    assert_eq!(
        transcode(payload.unwrap(), &sent, 1 + input.len() % 7),
        actual
    );
    let [output, object] = actual?;
    let [expected_output, expected_object] = upstream.sign_chunks(&body).unwrap();
    assert_eq!(object, expected_object);
    assert_eq!(
        output,
        if is_rewritten {
            expected_output
        } else {
            Vec::new()
        }
    );
    Some(())
}

/// Returns the head as `client` signs it, and the body with its markers.
fn parse_and_sign(input: &[u8], placeholder: &str, client: &mut Signer) -> Option<(Parts, Bytes)> {
    let (_, body) = parse_request(input.to_vec())?;
    let text = String::from_utf8_lossy(&input[..input.len() - body.len()]);
    let text = text.replace("$P", placeholder);
    let (head, _) = parse_request(text.clone())?;
    let names = head.headers.keys().filter(|name| **name != AUTHORIZATION);
    let mut names = Vec::from_iter(names.map(|name| name.as_str()));
    names.sort_unstable();
    let signature = client.sign_request(&head, &names, &body);
    let (head, _) = parse_request(text.replace(SIGNATURE_MARKER, &signature))?;
    Some((head, body))
}

/// Returns the head that the upstream gets, and the body's decoder, if the request gets the keys.
fn forward_head(head: &Parts, body: &Bytes) -> Option<(Parts, Option<Box<ChunkedPayload>>)> {
    let origin = Origin::tls(get_host(head)?, 443);
    let request = match AUTHORIZER.authorize(&origin, head).ok()? {
        Authorization::Complete(request) => request,
        Authorization::Pending(mut pending) => {
            pending.inspector.push(body.clone());
            while pending.inspector.process_chunk().ok()? {}
            pending.finish(head).ok()?
        }
    };
    let (permit, mut head) = (request.permit(), head.clone());
    permit.injections().first()?;
    assert_eq!(permit.upstream(), &origin.endpoint);
    let reference = AUTHORIZER.get_secret_ref("aws").unwrap();
    let secrets = [Box::new(Secret::new(reference, KEYS.to_token().unwrap()))];
    apply_permit(permit, &secrets, &origin, &mut head).ok()?;
    let get_time = || SystemTime::UNIX_EPOCH + UPSTREAM_UNIX_TIME;
    let payload = sign_request(permit, &secrets, &mut head, get_time).ok()?;
    Some((head, payload))
}

fn check_head(head: &Parts, body: &[u8], placeholder: &str, upstream: &mut Signer) {
    let url = head.uri.to_string();
    let headers = head.headers.iter();
    let headers = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    for part in headers.chain([url.as_bytes()]) {
        let has_placeholder = reveals(part, placeholder.as_bytes());
        assert!(!has_placeholder, "{}", part.escape_ascii());
    }
    let values = Vec::from_iter(head.headers.get_all(AUTHORIZATION));
    assert_eq!(values.len(), 1);
    let (_, fields) = values[0]
        .to_str()
        .unwrap()
        .split_once(" SignedHeaders=")
        .unwrap();
    let (names, signature) = fields.split_once(", Signature=").unwrap();
    let names = Vec::from_iter(names.split(';'));
    assert!(names.contains(&"host") && names.contains(&"x-amz-security-token"));
    assert_eq!(signature, upstream.sign_request(head, &names, body));
}

/// Returns the output and the object of `body`, when it arrives in pieces of `piece_bytes`.
fn transcode(
    mut payload: Box<ChunkedPayload>,
    body: &[u8],
    piece_bytes: usize,
) -> Option<[Vec<u8>; 2]> {
    let (mut output, mut object) = (Vec::new(), Vec::new());
    for piece in body.chunks(piece_bytes) {
        let on_data = |data: &[u8]| {
            object.extend_from_slice(data);
            Ok(())
        };
        payload.push(piece, on_data).ok()?;
        output.extend(payload.take_output());
    }
    payload.finish().ok()?;
    output.extend(payload.take_output());
    assert_eq!(payload.buffered_bytes(), 0);
    Some([output, object])
}
