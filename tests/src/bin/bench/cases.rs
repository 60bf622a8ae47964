//! The requests and responses that are timed. Their contents are seeded, so every run is identical.

use std::iter;
use std::sync::mpsc::Sender;

use bytes::Bytes;
use interceptor_tests::BodySender;
use interceptor_tests::snowflake::{ACCOUNT, HOST, gzip};
use serde_json::json;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::origin::API_HOST;

pub type Headers = &'static [(&'static str, &'static str)];

pub const JSON: Headers = &[("content-type", "application/json")];
const GZIP_JSON: Headers = &[
    ("content-type", "application/json"),
    ("content-encoding", "gzip"),
];
pub const BULK_BYTES: usize = 32 << 20;

#[derive(Clone, Default)]
pub enum Payload {
    #[default]
    None,
    Exact(Bytes),
    /// A body whose signatures the engine may replace, so that only its length is known.
    Resigned {
        length: usize,
    },
    /// A gzip login, with the client's credential in it.
    Login {
        padding: usize,
    },
    /// A WebSocket frame, sent after an upgrade.
    Frame(Bytes),
}

#[derive(Clone, Default)]
pub struct Case {
    pub host: &'static str,
    pub path: &'static str,
    pub headers: Headers,
    pub payload: Payload,
    /// What `Authorization` must contain at the upstream, if it is not the usual bearer token.
    pub expected_credential: Option<&'static str>,
    pub reply_headers: Headers,
    pub reply: Bytes,
    /// If set, each response streams what is written to a sender, which this channel receives.
    pub body_senders: Option<Sender<BodySender>>,
    pub connections: usize,
    /// HTTP/2, with this many streams on each connection.
    pub streams: Option<usize>,
    pub reconnects: bool,
}

impl Case {
    pub fn body(&self, credential: &str) -> Option<Bytes> {
        match &self.payload {
            Payload::None | Payload::Resigned { .. } => None,
            Payload::Exact(body) | Payload::Frame(body) => Some(body.clone()),
            Payload::Login { padding } => {
                let login = json!({ "data": {
                    "ACCOUNT_NAME": ACCOUNT,
                    "AUTHENTICATOR": "OAUTH",
                    "TOKEN": credential,
                    "SESSION_PARAMETERS": { "QUERY_TAG": generate_sql(*padding) },
                }});
                Some(gzip(login.to_string().as_bytes()).into())
            }
        }
    }
}

/// xorshift64
fn generate_random_numbers() -> impl Iterator<Item = u64> {
    iter::successors(Some(0x2545_f491_4f6c_dd1d_u64), |&seed| {
        let seed = seed ^ seed << 13;
        let seed = seed ^ seed >> 7;
        Some(seed ^ seed << 17)
    })
}

/// Returns about `size` bytes of `fragments`, picked at random. Each `#` becomes a number.
fn generate_text(fragments: &[&str], size: usize) -> String {
    let (mut text, mut random_numbers) = (String::new(), generate_random_numbers());
    while let Some(random) = random_numbers.next().filter(|_| text.len() < size) {
        let fragment = fragments[random as usize % fragments.len()];
        text += &fragment.replace('#', &(random >> 44).to_string());
    }
    text
}

fn generate_sql(size: usize) -> String {
    let fragments = [
        "SELECT region, sum(amount) ",
        "FROM orders_# ",
        "WHERE id IN (#, #) ",
        "AND name LIKE 'a%' ",
    ];
    generate_text(&fragments, size)
}

fn generate_rows(size: usize) -> String {
    let fragments = [
        r##"["#","EMEA","#.50"],"##,
        r##"["#","Zoë \"Z\" Li",null],"##,
    ];
    format!(
        r#"{{"code":"090001","data":[{}[]]}}"#,
        generate_text(&fragments, size)
    )
}

/// Returns a JSON array of about `size` bytes, like an issue tracker's. It has no single quote.
pub fn generate_records(size: usize) -> String {
    let fragments = [
        r##"{"id":#,"state":"open","labels":["bug","area/net"],"url":"https://example.com/i/#"},"##,
        r##"{"id":#,"title":"Timeout in worker #","body":"Steps:\n1. Run \"make\"\n2. Wait"},"##,
        r##"{"id":#,"author":{"login":"user#","admin":false},"score":0.#,"closed_at":null},"##,
    ];
    format!("[{}{{}}]", generate_text(&fragments, size))
}

