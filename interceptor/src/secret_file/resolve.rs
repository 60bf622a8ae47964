//! Resolves a path one component at a time, so that no user can redirect root with a link.
//!
//! A user who owns a symlink, or the directory that holds it, chooses its target. The rest of the
//! path is then resolved with that user's permissions. Each step is relative to a descriptor, so
//! the file that is checked is the file that is used.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{CWD, OFlags, PROC_SUPER_MAGIC, fstatfs, readlinkat};
use rustix::io::Errno;

use super::inode::Inode;
use super::permissions::{SEARCH, is_permitted};

/// The kernel's `MAXSYMLINKS`.
const MAX_SYMLINK_COUNT: usize = 40;

/// The result of [`resolve`].
pub struct Resolved {
    /// The inode of the last component.
    pub file: Arc<Inode>,
    /// The directory that has `file` under `name`.
    pub directory: Arc<Inode>,
    pub name: OsString,
    /// The unprivileged users who control a link in the path.
    link_owners: Vec<u32>,
}

impl Resolved {
    /// Fails unless each user who controls a link in the path has `permissions` on `inode`.
    pub fn check_access(&self, inode: &Inode, permissions: u32) -> io::Result<()> {
        check_user_permissions(&self.link_owners, inode, permissions)
    }

    /// Returns the inode that has `name` now, without following a symlink.
    pub fn reopen(&self, permissions: u32) -> io::Result<Arc<Inode>> {
        let file = Inode::open(&self.directory.descriptor, &self.name, OFlags::NOFOLLOW)?;
        let mut link_owners = self.link_owners.clone();
        if file.metadata.nlink() > 1 {
            link_owners.extend(get_unprivileged_owner(&self.directory));
        }
        check_user_permissions(&link_owners, &file, permissions)?;
        Ok(file)
    }

    fn add_link_owner(&mut self, inode: &Inode) {
        self.link_owners.extend(get_unprivileged_owner(inode));
    }
}

fn get_unprivileged_owner(inode: &Inode) -> Option<u32> {
    let uid = inode.metadata.uid();
    (uid != 0 && uid != rustix::process::geteuid().as_raw()).then_some(uid)
}

fn check_user_permissions(uids: &[u32], inode: &Inode, permissions: u32) -> io::Result<()> {
    let is_denied = |uid: &&u32| !is_permitted(**uid, inode, permissions);
    match uids.iter().find(is_denied) {
        None => Ok(()),
        Some(uid) => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!(
                "the user with uid {uid} controls a link in this path, and lacks permission \
                     for its target: use the target's path instead"
            ),
        )),
    }
}

/// Resolves `path`, and checks that each user who controls a link in it has `permissions` on the
/// target. Calls `visit` with the inode of each component.
pub fn resolve(
    path: &Path,
    permissions: u32,
    mut visit: impl FnMut(&Arc<Inode>),
) -> io::Result<Resolved> {
    let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let start = if path.is_absolute() { "/" } else { "." };
    let start = Inode::open(CWD, start.as_ref(), OFlags::empty())?;
    let mut resolved = Resolved {
        file: start.clone(),
        directory: start,
        name: OsString::new(),
        link_owners: Vec::new(),
    };
    let mut symlink_count = 0;
    while let Some(name) = pending.pop() {
        let directory = resolved.file.clone();
        resolved.check_access(&directory, SEARCH)?;
        let mut inode = Inode::open(&directory.descriptor, &name, OFlags::NOFOLLOW)?;
        visit(&inode);
        if inode.metadata.is_symlink() {
            symlink_count += 1;
            if symlink_count > MAX_SYMLINK_COUNT {
                return Err(Errno::LOOP.into());
            }
            resolved.add_link_owner(&inode);
            resolved.add_link_owner(&directory);
            if fstatfs(&inode.descriptor)?.f_type != PROC_SUPER_MAGIC {
                let target = readlinkat(&inode.descriptor, "", Vec::new())?;
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                pending.extend(target.iter().rev().map(Into::into));
                continue;
            }
            // A link such as /proc/PID/root has no target that a path could name.
            inode = Inode::open(&directory.descriptor, &name, OFlags::empty())?;
        } else if !inode.metadata.is_dir() && inode.metadata.nlink() > 1 {
            // Without `fs.protected_hardlinks`, a user can make a hard link to any file.
            resolved.add_link_owner(&directory);
        }
        (resolved.file, resolved.directory, resolved.name) = (inode, directory, name);
    }
    resolved.check_access(&resolved.file, permissions)?;
    Ok(resolved)
}
