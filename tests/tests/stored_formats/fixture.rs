//! Recreates the files and servers that the fixtures refer to, in the test's private `/run`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use interceptor_tests::*;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

pub const STATE_DIRECTORY: &str = "/run/interceptor";
const API_PORT: u16 = 8444;

/// Returns the text of the fixture `name`.
pub fn read_fixture(name: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored_formats/v0.1.0");
    fs::read_to_string(directory.join(name)).unwrap()
}

/// Writes a file that only root can read, and creates its parent directories with the same access.
pub fn write_private_file(path: impl AsRef<Path>, contents: &str) {
    let path = path.as_ref();
    let mut builder = DirBuilder::new();
    builder
        .recursive(true)
        .mode(0o700)
        .create(path.parent().unwrap())
        .unwrap();
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

/// Starts the service of the stored policies, and writes the token and CA files that they name.
pub fn start_api_server(env: &TestEnv) -> MockServer {
    fs::write("/run/test-ca.pem", env.ca().pem()).unwrap();
    write_private_file("/run/token", api::TOKEN);
    let server = MockServer::tls(env, &[api::HOST]).bind_to(([127, 0, 0, 1], API_PORT).into());
    server.respond_with(|_| text(200, "hello"))
}

/// Starts the current engine at the default paths.
pub fn start_engine(env: &TestEnv) -> Process {
    let mut engine = env.interceptor(&["serve"]).spawn_captured();
    engine.wait_for_output("ready on");
    engine
}

/// Returns the entry of `interceptor list --json` for the sandbox `id`, or null.
pub fn get_status(env: &TestEnv, id: &str) -> Value {
    let list = env.interceptor(&["list", "--json"]).assert_success().json();
    let mut entries = list["sandboxes"].as_array().unwrap().iter();
    entries
        .find(|entry| entry["id"] == id)
        .cloned()
        .unwrap_or_default()
}

pub fn get_kit_directory(id: &str) -> PathBuf {
    Path::new(STATE_DIRECTORY).join("kits").join(id)
}

/// Asserts that the last request to `server` had `token` as its bearer token.
#[track_caller]
pub fn assert_last_bearer(server: &MockServer, token: &str) {
    let request = server.requests().pop().unwrap();
    assert_eq!(
        request.header("authorization"),
        Some(&*format!("Bearer {token}"))
    );
}

/// Installs the record `id` for `sandbox`'s cgroup and namespace. For a live record, also writes
/// the kit, and gives `sandbox` the stored placeholder.
pub fn install_record(id: &str, sandbox: &mut Sandbox) {
    let (certificate, key) = generate_authority(id);
    let get_inode = |path: &Path| path.metadata().unwrap().ino();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let mut record = read_fixture(&format!("sandboxes/{id}.json"));
    for (name, value) in [
        ("BOOT_ID", json!(boot_id.trim())),
        ("CGROUP_PATH", json!(sandbox.cgroup().path())),
        ("CGROUP_ID", json!(get_inode(sandbox.cgroup().path()))),
        ("NETNS_PATH", json!(sandbox.netns())),
        ("NETNS_INODE", json!(sandbox.netns().map(get_inode))),
        ("CERTIFICATE_PEM", json!(certificate)),
        ("KEY_PEM", json!(key)),
    ] {
        record = record.replace(&format!("\"{name}\""), &value.to_string());
    }
    fs::create_dir_all(STATE_DIRECTORY).unwrap();
    write_private_file(format!("{STATE_DIRECTORY}/sandboxes/{id}.json"), &record);

    let record: Value = serde_json::from_str(&record).unwrap();
    if let Some(placeholder) = record.pointer("/content/live/sandbox/placeholders/api") {
        sandbox.set_env(&json!({ "API_KEY": placeholder }));
        let (kit, manifest) = (get_kit_directory(id), read_fixture("kit-manifest.txt"));
        fs::create_dir_all(&kit).unwrap();
        for name in manifest.lines() {
            let contents = if name.ends_with(".pem") {
                &*certificate
            } else {
                ""
            };
            fs::write(kit.join(name), contents).unwrap();
        }
        fs::write(kit.join(".interceptor-kit"), manifest).unwrap();
        symlink(kit, sandbox.kit()).unwrap();
    }
}

/// Returns the certificate and key of a new CA for the sandbox `id`, as PEM.
fn generate_authority(id: &str) -> (String, String) {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut name = DistinguishedName::new();
    name.push(DnType::OrganizationName, "interceptor");
    name.push(DnType::CommonName, format!("interceptor sandbox {id}"));
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.distinguished_name = name;
    (
        parameters.self_signed(&key).unwrap().pem(),
        key.serialize_pem(),
    )
}
