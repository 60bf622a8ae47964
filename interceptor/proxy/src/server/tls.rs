//! Terminates a sandbox's TLS with a leaf from its own CA.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::server::{Acceptor, ResolvesServerCertUsingSni, ServerSessionMemoryCache};
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use crate::audit::EventKind;
use crate::base::host::Endpoint;
use crate::base::refusal::Reason;
use crate::base::stream::Readahead;
use crate::base::tls_provider;
use crate::sandbox::Sandbox;

const MAX_CACHED_SESSIONS: usize = 64;

/// Everything except the leaf and the session cache, which are the sandbox's own.
static BASE_CONFIG: LazyLock<ServerConfig> = LazyLock::new(|| {
    let mut config = ServerConfig::builder_with_provider(tls_provider::get_provider())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
    config.ignore_client_order = true;
    config.send_tls13_tickets = 1;
    config.alpn_protocols = [&b"h2"[..], b"http/1.1", b"http/1.0"].map(Vec::from).into();
    config
});

/// Completes the handshake. Also returns the connection's endpoint: its SNI, or else `endpoint`.
///
/// A name that the policy lacks gets a leaf too, so that the refusal can be read.
pub(super) async fn accept_tls(
    sandbox: &Sandbox,
    socket: TcpStream,
    endpoint: Endpoint,
) -> Option<(TlsStream<Readahead<TcpStream>>, Endpoint)> {
    accept_tls_with(sandbox, socket, endpoint, |_, _| {}).await
}

/// Like [`accept_tls`], after `configure` has seen the settings and the leaf's DER encoding.
pub(super) async fn accept_tls_with(
    sandbox: &Sandbox,
    socket: TcpStream,
    mut endpoint: Endpoint,
    configure: impl FnOnce(&mut ServerConfig, &[u8]),
) -> Option<(TlsStream<Readahead<TcpStream>>, Endpoint)> {
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), Readahead::new(socket)).await?;
        if let Some(name) = start.client_hello().server_name() {
            endpoint.host = name
                .parse()
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        }
        let leaf = sandbox.authority.get_or_issue_certificate(&endpoint.host);
        let leaf = leaf.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let mut config = BASE_CONFIG.clone();
        config.session_storage = sandbox
            .tls_sessions
            .get_or_init(|| ServerSessionMemoryCache::new(MAX_CACHED_SESSIONS))
            .clone();
        configure(&mut config, &leaf.cert[0]);
        config.cert_resolver = Arc::new(SingleCertAndKey::from(leaf));
        start.into_stream(Arc::new(config)).await
    };
    match handshake.await {
        Ok(stream) => Some((stream, endpoint)),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            let refusal = Reason::ClientTlsFailed.with_message(describe_handshake_error(&error));
            sandbox.record_refusal(EventKind::Connection, &endpoint.to_string(), &refusal);
            None
        }
        Err(_) => None,
    }
}

fn describe_handshake_error(error: &io::Error) -> String {
    const TRUST_ADVICE: &str = "Make it trust the kit's ca.pem. If it pins certificates, list the \
        host in `[allow] tcp`, where it gets no credential";
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::AlertReceived(
            alert @ (AlertDescription::UnknownCA
            | AlertDescription::BadCertificate
            | AlertDescription::CertificateUnknown
            | AlertDescription::UnsupportedCertificate),
        )) => {
            format!("the client doesn't trust the sandbox's CA (alert {alert:?}). {TRUST_ADVICE}")
        }
        // In TLS 1.3, some clients send that alert unencrypted, or under an unexpected key.
        Some(rustls::Error::DecryptError) => format!(
            "the client aborted the TLS handshake after the certificate, so it probably doesn't \
             trust the sandbox's CA. {TRUST_ADVICE}"
        ),
        Some(rustls::Error::PeerIncompatible(cause)) => format!(
            "the client supports none of the engine's TLS parameters ({cause:?}). It needs TLS 1.2 \
             or 1.3, with ECDHE and an AEAD cipher"
        ),
        Some(rustls::Error::NoApplicationProtocol) => "the client's ALPN list has no HTTP \
            version. Another protocol needs the host in `[allow] tcp`"
            .into(),
        _ => format!("the TLS handshake with the client failed: {error}"),
    }
}
