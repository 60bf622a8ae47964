//! The cryptography of TLS, toward sandboxes and toward upstreams.

use std::sync::{Arc, LazyLock};

use rustls::CipherSuite;
use rustls::crypto::{CryptoProvider, aws_lc_rs};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    // Browsers prefer it too. Both its cipher and its hash cost less than those of the default.
    (provider.cipher_suites)
        .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.into()
});

/// Returns the default provider of rustls, with AES-128-GCM as its first cipher suite.
pub fn get_provider() -> Arc<CryptoProvider> {
    PROVIDER.clone()
}
