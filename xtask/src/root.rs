//! Runs single steps as root, so that a build's files keep their owner.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

/// Returns whether this process runs as root.
pub fn is_root() -> Result<bool> {
    Ok(fs::metadata("/proc/self")?.uid() == 0)
}

/// Returns the command `env`, under sudo unless this process runs as root. The caller appends any
/// `NAME=VALUE` assignments, a program and its arguments.
pub fn create_command(sh: &Shell) -> Result<Cmd<'_>> {
    Ok(match is_root()? {
        true => cmd!(sh, "env"),
        false => cmd!(sh, "sudo env"),
    })
}
