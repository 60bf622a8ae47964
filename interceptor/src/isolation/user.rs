//! Selects the user account as which the command runs.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, Uid, getgrouplist};
use serde::{Deserialize, Serialize};

/// A non-root user account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// The login name.
    pub name: String,
    /// The user id, which is never 0.
    pub uid: u32,
    /// The primary group id.
    pub gid: u32,
    pub(super) groups: Vec<u32>,
    /// The home directory on the host.
    pub host_home: PathBuf,
}

impl User {
    /// Returns the account whose name or uid is `requested`. Defaults to `caller`, then `nobody`.
    pub fn select_account(requested: Option<&str>, caller: Option<&Self>) -> Result<Self> {
        match (requested, caller) {
            (None, Some(caller)) => Ok(caller.clone()),
            _ => Self::look_up(requested.unwrap_or("nobody")),
        }
    }

    /// Returns the user who invoked sudo, or `None` if that was root or sudo was not used.
    pub fn from_sudo_environment() -> Result<Option<Self>> {
        let read_variable = |name| std::env::var(name).ok();
        let caller = read_variable("SUDO_UID").or_else(|| read_variable("SUDO_USER"));
        let caller = caller.filter(|caller| !["", "0", "root"].contains(&caller.as_str()));
        let result = caller.as_deref().map(Self::look_up).transpose();
        result.context("cannot look up the user who invoked sudo")
    }

    fn look_up(name: &str) -> Result<Self> {
        let account = match name.parse() {
            Ok(uid) => unistd::User::from_uid(Uid::from_raw(uid)),
            Err(_) => unistd::User::from_name(name),
        }
        .with_context(|| format!("cannot look up the user {name}"))?
        .with_context(|| format!("there is no user {name}; name one with --user"))?;
        ensure!(
            !account.uid.is_root(),
            "the command cannot run as root, which owns the files that enforce its isolation; \
             name another user with --user"
        );
        let groups = getgrouplist(&CString::new(account.name.as_str())?, account.gid)?;
        Ok(Self {
            uid: account.uid.as_raw(),
            gid: account.gid.as_raw(),
            groups: groups.iter().map(|group| group.as_raw()).collect(),
            name: account.name,
            host_home: account.dir,
        })
    }

    /// Returns the user's real home directory, on the host.
    pub fn host_home(&self) -> &Path {
        &self.host_home
    }

    /// Returns the path of the private home directory in the sandbox. It is always under `/home`,
    /// because a system account's home can be a directory such as `/bin`, which must not be masked.
    pub fn home(&self) -> PathBuf {
        match self.host_home.parent() {
            Some(parent) if parent.starts_with("/home") => self.host_home.clone(),
            _ => Path::new("/home").join(&self.name),
        }
    }
}
