//! Plans the protection of files whose directories stay writable. The file guard enforces it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Entry, MountPlan, has_hard_links};
use crate::isolation::file_guard;
use crate::isolation::guarded_path::Cover;
use crate::isolation::host::ResolvedPath;

/// The sandbox directory that holds the content of each [`Protection::Masked`] file.
const MASK_DIRECTORY: &str = "/run/interceptor-masks";

/// How a host path appears in the sandbox.
pub enum Protection {
    /// The file is read-only.
    ReadOnly,
    /// The file is read-only and contains `text`. If it is a `.env` file, `variables` are the names
    /// of its secrets.
    Masked {
        text: String,
        variables: Vec<String>,
    },
    /// The directory is read-only and empty.
    EmptyDirectory,
}

/// A path to protect, also after the host replaces it.
pub struct ProtectedPath {
    /// The host path, which may contain symbolic links.
    pub path: PathBuf,
    pub protection: Protection,
    /// Set by [`MountPlan::protect_paths`]: the writable directories that it had to make read-only.
    pub snapshotted: Vec<PathBuf>,
}

impl ProtectedPath {
    /// Creates a request for `protection` of `path`.
    pub fn new(path: impl Into<PathBuf>, protection: Protection) -> Self {
        Self {
            path: path.into(),
            protection,
            snapshotted: Vec::new(),
        }
    }
}

impl MountPlan {
    /// Protects each of `paths`. Where the file guard cannot be used, the path's ancestors are
    /// snapshotted instead. Call it once, after all other changes to the plan.
    pub fn protect_paths(&mut self, paths: &mut [ProtectedPath]) -> Result<()> {
        let error_context =
            |path: &Path| format!("cannot protect {} from the command", path.display());
        // A snapshot changes how the other paths in its directory are protected, so it comes first.
        for protected in paths.iter_mut() {
            protected.snapshotted = (self.snapshot_unless_guardable(protected))
                .with_context(|| error_context(&protected.path))?;
        }
        // A path in an emptied directory is then no longer visible.
        paths.sort_by_key(|it| !matches!(it.protection, Protection::EmptyDirectory));
        for protected in paths.iter() {
            let target = ResolvedPath::resolve(&protected.path)?.target;
            for alias in self.mounts.find_aliases(&target) {
                self.add_cover(&alias, &protected.protection);
            }
        }
        Ok(())
    }

    /// Returns the paths for the file guard. A directory precedes its contents.
    pub(in crate::isolation) fn list_guarded_paths(&self) -> Vec<(OsString, Cover)> {
        let paths = self.guarded_paths.iter();
        paths
            .filter(|(path, _)| self.get_parent_writability(path).is_some())
            .map(|(path, cover)| (path.into(), cover.clone()))
            .collect()
    }

    fn snapshot_unless_guardable(&mut self, protected: &ProtectedPath) -> Result<Vec<PathBuf>> {
        let resolved = ResolvedPath::resolve(&protected.path)?;
        let targets = self.mounts.find_aliases(&resolved.target);
        let is_read_only = matches!(protected.protection, Protection::ReadOnly);
        let is_exposed = |path: &PathBuf| match self.get_parent_writability(path) {
            Some(writable) => writable || !is_read_only,
            None => false,
        };
        // The host could point a visible link at an unguarded file.
        let links = self.find_aliases(resolved.paths().filter(|path| path.is_symlink()));
        let directories: BTreeSet<_> = (targets.iter())
            .flat_map(|target| target.ancestors().skip(1))
            .filter(|directory| self.get_writability(directory).is_some())
            .collect();
        let is_guardable = targets.iter().any(is_exposed)
            && resolved.target.exists()
            && !has_hard_links(&resolved.target)
            && !links.iter().any(is_exposed)
            && file_guard::is_supported(&Vec::from_iter(directories));
        if is_guardable {
            // A directory that a later `..` leaves must not be replaced by a link either.
            for directory in self.find_aliases(&resolved.directory_links) {
                self.pin_directories(directory.ancestors());
            }
            return Ok(Vec::new());
        }
        if is_read_only {
            return self.protect_trusted_file(&protected.path);
        }
        ensure!(
            !has_hard_links(&resolved.target),
            "it has other hard links, through which the command could read it; replace it with a copy"
        );
        let mut snapshotted = Vec::new();
        for path in self.find_aliases(resolved.paths()) {
            snapshotted.extend(self.snapshot_ancestors(&path, |_| true)?);
        }
        Ok(snapshotted)
    }

    /// Covers the canonical `path`, if it is visible.
    fn add_cover(&mut self, path: &Path, protection: &Protection) {
        let Some(writable) = self.get_writability(path) else {
            return;
        };
        let parent_writability = self.get_parent_writability(path);
        let (mode, uid, gid) = (0o755, 0, 0);
        let cover = match (protection, parent_writability) {
            (Protection::ReadOnly, Some(true)) => Cover::ReadOnly,
            (Protection::ReadOnly, _) => {
                if writable {
                    (self.entries).insert(path.into(), Entry::Host { writable: false });
                }
                return;
            }
            (Protection::Masked { text, .. }, None) => {
                self.entries.insert(path.into(), Entry::Text(text.clone()));
                return;
            }
            (Protection::Masked { text, variables }, Some(_)) => {
                let masks = self
                    .entries
                    .keys()
                    .filter(|it| it.starts_with(MASK_DIRECTORY));
                let source = Path::new(MASK_DIRECTORY).join(masks.count().to_string());
                self.entries.extend([
                    (MASK_DIRECTORY.into(), Entry::Directory { mode, uid, gid }),
                    (source.clone(), Entry::Text(text.clone())),
                ]);
                let variables = variables.clone();
                Cover::Substitute { source, variables }
            }
            (Protection::EmptyDirectory, _) => Cover::Directory,
        };
        // The guard would take another mount at this path for its own.
        self.entries.retain(|other, _| !other.starts_with(path));
        if matches!(cover, Cover::Directory) {
            (self.entries).insert(path.into(), Entry::Directory { mode, uid, gid });
        }
        self.guarded_paths.insert(path.into(), cover);
        self.pin_directories(path.ancestors().skip(1));
    }

    /// Makes each visible one of `directories` a mount point, which the sandbox cannot rename.
    fn pin_directories<'a>(&mut self, directories: impl Iterator<Item = &'a Path>) {
        for directory in directories.filter(|directory| !directory.is_symlink()) {
            if let Some(writable) = self.get_writability(directory) {
                (self.entries).insert(directory.into(), Entry::Host { writable });
                (self.guarded_paths).insert(directory.into(), Cover::Directory);
            }
        }
    }
}
