//! Finds the credential files of common tools in the shared directories.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Relative to a home directory, or to any directory that is used as one.
const CREDENTIAL_PATHS: [&str; 21] = [
    ".aws/cli/cache",
    ".aws/credentials",
    ".aws/sso/cache",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh/hosts.yml",
    ".config/git/credentials",
    ".docker/config.json",
    ".gemini/oauth_creds.json",
    ".git-credentials",
    ".gnupg",
    ".kube/config",
    ".local/share/opencode/auth.json",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".ssh",
];
/// In a project, these names are ordinary configuration.
const HOME_ONLY_PATHS: [&str; 2] = [".npmrc", ".azure"];

/// Returns the existing credential files and directories in or around the canonical `mounts`. One
/// that is itself mounted, or that contains a mount, was shared on purpose and is omitted.
pub fn find_credential_paths(mounts: &[PathBuf], home: &Path) -> BTreeSet<PathBuf> {
    let bases: BTreeSet<_> = mounts.iter().flat_map(|mount| mount.ancestors()).collect();
    let candidates = (bases.into_iter().chain([home]))
        .flat_map(|base| CREDENTIAL_PATHS.map(|path| base.join(path)))
        .chain(HOME_ONLY_PATHS.map(|path| home.join(path)));
    candidates
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| !mounts.iter().any(|mount| mount.starts_with(path)))
        .collect()
}
