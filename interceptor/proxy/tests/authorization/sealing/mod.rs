//! Requests and their sealed responses.

mod fields;
mod grants;
mod properties;
mod responses;

use interceptor_proxy::service::HandlerOutput;
use serde_json::Value;

use super::*;

const HOST: &str = "api.example.com";
const ISSUED: &str = "issued-7Hq2xK9/mP4vT+w8Zc";
const BEARER: &str = "Authorization: Bearer <P>";
const FORM: &str = "Content-Type: application/x-www-form-urlencoded";
const JSON: &str = "Content-Type: application/json";
const LOGIN_RULE: &str = "seal = { route = 'POST /login', json = ['session.id', 'list.*.key'], \
                          header = 'X-Session', cookie = 'sid' }";

fn create_api(keys: &str) -> Authorizer {
    let inject = "inject = ['bearer', 'basic', { json = 'password', route = 'POST /signin' }]";
    let table = format!("[service.api]\nhosts = '{HOST}'\n{inject}\n{keys}");
    create_authorizer(&table, "[allow]\nhosts = ['other.example.com']")
}

fn create_preset(name: &str) -> Authorizer {
    create_authorizer(&format!("[service.{name}]"), "")
}

/// A response, before or after it is sealed.
#[derive(Clone, Debug, PartialEq)]
struct Reply {
    status: u16,
    headers: Vec<(String, String)>,
    body: String,
}

impl Reply {
    fn new(status: u16, headers: &[(&str, &str)], body: impl ToString) -> Self {
        let headers = headers.iter().map(|(a, b)| (a.to_string(), b.to_string()));
        Self {
            status,
            headers: headers.collect(),
            body: body.to_string(),
        }
    }

    fn ok(body: impl ToString) -> Self {
        Self::new(200, &[], body)
    }

    fn get_string(&self, pointer: &str) -> String {
        let document: Value = serde_json::from_str(&self.body).unwrap();
        document.pointer(pointer).unwrap().as_str().unwrap().into()
    }

    /// Returns the `name=value` of the first header.
    fn get_cookie(&self) -> &str {
        self.headers[0].1.split(';').next().unwrap()
    }
}

/// Returns what the client gets of `reply` to `request`, and the refusal that ends it, if any.
fn seal_in_chunks(
    authorizer: &Authorizer,
    request: &Message,
    reply: &Reply,
    chunk_size: usize,
) -> (Reply, Option<Refusal>) {
    let mut head = request.head.clone();
    head.headers
        .insert(CONTENT_LENGTH, request.body.len().into());
    let authorized = match authorizer.authorize(&request.get_origin(), &head).unwrap() {
        Authorization::Complete(request) => request,
        Authorization::Pending(mut pending) => {
            pending.inspector.push(request.body.clone().into());
            while pending.inspector.process_chunk().unwrap() {}
            pending.finish(&head).unwrap()
        }
    };
    let Some(mut handler) = authorizer.create_response_handler(&authorized) else {
        return (reply.clone(), None);
    };
    let mut response = http::Response::builder().status(reply.status);
    for (name, value) in &reply.headers {
        response = response.header(name, value);
    }
    let (mut head, ()) = response.body(()).unwrap().into_parts();
    let mut output = HandlerOutput::default();
    let result = handler
        .process_head(&mut head, &mut output)
        .and_then(|reads_body| {
            if !reads_body {
                output.body = reply.body.clone().into();
                return Ok(());
            }
            for chunk in reply.body.as_bytes().chunks(chunk_size) {
                handler.process_chunk(chunk, &mut output)?;
            }
            handler.finish(&mut output)
        });
    let headers = head.headers.iter();
    let headers = headers.map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
    let sealed = Reply {
        status: reply.status,
        headers: headers.collect(),
        body: String::from_utf8_lossy(&output.body).into(),
    };
    (sealed, result.err())
}

#[track_caller]
fn seal(authorizer: &Authorizer, request: &Message, reply: &Reply) -> Reply {
    let (sealed, refusal) = seal_in_chunks(authorizer, request, reply, 7);
    assert_eq!(refusal, None);
    sealed
}

fn post(path: &str, headers: &[&str], body: &str) -> Message {
    Message::new(&format!("POST {path}"), HOST, headers, body)
}

/// Returns the `Authorization` header that `host` gets for `token`.
fn send_bearer(authorizer: &Authorizer, host: &str, token: &str) -> Result<String, Refusal> {
    let request = Message::new(
        "GET /v1",
        host,
        &[&format!("Authorization: Bearer {token}")],
        "",
    );
    Ok(request
        .forward(authorizer)?
        .get_header("authorization")
        .into())
}

#[track_caller]
fn assert_stands_for_issued(authorizer: &Authorizer, host: &str, handle: &str) {
    assert_ne!(handle, ISSUED);
    assert_eq!(
        send_bearer(authorizer, host, handle),
        Ok(format!("Bearer {ISSUED}"))
    );
}

#[track_caller]
fn assert_unusable(authorizer: &Authorizer, handle: &str, cause: &str) -> Refusal {
    let refusal = send_bearer(authorizer, HOST, handle).unwrap_err();
    assert_eq!(refusal.reason, Reason::PlaceholderMisuse);
    assert!(refusal.message.contains(cause), "{refusal}");
    refusal
}

fn create_token_reply() -> Reply {
    Reply::ok(json!({ "access_token": ISSUED, "refresh_token": "refresh-5b1d9e7720c4aa", "n": 1 }))
}
