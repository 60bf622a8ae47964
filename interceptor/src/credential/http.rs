//! Sends one request to a broker or a token endpoint. Redirects are not followed, because they
//! would send the secrets to another URL.

use std::path::Path;

use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Method, Request, Response};
use interceptor_proxy::base::http_call;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use url::{Position, Url};
use zeroize::Zeroizing;

use super::blocking::run_blocking;
use crate::secret_file;
use interceptor_proxy::dial::{Alpn, Dialer, parse_url_endpoint};

const MAX_RESPONSE_BYTES: usize = 256 * 1024;

/// The variable parts of a request that expects a JSON response.
pub struct ApiRequest {
    pub method: Method,
    pub content_type: &'static str,
    pub authorization: Option<Zeroizing<String>>,
    pub body: Bytes,
}

impl ApiRequest {
    /// Sends the request to `url` over TLS, and returns the buffered response.
    pub async fn send_to_url(self, url: &Url, dialer: &Dialer) -> anyhow::Result<Response<Bytes>> {
        let endpoint = parse_url_endpoint(url).context("the URL has no valid host")?;
        let stream = dialer.connect_tls(&endpoint, Alpn::Http1).await?;
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let target = &url[Position::BeforePath..Position::AfterQuery];
        self.send(stream, host, target).await
    }

    /// Sends the request to the Unix socket at `path`, and returns the buffered response.
    pub async fn send_to_socket(self, path: &Path) -> anyhow::Result<Response<Bytes>> {
        let connect = async {
            let path = path.to_owned();
            let resolve = move || Ok(secret_file::resolve(&path, secret_file::WRITE, |_| {})?);
            let socket = run_blocking(resolve).await?;
            anyhow::Ok(UnixStream::connect(socket.file.path()).await?)
        };
        let stream = connect.await;
        let stream = stream.with_context(|| format!("can't connect to {}", path.display()))?;
        self.send(stream, "localhost", "/").await
    }

    async fn send(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        host: &str,
        target: &str,
    ) -> anyhow::Result<Response<Bytes>> {
        let mut request = Request::builder()
            .method(self.method)
            .uri(target)
            .header(HOST, host)
            .header(CONTENT_TYPE, self.content_type);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, HeaderValue::from_str(authorization)?);
        }
        http_call::send_request(stream, request.body(self.body)?, MAX_RESPONSE_BYTES).await
    }
}
