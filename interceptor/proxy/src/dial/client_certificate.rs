//! Detects a server that asks for a client certificate, so that a failure can name that cause.

use std::cell::Cell;
use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;

/// The cause of a connection that ended after such a request, before any data.
pub(crate) const CLIENT_CERTIFICATE_CAUSE: &str = "the server asked for a client certificate, \
    which the engine doesn't have. A client with its own needs the host in `[allow] tcp`";

tokio::task_local! {
    /// rustls resumes a session only with the same resolver, so the resolver can't have this state.
    static HAS_REQUEST: Cell<bool>;
}

/// Offers no certificate, and records that one was requested.
#[derive(Debug)]
pub(super) struct RequestDetector;

impl ResolvesClientCert for RequestDetector {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        HAS_REQUEST.try_with(|it| it.set(true)).ok();
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

/// Returns the output of `handshake`, and whether its server asked for a client certificate.
pub(super) async fn detect_request<F: Future>(handshake: F) -> (F::Output, bool) {
    let detect = async { (handshake.await, has_request()) };
    HAS_REQUEST.scope(Cell::new(false), detect).await
}

/// Returns whether the server of the enclosing [`detect_request`] has asked so far.
pub(super) fn has_request() -> bool {
    HAS_REQUEST.try_with(Cell::get).unwrap_or(false)
}
