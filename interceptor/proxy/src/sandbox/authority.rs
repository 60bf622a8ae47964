//! A sandbox's own certificate authority, and the leaves that it issues.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;
use time::{Duration, OffsetDateTime};

use crate::base::host::Host;
use crate::ipc::StoredAuthority;

/// P-256 signs several times faster than P-384, which is rcgen's default, and every client has it.
static ALGORITHM: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
/// How far a client's clock may be from the engine's, either way.
const CLOCK_SKEW: Duration = Duration::days(1);
const LEAF_LIFETIME: Duration = Duration::days(6);
/// A workload reads its trust store once, so the CA must outlast any sandbox.
const CA_LIFETIME: Duration = Duration::days(3650);
/// X.509's bound on a common name.
const MAX_COMMON_NAME: usize = 64;

/// Issues and caches the leaf certificates of one sandbox.
pub(crate) struct CertificateAuthority {
    stored: StoredAuthority,
    /// Parsed on first use, so that a new proxy process is ready sooner.
    issuer: OnceLock<Issuer<'static, KeyPair>>,
    max_leaves: AtomicUsize,
    leaves: RwLock<HashMap<Host, Leaf>>,
}

struct Leaf {
    issued: OffsetDateTime,
    key: Arc<CertifiedKey>,
}

/// Returns a new CA for the sandbox `id`.
pub fn generate_authority(id: &str) -> Result<StoredAuthority> {
    let mut name = format!("interceptor sandbox {id}");
    name.truncate(name.floor_char_boundary(MAX_COMMON_NAME));
    let key = KeyPair::generate_for(ALGORITHM)?;
    Ok(StoredAuthority {
        certificate: build_ca_params(&name).self_signed(&key)?.pem(),
        key: key.serialize_pem(),
        name,
    })
}

/// Fails if the proxy could not use `stored`.
pub fn check_authority(stored: &StoredAuthority) -> Result<()> {
    parse_issuer(stored).map(drop)
}

fn parse_issuer(stored: &StoredAuthority) -> Result<Issuer<'static, KeyPair>> {
    let key = KeyPair::from_pem_and_sign_algo(&stored.key, ALGORITHM)
        .context("the saved CA key is damaged")?;
    Ok(Issuer::new(build_ca_params(&stored.name), key))
}

impl CertificateAuthority {
    /// Returns the CA in `stored`. It caches no leaf until [`Self::set_max_leaves`] is called.
    pub fn from_stored(stored: &StoredAuthority) -> Self {
        Self {
            stored: stored.clone(),
            issuer: OnceLock::new(),
            max_leaves: AtomicUsize::new(0),
            leaves: RwLock::default(),
        }
    }

    fn get_issuer(&self) -> Result<&Issuer<'static, KeyPair>> {
        if let Some(issuer) = self.issuer.get() {
            return Ok(issuer);
        }
        let issuer = parse_issuer(&self.stored)?;
        Ok(self.issuer.get_or_init(|| issuer))
    }

    pub fn set_max_leaves(&self, max_leaves: usize) {
        self.max_leaves.store(max_leaves, Relaxed);
    }

    pub fn get_or_issue_certificate(&self, host: &Host) -> Result<Arc<CertifiedKey>> {
        self.get_or_issue_at(host, OffsetDateTime::now_utc())
    }

    fn get_or_issue_at(&self, host: &Host, now: OffsetDateTime) -> Result<Arc<CertifiedKey>> {
        if let Some(leaf) = self.leaves.read().get(host)
            && (leaf.issued..leaf.issued + LEAF_LIFETIME).contains(&now)
        {
            return Ok(Arc::clone(&leaf.key));
        }
        let key = Arc::new(self.issue(host, now)?);
        let mut leaves = self.leaves.write();
        leaves.insert(
            host.clone(),
            Leaf {
                issued: now,
                key: Arc::clone(&key),
            },
        );
        while leaves.len() > self.max_leaves.load(Relaxed)
            && let Some((oldest, _)) = leaves.iter().min_by_key(|(_, leaf)| leaf.issued)
        {
            let oldest = oldest.clone();
            leaves.remove(&oldest);
        }
        Ok(key)
    }

    fn issue(&self, host: &Host, now: OffsetDateTime) -> Result<CertifiedKey> {
        let mut params = CertificateParams::new(list_subject_names(host.as_str()))?;
        let common_name = Some(host.as_str()).filter(|name| name.len() <= MAX_COMMON_NAME);
        params.distinguished_name = build_subject(common_name);
        params.not_before = now - CLOCK_SKEW;
        params.not_after = now + LEAF_LIFETIME + CLOCK_SKEW;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Strict verifiers, CPython 3.13 among them, require it.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(ALGORITHM)?;
        let certificate = params.signed_by(&key, self.get_issuer()?)?;
        let signer = any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialized_der()).into())?;
        Ok(CertifiedKey::new(vec![certificate.into()], signer))
    }
}

