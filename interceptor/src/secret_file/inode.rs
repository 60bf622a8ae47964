//! A handle to an inode that stays valid when its path changes.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, openat};

/// A directory, symlink or file, held by an `O_PATH` descriptor.
pub struct Inode {
    pub descriptor: File,
    pub metadata: Metadata,
}

impl Inode {
    pub(super) fn open(directory: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<Arc<Self>> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let descriptor = File::from(openat(directory, name, flags, Mode::empty())?);
        Ok(Arc::new(Self {
            metadata: descriptor.metadata()?,
            descriptor,
        }))
    }

    /// Returns a path that names this inode for as long as `self` lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.descriptor.as_raw_fd()).into()
    }
}
