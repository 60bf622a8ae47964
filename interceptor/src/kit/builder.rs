//! The in-memory form of a kit.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};

use interceptor_proxy::policy::is_reserved_variable;

/// The file that exports the variables in a shell.
pub(super) const SHELL_ENV_FILE_NAME: &str = "env.sh";

/// The content and permission bits of one kit file.
pub(super) struct KitFile {
    pub bytes: Vec<u8>,
    pub mode: u32,
}

/// Collects a kit's files and environment variables in memory.
pub(super) struct KitBuilder {
    pub mount: String,
    pub files: BTreeMap<String, KitFile>,
    pub env: BTreeMap<String, String>,
}

impl KitBuilder {
    /// Returns an empty kit that the sandbox sees at `mount`.
    pub fn new(mount: &Path) -> Result<Self> {
        let is_valid = |path: &&str| {
            path.starts_with('/') && !path.contains(|c: char| c.is_control() || c == '"')
        };
        let mount = mount.to_str().filter(is_valid).context(
            "the kit's path in the sandbox must be absolute, with no double quote or control character; give another --kit-mount",
        )?;
        Ok(Self {
            mount: mount.trim_end_matches('/').to_owned(),
            files: BTreeMap::new(),
            env: BTreeMap::new(),
        })
    }

    /// Adds a world-readable file, and returns its path in the sandbox.
    pub fn add_file(&mut self, name: &str, bytes: impl Into<Vec<u8>>) -> String {
        self.add_file_with_mode(name, bytes, 0o644)
    }

    /// Adds a file with the permission bits `mode`, and returns its path in the sandbox.
    pub fn add_file_with_mode(
        &mut self,
        name: &str,
        bytes: impl Into<Vec<u8>>,
        mode: u32,
    ) -> String {
        let bytes = bytes.into();
        self.files.insert(name.to_owned(), KitFile { bytes, mode });
        format!("{}/{name}", self.mount)
    }

    /// Sets `variable`, which must be reserved so that no service's `env` can list it. If a
    /// stored policy from before its reservation lists it, it keeps the service's placeholder.
    pub fn set_env(&mut self, variable: &str, value: impl Into<String>) {
        debug_assert!(is_reserved_variable(variable), "{variable} isn't reserved");
        self.env.entry(variable.to_owned()).or_insert(value.into());
    }

    /// Adds `env`, unquoted for `--env-file`, and `env.sh`, quoted for a shell.
    pub fn add_env_files(&mut self) {
        let (mut unquoted, mut shell) = (String::new(), String::new());
        for (name, value) in &self.env {
            unquoted += &format!("{name}={value}\n");
            shell += &format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
        }
        self.add_file("env", unquoted);
        self.add_file(SHELL_ENV_FILE_NAME, shell);
    }
}
