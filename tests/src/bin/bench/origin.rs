//! The upstream. It returns 200 only to the real token and an intact body, and records nothing.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, RwLock};

use bytes::{Buf, Bytes};
use flate2::read::GzDecoder;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use interceptor_tests::snowflake::HOST;
use interceptor_tests::{Body, MockServer, TestEnv, channel, full, text};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cases::{Case, Payload};

pub const API_HOST: &str = "api.example.com";
pub const BEDROCK_HOST: &str = "bedrock-runtime.us-east-1.amazonaws.com";
pub const S3_HOST: &str = "bench-data.s3.us-east-1.amazonaws.com";
pub const TOKEN: &str = "ver:1-hint:4711-ETMsDgAAAZk3Yq8Zt0Lw9xRb7Nc2Vd5Hf6JgABRBRVMvQ0JDL1BLQ1M1UGFk+ZGluZw/EAABAAEH4=";

pub struct Origin {
    server: MockServer,
    case: Arc<RwLock<Case>>,
}

impl Origin {
    pub fn start(env: &TestEnv) -> Self {
        let case = Arc::<RwLock<Case>>::default();
        let current = case.clone();
        let hosts = [HOST, API_HOST, BEDROCK_HOST, S3_HOST];
        // mitmproxy verifies the address that it dials.
        let tls = env.ca().tls_server(&[&hosts[..], &["127.0.0.1"]].concat());
        let server = MockServer::plain(env, &hosts).tls_config(tls);
        let server = server.alpn(&["http/1.1"]).serve_raw(move |stream| {
            let current = current.clone();
            let service = service_fn(move |request| {
                let case = current.read().unwrap().clone();
                async { Ok::<_, Infallible>(handle_request(case, request).await) }
            });
            async {
                let connection =
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service);
                let _ = connection.with_upgrades().await;
            }
        });
        Self { server, case }
    }

    pub fn server(&self) -> &MockServer {
        &self.server
    }

    pub fn set_case(&self, case: &Case) {
        *self.case.write().unwrap() = case.clone();
    }
}

async fn handle_request(case: Case, mut request: Request<Incoming>) -> Response<Body> {
    // The engine closes a sandbox's oldest session when a login takes it over its limit.
    if request.uri().path() == "/session" {
        return text(200, r#"{"success":true}"#);
    }
    let authorization = request.headers().get("authorization");
    let authorization = authorization.map_or("", |value| value.to_str().unwrap());
    let has_token = match case.expected_credential {
        Some(credential) => authorization.contains(credential),
        None => authorization.strip_prefix("Bearer ") == Some(TOKEN),
    };
    let is_valid = match &case.payload {
        Payload::None => has_token,
        Payload::Exact(expected) => has_token && is_intact(request.body_mut(), expected).await,
        Payload::Resigned { length } => {
            let body = request.body_mut().collect().await;
            has_token && body.is_ok_and(|body| body.aggregate().remaining() == *length)
        }
        Payload::Login { .. } => has_login_token(request.body_mut()).await == Some(true),
        Payload::Frame(frame) if has_token => {
            return upgrade_to_websocket(request, frame.len(), case.reply);
        }
        Payload::Frame(_) => false,
    };
    if !is_valid {
        return text(401, "wrong token or corrupt body");
    }
    let body = match &case.body_senders {
        Some(body_senders) => {
            let (sender, body) = channel();
            body_senders.send(sender).unwrap();
            body
        }
        None => full(case.reply.clone()),
    };
    let headers = case.reply_headers.iter();
    let response = headers.fold(Response::builder(), |response, &(name, value)| {
        response.header(name, value)
    });
    response.body(body).unwrap()
}

async fn is_intact(body: &mut Incoming, mut expected: &[u8]) -> bool {
    while let Some(Ok(frame)) = body.frame().await {
        let data = frame.into_data().unwrap_or_default();
        let Some(rest) = expected.strip_prefix(&data[..]) else {
            return false;
        };
        expected = rest;
    }
    expected.is_empty()
}

async fn has_login_token(login: &mut Incoming) -> Option<bool> {
    let compressed = login.collect().await.ok()?.to_bytes();
    let decompressed = io::read_to_string(GzDecoder::new(&compressed[..])).ok()?;
    Some(serde_json::from_str::<Value>(&decompressed).ok()?["data"]["TOKEN"] == TOKEN)
}

/// Responds to each WebSocket frame of `length` bytes with `reply`.
fn upgrade_to_websocket(request: Request<Incoming>, length: usize, reply: Bytes) -> Response<Body> {
    tokio::spawn(async move {
        let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut frame = vec![0; length];
        while socket.read_exact(&mut frame).await.is_ok() {
            socket.write_all(&reply).await?;
            socket.flush().await?;
        }
        io::Result::Ok(())
    });
    let response = Response::builder()
        .status(101)
        .header("upgrade", "websocket");
    response
        .header("connection", "upgrade")
        .body(full(""))
        .unwrap()
}
