//! The NSS certificate database, from which Chromium reads local roots. Its headless shell has no
//! enterprise policies, so the `CACertificates` policy would not cover it.

use std::collections::BTreeSet;

use anyhow::Result;

use super::certificate::{CaCertificate, compute_sha1};
use super::sqlite::{self, Value};

/// The name of the certificate database in an NSS directory.
pub const DATABASE_FILE_NAME: &str = "cert9.db";
/// The name of the list of PKCS #11 modules in an NSS directory.
pub const MODULE_LIST_FILE_NAME: &str = "pkcs11.txt";

const CKA_CLASS: u32 = 0x0;
const CKA_TOKEN: u32 = 0x1;
const CKA_PRIVATE: u32 = 0x2;
const CKA_LABEL: u32 = 0x3;
const CKA_VALUE: u32 = 0x11;
const CKA_CERTIFICATE_TYPE: u32 = 0x80;
const CKA_ISSUER: u32 = 0x81;
const CKA_SERIAL_NUMBER: u32 = 0x82;
const CKA_SUBJECT: u32 = 0x101;
const CKA_ID: u32 = 0x102;
const CKA_TRUST_SERVER_AUTH: u32 = 0xCE53_6358;
const CKA_TRUST_CLIENT_AUTH: u32 = 0xCE53_6359;
const CKA_TRUST_CODE_SIGNING: u32 = 0xCE53_635A;
const CKA_TRUST_EMAIL_PROTECTION: u32 = 0xCE53_635B;
const CKA_TRUST_STEP_UP_APPROVED: u32 = 0xCE53_6360;
const CKA_CERT_SHA1_HASH: u32 = 0xCE53_63B4;

const CK_FALSE: &[u8] = &[0];
const CK_TRUE: &[u8] = &[1];
const CKC_X_509: &[u8] = &0_u32.to_be_bytes();
const CKO_CERTIFICATE: &[u8] = &1_u32.to_be_bytes();
const CKO_NSS_TRUST: &[u8] = &0xCE53_4353_u32.to_be_bytes();
const CKT_NSS_TRUSTED_DELEGATOR: &[u8] = &0xCE53_4352_u32.to_be_bytes();
const CKT_NSS_MUST_VERIFY_TRUST: &[u8] = &0xCE53_4353_u32.to_be_bytes();

/// Returns a database that trusts `ca` to issue server certificates. Each row is a PKCS #11 object,
/// and each column is an attribute.
pub fn encode_database(ca: &CaCertificate) -> Result<Vec<u8>> {
    let fingerprint = compute_sha1(&ca.der);
    let common_attributes = [
        (CKA_TOKEN, CK_TRUE),
        (CKA_PRIVATE, CK_FALSE),
        (CKA_LABEL, b"interceptor"),
        (CKA_ISSUER, &ca.name),
        (CKA_SERIAL_NUMBER, &ca.serial_number),
    ];
    let certificate = [
        (CKA_CLASS, CKO_CERTIFICATE),
        (CKA_CERTIFICATE_TYPE, CKC_X_509),
        (CKA_VALUE, &ca.der),
        (CKA_SUBJECT, &ca.name),
        (CKA_ID, fingerprint.as_ref()),
    ];
    let trust = [
        (CKA_CLASS, CKO_NSS_TRUST),
        (CKA_CERT_SHA1_HASH, fingerprint.as_ref()),
        (CKA_TRUST_SERVER_AUTH, CKT_NSS_TRUSTED_DELEGATOR),
        (CKA_TRUST_CLIENT_AUTH, CKT_NSS_MUST_VERIFY_TRUST),
        (CKA_TRUST_CODE_SIGNING, CKT_NSS_MUST_VERIFY_TRUST),
        (CKA_TRUST_EMAIL_PROTECTION, CKT_NSS_MUST_VERIFY_TRUST),
        (CKA_TRUST_STEP_UP_APPROVED, CK_FALSE),
    ];
    let objects = [&certificate[..], &trust].map(|own| [&common_attributes, own].concat());

    let types: BTreeSet<u32> = objects.iter().flatten().map(|(kind, _)| *kind).collect();
    let mut columns = vec!["id".to_owned()];
    columns.extend(types.iter().map(|kind| format!("a{kind:x}")));
    let mut rows = Vec::new();
    for (id, object) in (1..).zip(&objects) {
        let mut row = vec![Value::Integer(id)];
        row.extend(types.iter().map(|column| {
            let attribute = object.iter().find(|(kind, _)| kind == column);
            attribute.map_or(Value::Null, |(_, value)| Value::Blob(value))
        }));
        rows.push(row);
    }
    sqlite::encode_database("nssPublic", &columns, &rows)
}

/// Returns an entry of a module list that opens the database in `directory`, read-only and in
/// addition to the user's own. The entry contains no certificate, so it stays valid for a new CA.
pub fn format_module_entry(directory: &str) -> String {
    let directory = directory.replace('\\', r"\\").replace('\'', r"\'");
    format!(
        "library=libsoftokn3.so\nname=interceptor\nparameters=configdir='sql:{directory}' \
         tokenDescription='interceptor' flags=readOnly,noKeyDB\n\n"
    )
}
