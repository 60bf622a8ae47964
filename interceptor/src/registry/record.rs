//! The stored record of each sandbox, from which a restarted engine restores it.
//!
//! A record is replaced by renaming, so a kill leaves the old one or the new one. On a disk, each
//! change is synced: a prepared sandbox and a pending logout outlive a power failure.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::placement::Target;
use super::spec::SandboxSpec;
use super::state_directory::{StateDirectory, remove_if_present};
use super::types::State;
use crate::atomic_file::{self, WriteOptions};
use crate::supervisor::{SavedSandbox, StateWriter};
use interceptor_proxy::audit::SandboxIdentity;
use interceptor_proxy::service::PendingLogout;

/// Increment it when an older engine would misread a record, and keep reading the older ones.
const VERSION: u32 = 2;
/// An engine that reads only this version would give an unbound sandbox its credentials, and
/// confuse the clones of a template. All other records have it, so that they survive a downgrade.
const BASE_VERSION: u32 = 1;
/// The extension of a record that is still being written.
pub const TEMP_EXTENSION: &str = "new";

/// Whether changes to records must be synced.
#[derive(Clone, Copy)]
pub enum Durability {
    Memory,
    Disk,
}

impl From<&StateDirectory> for Durability {
    fn from(state_directory: &StateDirectory) -> Self {
        match state_directory.is_in_memory() {
            true => Self::Memory,
            false => Self::Disk,
        }
    }
}

impl Durability {
    /// Makes the renaming or removal of `path` durable.
    fn sync_parent(self, path: &Path) -> io::Result<()> {
        match (self, path.parent()) {
            (Self::Disk, Some(directory)) => File::open(directory)?.sync_all(),
            _ => Ok(()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The boot that its cgroup and namespace belong to.
    pub boot: String,
    pub content: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Live {
        #[serde(rename = "terms")]
        spec: Arc<SandboxSpec>,
        sandbox: Arc<SavedSandbox>,
    },
    Blocked {
        identity: SandboxIdentity,
        #[serde(rename = "cgroup")]
        target: Target,
        state: State,
    },
    /// An ended sandbox whose sessions may still be open upstream.
    Closing {
        identity: SandboxIdentity,
        logouts: Vec<PendingLogout>,
    },
}

impl Record {
    pub fn new(boot: &str, content: Content) -> Self {
        let version = match &content {
            Content::Live { spec, .. } if spec.unbound || spec.template.is_some() => VERSION,
            _ => BASE_VERSION,
        };
        Self {
            version,
            boot: boot.to_owned(),
            content,
        }
    }

    pub fn identity(&self) -> &SandboxIdentity {
        match &self.content {
            Content::Live { spec, .. } => &spec.identity,
            Content::Blocked { identity, .. } | Content::Closing { identity, .. } => identity,
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map(Zeroizing::new).map_err(Into::into);
        bytes
            .and_then(|bytes| Self::parse(&bytes))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // The parser's own message can quote a value, which can be a key or a token.
        let damaged =
            |error: serde_json::Error| anyhow!("it is damaged near byte {}", error.column());
        let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        ensure!(
            (BASE_VERSION..=VERSION).contains(&version),
            "it has version {version}, and this engine reads versions {BASE_VERSION} to {VERSION}"
        );
        serde_json::from_slice(bytes).map_err(damaged)
    }

    pub fn write(&self, path: &Path, durability: Durability) -> io::Result<()> {
        let bytes = Zeroizing::new(serde_json::to_vec(self)?);
        let temp_path = path.with_extension(TEMP_EXTENSION);
        let options = WriteOptions {
            temp_name: temp_path.file_name(),
            is_durable: matches!(durability, Durability::Disk),
            ..WriteOptions::default()
        };
        atomic_file::replace(path, &bytes, options)
    }

    /// Moves the record at `from` to `to`, which may be in another directory.
    pub fn rename(from: &Path, to: &Path, durability: Durability) -> io::Result<()> {
        fs::rename(from, to)?;
        durability.sync_parent(to)?;
        durability.sync_parent(from)
    }

    /// Removes the record at `path`, if there is one.
    pub fn remove(path: &Path, durability: Durability) -> io::Result<()> {
        remove_if_present(path)?;
        durability.sync_parent(path)
    }
}

/// The record of a live sandbox. The registry changes the spec, and the sandbox its own state.
pub struct RecordWriter {
    path: PathBuf,
    boot: String,
    durability: Durability,
    state: Mutex<RecordState>,
}

#[derive(Default)]
struct RecordState {
    /// Set for as long as the file is this sandbox's to write.
    spec: Option<Arc<SandboxSpec>>,
    sandbox: Option<Arc<SavedSandbox>>,
}

impl RecordWriter {
    /// Writes nothing until it has been given a spec.
    pub fn new(path: PathBuf, boot: &str, durability: Durability) -> Arc<Self> {
        Arc::new(Self {
            path,
            boot: boot.to_owned(),
            durability,
            state: Mutex::default(),
        })
    }

    /// Takes over a file that already holds this spec.
    pub fn resume(&self, spec: Arc<SandboxSpec>, sandbox: SavedSandbox) {
        *self.state.lock() = RecordState {
            spec: Some(spec),
            sandbox: Some(Arc::new(sandbox)),
        };
    }

    pub fn create_state_writer(self: &Arc<Self>) -> StateWriter {
        let record = Arc::clone(self);
        Box::new(move |saved| {
            let mut state = record.state.lock();
            state.sandbox = Some(Arc::new(saved.clone()));
            record.write(&state)
        })
    }

    /// Keeps the old spec if the new one cannot be written.
    pub fn save(&self, spec: Arc<SandboxSpec>) -> Result<()> {
        let mut state = self.state.lock();
        let old = state.spec.replace(spec);
        self.write(&state)
            .inspect_err(|_| state.spec = old)
            .with_context(|| format!("cannot save {}", self.path.display()))
    }

    /// Moves the file permanently. This one step ends the sandbox for every later engine.
    pub fn move_to_closing(&self, to: &Path) -> io::Result<()> {
        self.state.lock().spec = None;
        Record::rename(&self.path, to, self.durability)
            .or_else(|_| Record::remove(&self.path, self.durability))
    }

    fn write(&self, state: &RecordState) -> io::Result<()> {
        let (Some(spec), Some(sandbox)) = (state.spec.clone(), state.sandbox.clone()) else {
            return Ok(());
        };
        Record::new(&self.boot, Content::Live { spec, sandbox }).write(&self.path, self.durability)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_parse_error(text: &str) -> String {
        Record::parse(text.as_bytes()).err().unwrap().to_string()
    }

    #[test]
    fn newer_version_is_reported() {
        assert!(get_parse_error(r#"{"version":3,"anything":[]}"#).contains("version 3"));
    }

    #[test]
    fn damaged_record_is_not_quoted() {
        let error = get_parse_error(r#"{"version":1,"boot":"b","content":"hunter2"}"#);
        assert!(
            error.contains("damaged") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
