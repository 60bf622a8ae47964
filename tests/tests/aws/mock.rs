//! STS, Bedrock and S3's errors, behind a check of each request's signature.

use http::{Request, Response};
use interceptor_proxy::authz::sigv4::{ClientSignature, hash_payload};
use interceptor_tests::*;

pub const KEYS: (&str, &str) = ("AKIAUSERKEY", "the/user+secret/access+key/0123456789abc");
/// The keys of every role session. Its access key ID is `ASIA` and its name.
pub const SESSION_SECRET: &str = "the/session+secret/access+key/0123456789";
pub const SESSION_TOKEN: &str = "FwoGZXIvYXdzEthe/session+token/0123456789abcdefghijklmnopqrstuv==";
pub const STS_URL: &str = "https://sts.us-east-1.amazonaws.com/";
pub const BEDROCK_HOST: &str = "bedrock-runtime.us-east-1.amazonaws.com";

pub fn start_aws(env: &TestEnv) -> MockServer {
    let hosts = [
        "sts.us-east-1.amazonaws.com",
        "iam.amazonaws.com",
        BEDROCK_HOST,
    ];
    MockServer::tls(env, &[&hosts[..], &S3::AWS_HOSTS].concat()).respond_with(|request| {
        let key_id = match verify_signature(&request) {
            Ok(key_id) => key_id,
            Err(code) => return create_error(code),
        };
        match request.form("Action").as_deref() {
            Some("AssumeRole") if request.form("RoleArn").unwrap().ends_with("/forbidden") => {
                create_error("AccessDenied")
            }
            Some("AssumeRole") if request.header("accept") == Some("application/json") => {
                let keys = serde_json::json!({
                    "AccessKeyId": format!("ASIA{}", request.form("RoleSessionName").unwrap()),
                    "SecretAccessKey": SESSION_SECRET, "SessionToken": SESSION_TOKEN, "Expiration": 4.1e9,
                });
                let result = serde_json::json!({ "AssumeRoleResult": { "Credentials": keys } });
                json(200, &serde_json::json!({ "AssumeRoleResponse": result }))
            }
            Some("AssumeRole") => create_sts_response(
                "AssumeRole",
                &format!(
                    "<Credentials><AccessKeyId>ASIA{}</AccessKeyId>\
                 <SecretAccessKey>{SESSION_SECRET}</SecretAccessKey>\
                 <SessionToken>\n  {SESSION_TOKEN}\n</SessionToken>\
                 <Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>",
                    request.form("RoleSessionName").unwrap()
                ),
            ),
            Some(action) => create_sts_response(action, &format!("<UserId>{key_id}</UserId>")),
            None if request.path().ends_with("/converse-stream") => {
                create_event_response(full([encode_event("Hel"), encode_event("lo")].concat()))
            }
            None if request.path() == "/expired" => text(
                400,
                format!(
                    "<Error><Code>ExpiredToken</Code><Token-0>{SESSION_TOKEN}</Token-0></Error>"
                ),
            ),
            None => text(200, ""),
        }
    })
}

/// Returns the access key ID that has signed `request`, or an error code. The engine signs with
/// `aws-sigv4`, which shares no canonicalization with this verifier.
fn verify_signature(request: &RecordedRequest) -> Result<String, &'static str> {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.uri) = (request.method.clone(), request.uri.clone());
    head.headers = request.headers.clone();
    let signature = ClientSignature::parse(&head)
        .ok()
        .flatten()
        .ok_or("IncompleteSignature")?;
    let secret = match (
        signature.access_key_id.as_str(),
        &signature.session_tokens[..],
    ) {
        (id, []) if id == KEYS.0 => KEYS.1,
        (id, [token]) if id.starts_with("ASIA") && token == SESSION_TOKEN => SESSION_SECRET,
        _ => return Err("InvalidClientTokenId"),
    };
    let body_hash = hash_payload(&request.body);
    let hash = request.header("x-amz-content-sha256").unwrap_or(&body_hash);
    signature
        .verify(&head, secret, hash)
        .map_err(|_| "SignatureDoesNotMatch")?;
    Ok(signature.access_key_id)
}

fn create_error(code: &str) -> Response<Body> {
    text(
        403,
        format!("<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"),
    )
}

fn create_sts_response(action: &str, result: &str) -> Response<Body> {
    text(
        200,
        format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"),
    )
}

pub fn create_event_response(body: Body) -> Response<Body> {
    let response = Response::builder().header("content-type", "application/vnd.amazon.eventstream");
    response.body(body).unwrap()
}

/// Returns one message of an event stream, with a part of a model's `text`.
pub fn encode_event(text: &str) -> Vec<u8> {
    const STRING_TYPE: u8 = 7;
    let mut headers = Vec::new();
    for (name, value) in [
        (":message-type", "event"),
        (":event-type", "contentBlockDelta"),
    ] {
        headers.push(name.len() as u8);
        headers.extend(
            name.bytes()
                .chain([STRING_TYPE, 0, value.len() as u8])
                .chain(value.bytes()),
        );
    }
    let payload = format!(r#"{{"contentBlockIndex":0,"delta":{{"text":"{text}"}}}}"#);
    let lengths = [16 + headers.len() + payload.len(), headers.len()];
    let mut message = lengths.map(|length| (length as u32).to_be_bytes()).concat();
    for part in [Vec::new(), [headers, payload.into()].concat()] {
        message.extend(part);
        let mut checksum = flate2::Crc::new();
        checksum.update(&message);
        message.extend(checksum.sum().to_be_bytes());
    }
    message
}
