//! Copies the stderr of the proxy process to the supervisor's log, as untrusted text.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};

use crate::logging;

/// The default capacity of a pipe, which the proxy cannot change. Longer lines are split.
const PIPE_CAPACITY: usize = 64 * 1024;

pub(super) struct StderrRelay {
    pipe: OwnedFd,
    partial_line: Mutex<Vec<u8>>,
}

impl StderrRelay {
    pub(super) fn new(pipe: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&pipe, true)?;
        let partial_line = Mutex::default();
        Ok(Self { pipe, partial_line })
    }

    /// Logs the complete lines that the pipe holds, without blocking. Returns false at end of file.
    pub(super) fn relay_available(&self) -> bool {
        let mut buffer = self.partial_line.lock();
        buffer.reserve(PIPE_CAPACITY);
        let result = rustix::io::read(&self.pipe, spare_capacity(&mut buffer));
        let complete_length = match memchr::memrchr(b'\n', &buffer) {
            Some(index) => index + 1,
            None if buffer.len() >= PIPE_CAPACITY => buffer.len(),
            None => 0,
        };
        log_lines(buffer.drain(..complete_length).as_slice());
        matches!(result, Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Logs the text after the last line feed.
    pub(super) fn flush_partial_line(&self) {
        log_lines(&std::mem::take(&mut *self.partial_line.lock()));
    }
}

impl AsFd for StderrRelay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

fn log_lines(text: &[u8]) {
    for line in String::from_utf8_lossy(text).lines() {
        logging::write((escape_control_characters(line) + "\n").as_bytes());
    }
}

/// Returns `line` with no character that a terminal would interpret as a command.
fn escape_control_characters(line: &str) -> String {
    let mut escaped = String::with_capacity(line.len() + 1);
    for character in line.chars() {
        if character.is_control() && character != '\t' {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxy_stderr_control_characters_are_escaped() {
        assert_eq!(
            escape_control_characters("é\t\x1b[2J\r\u{9b}\\"),
            "é\t\\u{1b}[2J\\r\\u{9b}\\"
        );
    }
}
