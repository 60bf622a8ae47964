//! One HTTP/1.1 request of the engine's own, on a connection that is used for nothing else.

use std::pin::pin;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

const ENGINE_USER_AGENT: &str = concat!("interceptor/", env!("CARGO_PKG_VERSION"));

/// Sends `request` on `stream`, asking for JSON, and returns the whole response. Fails if its body
/// exceeds `max_body_bytes`. Redirects aren't followed, because requests carry secrets.
pub async fn send_request(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    mut request: Request<Bytes>,
    max_body_bytes: usize,
) -> Result<Response<Bytes>> {
    let headers = request.headers_mut();
    headers.insert(USER_AGENT, HeaderValue::from_static(ENGINE_USER_AGENT));
    headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let mut response = pin!(async move {
        let response = sender.send_request(request.map(Full::new)).await?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, max_body_bytes).collect().await;
        let body = body.map_err(|error| {
            anyhow!("can't read the response body (limit: {max_body_bytes} bytes): {error}")
        })?;
        Ok(Response::from_parts(head, body.to_bytes()))
    });
    tokio::select! {
        response = &mut response => response,
        // `response` reports the error that ended the connection.
        _ = connection => response.await,
    }
}
