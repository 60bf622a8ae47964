//! An HTTPS server that injects a network fault at a chosen phase of a request.
//!
//! A request is *delivered* when it reaches the handler of [`FaultInjector::start_server`].

mod connection;
mod transport;

use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::{MockServer, TestEnv};

/// The timeout that [`Fault::KeepAliveTimeout`] announces and enforces.
pub const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the server does to one request or connection. A reset is a TCP RST, and a close is a TLS
/// `close_notify` followed by a FIN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Resets the next connection before its TLS handshake.
    ResetBeforeHandshake,
    /// Resets the next connection after its TLS handshake.
    ResetAfterHandshake,
    /// Resets after the request's head. The request is not delivered.
    ResetAfterHead,
    /// Resets after the first bytes of the request's body. The request is not delivered.
    ResetDuringBody,
    /// Delivers the request, and resets instead of responding.
    ResetAfterRequest,
    /// Delivers the request, and closes instead of responding.
    CloseAfterRequest,
    /// Resets after half of a response body of undeclared length.
    ResetDuringResponse,
    /// Closes after half of a response body of undeclared length.
    CloseDuringResponse,
    /// Closes after a complete response: in HTTP/2 with a GOAWAY, in HTTP/1.1 unannounced.
    CloseAfterResponse,
    /// Responds with a `Keep-Alive` header, and resets the connection at the first request after
    /// [`KEEP_ALIVE_TIMEOUT`], as when a request and the server's FIN are in flight together.
    KeepAliveTimeout,
    /// HTTP/2: sends a GOAWAY that excludes this stream and later ones. Earlier streams complete.
    GoawayBeforeRequest,
    /// HTTP/2: delivers the request, sends a GOAWAY that includes its stream, and closes.
    GoawayAfterRequest,
    /// HTTP/2: resets the stream with `REFUSED_STREAM`. The request is not delivered.
    RefuseStream,
    /// HTTP/2: delivers the request, and resets its stream with `INTERNAL_ERROR`.
    ResetStreamAfterRequest,
    /// Delivers the request and never responds.
    NoResponse,
    /// After a complete response, never reads, writes or closes the socket again.
    StallAfterResponse,
    /// After the request's head, never reads, writes or closes the socket again.
    StallAfterHead,
    /// Waits for this long before it reads the request's body, and then responds normally.
    PauseBeforeBody(Duration),
}

impl Fault {
    /// Returns whether the fault is expressed in HTTP/2 frames. In HTTP/1.1 it is a close.
    pub fn requires_http2(self) -> bool {
        matches!(
            self,
            Self::GoawayBeforeRequest
                | Self::GoawayAfterRequest
                | Self::RefuseStream
                | Self::ResetStreamAfterRequest
        )
    }

    fn applies_to_handshake(self) -> bool {
        matches!(self, Self::ResetBeforeHandshake | Self::ResetAfterHandshake)
    }
}

type ResponseFuture = Pin<Box<dyn Future<Output = Response<Bytes>> + Send>>;
type Handler = Arc<dyn Fn(Request<Bytes>) -> ResponseFuture + Send + Sync>;

/// Controls a fault-injecting server. Clones control the same server.
#[derive(Clone, Default)]
pub struct FaultInjector {
    /// Each fault that has not occurred yet, with the path of its request.
    pending_faults: Arc<Mutex<Vec<(Fault, String)>>>,
    close_signal: watch::Sender<()>,
}

impl FaultInjector {
    /// Returns a server for `host` that offers HTTP/2 and HTTP/1.1, and passes each complete
    /// request to `handler`. It listens on 127.0.0.1:443, so a client needs no port setting.
    pub fn start_server<F: Future<Output = Response<Bytes>> + Send + 'static>(
        &self,
        env: &TestEnv,
        host: &str,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> MockServer {
        let mut config = env.ca().tls_server(&[host]);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let handler: Handler = Arc::new(move |request| Box::pin(handler(request)));
        let injector = self.clone();
        MockServer::plain(env, &[host])
            .bind_to((Ipv4Addr::LOCALHOST, 443).into())
            .accept_tcp(move |_, tcp| {
                let (injector, handler) = (injector.clone(), handler.clone());
                connection::serve_connection(tcp, acceptor.clone(), injector, handler)
            })
    }

    /// Applies `fault` once, to the next request for `path`. A handshake fault ignores `path`.
    pub fn schedule_fault(&self, fault: Fault, path: &str) {
        let mut pending_faults = self.pending_faults.lock().unwrap();
        pending_faults.push((fault, path.to_owned()));
    }

    /// Returns whether a scheduled fault has not occurred yet.
    pub fn has_pending_fault(&self) -> bool {
        !self.pending_faults.lock().unwrap().is_empty()
    }

    /// Closes every open connection except the stalled ones, which only the peer can close.
    pub fn close_connections(&self) {
        self.close_signal.send_replace(());
    }

    fn take_fault(&self, predicate: impl Fn(Fault, &str) -> bool) -> Option<Fault> {
        let mut pending_faults = self.pending_faults.lock().unwrap();
        let index = pending_faults
            .iter()
            .position(|(fault, path)| predicate(*fault, path))?;
        Some(pending_faults.remove(index).0)
    }
}
