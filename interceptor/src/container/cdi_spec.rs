//! The CDI files, and the events that their changes cause in a container runtime.
//!
//! dockerd and containerd parse every file in the CDI directory once for each inotify event there.
//! The kernel merges an event with the last unread one only if they are identical. So an engine's
//! sandboxes share one file, which is replaced in a subdirectory, and each change causes only
//! `IN_MODIFY` on a symlink to it. A runtime then parses once for all the changes that were made
//! during its last parse.
//!
//! An engine is the only writer of its files, and the callers must be serialized.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, utimensat};
use serde_json::Value;

use crate::atomic_file::{self, WriteOptions};

/// The first version whose device names may start with a digit. Podman 4.3 reads nothing newer.
const CDI_VERSION: &str = "0.5.0";
const DEVICE_PREFIX: &str = r#"{"name":""#;

/// One device of a CDI file, as a line of JSON.
pub(super) struct DeviceEntry(String);

impl DeviceEntry {
    /// Returns the device `name` with the `containerEdits` `edits`. `name` must need no escaping.
    pub fn new(name: &str, edits: &Value) -> Self {
        let mut line = format!(r#"{DEVICE_PREFIX}{name}","containerEdits":"#);
        // Runtimes parse JSON as YAML, in which one literal character such as U+007F or U+FFFF makes
        // the whole file invalid. YAML has no surrogate pairs, and accepts higher characters.
        for character in edits.to_string().chars() {
            match u32::from(character) {
                code @ 0x7f..=0xffff => line += &format!("\\u{code:04x}"),
                _ => line.push(character),
            }
        }
        line.push('}');
        Self(line)
    }

    /// Makes `path` a CDI file of `kind` with only this device, unless it already is.
    pub fn write_own_file(&self, path: &Path, kind: &str) -> io::Result<()> {
        let content = format_spec(kind, &[&self.0]);
        match read_if_present(path)? == content {
            true => Ok(()),
            false => replace_file(path, &content),
        }
    }
}

/// A CDI file with any number of devices, one on each line. It exists only while it has a device.
pub(super) struct DeviceList {
    kind: &'static str,
    link_path: PathBuf,
    /// The directory of the link's target. Runtimes neither watch nor read a subdirectory.
    target_directory: PathBuf,
    target_path: PathBuf,
}

impl DeviceList {
    /// Returns the list of `kind` that runtimes read at `link_path`.
    pub fn new(link_path: PathBuf, kind: &'static str) -> Self {
        let target_directory = link_path.with_extension("d");
        Self {
            kind,
            link_path,
            target_path: target_directory.join("devices"),
            target_directory,
        }
    }

    /// Adds or replaces the device `name`, or removes it if `entry` is `None`.
    pub fn set_device(&self, name: &str, entry: Option<&DeviceEntry>) -> io::Result<()> {
        let content = read_if_present(&self.target_path)?;
        let prefix = format!("{DEVICE_PREFIX}{name}\"");
        let (old_lines, mut lines): (Vec<_>, Vec<_>) = (content.lines())
            .filter(|line| line.starts_with(DEVICE_PREFIX))
            .map(|line| line.trim_end_matches(','))
            .partition(|line| line.starts_with(&prefix));
        let new_line = entry.map(|entry| entry.0.as_str());
        let is_changed = old_lines.first().copied() != new_line;
        lines.extend(new_line);
        if lines.is_empty() {
            return self.remove_files();
        }
        if is_changed {
            replace_file(&self.target_path, &format_spec(self.kind, &lines))?;
        }
        let is_new_link = match symlink(&self.target_path, &self.link_path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            result => result.map(|()| true)?,
        };
        if is_changed || is_new_link {
            self.notify_runtimes()?;
        }
        Ok(())
    }

    /// Sets only the link's modification time. With both times, the event would be `IN_ATTRIB`,
    /// which runtimes ignore.
    fn notify_runtimes(&self) -> io::Result<()> {
        let [last_access, last_modification] =
            [UTIME_OMIT, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
        let times = Timestamps {
            last_access,
            last_modification,
        };
        utimensat(CWD, &self.link_path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(())
    }

    fn remove_files(&self) -> io::Result<()> {
        ignore_missing(fs::remove_file(&self.link_path))?;
        ignore_missing(fs::remove_dir_all(&self.target_directory))
    }
}

/// Returns the default value in place of a `NotFound` error.
pub(super) fn ignore_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}

fn read_if_present(path: &Path) -> io::Result<String> {
    ignore_missing(fs::read_to_string(path))
}

fn replace_file(path: &Path, content: &str) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    atomic_file::replace(path, content.as_bytes(), WriteOptions::default())
}

fn format_spec(kind: &str, device_lines: &[&str]) -> String {
    let devices = device_lines.join(",\n");
    format!(
        "{{\"cdiVersion\":\"{CDI_VERSION}\",\"kind\":\"{kind}\",\"devices\":[\n{devices}\n]}}\n"
    )
}
