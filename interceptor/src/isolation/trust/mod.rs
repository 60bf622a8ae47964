//! Adds a sandbox's CA to the trust stores in its file system, for clients that read no variable.

mod editor;
mod snapshot;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use memchr::memmem;
use rustix::fs::{Mode, OFlags};

pub use editor::RootEditor;

use editor::Scope;

use crate::trust_store::{CaCertificate, encode_pem, jks, nss};

/// The PEM bundles of Debian and Alpine, which are created if the system has no bundle.
const DEFAULT_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem"];
/// The PEM bundles of Red Hat and SUSE.
const OTHER_BUNDLES: [&str; 4] = [
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];
/// The directories in which OpenSSL looks for a certificate by the hash of its subject.
const HASHED_DIRECTORIES: [&str; 2] = ["/etc/ssl/certs", "/etc/pki/tls/certs"];
/// The directories that p11-kit reads, for GnuTLS and for regenerating the bundles.
const ANCHOR_DIRECTORIES: [&str; 2] =
    ["/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors"];
const ANCHOR_FILE_NAME: &str = "interceptor.crt";
/// The directory from which `update-ca-certificates` regenerates the bundle.
const LOCAL_CERTIFICATE_DIRECTORY: &str = "/usr/local/share/ca-certificates";
/// The stores of Debian's and Alpine's Java, of Red Hat's, and of the Temurin images.
const JAVA_STORES: [&str; 3] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/opt/java/openjdk/lib/security/cacerts",
];
/// Chromium uses the first of these directories in the home directory if it exists.
const LEGACY_NSS_DIRECTORY: &str = ".pki/nssdb";
const XDG_NSS_DIRECTORY: &str = ".local/share/pki/nssdb";
const MAX_KIT_FILE_BYTES: u64 = 64 << 10;

/// The kit's files that are added to a sandbox's trust stores.
pub struct TrustAnchor {
    ca: CaCertificate,
    hashed_file_name: String,
    /// `None` for a kit that an earlier version wrote.
    nss_module_entry: Option<Vec<u8>>,
}

impl TrustAnchor {
    /// Reads the kit in the directory `kit`.
    pub fn read(kit: &Path) -> Result<Self> {
        let path = kit.join("ca.pem");
        let pem = read_kit_file(&path).with_context(|| format!("cannot read {}", path.display()));
        let ca = CaCertificate::from_pem(&pem?)?;
        Ok(Self {
            hashed_file_name: ca.compute_hashed_file_name()?,
            nss_module_entry: read_kit_file(&kit.join(nss::MODULE_LIST_FILE_NAME)).ok(),
            ca,
        })
    }

    /// Adds the CA to the system's stores in `root`, and to the NSS database in `home`. Returns a
    /// warning for each store that it could not update. Those are not fatal, because most clients
    /// read the kit's variables.
    pub fn install(&self, mut root: RootEditor, home: Option<&Path>) -> Vec<String> {
        let pem = encode_pem(&self.ca.der).into_bytes();
        let create_file = |_: &[u8]| Some(pem.clone());
        // The CA comes first, because an earlier sandbox's CA may have the same subject.
        let add_to_bundle = |bundle: &[u8]| {
            let is_pem = bundle.is_empty() || contains(bundle, b"CERTIFICATE-----");
            (is_pem && !contains(bundle, &pem)).then(|| [&pem, bundle].concat())
        };

        let mut bundles = [&DEFAULT_BUNDLES[..], &OTHER_BUNDLES].concat();
        bundles.retain(|path| root.exists(path));
        if bundles.is_empty() {
            bundles.extend(DEFAULT_BUNDLES);
        }
        for path in bundles {
            root.edit_file(path, Scope::AnyDirectory, add_to_bundle);
        }
        for (directories, name) in [
            (HASHED_DIRECTORIES, self.hashed_file_name.as_str()),
            (ANCHOR_DIRECTORIES, ANCHOR_FILE_NAME),
        ] {
            for directory in directories.map(Path::new) {
                if root.exists(directory) {
                    root.edit_file(directory.join(name), Scope::AnyDirectory, create_file);
                }
            }
        }
        // Only a writable system can regenerate its bundle.
        let path = Path::new(LOCAL_CERTIFICATE_DIRECTORY).join(ANCHOR_FILE_NAME);
        root.edit_file(path, Scope::PrivateDirectory, create_file);
        for path in JAVA_STORES {
            let add_to_store = |store: &[u8]| jks::add_root(store, &self.ca.der);
            root.edit_file(path, Scope::AnyDirectory, add_to_store);
        }
        if let Some((home, entry)) = home.zip(self.nss_module_entry.as_deref()) {
            add_nss_module(&mut root, home, entry);
        }
        root.finish()
    }
}

/// Adds `entry` to the module list of the NSS directory that Chromium uses in `home`.
fn add_nss_module(root: &mut RootEditor, home: &Path, entry: &[u8]) {
    if !root.exists(home) {
        return;
    }
    let mut directories = [LEGACY_NSS_DIRECTORY, XDG_NSS_DIRECTORY].into_iter();
    let directory = directories.find(|directory| root.exists(home.join(directory)));
    let directory = home.join(directory.unwrap_or(LEGACY_NSS_DIRECTORY));
    // Chromium ignores an NSS directory that it cannot write to.
    root.edit_file(
        directory.join(nss::MODULE_LIST_FILE_NAME),
        Scope::PrivateDirectory,
        |modules| (!contains(modules, entry)).then(|| [entry, modules].concat()),
    );
}

fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    memmem::find(haystack, needle).is_some()
}

/// Reads `path` without following a link, because another user may own the kit's directory.
fn read_kit_file(path: &Path) -> io::Result<Vec<u8>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let mut content = Vec::new();
    file.take(MAX_KIT_FILE_BYTES).read_to_end(&mut content)?;
    Ok(content)
}
