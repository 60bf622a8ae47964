//! Dial errors: a detailed message for the operator, and a redacted one for the sandbox.

use std::io;
use std::net::IpAddr;

use rustls::{AlertDescription, CertificateError};

use super::client_certificate::CLIENT_CERTIFICATE_CAUSE;
use crate::base::host::Endpoint;
use crate::base::refusal::{Reason, Refusal};

/// A failure to connect to an endpoint. Its `Display` text is for the operator only.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {endpoint}: {kind}")]
pub struct DialError {
    endpoint: Endpoint,
    kind: DialErrorKind,
}

/// The step of a dial that failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum DialErrorKind {
    #[error("DNS resolution failed: {0}")]
    Lookup(io::Error),
    #[error(
        "{0} is not a public address; if that is intended, list the host in [upstream] private"
    )]
    PrivateAddress(IpAddr),
    #[error("{0}")]
    Connect(io::Error),
    #[error("the connection through the HTTP proxy failed: {0}")]
    Proxy(io::Error),
    #[error("the HTTP proxy refused CONNECT with the status {0}")]
    TunnelRefused(u16),
    #[error("{0}; if the host uses a private CA, set [upstream] ca_file")]
    Certificate(io::Error),
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("{CLIENT_CERTIFICATE_CAUSE}")]
    ClientCertificate,
    #[error("the connection attempt timed out")]
    TimedOut,
}

impl DialErrorKind {
    /// Classifies the `error` of a TLS handshake. `has_certificate_request` says that the server
    /// asked for a client certificate.
    pub(super) fn from_handshake(error: io::Error, has_certificate_request: bool) -> Self {
        match get_tls_error(&error) {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Certificate(error),
            _ if has_certificate_request => Self::ClientCertificate,
            _ => Self::Tls(error),
        }
    }
}

fn get_tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Returns the cause of a failed handshake, without the names in the server's certificate.
fn describe_tls_error(error: &io::Error) -> &'static str {
    use CertificateError::*;
    match get_tls_error(error) {
        Some(rustls::Error::InvalidCertificate(cause)) => match cause {
            Expired | ExpiredContext { .. } => "certificate verification failed: it has expired",
            NotValidYet | NotValidYetContext { .. } => {
                "certificate verification failed: it is not valid yet"
            }
            NotValidForName | NotValidForNameContext { .. } => {
                "certificate verification failed: its subjectAltName lacks the host"
            }
            _ => {
                "certificate verification failed: it has no valid chain to a trusted CA. A private \
                 CA or a self-signed certificate belongs in `[upstream] ca_file`"
            }
        },
        Some(
            rustls::Error::PeerIncompatible(_)
            | rustls::Error::AlertReceived(
                AlertDescription::ProtocolVersion | AlertDescription::HandshakeFailure,
            ),
        ) => "the TLS handshake failed: the engine needs TLS 1.2 or 1.3, ECDHE and an AEAD cipher",
        Some(rustls::Error::InvalidMessage(_)) => {
            "the TLS handshake failed: the server's reply is not TLS"
        }
        _ => "the TLS handshake failed",
    }
}

impl DialError {
    pub(super) fn new(endpoint: &Endpoint, kind: DialErrorKind) -> Self {
        Self {
            endpoint: endpoint.clone(),
            kind,
        }
    }

    pub(super) fn is_proxy_error(&self) -> bool {
        matches!(
            self.kind,
            DialErrorKind::Proxy(_) | DialErrorKind::TunnelRefused(_)
        )
    }

    /// Returns the error for the sandbox. It omits resolved addresses and the HTTP proxy, which
    /// would disclose the host's network.
    pub fn to_refusal(&self) -> Refusal {
        let cause = match &self.kind {
            DialErrorKind::Lookup(_) => "DNS resolution failed",
            DialErrorKind::PrivateAddress(_) => "the host does not have a public address",
            DialErrorKind::Connect(_)
            | DialErrorKind::Proxy(_)
            | DialErrorKind::TunnelRefused(_) => "the connection failed",
            DialErrorKind::Certificate(error) | DialErrorKind::Tls(error) => {
                describe_tls_error(error)
            }
            DialErrorKind::ClientCertificate => CLIENT_CERTIFICATE_CAUSE,
            DialErrorKind::TimedOut => "the connection attempt timed out",
        };
        let Self { endpoint, kind } = self;
        let refusal = Reason::UpstreamUnreachable
            .with_message(format!("cannot connect to {endpoint}: {cause}"));
        match kind {
            DialErrorKind::PrivateAddress(_) => refusal
                .permanent()
                .with_remedy(format!("[upstream] private = [\"{}\"]", endpoint.host)),
            DialErrorKind::Certificate(_) => refusal.permanent(),
            _ => refusal,
        }
    }
}
