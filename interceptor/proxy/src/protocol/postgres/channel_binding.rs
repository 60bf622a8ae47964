//! The `tls-server-end-point` channel binding of RFC 5929.

use aws_lc_rs::digest::{Digest, SHA256, SHA384, SHA512, digest};

/// Returns the hash of the DER `certificate` under its signature's hash function. Returns `None` if
/// the signature algorithm names none, as Ed25519 and RSA-PSS don't.
pub(crate) fn hash_certificate(certificate: &[u8]) -> Option<Digest> {
    let identifier = yasna::parse_der(certificate, |reader| {
        reader.read_sequence(|fields| {
            fields.next().read_der()?;
            let identifier = fields.next().read_sequence(|algorithm| {
                let identifier = algorithm.next().read_oid()?;
                algorithm.read_optional(|parameters| parameters.read_der())?;
                Ok(identifier)
            })?;
            fields.next().read_der()?;
            Ok(identifier)
        })
    });
    // RSA, then ECDSA. SHA-256 replaces MD5 and SHA-1, which a certificate in `ca_file` can have.
    let algorithm = match identifier.ok()?.components()[..] {
        [1, 2, 840, 113_549, 1, 1, 4 | 5 | 11]
        | [1, 2, 840, 10_045, 4, 1]
        | [1, 2, 840, 10_045, 4, 3, 2] => &SHA256,
        [1, 2, 840, 113_549, 1, 1, 12] | [1, 2, 840, 10_045, 4, 3, 3] => &SHA384,
        [1, 2, 840, 113_549, 1, 1, 13] | [1, 2, 840, 10_045, 4, 3, 4] => &SHA512,
        _ => return None,
    };
    Some(digest(algorithm, certificate))
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair};

    use super::*;

    #[test]
    fn hash_function_is_that_of_signature() {
        for (signature, expected_algorithm) in [
            (&rcgen::PKCS_RSA_SHA256, Some(&SHA256)),
            (&rcgen::PKCS_RSA_SHA512, Some(&SHA512)),
            (&rcgen::PKCS_ECDSA_P256_SHA256, Some(&SHA256)),
            (&rcgen::PKCS_ECDSA_P384_SHA384, Some(&SHA384)),
            (&rcgen::PKCS_ED25519, None),
        ] {
            let key = KeyPair::generate_for(signature).unwrap();
            let certificate = CertificateParams::default().self_signed(&key).unwrap();
            let expected = expected_algorithm.map(|it| digest(it, certificate.der()));
            assert_eq!(
                hash_certificate(certificate.der()).map(|it| it.as_ref().to_vec()),
                expected.map(|it| it.as_ref().to_vec())
            );
        }
    }
}
