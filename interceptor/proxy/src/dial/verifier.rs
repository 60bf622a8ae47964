//! Accepts a server's certificate that is itself in `ca_file`, as OpenSSL does.
//!
//! rustls rejects a CA's certificate as that of a server, and `openssl req -x509` makes one.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use yasna::{ASN1Result, BERReader, Tag};

const COMMON_NAME_OID: [u64; 4] = [2, 5, 4, 3];
const SUBJECT_ALT_NAME_OID: [u64; 4] = [2, 5, 29, 17];

/// Verifies a certificate by its chain, unless it equals one of `certificates`. Its name, its dates
/// and the handshake's signature are checked either way.
#[derive(Debug)]
pub(super) struct PinningVerifier {
    pub chain_verifier: Arc<WebPkiServerVerifier>,
    pub certificates: Arc<[CertificateDer<'static>]>,
}

impl ServerCertVerifier for PinningVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.certificates.iter().any(|it| it == end_entity) {
            let verifier = &self.chain_verifier;
            return verifier.verify_server_cert(
                end_entity,
                intermediates,
                name,
                ocsp_response,
                now,
            );
        }
        let fields = parse_fields(end_entity).map_err(|_| CertificateError::BadEncoding)?;
        let now = now.as_secs().cast_signed();
        if now < fields.not_before {
            return Err(CertificateError::NotValidYet.into());
        }
        if now > fields.not_after {
            return Err(CertificateError::Expired.into());
        }
        let is_own_name = |it: &Vec<u8>| it.eq_ignore_ascii_case(name.to_str().as_bytes());
        if fields.has_alt_names || !fields.common_names.last().is_some_and(is_own_name) {
            verify_server_name(&ParsedCertificate::try_from(end_entity)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.chain_verifier).verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.chain_verifier).verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain_verifier.supported_verify_schemes()
    }
}

/// The parts of a certificate that rustls doesn't expose. Times are Unix seconds.
#[derive(Default)]
struct Fields {
    not_before: i64,
    not_after: i64,
    common_names: Vec<Vec<u8>>,
    has_alt_names: bool,
}

/// Parses the `TBSCertificate` of RFC 5280, 4.1. `certificate` is from the operator's file.
fn parse_fields(certificate: &[u8]) -> ASN1Result<Fields> {
    let mut fields = Fields::default();
    let parts = yasna::parse_der(certificate, |it| it.collect_sequence_of(|it| it.read_der()))?;
    yasna::parse_der(parts.first().map_or(&[], Vec::as_slice), |reader| {
        reader.read_sequence(|reader| {
            reader.read_optional(|it| it.read_tagged(Tag::context(0), |it| it.read_der()))?;
            // The serial number, the signature's algorithm and the issuer.
            for _ in 0..3 {
                reader.next().read_der()?;
            }
            (fields.not_before, fields.not_after) = (reader.next())
                .read_sequence(|it| Ok((read_time(it.next())?, read_time(it.next())?)))?;
            fields.common_names = read_common_names(reader.next())?;
            // The public key.
            reader.next().read_der()?;
            let has_alt_names = reader
                .read_optional(|it| it.read_tagged(Tag::context(3), has_alt_name_extension))?;
            fields.has_alt_names = has_alt_names == Some(true);
            Ok(())
        })
    })?;
    Ok(fields)
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<i64> {
    Ok(match reader.lookahead_tag()? {
        yasna::tags::TAG_UTCTIME => reader.read_utctime()?.datetime().unix_timestamp(),
        _ => reader.read_generalized_time()?.datetime().unix_timestamp(),
    })
}

fn read_common_names(reader: BERReader<'_, '_>) -> ASN1Result<Vec<Vec<u8>>> {
    let attributes = reader.collect_sequence_of(|reader| {
        reader.collect_set_of(|attribute| {
            attribute.read_sequence(|it| Ok((it.next().read_oid()?, it.next().read_tagged_der()?)))
        })
    })?;
    let attributes = attributes.into_iter().flatten();
    let common_names = attributes.filter(|(oid, _)| oid.components()[..] == COMMON_NAME_OID);
    Ok(common_names
        .map(|(_, name)| name.value().to_vec())
        .collect())
}

fn has_alt_name_extension(reader: BERReader<'_, '_>) -> ASN1Result<bool> {
    let oids = reader.collect_sequence_of(|extension| {
        extension.read_sequence(|reader| {
            let oid = reader.next().read_oid()?;
            // Whether it is critical, and its value.
            reader.read_optional(|it| it.read_bool())?;
            reader.next().read_der()?;
            Ok(oid)
        })
    })?;
    Ok((oids.iter()).any(|oid| oid.components()[..] == SUBJECT_ALT_NAME_OID))
}