pub fn generate_random_bytes(size: usize) -> Bytes {
    generate_random_numbers()
        .take(size / 8)
        .flat_map(u64::to_le_bytes)
        .collect()
}

fn statement(json_text: &str) -> Case {
    Case {
        host: HOST,
        path: "/api/v2/statements",
        headers: JSON,
        payload: Payload::Exact(format!(r#"{{"statement":"{json_text}","timeout":60}}"#).into()),
        reply_headers: JSON,
        reply: generate_rows(1000).into(),
        connections: if json_text.len() < 50_000 { 32 } else { 4 },
        ..Case::default()
    }
}

/// A statement of `size` bytes, with 1 KB of rows in reply.
pub fn sql_call(size: usize) -> Case {
    statement(&generate_sql(size))
}

pub fn escapes(size: usize) -> Case {
    let fragments = [
        r"\n", r"\t", r#"\""#, r"\\", r"\/", r"\u00e9", r"\u003c", r"\u4e2d", "%20", "word ", "#",
    ];
    statement(&generate_text(&fragments, size))
}

pub fn http2(size: usize) -> Case {
    Case {
        connections: 4,
        streams: Some(8),
        ..sql_call(size)
    }
}

pub fn login(size: usize) -> Case {
    let session =
        json!({ "token": "session-token", "masterToken": "master-token", "sessionId": 1 });
    Case {
        path: "/session/v1/login-request",
        headers: GZIP_JSON,
        payload: Payload::Login { padding: size },
        reply: json!({ "success": true, "data": session })
            .to_string()
            .into(),
        connections: 4,
        ..sql_call(0)
    }
}

pub fn api_get(path: &'static str, reply: Bytes) -> Case {
    Case {
        host: API_HOST,
        path,
        reply,
        connections: 4,
        ..Case::default()
    }
}

pub fn download() -> Case {
    api_get("/download", generate_random_bytes(BULK_BYTES))
}

pub fn upload() -> Case {
    Case {
        payload: Payload::Exact(generate_random_bytes(BULK_BYTES)),
        ..api_get("/upload", "stored".into())
    }
}

pub fn gzip_result(size: usize) -> Case {
    Case {
        host: HOST,
        headers: &[("accept-encoding", "gzip")],
        reply_headers: GZIP_JSON,
        ..api_get(
            "/api/v2/statements/01b2c3d4-0000-4a5b-0000-000000000001?partition=1",
            gzip(generate_rows(size).as_bytes()).into(),
        )
    }
}

/// An event stream. The sender of each response's body goes to `body_senders`.
pub fn events(body_senders: Sender<BodySender>) -> Case {
    Case {
        // nginx would otherwise buffer the events.
        reply_headers: &[
            ("content-type", "text/event-stream"),
            ("x-accel-buffering", "no"),
        ],
        body_senders: Some(body_senders),
        ..api_get("/events", Bytes::new())
    }
}

/// Returns an endless series of server-sent events, each with a few characters of a model's output.
pub fn generate_events() -> impl Iterator<Item = Bytes> {
    const TEXTS: [&str; 8] = [
        " The",
        " function",
        " returns",
        ".\n\n",
        " `None`",
        " if \"",
        "path\" is",
        " empty,",
    ];
    generate_random_numbers().map(|random| {
        let delta = json!({ "type": "text_delta", "text": TEXTS[random as usize % TEXTS.len()] });
        let data = json!({ "type": "content_block_delta", "index": 0, "delta": delta });
        format!("event: content_block_delta\ndata: {data}\n\n").into()
    })
}

pub fn websocket(size: usize) -> Case {
    let encode_frame = |mask| {
        let mut frame = Frame::message(generate_rows(size), OpCode::Data(Data::Text), true);
        frame.header_mut().mask = mask;
        let mut encoded = Vec::new();
        frame.format(&mut encoded).unwrap();
        Bytes::from(encoded)
    };
    Case {
        payload: Payload::Frame(encode_frame(Some(*b"mask"))),
        ..api_get("/socket", encode_frame(None))
    }
}
