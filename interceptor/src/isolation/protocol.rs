//! The messages between `run` and `sandbox-init`, encoded as one JSON value per line.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::guarded_path::Cover;
use super::mount_entry::Entry;
use super::user::User;

/// The first message from `run`. The response is [`InitEvent::Ready`].
#[derive(Serialize, Deserialize)]
pub struct SetupRequest {
    pub cgroup: PathBuf,
    pub user: User,
    pub entries: Vec<(OsString, Entry)>,
    pub guarded_paths: Vec<(OsString, Cover)>,
}

/// The second message from `run`, which starts the command.
#[derive(Serialize, Deserialize)]
pub struct ExecRequest {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub working_directory: OsString,
    pub take_foreground: bool,
}

/// Each later message from `run`. Closing the socket terminates the sandbox.
#[derive(Serialize, Deserialize)]
pub enum InitCommand {
    /// Sends a signal to the command or to its process group.
    Signal { number: i32, to_process_group: bool },
    /// Sends `SIGCONT` to the command's group, after making it the foreground group if requested.
    Resume { take_foreground: bool },
}

/// A message from `sandbox-init`.
#[derive(Debug, Serialize, Deserialize)]
pub enum InitEvent {
    /// The root file system is built.
    Ready,
    /// `sandbox-init` failed with this error message.
    Failed(String),
    /// The file guard terminated the command, for this reason.
    FileViolation(String),
    /// The command stopped or exited. After an exit, no process remains and the cgroup is removed.
    Changed {
        wait_status: i32,
        was_foreground: bool,
    },
}

/// Writes `message` to `channel` as one line of JSON.
pub fn write_message(mut channel: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    channel.write_all(&line)
}
