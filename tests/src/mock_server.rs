//! A mock server that records its requests.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, Uri, Version};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Channel, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::TestEnv;

/// The body of a test's request or response.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type BodySender = http_body_util::channel::Sender<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    let body = Full::new(bytes.into());
    body.map_err(|never| match never {}).boxed_unsync()
}

/// Returns a streaming body and its sender of data and trailers. Dropping the sender ends the body.
pub fn channel() -> (BodySender, Body) {
    let (sender, body) = Channel::new(1);
    (sender, body.boxed_unsync())
}

pub fn text(status: u16, body: impl Into<Bytes>) -> Response<Body> {
    Response::builder().status(status).body(full(body)).unwrap()
}

pub fn json(status: u16, body: &Value) -> Response<Body> {
    let mut response = text(status, body.to_string());
    let media_type = "application/json".parse().unwrap();
    response.headers_mut().insert("content-type", media_type);
    response
}

/// Any connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// A request as the server received it.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    /// The zero-based index of the connection that carried the request.
    pub connection: usize,
    pub version: Version,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl RecordedRequest {
    fn from_head(connection: usize, request: &Request<Incoming>) -> Self {
        Self {
            connection,
            version: request.version(),
            method: request.method().clone(),
            uri: request.uri().clone(),
            headers: request.headers().clone(),
            body: Bytes::new(),
            trailers: HeaderMap::new(),
        }
    }

    pub fn path(&self) -> &str {
        self.uri.path()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Returns the decoded query parameter `name`.
    pub fn query(&self, name: &str) -> Option<String> {
        find_form_field(self.uri.query()?.as_bytes(), name)
    }

    /// Returns the decoded field `name` of a form-encoded body.
    pub fn form(&self, name: &str) -> Option<String> {
        find_form_field(&self.body, name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

fn find_form_field(form: &[u8], name: &str) -> Option<String> {
    form_urlencoded::parse(form).find_map(|(key, value)| (key == name).then(|| value.into_owned()))
}

#[derive(Default)]
struct Recording {
    connections: AtomicUsize,
    requests: Mutex<Vec<RecordedRequest>>,
}

/// A server on the test's loopback interface. Dropping it closes its listener and its connections.
pub struct MockServer {
    hosts: Vec<String>,
    address: SocketAddr,
    recording: Arc<Recording>,
    task: AbortHandle,
}

impl MockServer {
    /// Returns a builder for an HTTPS server (HTTP/2 and HTTP/1.1) with a certificate for `hosts`
    /// from the test CA.
    pub fn tls(env: &TestEnv, hosts: &[&str]) -> MockServerBuilder {
        let builder = Self::plain(env, hosts).tls_config(env.ca().tls_server(hosts));
        builder.alpn(&["h2", "http/1.1"])
    }

    pub fn plain(env: &TestEnv, hosts: &[&str]) -> MockServerBuilder {
        MockServerBuilder {
            runtime: env.runtime().clone(),
            hosts: hosts.iter().map(|&host| host.to_owned()).collect(),
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            tls: None,
            recording: Arc::default(),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns each host with the server's port, for [`TestEnv::write_policy_with_routes`].
    pub fn routes(&self) -> impl Iterator<Item = (&str, u16)> {
        self.hosts
            .iter()
            .map(|host| (host.as_str(), self.address.port()))
    }

    /// Returns the recorded requests, oldest first.
    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.recording.requests.lock().unwrap().clone()
    }

    /// Returns the number of accepted TCP connections.
    pub fn connection_count(&self) -> usize {
        self.recording.connections.load(Ordering::SeqCst)
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Configures a [`MockServer`]. A `respond_with*` or `serve_*` method sets the handler and starts
/// it.
#[must_use]
pub struct MockServerBuilder {
    runtime: Handle,
    hosts: Vec<String>,
    address: SocketAddr,
    tls: Option<ServerConfig>,
    recording: Arc<Recording>,
}

impl MockServerBuilder {
    /// Listens on `address` instead of an ephemeral port of 127.0.0.1.
    pub fn bind_to(self, address: SocketAddr) -> Self {
        Self { address, ..self }
    }

    /// Replaces the TLS configuration, for example with a certificate for another name.
    pub fn tls_config(self, config: ServerConfig) -> Self {
        let tls = Some(config);
        Self { tls, ..self }
    }

    /// Offers only `protocols` in ALPN, such as `["http/1.1"]`.
    pub fn alpn(mut self, protocols: &[&str]) -> Self {
        let tls = self.tls.as_mut().expect("ALPN needs TLS");
        tls.alpn_protocols = protocols
            .iter()
            .map(|name| name.as_bytes().to_vec())
            .collect();
        self
    }

    /// Reads and records each complete request, and responds with the result of `handler`. A
    /// truncated request isn't recorded.
    pub fn respond_with(
        self,
        handler: impl Fn(RecordedRequest) -> Response<Body> + Send + Sync + 'static,
    ) -> MockServer {
        self.respond_with_async(move |request| ready(handler(request)))
    }

    /// Like [`Self::respond_with`], for an async `handler`.
    pub fn respond_with_async<F: Future<Output = Response<Body>> + Send + 'static>(
        self,
        handler: impl Fn(RecordedRequest) -> F + Send + Sync + 'static,
    ) -> MockServer {
        let (recording, handler) = (self.recording.clone(), Arc::new(handler));
        self.serve_http(move |mut recorded, request| {
            let (recording, handler) = (recording.clone(), handler.clone());
            async move {
                let Ok(body) = request.into_body().collect().await else {
                    return text(400, "the request body is truncated");
                };
                recorded.trailers = body.trailers().cloned().unwrap_or_default();
                recorded.body = body.to_bytes();
                recording.requests.lock().unwrap().push(recorded.clone());
                handler(recorded).await
            }
        })
    }

    /// Records only each request's head, and passes the request to `handler` with its body unread.
    /// For streams and upgrades.
    pub fn serve_streaming<F: Future<Output = Response<Body>> + Send + 'static>(
        self,
        handler: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    ) -> MockServer {
        let recording = self.recording.clone();
        self.serve_http(move |recorded, request| {
            recording.requests.lock().unwrap().push(recorded);
            handler(request)
        })
    }

    /// Passes each connection to `handler`, after any TLS handshake. Records no requests.
    pub fn serve_raw<F: Future<Output = ()> + Send + 'static>(
        self,
        handler: impl Fn(Box<dyn Stream>) -> F + Send + Sync + 'static,
    ) -> MockServer {
        self.listen(move |_, stream| handler(stream))
    }

    fn serve_http<F: Future<Output = Response<Body>> + Send + 'static>(
        self,
        handler: impl Fn(RecordedRequest, Request<Incoming>) -> F + Send + Sync + 'static,
    ) -> MockServer {
        let handler = Arc::new(handler);
        self.listen(move |connection, stream| {
            let handler = handler.clone();
            let service = service_fn(move |request| {
                let response = handler(RecordedRequest::from_head(connection, &request), request);
                async { Ok::<_, Infallible>(response.await) }
            });
            async {
                let _ = auto::Builder::new(TokioExecutor::new())
                    .serve_connection_with_upgrades(TokioIo::new(stream), service)
                    .await;
            }
        })
    }

    fn listen<F: Future<Output = ()> + Send + 'static>(
        mut self,
        handler: impl Fn(usize, Box<dyn Stream>) -> F + Send + Sync + 'static,
    ) -> MockServer {
        let tls = self.tls.take().map(Arc::new).map(TlsAcceptor::from);
        let handler = Arc::new(handler);
        self.accept_tcp(move |index, tcp| {
            let (tls, handler) = (tls.clone(), handler.clone());
            async move {
                let stream: Box<dyn Stream> = match tls {
                    Some(tls) => Box::new(tls.accept(tcp).await?),
                    None => Box::new(tcp),
                };
                handler(index, stream).await;
                Ok(())
            }
        })
    }

    /// Passes each connection's index and socket to `handler`, without a TLS handshake.
    pub(crate) fn accept_tcp<F: Future<Output = io::Result<()>> + Send + 'static>(
        self,
        handler: impl Fn(usize, TcpStream) -> F + Send + 'static,
    ) -> MockServer {
        let listener = TcpListener::bind(self.address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let recording = self.recording.clone();
        let task = self.runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            let mut connections = JoinSet::new();
            loop {
                let (tcp, _) = listener.accept().await.unwrap();
                let index = recording.connections.fetch_add(1, Ordering::SeqCst);
                while connections.try_join_next().is_some() {}
                if tcp.set_nodelay(true).is_ok() {
                    connections.spawn(handler(index, tcp));
                }
            }
        });
        MockServer {
            hosts: self.hosts,
            address,
            recording: self.recording,
            task: task.abort_handle(),
        }
    }
}
