//! Sends a request to a run's control socket.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::net::sockopt::socket_peercred;

use super::{LiveRun, Request, RunStatus};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The outcome of a request.
pub enum Reply {
    /// The request has taken effect.
    Complete(Box<RunStatus>),
    /// The run is stopped, as by Ctrl-Z. It handles the request when it continues.
    Suspended,
    /// The run ended before it replied.
    Ended,
}

impl LiveRun {
    /// Sends `request`, and waits up to `timeout` for the reply.
    pub fn call(&self, request: &Request, timeout: Duration) -> Result<Reply> {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
        let send = || {
            let mut stream = UnixStream::connect(self.socket_path())?;
            stream.set_read_timeout(Some(POLL_INTERVAL))?;
            stream.set_write_timeout(Some(timeout))?;
            stream.write_all(&serde_json::to_vec(request)?)?;
            stream.shutdown(Shutdown::Write).map(|()| stream)
        };
        let mut stream = match send() {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | BrokenPipe) => {
                return Ok(Reply::Ended);
            }
            result => result?,
        };
        let (mut reply, deadline) = (Vec::new(), Instant::now() + timeout);
        while let Err(error) = stream.read_to_end(&mut reply) {
            match error.kind() {
                ConnectionReset => return Ok(Reply::Ended),
                WouldBlock if is_peer_stopped(&stream) => return Ok(Reply::Suspended),
                WouldBlock => ensure!(Instant::now() < deadline, "no reply within {timeout:?}"),
                _ => return Err(error.into()),
            }
        }
        if reply.is_empty() {
            return Ok(Reply::Ended);
        }
        let result: Result<Box<RunStatus>, String> =
            serde_json::from_slice(&reply).context("the run is of another version")?;
        result.map(Reply::Complete).map_err(|error| anyhow!(error))
    }
}

fn is_peer_stopped(stream: &UnixStream) -> bool {
    socket_peercred(stream).is_ok_and(|peer| {
        let path = format!("/proc/{}/stat", peer.pid.as_raw_pid());
        Stat::from_file(path).is_ok_and(|stat| stat.state == 'T')
    })
}
