//! Finds the git repository around a directory.
//!
//! git is never run: a repository's configuration can name programs, and a sandbox can write it.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The canonical directories of a work tree.
pub struct Repository {
    /// The top-level directory.
    pub work_tree: PathBuf,
    /// The directory with the work tree's index and `HEAD`.
    pub git_directory: PathBuf,
}

impl Repository {
    /// Returns the innermost repository that contains the canonical path `directory`.
    pub fn find(directory: &Path) -> Option<Self> {
        directory.ancestors().find_map(|work_tree| {
            let entry = work_tree.join(".git");
            let git_directory = if entry.is_dir() {
                entry.canonicalize().ok()?
            } else {
                read_path(&entry, "gitdir:")?
            };
            Some(Self {
                work_tree: work_tree.into(),
                git_directory,
            })
        })
    }

    /// Returns the directory with the objects and refs, if the repository confirms that it belongs
    /// to this work tree. A `.git` file alone proves nothing, because a sandbox can write it.
    pub fn find_verified_storage(&self) -> Option<&Path> {
        let entry = self.work_tree.join(".git");
        let is_own_directory = self.git_directory == entry;
        let is_submodule = || {
            let mut superprojects = self.work_tree.ancestors().skip(1).filter_map(Self::find);
            superprojects.any(|superproject| {
                let modules = superproject.git_directory.join("modules");
                self.git_directory.starts_with(modules)
                    && superproject.find_verified_storage().is_some()
            })
        };
        if is_own_directory || is_submodule() {
            return Some(&self.git_directory);
        }
        let worktrees = self.git_directory.parent()?;
        let common_directory = worktrees.parent()?;
        let is_linked_worktree = worktrees.ends_with("worktrees")
            && common_directory.join("objects").is_dir()
            && Self::find_linked_work_tree(&self.git_directory)? == self.work_tree;
        is_linked_worktree.then_some(common_directory)
    }

    /// Returns the work tree that `git_directory`, an entry of `.git/worktrees`, belongs to.
    pub fn find_linked_work_tree(git_directory: &Path) -> Option<PathBuf> {
        let entry = read_path(&git_directory.join("gitdir"), "")?;
        entry.parent().map(Into::into)
    }

    /// Returns true if the owner of `.git` is root, or also owns `directory`. git applies a
    /// similar rule, because anyone can create a repository in a shared parent directory.
    pub fn is_trusted_for(&self, directory: &Path) -> bool {
        let get_owner = |path: &Path| Some(fs::symlink_metadata(path).ok()?.uid());
        let owner = get_owner(&self.work_tree.join(".git"));
        owner == Some(0) || owner == get_owner(directory)
    }
}

/// Returns the canonical form of the path that follows `prefix` in `file`.
fn read_path(file: &Path, prefix: &str) -> Option<PathBuf> {
    let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let reader = File::from(rustix::fs::open(file, flags, Mode::empty()).ok()?);
    let text = std::io::read_to_string(reader.take(libc::PATH_MAX as u64)).ok()?;
    let path = file.parent()?.join(text.strip_prefix(prefix)?.trim());
    path.canonicalize().ok()
}
