//! `serve --background`: starts the engine as a process that outlives the command.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::unistd::{ForkResult, fork};

/// Runs this command again with `--notify-stdin`, and returns when that engine is ready or has
/// exited. It reports its own errors.
pub(super) fn start_engine() -> Result<ExitCode> {
    let (mut ready_reader, ready_writer) = UnixStream::pair()?;
    let mut command = Command::new(std::env::current_exe()?);
    let arguments = std::env::args_os().skip(1);
    command.args(arguments).arg("--notify-stdin");
    command.stdin(OwnedFd::from(ready_writer));
    #[expect(unsafe_code, reason = "`Command` has no safe way to fork twice")]
    // SAFETY: `orphan_process` makes only async-signal-safe system calls.
    let status = unsafe { command.pre_exec(orphan_process) }.status();
    status.context("cannot start the engine")?;
    // This closes `ready_writer`.
    drop(command);
    Ok(match ready_reader.read_exact(&mut [0]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    })
}

/// Tells [`start_engine`] that this engine is ready.
pub(super) fn notify_ready() {
    // The command may have been interrupted.
    rustix::io::write(io::stdin(), &[0]).ok();
}

/// Makes the service manager the parent. At a stop, systemd waits only for a main process that is
/// its child.
#[expect(unsafe_code, reason = "`fork` and `_exit` have no safe wrappers")]
fn orphan_process() -> io::Result<()> {
    // SAFETY: the calling process has one thread.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        // SAFETY: it ends the process, and runs no exit handler.
        unsafe { libc::_exit(0) };
    }
    rustix::process::setsid()?;
    Ok(())
}
