//! Resolves the relative and `~` paths in a policy file.

use std::path::{Path, PathBuf};

/// The directories against which the paths in a policy file are resolved.
#[derive(Clone, Copy, Debug)]
pub struct PathBase<'a> {
    /// The policy file's directory.
    pub directory: &'a Path,
    /// The directory for which `~` stands, if it is known.
    pub home: Option<&'a Path>,
}

impl PathBase<'_> {
    /// Returns `path` as an absolute path. If it starts with `~` and `home` is `None`, it is
    /// returned unchanged, and validation rejects it as relative.
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let joined = match (path.strip_prefix("~"), self.home) {
            (Ok(suffix), Some(home)) => home.join(suffix),
            (Ok(_), None) => path.to_owned(),
            (Err(_), _) => self.directory.join(path),
        };
        joined.components().collect()
    }
}
