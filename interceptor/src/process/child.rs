//! The supervisor's handle to a running proxy process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionbio, retry_on_intr};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use rustix::thread::CapabilitySet;
use tokio::sync::watch;

use super::stderr_relay::StderrRelay;
use crate::privileges;

/// Only the parent of a process can read its exit status.
const UNKNOWN_STATUS: &str = "an unknown status";

/// A proxy process. Dropping the handle kills the process, unless a descriptor from
/// [`Self::export`] is still open.
pub struct ProxyChild {
    pid: u32,
    lifeline: OwnedFd,
    monitor: Arc<Monitor>,
    exit_status: watch::Receiver<Option<String>>,
}

/// The state of the thread that relays the stderr of the process and reaps it.
struct Monitor {
    pidfd: OwnedFd,
    stderr: StderrRelay,
}

impl ProxyChild {
    /// Takes control of the process `pid`, given the `descriptors` from [`Self::export`].
    pub fn adopt(pid: u32, descriptors: [OwnedFd; 3]) -> io::Result<Self> {
        let [lifeline, pidfd, stderr] = descriptors;
        ioctl_fionbio(&lifeline, true)?;
        let stderr = StderrRelay::new(stderr)?;
        let monitor = Arc::new(Monitor { pidfd, stderr });
        let (status_sender, exit_status) = watch::channel(None);
        let thread_monitor = Arc::clone(&monitor);
        let builder = thread::Builder::new().name("proxy-monitor".into());
        builder.spawn(move || {
            if let Err(error) = privileges::retain_capabilities(CapabilitySet::empty()) {
                tracing::warn!("the proxy's monitor thread keeps its capabilities: {error:#}");
            }
            status_sender.send_replace(Some(thread_monitor.relay_until_exit()));
        })?;
        Ok(Self {
            pid,
            lifeline,
            monitor,
            exit_status,
        })
    }

    /// Returns duplicates of the lifeline, the pidfd and the stderr pipe, for [`Self::adopt`].
    pub fn export(&self) -> io::Result<[OwnedFd; 3]> {
        Ok([
            self.lifeline.try_clone()?,
            self.monitor.pidfd.try_clone()?,
            self.monitor.stderr.as_fd().try_clone_to_owned()?,
        ])
    }

    /// Returns the process ID.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends `SIGKILL` to the process, if it is still running. Requires no capability.
    pub fn kill(&self) {
        // The pidfd works until the process changes its user ID, and the lifeline from then on.
        pidfd_send_signal(&self.monitor.pidfd, Signal::KILL).ok();
        rustix::io::write(&self.lifeline, &[0]).ok();
    }

    /// Waits until the process has ended and its stderr is in the log. Returns a description of its
    /// exit status, such as "signal 9" or "exit code 1". Cancel safe.
    pub async fn wait(&self) -> String {
        let mut receiver = self.exit_status.clone();
        let status = receiver.wait_for(Option::is_some).await;
        let status = status.ok().and_then(|status| status.clone());
        status.unwrap_or_else(|| UNKNOWN_STATUS.into())
    }
}

impl Drop for ProxyChild {
    fn drop(&mut self) {
        // The supervisor may exit before the monitor thread runs again.
        self.monitor.stderr.relay_available();
    }
}

impl Monitor {
    /// Relays stderr until the process ends, reaps it, and returns its exit status.
    fn relay_until_exit(&self) -> String {
        let mut poll_fds = [self.pidfd.as_fd(), self.stderr.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let mut polled_count = poll_fds.len();
        loop {
            poll(&mut poll_fds[..polled_count], None).ok();
            if !self.stderr.relay_available() {
                polled_count = 1;
            }
            if !poll_fds[0].revents().is_empty() {
                break;
            }
        }
        self.stderr.flush_partial_line();
        self.reap_process().unwrap_or_else(|| UNKNOWN_STATUS.into())
    }

    fn reap_process(&self) -> Option<String> {
        let wait = || waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
        let status = retry_on_intr(wait).ok()??;
        Some(match status.terminating_signal() {
            Some(signal) => format!("signal {signal}"),
            None => format!("exit code {}", status.exit_status()?),
        })
    }
}
