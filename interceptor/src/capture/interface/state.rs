//! Tracks the sandbox of each attached interface, in memory and in the pin directory.
//!
//! ```text
//! interfaces/CLASS_ID      a symlink whose target is the attachment, in JSON
//! interfaces/maps-LAYOUT/  the programs' maps
//! ```

use std::{
    collections::HashMap,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::device::Interface;
use crate::capture::cgroup::{generate_tag, pins::ignore_not_found};

/// The owner and status of one attached interface.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// The class id of its filters, and the key of its configuration.
    pub class_id: u16,
    pub sandbox_id: String,
    pub interface: Interface,
    /// True if this process attached the interface and has not blocked it since.
    #[serde(skip)]
    pub is_active: bool,
}

/// The attached interfaces, including those of an earlier engine. A sandbox has at most one.
#[derive(Default)]
pub struct AttachmentTable {
    directory: Option<PathBuf>,
    by_class_id: HashMap<u16, Attachment>,
    by_sandbox: HashMap<String, u16>,
    by_interface: HashMap<(u64, u32), u16>,
}

impl AttachmentTable {
    /// Reads the attachments that are pinned in `directory`, and pins later ones there.
    pub fn open(directory: &Path) -> Result<Self> {
        let mut table = Self {
            directory: Some(directory.to_owned()),
            ..Self::default()
        };
        let entries = match fs::read_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(table),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            if entry.file_name().to_string_lossy().parse::<u16>().is_ok() {
                let json = fs::read_link(entry.path())?;
                let attachment = serde_json::from_slice(json.as_os_str().as_bytes())
                    .with_context(|| format!("can't read {}", entry.path().display()))?;
                table.index_attachment(attachment);
            }
        }
        Ok(table)
    }

    pub fn get(&self, class_id: u16) -> Option<&Attachment> {
        self.by_class_id.get(&class_id)
    }

    pub fn find_by_sandbox(&self, sandbox_id: &str) -> Option<&Attachment> {
        self.get(*self.by_sandbox.get(sandbox_id)?)
    }

    pub fn find_by_interface(&self, interface: &Interface) -> Option<&Attachment> {
        self.get(*self.by_interface.get(&interface.id())?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Attachment> {
        self.by_class_id.values()
    }

    /// Returns an unused class id. It is random, so that one is rarely reused.
    pub fn allocate_class_id(&self) -> Result<u16> {
        let start = generate_tag()? as u16;
        (0..=u16::MAX)
            .map(|offset| start.wrapping_add(offset))
            .find(|class_id| *class_id != 0 && self.get(*class_id).is_none())
            .with_context(|| format!("{} interfaces are attached, which is the limit", u16::MAX))
    }

    /// Adds `attachment`, or atomically replaces the one with its class id.
    pub fn insert(&mut self, attachment: Attachment) -> Result<()> {
        if let Some(directory) = &self.directory {
            fs::create_dir_all(directory)?;
            let temp_path = directory.join("staged");
            ignore_not_found(fs::remove_file(&temp_path))?;
            symlink(serde_json::to_string(&attachment)?, &temp_path)?;
            fs::rename(temp_path, directory.join(attachment.class_id.to_string()))?;
        }
        self.index_attachment(attachment);
        Ok(())
    }

    pub fn set_active(&mut self, class_id: u16, is_active: bool) {
        if let Some(attachment) = self.by_class_id.get_mut(&class_id) {
            attachment.is_active = is_active;
        }
    }

    pub fn remove(&mut self, class_id: u16) -> Result<()> {
        if let Some(directory) = &self.directory {
            ignore_not_found(fs::remove_file(directory.join(class_id.to_string())))?;
        }
        self.unindex_attachment(class_id);
        Ok(())
    }

    fn index_attachment(&mut self, attachment: Attachment) {
        let class_id = attachment.class_id;
        self.unindex_attachment(class_id);
        (self.by_sandbox).insert(attachment.sandbox_id.clone(), class_id);
        (self.by_interface).insert(attachment.interface.id(), class_id);
        self.by_class_id.insert(class_id, attachment);
    }

    fn unindex_attachment(&mut self, class_id: u16) {
        if let Some(attachment) = self.by_class_id.remove(&class_id) {
            self.by_sandbox.remove(&attachment.sandbox_id);
            self.by_interface.remove(&attachment.interface.id());
        }
    }
}
