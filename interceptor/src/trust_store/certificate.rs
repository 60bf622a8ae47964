//! The fields of a CA certificate by which trust stores index it.

use anyhow::{Context, Result};
use aws_lc_rs::digest::{Digest, SHA1_FOR_LEGACY_USE_ONLY, digest};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use yasna::{ASN1Result, BERReader};

/// A sandbox's self-signed CA certificate.
pub struct CaCertificate {
    /// The whole certificate.
    pub der: CertificateDer<'static>,
    /// The serial number, as a DER `INTEGER`.
    pub(super) serial_number: Vec<u8>,
    /// The subject, which is also the issuer, as a DER `Name`.
    pub(super) name: Vec<u8>,
}

impl CaCertificate {
    /// Parses the first certificate in `pem`, which must be X.509 version 3.
    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        let der = CertificateDer::from_pem_slice(pem).context("the CA certificate is not PEM")?;
        let parse = || {
            let fields = split_sequence(split_sequence(&der).ok()?.first()?).ok()?;
            let [_version, serial_number, _algorithm, issuer, ..] = fields.as_slice() else {
                return None;
            };
            Some((serial_number.clone(), issuer.clone()))
        };
        let (serial_number, name) = parse().context("the CA certificate is not X.509")?;
        Ok(Self {
            der,
            serial_number,
            name,
        })
    }

    /// Returns the file name under which OpenSSL looks for this certificate in a directory.
    pub fn compute_hashed_file_name(&self) -> Result<String> {
        let mut canonical_name = Vec::new();
        for component in split_sequence(&self.name)? {
            canonical_name.extend(canonicalize_name_component(&component)?);
        }
        let hash = compute_sha1(&canonical_name);
        let prefix = u32::from_le_bytes(hash.as_ref()[..4].try_into()?);
        Ok(format!("{prefix:08x}.0"))
    }
}

/// Returns the certificate `der` as a PEM block.
pub fn encode_pem(der: &CertificateDer<'_>) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_config(&Pem::new("CERTIFICATE", der.to_vec()), config)
}

pub(super) fn compute_sha1(bytes: &[u8]) -> Digest {
    digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes)
}

fn split_sequence(der: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    yasna::parse_der(der, |reader| {
        reader.collect_sequence_of(|element| element.read_der())
    })
}

/// Returns a relative distinguished name in the form that OpenSSL hashes: each value is in ASCII
/// lowercase, with its whitespace trimmed and collapsed.
fn canonicalize_name_component(der: &[u8]) -> ASN1Result<Vec<u8>> {
    let read_attribute = |reader: BERReader<'_, '_>| {
        reader.read_sequence(|fields| {
            Ok((fields.next().read_oid()?, fields.next().read_utf8string()?))
        })
    };
    let attributes = yasna::parse_der(der, |reader| reader.collect_set_of(read_attribute))?;
    Ok(yasna::construct_der(|writer| {
        writer.write_set_of(|set| {
            for (oid, value) in &attributes {
                let words: Vec<_> = value.split_ascii_whitespace().collect();
                let value = words.join(" ").to_ascii_lowercase();
                set.next().write_sequence(|fields| {
                    fields.next().write_oid(oid);
                    fields.next().write_utf8_string(&value);
                });
            }
        });
    }))
}
