//! The roots that servers are verified against: the system's, and a policy's `ca_file`.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::client_certificate::RequestDetector;
use super::verifier::PinningVerifier;
use crate::base::tls_provider;

/// Eight tickets for each of eight servers.
const MAX_CACHED_SESSIONS: usize = 64;

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        tracing::warn!("this host trusts no CA: install the ca-certificates package");
    }
    roots
});

/// Reads the system's roots now, for a process that is about to lose access to files.
pub fn load_system_roots() {
    LazyLock::force(&SYSTEM_ROOTS);
}

/// The system's roots use more memory than an idle sandbox, so sandboxes with the same `ca_file`
/// share one copy.
#[derive(Default)]
pub struct TrustStores(Mutex<HashMap<Option<Arc<str>>, Weak<Trust>>>);

impl TrustStores {
    /// Returns the store that has the system's roots and the certificates in `ca_pem`.
    pub fn get_or_create(&self, ca_pem: Option<Arc<str>>) -> anyhow::Result<Arc<Trust>> {
        let mut stores = self.0.lock();
        if let Some(trust) = stores.get(&ca_pem).and_then(Weak::upgrade) {
            return Ok(trust);
        }
        let (private_roots, certificates) = match &ca_pem {
            Some(pem) => parse_roots(pem.as_bytes())?,
            None => (RootCertStore::empty(), Vec::new()),
        };
        let trust = Arc::new(Trust {
            private_roots,
            certificates: certificates.into(),
            ca_pem: ca_pem.clone(),
            all_roots: OnceLock::new(),
        });
        stores.retain(|_, trust| trust.strong_count() > 0);
        stores.insert(ca_pem, Arc::downgrade(&trust));
        Ok(trust)
    }
}

/// Returns the certificates in `pem`, both as roots and whole.
fn parse_roots(pem: &[u8]) -> anyhow::Result<(RootCertStore, Vec<CertificateDer<'static>>)> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let mut roots = RootCertStore::empty();
    let mut certificates = Vec::new();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        let added = certificate
            .ok()
            .filter(|der| roots.add(der.clone()).is_ok());
        certificates.push(added.context("a certificate in it is damaged")?);
    }
    ensure!(
        !roots.is_empty(),
        "it holds no PEM certificate; convert DER with `openssl x509 -inform der`"
    );
    Ok((roots, certificates))
}

/// The roots for one `ca_file`.
pub struct Trust {
    pub ca_pem: Option<Arc<str>>,
    private_roots: RootCertStore,
    certificates: Arc<[CertificateDer<'static>]>,
    all_roots: OnceLock<Arc<RootCertStore>>,
}

impl Trust {
    /// Returns a connector with its own session cache.
    pub async fn create_connector(self: &Arc<Self>) -> io::Result<TlsConnector> {
        let roots = match self.all_roots.get() {
            Some(roots) => roots.clone(),
            None => {
                let trust = self.clone();
                tokio::task::spawn_blocking(move || trust.load_all_roots()).await?
            }
        };
        let provider = tls_provider::get_provider();
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let builder = if self.certificates.is_empty() {
            builder.with_root_certificates(roots)
        } else {
            let chain_verifier = WebPkiServerVerifier::builder_with_provider(roots, provider);
            let verifier = PinningVerifier {
                chain_verifier: chain_verifier.build().map_err(io::Error::other)?,
                certificates: self.certificates.clone(),
            };
            (builder.dangerous()).with_custom_certificate_verifier(Arc::new(verifier))
        };
        let mut config = builder.with_client_cert_resolver(Arc::new(RequestDetector));
        config.resumption = Resumption::in_memory_sessions(MAX_CACHED_SESSIONS);
        Ok(Arc::new(config).into())
    }

    fn load_all_roots(&self) -> Arc<RootCertStore> {
        let merge = || {
            let roots = [self.private_roots.roots.as_slice(), &SYSTEM_ROOTS.roots].concat();
            Arc::new(RootCertStore { roots })
        };
        self.all_roots.get_or_init(merge).clone()
    }
}
