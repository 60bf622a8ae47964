//! Distinguishes a client that has closed only its sending side from one that has left.
//!
//! Both send a FIN. The first waits for its response, and the second's request must be cancelled.
//! So the client is sent one byte of TCP urgent data. An open socket keeps that byte out of its
//! stream, and a closed one answers with a reset.

use std::io;
use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use rustix::net::SendFlags;
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

/// A socket that has received a FIN is always readable, so a reset wakes no task.
const RESET_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A connection whose client has sent a FIN while a response is outstanding.
pub(super) struct HalfClosed {
    timer: Pin<Box<Sleep>>,
    /// A client that leaves later sends nothing, so the response may pause only for this long.
    timeout: Duration,
    last_write: Instant,
}

impl HalfClosed {
    /// Probes the client of `socket`. `timeout` limits each pause of the response.
    pub fn new(socket: &TcpStream, timeout: Duration) -> Self {
        let flags = SendFlags::OOB | SendFlags::NOSIGNAL;
        let result = rustix::net::send(socket, &[0], flags);
        // If the send buffer is full, its data is the probe.
        let is_open = matches!(result, Ok(_) | Err(rustix::io::Errno::AGAIN));
        Self {
            timer: Box::pin(tokio::time::sleep(RESET_CHECK_INTERVAL)),
            timeout: if is_open { timeout } else { Duration::ZERO },
            last_write: Instant::now(),
        }
    }

    pub fn record_write(&mut self) {
        self.last_write = Instant::now();
    }

    /// Fails if the client has reset `socket`, or the timeout has passed. Otherwise wakes the task
    /// of `context` for the next check.
    pub fn check(&mut self, socket: &TcpStream, context: &mut Context<'_>) -> io::Result<()> {
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        if self.last_write.elapsed() >= self.timeout {
            return Err(io::ErrorKind::TimedOut.into());
        }
        while self.timer.as_mut().poll(context).is_ready() {
            (self.timer.as_mut()).reset(Instant::now() + RESET_CHECK_INTERVAL);
        }
        Ok(())
    }
}
