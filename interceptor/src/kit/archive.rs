//! Encodes a kit as one file, for a guest that can't mount a directory of the host.

use std::path::Path;
use std::str::FromStr;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::builder::{KitBuilder, SHELL_ENV_FILE_NAME};

/// Login shells read this file.
const PROFILE_PATH: &str = "/etc/profile.d/interceptor.sh";
/// Constant, so that a kit always has the same archive. GNU tar warns about 0.
const MODIFICATION_TIME: u64 = 946_684_800;

/// The encoding of a kit as one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ArchiveFormat {
    /// To extract at the guest's root directory.
    #[default]
    Tar,
    /// User data in the `#cloud-config` format.
    CloudInit,
}

impl ArchiveFormat {
    /// Every variant.
    pub const ALL: [Self; 2] = [Self::Tar, Self::CloudInit];

    /// Returns the name in the API and on the command line.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::CloudInit => "cloud-init",
        }
    }

    /// Returns the `Content-Type` of an archive.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Tar => "application/x-tar",
            Self::CloudInit => "text/cloud-config",
        }
    }
}

impl FromStr for ArchiveFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let format = Self::ALL.into_iter().find(|it| it.as_str() == text);
        format.ok_or("must be tar or cloud-init")
    }
}

/// Returns a tar archive of `kit`, whose files belong to `owner` or root. It has no entry for a
/// parent directory, so extracting it changes none.
pub(super) fn encode_tar(kit: &KitBuilder, owner: Option<u32>) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut append = |path: &Path, entry_type, mode, uid: u32, bytes: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(entry_type);
        header.set_mode(mode);
        header.set_uid(uid.into());
        header.set_gid(0);
        header.set_mtime(MODIFICATION_TIME);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, bytes)
    };
    let directory = Path::new(kit.mount.trim_start_matches('/'));
    append(directory, EntryType::Directory, 0o755, 0, &[])?;
    for (name, file) in &kit.files {
        let (path, uid) = (directory.join(name), owner.unwrap_or(0));
        append(&path, EntryType::Regular, file.mode, uid, &file.bytes)?;
    }
    Ok(archive.into_inner()?)
}

/// Returns user data that writes `kit`, sets its variables in login shells, and adds `ca_pem` to
/// the system's trust store.
pub(super) fn encode_cloud_config(kit: &KitBuilder, ca_pem: &str) -> Vec<u8> {
    let kit_files = (kit.files.iter()).map(|(name, file)| (format!("{}/{name}", kit.mount), file));
    let profile = (PROFILE_PATH.to_owned(), &kit.files[SHELL_ENV_FILE_NAME]);
    let files = kit_files.chain([profile]).map(|(path, file)| {
        json!({
            "path": path,
            "permissions": format!("{:04o}", file.mode),
            "encoding": "b64",
            "content": BASE64_STANDARD.encode(&file.bytes),
        })
    });
    let config = json!({
        "write_files": Value::from_iter(files),
        "ca_certs": { "trusted": [ca_pem] },
    });
    // JSON is a subset of YAML.
    format!("#cloud-config\n{config:#}\n").into_bytes()
}