fn build_ca_params(name: &str) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name = build_subject(Some(name));
    params.not_before = now - CLOCK_SKEW;
    params.not_after = now + CA_LIFETIME;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn build_subject(common_name: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationName, "interceptor");
    if let Some(name) = common_name {
        subject.push(DnType::CommonName, name);
    }
    subject
}

/// Some verifiers ignore a name with `_`, as in Snowflake's accounts, yet match it to a wildcard.
fn list_subject_names(host: &str) -> Vec<String> {
    let wildcard = host
        .split_once('.')
        .filter(|(label, parent)| label.contains('_') && parent.contains('.'))
        .map(|(_, parent)| format!("*.{parent}"));
    [host.to_owned()].into_iter().chain(wildcard).collect()
}

#[cfg(test)]
mod tests {
    use rustls::client::{WebPkiServerVerifier, danger::ServerCertVerifier};
    use rustls::pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject};

    use super::*;

    fn parse_host(name: &str) -> Host {
        name.parse().unwrap()
    }

    fn create_authority(id: &str, max_leaves: usize) -> (CertificateAuthority, StoredAuthority) {
        let stored = generate_authority(id).unwrap();
        let authority = CertificateAuthority::from_stored(&stored);
        authority.set_max_leaves(max_leaves);
        (authority, stored)
    }

    fn verify_leaf(
        trusted: &StoredAuthority,
        leaf: &CertifiedKey,
        name: &str,
        at: OffsetDateTime,
    ) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        let ca = CertificateDer::from_pem_slice(trusted.certificate.as_bytes()).unwrap();
        roots.add(ca).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.into());
        let at = UnixTime::since_unix_epoch((at - OffsetDateTime::UNIX_EPOCH).unsigned_abs());
        let name = ServerName::try_from(name).unwrap();
        let verifier = verifier.build().unwrap();
        verifier
            .verify_server_cert(&leaf.cert[0], &[], &name, &[], at)
            .is_ok()
    }

    #[test]
    fn leaf_is_valid_only_for_its_name_and_sandbox() {
        let [(authority, own), (_, other)] = [(); 2].map(|()| create_authority("box", 8));
        let now = OffsetDateTime::now_utc();
        let long = format!("{}.{}.com", "a".repeat(60), "b".repeat(35));
        for name in [
            "example.com",
            &long,
            "my_org.snowflakecomputing.com",
            "192.0.2.1",
        ] {
            let leaf = authority
                .get_or_issue_certificate(&parse_host(name))
                .unwrap();
            assert!(verify_leaf(&own, &leaf, name, now), "{name}");
            assert!(!verify_leaf(&own, &leaf, "other.example", now), "{name}");
            assert!(!verify_leaf(&other, &leaf, name, now), "{name}");
        }
    }

    #[test]
    fn leaf_is_reissued_before_it_expires() {
        let (authority, stored) = create_authority("box", 8);
        let start = OffsetDateTime::now_utc();
        let mut leaves = Vec::new();
        for now in (0..60).map(|step| start + Duration::hours(12 * step)) {
            let leaf = authority
                .get_or_issue_at(&parse_host("example.com"), now)
                .unwrap();
            for skew in [-Duration::HOUR, Duration::HOUR] {
                assert!(verify_leaf(&stored, &leaf, "example.com", now + skew));
            }
            leaves.push(leaf);
        }
        leaves.dedup_by(|a, b| Arc::ptr_eq(a, b));
        assert_eq!(leaves.len(), 5);
    }

    #[test]
    fn restored_authority_issues_trusted_leaves() {
        let first = generate_authority(&"long-é".repeat(20)).unwrap();
        let json = serde_json::to_string(&first).unwrap();
        let second = CertificateAuthority::from_stored(&serde_json::from_str(&json).unwrap());
        let leaf = second
            .get_or_issue_certificate(&parse_host("example.com"))
            .unwrap();
        assert!(verify_leaf(
            &first,
            &leaf,
            "example.com",
            OffsetDateTime::now_utc()
        ));
    }

    #[test]
    fn leaf_cache_is_bounded() {
        let (authority, _) = create_authority("box", 4);
        for n in 0..20 {
            authority
                .get_or_issue_certificate(&parse_host(&format!("{n}.example.com")))
                .unwrap();
        }
        assert_eq!(authority.leaves.read().len(), 4);
    }
}
