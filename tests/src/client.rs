//! An HTTP client on one connection, for tests that control every byte of a request.

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::runtime::Handle;

use crate::test_env::block_on;
use crate::{Body, Stream, full};

pub struct Client {
    runtime: Handle,
    origin: String,
    sender: Sender,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    /// Performs the HTTP handshake on `stream` for `origin`, such as `https://api.example.com`.
    pub fn handshake(runtime: &Handle, stream: impl Stream, origin: &str, http2: bool) -> Self {
        let io = TokioIo::new(stream);
        let sender = block_on(runtime, async {
            if http2 {
                let (sender, connection) =
                    http2::handshake(TokioExecutor::new(), io).await.unwrap();
                tokio::spawn(connection);
                Sender::Http2(sender)
            } else {
                let (sender, connection) = http1::handshake(io).await.unwrap();
                tokio::spawn(connection.with_upgrades());
                Sender::Http1(sender)
            }
        });
        Self {
            runtime: runtime.clone(),
            origin: origin.to_owned(),
            sender,
        }
    }

    /// Returns another client on the same HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Sender::Http2(sender) = &self.sender else {
            panic!("an HTTP/1 connection can't be shared");
        };
        Self {
            runtime: self.runtime.clone(),
            origin: self.origin.clone(),
            sender: Sender::Http2(sender.clone()),
        }
    }

    /// Sends `request`, and returns when the response head arrives. A path is resolved against the
    /// connection's origin. An absolute URL or a `Host` header is sent unchanged.
    pub async fn send_streaming(
        &mut self,
        mut request: Request<Body>,
    ) -> hyper::Result<Response<Incoming>> {
        match &mut self.sender {
            Sender::Http1(sender) => {
                let origin: Uri = self.origin.parse().unwrap();
                let host = origin.authority().unwrap().as_str().parse().unwrap();
                request.headers_mut().entry("host").or_insert(host);
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::Http2(sender) => {
                if request.uri().authority().is_none() {
                    let url = format!("{}{}", self.origin, request.uri());
                    *request.uri_mut() = url.parse().unwrap();
                }
                sender.ready().await?;
                sender.send_request(request).await
            }
        }
    }

    /// Sends `request` and buffers the complete response.
    #[track_caller]
    pub fn try_send(&mut self, request: Request<Body>) -> hyper::Result<BufferedResponse> {
        block_on(&self.runtime.clone(), async {
            let (head, body) = self.send_streaming(request).await?.into_parts();
            let body = body.collect().await?;
            Ok(BufferedResponse {
                status: head.status.as_u16(),
                headers: head.headers,
                trailers: body.trailers().cloned().unwrap_or_default(),
                body: body.to_bytes(),
            })
        })
    }

    #[track_caller]
    pub fn send(&mut self, request: Request<Body>) -> BufferedResponse {
        self.try_send(request).unwrap()
    }

    /// Shorthand for [`Self::send`].
    #[track_caller]
    pub fn call(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> BufferedResponse {
        self.try_call(method, path, headers, body).unwrap()
    }

    /// Shorthand for [`Self::try_send`].
    pub fn try_call(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> hyper::Result<BufferedResponse> {
        let request = headers.iter().fold(
            Request::builder().method(method).uri(path),
            |request, &(name, value)| request.header(name, value),
        );
        self.try_send(request.body(full(body)).unwrap())
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> BufferedResponse {
        self.call("GET", path, &[], "")
    }
}

/// A complete response.
#[derive(Debug, Default)]
pub struct BufferedResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl BufferedResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Asserts that the engine refused the request for `reason`, such as `placeholder_misuse`.
    #[track_caller]
    pub fn assert_refused(&self, reason: &str) {
        let status = self.header("proxy-status").unwrap_or_default();
        assert!(status.contains(reason), "expected {reason}: {self:?}");
    }
}

/// Repeats `try_call` until the engine refuses it for a revoked or missing credential. Errors are
/// ignored, because a revocation closes the connection of a request that is in progress.
#[track_caller]
pub fn wait_for_revocation(mut try_call: impl FnMut() -> hyper::Result<BufferedResponse>) {
    crate::wait_until("the revocation", || {
        try_call().is_ok_and(|reply| {
            let status = reply.header("proxy-status").unwrap_or_default();
            status.contains("credential_unavailable")
        })
    });
}
