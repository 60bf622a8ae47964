//! Reads a policy from a file.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use interceptor_proxy::policy::{Document, Policy};

use crate::invoking_user::find_home_directory;

/// Reads the policy file at `path`. In it, `~` is the invoking user's home directory.
pub fn read_document(path: &Path) -> Result<Document> {
    let file =
        File::open(path).with_context(|| format!("can't read the policy {}", path.display()))?;
    Document::read(file, path, find_home_directory().as_deref())
}

/// Reads and validates the policy file at `path`.
pub fn load_policy(path: &Path) -> Result<Policy> {
    Ok(Policy::new(&read_document(path)?)?)
}
