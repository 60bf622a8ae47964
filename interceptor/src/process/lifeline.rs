//! Makes the kernel kill the proxy process when its supervisor ends.
//!
//! `PR_SET_PDEATHSIG` does not fit: it follows the parent's thread, not its process, and a
//! replacement supervisor cannot take it over.

use std::io;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The read end of the pipe. The seccomp filter denies closing it, and changing its flags or owner.
pub(super) const LIFELINE_FD: libc::c_int = libc::STDOUT_FILENO;
/// The `libc` crate lacks this constant for glibc targets.
const F_SETSIG: libc::c_int = 10;

/// Requests `SIGKILL` for when the write end of the pipe is written to or closed, and fails if that
/// has already happened.
///
/// Call it after changing the user ID: the kernel compares the IDs that the caller of `F_SETOWN` had
/// with those of the signal's recipient.
pub(super) fn arm_lifeline() -> Result<()> {
    let settings = [
        (libc::F_SETOWN, rustix::process::getpid().as_raw_pid()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC),
    ];
    for (command, argument) in settings {
        #[expect(unsafe_code, reason = "no crate wraps `F_SETOWN` and `F_SETSIG`")]
        // SAFETY: these commands take an integer, and access no memory.
        let result = unsafe { libc::fcntl(LIFELINE_FD, command, argument) };
        Errno::result(result).with_context(|| format!("fcntl {command} failed on stdout"))?;
    }
    let stdout = io::stdout();
    let mut poll_fds = [PollFd::new(&stdout, PollFlags::IN)];
    let ready_count = poll(&mut poll_fds, Some(&Timespec::default()))?;
    ensure!(ready_count == 0, "the supervisor has ended this process");
    Ok(())
}
