//! Generates the trust stores for the sandbox's TLS clients.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::builder::KitBuilder;
use crate::trust_store::{CaCertificate, encode_pem, jks, nss};
use interceptor_proxy::policy::{BUNDLE_VARIABLES, Policy};

static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// Adds the CA certificate `ca_pem`, a PEM bundle, a Java trust store and an NSS database, with
/// their variables.
pub(super) fn add_trust_stores(
    builder: &mut KitBuilder,
    ca_pem: &str,
    policy: &Policy,
) -> Result<()> {
    let ca = CaCertificate::from_pem(ca_pem.as_bytes())?;
    builder.add_file(nss::DATABASE_FILE_NAME, nss::encode_database(&ca)?);
    let module_entry = nss::format_module_entry(&builder.mount);
    builder.add_file(nss::MODULE_LIST_FILE_NAME, module_entry);

    let mut roots = vec![ca.der];
    // A client sees a certificate from another CA only with TCP passthrough. Otherwise the system
    // roots are omitted: they take 400 KB and slow each client's startup.
    if !policy.allow.tcp.is_empty() {
        roots.extend(SYSTEM_ROOTS.iter().cloned());
        if let Some(path) = &policy.upstream.ca_file {
            // Copy only the certificates, because the file may also contain a private key.
            let private_roots: Vec<_> = CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .with_context(|| format!("cannot read upstream.ca_file {}", path.display()))?;
            roots.extend(private_roots);
        }
    }

    builder.add_file("ca.pem", ca_pem);
    let bundle = builder.add_file(
        "bundle.pem",
        roots.iter().map(encode_pem).collect::<String>(),
    );
    for variable in BUNDLE_VARIABLES {
        builder.set_env(variable, &bundle);
    }
    let store = builder.add_file("truststore.jks", jks::encode_store(&roots));
    let quote = if store.contains([' ', '\'']) {
        "\""
    } else {
        ""
    };
    builder.set_env(
        "JAVA_TOOL_OPTIONS",
        format!("-Djavax.net.ssl.trustStore={quote}{store}{quote}"),
    );
    Ok(())
}
