//! Appends to the log file, and removes or terminates partial lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::time::Duration;

/// A partial last line that is unchanged for this long is attributed to a crash, rather than to a
/// write in progress in another process.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_millis(50);

type Opener = Box<dyn FnMut() -> io::Result<File> + Send>;

/// An offset in a specific file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// The device and inode numbers.
    pub file_id: (u64, u64),
    pub offset: u64,
}

/// The destination of audit lines, which is reopened after rotation.
pub struct LogFile {
    opener: Opener,
    /// `None` between a rotation and the first time that `opener` succeeds.
    file: Option<File>,
}

impl LogFile {
    /// Calls `opener` now, and after each rotation. It must return the log opened for appending,
    /// and also for reading if it is a regular file.
    pub fn new(opener: impl FnMut() -> io::Result<File> + Send + 'static) -> io::Result<Self> {
        let mut log = Self {
            opener: Box::new(opener),
            file: None,
        };
        log.get_file()?;
        Ok(log)
    }

    /// Closes the file. The next operation calls `opener` again.
    pub(super) fn close(&mut self) {
        self.file = None;
    }

    /// Returns the position of the next line. A file that has been deleted is replaced first.
    pub(super) fn get_end(&mut self) -> io::Result<Position> {
        let mut metadata = self.get_file()?.metadata()?;
        if metadata.nlink() == 0 {
            self.close();
            metadata = self.get_file()?.metadata()?;
        }
        Ok(Position {
            file_id: (metadata.dev(), metadata.ino()),
            offset: metadata.len(),
        })
    }

    /// Returns the free space of the log's file system.
    pub(super) fn get_free_bytes(&self) -> u64 {
        self.file.as_ref().map_or(u64::MAX, get_free_bytes)
    }

    /// Returns the lines after `position`, or none if that isn't in the current file.
    pub(super) fn read_lines_from(
        &mut self,
        position: Position,
    ) -> io::Result<impl Iterator<Item = Vec<u8>>> {
        let end = self.get_end()?;
        let mut reader = BufReader::new(&*self.get_file()?);
        let is_readable = end.file_id == position.file_id
            && end.offset > position.offset
            && reader.seek(SeekFrom::Start(position.offset)).is_ok();
        Ok(std::iter::from_fn(move || {
            let mut line = Vec::new();
            (is_readable && reader.read_until(b'\n', &mut line).ok()? > 0).then_some(line)
        }))
    }

    /// Writes `lines`, starting on a new line. After an error, `lines` holds the unwritten bytes.
    pub(super) fn append(&mut self, lines: &mut Vec<u8>) -> io::Result<()> {
        let file = self.get_file()?;
        // Terminate a partial line left by a crash, so that it does not corrupt the next line.
        let is_continuation = !lines.is_empty() && !lines.starts_with(b"{\"time\"");
        if !is_continuation && let Some(length) = get_length_if_mid_line(file) {
            std::thread::sleep(PARTIAL_LINE_TIMEOUT);
            if get_length_if_mid_line(file) == Some(length) {
                file.write_all(b"\n")?;
            }
        }
        self.append_verbatim(lines)
    }

    /// Like [`Self::append`], but continues a partial last_byte line.
    pub(super) fn append_verbatim(&mut self, lines: &mut Vec<u8>) -> io::Result<()> {
        let file = self.get_file()?;
        // A replaced engine's proxy writes too, and a pipe interleaves writes of more than 4 KiB.
        let is_pipe = file.metadata().is_ok_and(|it| it.file_type().is_fifo());
        let is_locked = is_pipe && file.lock().is_ok();
        let result = Self::write_lines(file, lines);
        if is_locked {
            file.unlock().ok();
        }
        result
    }

    fn write_lines(file: &mut File, lines: &mut Vec<u8>) -> io::Result<()> {
        let mut written_bytes = 0;
        while written_bytes < lines.len() {
            let error = match file.write(&lines[written_bytes..]) {
                Ok(0) => ErrorKind::WriteZero.into(),
                Ok(count) => {
                    written_bytes += count;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            let complete_bytes =
                memchr::memrchr(b'\n', &lines[..written_bytes]).map_or(0, |end| end + 1);
            if truncate_partial_line(file, (written_bytes - complete_bytes) as u64).is_ok() {
                written_bytes = complete_bytes;
            }
            lines.drain(..written_bytes);
            return Err(error);
        }
        Ok(())
    }

    fn get_file(&mut self) -> io::Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let mut file = (self.opener)()?;
                // An empty write detects a device that rejects all writes, such as /dev/full.
                _ = file.write(b"")?;
                file
            }
        };
        Ok(self.file.insert(file))
    }
}

/// Returns the free space of the file system of `file`, or `u64::MAX` if no limit is known.
pub(super) fn get_free_bytes(file: &File) -> u64 {
    let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
    match rustix::fs::fstatvfs(file) {
        Ok(stats) if is_regular && stats.f_blocks > 0 => {
            stats.f_bavail.saturating_mul(stats.f_frsize)
        }
        _ => u64::MAX,
    }
}

/// Removes the last `byte_count` bytes written, unless another process has appended since.
fn truncate_partial_line(file: &mut File, byte_count: u64) -> io::Result<()> {
    let end = file.stream_position()?;
    match end.checked_sub(byte_count) {
        Some(length) if byte_count > 0 && file.metadata()?.len() == end => file.set_len(length),
        _ => Err(ErrorKind::Unsupported.into()),
    }
}

/// Returns the length of `file` if its last_byte byte is not a newline.
fn get_length_if_mid_line(file: &File) -> Option<u64> {
    let length = file.metadata().ok()?.len();
    let mut last_byte = [0];
    file.read_exact_at(&mut last_byte, length.checked_sub(1)?)
        .ok()?;
    (last_byte != *b"\n").then_some(length)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn two_writers_of_one_pipe_tear_no_line() {
        let (reader, writer) = io::pipe().unwrap();
        let path = format!("/proc/self/fd/{}", writer.as_raw_fd());
        let lines = ["a", "b"].map(|letter| letter.repeat(100_000));
        for line in lines.clone() {
            let path = path.clone();
            let mut log = LogFile::new(move || File::options().append(true).open(&path)).unwrap();
            std::thread::spawn(move || {
                for _ in 0..50 {
                    log.append(&mut format!("{line}\n").into_bytes()).unwrap();
                }
            });
        }
        drop(writer);
        let received = BufReader::new(reader).lines().map(Result::unwrap);
        assert_eq!(received.filter(|line| lines.contains(line)).count(), 100);
    }
}
