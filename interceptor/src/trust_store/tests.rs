use std::fs;
use std::process::Command;

use super::*;
use interceptor_proxy::sandbox::authority::generate_authority;

fn generate_ca(id: &str) -> CaCertificate {
    let authority = generate_authority(id).unwrap();
    CaCertificate::from_pem(authority.certificate.as_bytes()).unwrap()
}

/// Runs `program` with `arguments` and the path of a file that has `content`. Returns its stdout.
fn run_on_file(program: &str, arguments: &[&str], content: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let mut command = Command::new(program);
    let output = command.args(arguments).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn hashed_file_name_matches_openssl() {
    for id in ["app", "Mixed-CASE_1.x", "two  spaces ", &"x".repeat(100)] {
        let ca = generate_ca(id);
        let arguments = ["x509", "-noout", "-subject_hash", "-in"];
        let hash = run_on_file("openssl", &arguments, encode_pem(&ca.der).as_bytes());
        let expected = format!("{}.0", hash.trim());
        assert_eq!(ca.compute_hashed_file_name().unwrap(), expected, "{id}");
    }
}

#[test]
fn nss_database_passes_sqlite_integrity_check() {
    let script = "import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
print(*database.execute('PRAGMA integrity_check').fetchone())
print(*database.execute('SELECT length(a11) FROM nssPublic WHERE id = 1').fetchone())";
    for id in ["a", &"x".repeat(100)] {
        let ca = generate_ca(id);
        let database = nss::encode_database(&ca).unwrap();
        let output = run_on_file("python3", &["-c", script], &database);
        assert_eq!(output, format!("ok\n{}\n", ca.der.len()));
    }
}

#[test]
fn jks_root_is_added_once_and_only_to_valid_store() {
    let (first, second) = (generate_ca("first").der, generate_ca("second").der);
    let store = jks::encode_store(std::slice::from_ref(&first));
    let extended = jks::add_root(&store, &second).unwrap();
    assert_eq!(jks::add_root(&extended, &first), None);
    assert_eq!(jks::add_root(&extended, &second), None);
    for index in 0..store.len() {
        let mut damaged = store.clone();
        damaged[index] ^= 1;
        assert_eq!(jks::add_root(&damaged, &second), None);
        assert_eq!(jks::add_root(&store[..index], &second), None);
    }
}
