//! The user who started this program, directly or through sudo.

use std::path::PathBuf;

use nix::unistd::User;

/// Returns the home directory of the user who invoked sudo, or else of the current user.
pub fn find_home_directory() -> Option<PathBuf> {
    let read_variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let account = match (read_variable("SUDO_UID"), read_variable("SUDO_USER")) {
        (Some(uid), _) => User::from_uid(uid.parse::<u32>().ok()?.into()),
        (None, Some(name)) => User::from_name(&name),
        (None, None) => return std::env::home_dir().filter(|home| home.is_absolute()),
    };
    Some(account.ok()??.dir)
}
