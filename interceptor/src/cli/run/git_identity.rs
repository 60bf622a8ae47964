//! Gives git in the sandbox the user's name and email address, and none of their other settings.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::environment::Environment;
use crate::atomic_file::{self, WriteOptions};
use crate::isolation::{KIT_DIRECTORY, User};

const CONFIG_VARIABLE: &str = "GIT_CONFIG_SYSTEM";
const FILE_NAME: &str = "identity.gitconfig";
/// git runs outside the sandbox, so it is never taken from a directory that a sandbox can write to.
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin";
const GIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes the identity of `user` to a file in `kit_directory`, and makes that git's system
/// configuration in `environment`. A repository's own identity therefore takes precedence.
pub async fn add_git_identity(
    environment: &mut Environment,
    kit_directory: &Path,
    user: &User,
) -> Result<()> {
    let settings = format_user_settings(&read_global_identity(user).await.unwrap_or_default());
    if settings.is_empty() {
        return Ok(());
    }
    let path = Path::new(KIT_DIRECTORY).join(FILE_NAME);
    let previous_path = environment.insert(CONFIG_VARIABLE.into(), path.into());
    let previous_path = previous_path.unwrap_or_else(|| "/etc/gitconfig".into());
    let include_path = quote_value(&previous_path.to_string_lossy());
    let config = format!("[include]\n\tpath = {include_path}\n[user]\n{settings}");
    let options = WriteOptions {
        mode: Some(0o644),
        ..WriteOptions::default()
    };
    atomic_file::replace(&kit_directory.join(FILE_NAME), config.as_bytes(), options)
        .context("cannot write the git identity to the kit")
}

/// Returns the output of `git config --null` for `user.name` and `user.email`. git runs in the
/// working directory, because an `includeIf` section can depend on it.
async fn read_global_identity(user: &User) -> Option<String> {
    let home = Some(user.host_home()).filter(|home| home.is_dir())?;
    let output = Command::new("git")
        .args(["config", "--global", "--includes", "--null"])
        .args(["--get-regexp", r"^user\.(name|email)$"])
        .env_clear()
        .env("PATH", SYSTEM_PATH)
        .env("HOME", home)
        .uid(user.uid)
        .gid(user.gid)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(GIT_TIMEOUT, output).await.ok()?.ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Converts the entries of `git_output` to the lines of a `[user]` section.
fn format_user_settings(git_output: &str) -> String {
    let entries = git_output.split('\0');
    entries
        .filter_map(|entry| entry.strip_prefix("user.")?.split_once('\n'))
        .map(|(key, value)| format!("\t{key} = {}\n", quote_value(value)))
        .collect()
}

fn quote_value(value: &str) -> String {
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace('\n', r"\n"))
}
