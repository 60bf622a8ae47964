//! Writes a file atomically: a reader sees the old content or the new content, never a part.
//!
//! Every operation is relative to a directory descriptor and follows no symlink, so root can use
//! this module in a directory that another user controls.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::fchown;
use std::path::Path;

use rustix::fs::{
    AtFlags, Mode, OFlags, RenameFlags, fchmod, fsync, openat, renameat, renameat_with, unlinkat,
};
use rustix::io::Errno;

/// How a file is written. The default is a file with mode 0600 that is not synced.
#[derive(Clone, Copy, Default)]
pub struct WriteOptions<'a> {
    /// The temporary file's name, which is random by default. An existing file with this name is
    /// removed, so writers that use the same name must be serialized.
    pub temp_name: Option<&'a OsStr>,
    /// The permission bits. The umask does not apply to them.
    pub mode: Option<u32>,
    /// The owner, if it is not the calling user.
    pub uid: Option<u32>,
    /// The group, if it is not the default one.
    pub gid: Option<u32>,
    /// Whether to sync the file and its directory, so that the change survives a power failure.
    pub is_durable: bool,
}

/// A complete file under a temporary name. It is removed on drop, unless it was renamed.
pub struct TempFile<'a> {
    directory: BorrowedFd<'a>,
    name: OsString,
    is_durable: bool,
    is_renamed: bool,
}

impl<'a> TempFile<'a> {
    /// Writes `content` to a new file in `directory`, which may be an `O_PATH` descriptor.
    pub fn write(
        directory: BorrowedFd<'a>,
        content: &[u8],
        options: WriteOptions<'_>,
    ) -> io::Result<Self> {
        let name = match options.temp_name {
            Some(name) => name.to_owned(),
            None => generate_temp_name()?,
        };
        let mut file = create_exclusive(directory, &name)?;
        let temp_file = Self {
            directory,
            name,
            is_durable: options.is_durable,
            is_renamed: false,
        };
        if let Some(mode) = options.mode {
            fchmod(&file, Mode::from_raw_mode(mode))?;
        }
        if options.uid.is_some() || options.gid.is_some() {
            fchown(&file, options.uid, options.gid)?;
        }
        file.write_all(content)?;
        if options.is_durable {
            file.sync_all()?;
        }
        Ok(temp_file)
    }

    /// Renames the file to `name`. An existing file or symlink with that name is replaced.
    pub fn persist(self, name: &OsStr) -> io::Result<()> {
        renameat(self.directory, &self.name, self.directory, name)?;
        self.finish_rename()
    }

    /// Renames the file to `name`. Fails with `AlreadyExists` if that name exists.
    pub fn persist_new(self, name: &OsStr) -> io::Result<()> {
        let flags = RenameFlags::NOREPLACE;
        renameat_with(self.directory, &self.name, self.directory, name, flags)?;
        self.finish_rename()
    }

    fn finish_rename(mut self) -> io::Result<()> {
        self.is_renamed = true;
        if self.is_durable {
            // `fsync` rejects an `O_PATH` descriptor, so the directory is reopened.
            fsync(openat(self.directory, ".", OFlags::CLOEXEC, Mode::empty())?)?;
        }
        Ok(())
    }
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        if !self.is_renamed {
            let _ = unlinkat(self.directory, &self.name, AtFlags::empty());
        }
    }
}

/// Creates or replaces the file at `path`. Symlinks in the path of its directory are followed.
pub fn replace(path: &Path, content: &[u8], options: WriteOptions<'_>) -> io::Result<()> {
    let name = path.file_name().ok_or(io::ErrorKind::InvalidFilename)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open(path.with_file_name("."), flags, Mode::empty())?;
    TempFile::write(directory.as_fd(), content, options)?.persist(name)
}

fn generate_temp_name() -> io::Result<OsString> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| io::Error::other("cannot generate a random file name"))?;
    Ok(format!(".tmp{:032x}", u128::from_ne_bytes(bytes)).into())
}

/// Creates `name` with mode 0600. An existing entry is unlinked, never opened: it may be a link
/// that another user created.
fn create_exclusive(directory: BorrowedFd<'_>, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let create = || openat(directory, name, flags, Mode::RUSR | Mode::WUSR);
    match create() {
        Err(Errno::EXIST) => {
            unlinkat(directory, name, AtFlags::empty())?;
            Ok(create()?.into())
        }
        result => Ok(result?.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use tempfile::TempDir;

    use super::*;

    fn count_entries(directory: &TempDir) -> usize {
        fs::read_dir(directory).unwrap().count()
    }

    #[test]
    fn replace_sets_content_and_mode() {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("file");
        for (content, mode, expected_mode) in [("one", Some(0o666), 0o666), ("two", None, 0o600)] {
            let options = WriteOptions {
                mode,
                is_durable: true,
                ..WriteOptions::default()
            };
            replace(&path, content.as_bytes(), options).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), content);
            assert_eq!(path.metadata().unwrap().mode() & 0o7777, expected_mode);
        }
        assert_eq!(count_entries(&directory), 1);
    }

    #[test]
    fn replace_does_not_follow_symlinks() {
        let directory = TempDir::new().unwrap();
        let [target, path, temp_path] =
            ["target", "file", "file.new"].map(|name| directory.path().join(name));
        fs::write(&target, "unchanged").unwrap();
        symlink(&target, &path).unwrap();
        symlink(&target, &temp_path).unwrap();
        let options = WriteOptions {
            temp_name: temp_path.file_name(),
            ..WriteOptions::default()
        };
        replace(&path, b"new", options).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(fs::read_to_string(&target).unwrap(), "unchanged");
    }

    #[test]
    fn persist_new_keeps_existing_file_and_removes_temp_file() {
        let directory = TempDir::new().unwrap();
        let descriptor = File::open(&directory).unwrap();
        let persist = |content| {
            TempFile::write(descriptor.as_fd(), content, WriteOptions::default())?
                .persist_new("file".as_ref())
        };
        persist(b"one").unwrap();
        let error = persist(b"two").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(directory.path().join("file")).unwrap(), b"one");
        assert_eq!(count_entries(&directory), 1);
    }
}
