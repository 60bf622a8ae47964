//! The standard streams and the controlling terminal, which the command inherits from `run`.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use rustix::fs::{FileType, fstat, fstatfs};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketType, getpeername};
use rustix::stdio::{dup2_stdin, dup2_stdout, stderr, stdin, stdout};

use super::user::User;

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

/// Returns stdin, stdout and stderr.
pub(super) fn get_stdio_fds() -> [BorrowedFd<'static>; 3] {
    [stdin(), stdout(), stderr()]
}

/// Fails if a standard stream is a reconnectable socket, a directory, or one of `protected_paths`.
/// The command can reopen a stream through `/proc`, even for writing, regardless of the mount plan.
pub fn validate_stdio<'a>(protected_paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let files = protected_paths
        .into_iter()
        .filter_map(|path| Some((path, path.metadata().ok()?)));
    let files = Vec::from_iter(files.filter(|(_, metadata)| metadata.is_file()));
    for stream in get_stdio_fds() {
        ensure!(
            !is_reconnectable_socket(stream),
            "a standard stream is a socket that could be connected to any address, \
             bypassing the engine; \
             put a pipe in between, as in `cat | interceptor run … | cat`"
        );
        let stream = fstat(stream)?;
        ensure!(
            !FileType::from_raw_mode(stream.st_mode).is_dir(),
            "a standard stream is a directory descriptor, which would expose the host's file \
             system; redirect it"
        );
        for (path, file) in &files {
            ensure!(
                (stream.st_dev, stream.st_ino) != (file.dev(), file.ino()),
                "{} is one of the command's standard streams; redirect that elsewhere",
                path.display()
            );
        }
    }
    Ok(())
}

/// Returns true if `stream` is a socket that could be connected to another address.
///
/// A socket keeps the cgroup and network namespace in which it was created, and even a connected
/// TCP socket can be reconnected. Only a connected, non-datagram Unix socket has a fixed peer.
fn is_reconnectable_socket(stream: BorrowedFd<'_>) -> bool {
    socket_domain(stream).is_ok_and(|family| {
        family != AddressFamily::UNIX
            || socket_type(stream) == Ok(SocketType::DGRAM)
            || getpeername(stream).is_err()
    })
}

/// Makes `user` the owner of each standard stream that is a pipe, because opening `/dev/stdout`
/// checks the pipe's permissions.
pub(super) fn chown_pipes(user: &User) -> io::Result<()> {
    for stream in get_stdio_fds() {
        if fstatfs(stream)?.f_type == PIPEFS_MAGIC {
            std::os::unix::fs::fchown(stream, Some(user.uid), None)?;
        }
    }
    Ok(())
}

/// Redirects this process's stdin and stdout to `/dev/null`, so that their peers see EOF or `EPIPE`
/// when the command closes them.
pub(super) fn redirect_to_dev_null() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    Ok(dup2_stdout(&null)?)
}

/// Returns true if stdin is a terminal and stdout is not a pipe.
pub(super) fn is_interactive() -> bool {
    let is_pipe = |stat: rustix::fs::Stat| FileType::from_raw_mode(stat.st_mode).is_fifo();
    rustix::termios::isatty(stdin()) && !fstat(stdout()).is_ok_and(is_pipe)
}

/// The controlling terminal.
pub(super) struct Terminal(File);

impl Terminal {
    /// Opens the controlling terminal. Returns `None` if the process has none.
    pub fn open() -> Option<Self> {
        File::open("/dev/tty").ok().map(Self)
    }

    /// Returns true if this process's group is the foreground group.
    pub fn is_foreground(&self) -> bool {
        tcgetpgrp(&self.0) == Ok(getpgrp())
    }

    /// Returns true if the foreground group is in this PID namespace. `tcgetpgrp` returns 0 for a
    /// group outside it.
    pub fn is_foreground_in_pid_namespace(&self) -> bool {
        tcgetpgrp(&self.0).is_ok_and(|group| group.as_raw() != 0)
    }

    /// Makes `group` the foreground group. Errors are ignored: they occur only if the terminal or
    /// the group no longer exists.
    pub fn set_foreground_group(&self, group: Pid) {
        // In a background process, `tcsetpgrp` raises SIGTTOU unless that signal is blocked.
        if let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
            tcsetpgrp(&self.0, group).ok();
            mask.thread_set_mask().ok();
        }
    }
}
