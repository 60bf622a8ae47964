//! Reads the audit log's lines while it is being written and rotated.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Far above the size of any event. It bounds memory use for a file that is not an audit log.
const MAX_LINE_BYTES: usize = 1 << 20;

/// A line reader that reopens its path after rotation or truncation.
pub struct LogReader {
    path: PathBuf,
    file: BufReader<File>,
}

impl LogReader {
    /// Opens the uncompressed regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("the path is not a regular file"));
        }
        if path.extension().is_some_and(|extension| extension == "gz") {
            return Err(io::Error::other(
                "the file is compressed; decompress a copy with zcat",
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            file: BufReader::new(File::open(path)?),
        })
    }

    /// Returns the next complete line, or `None` if there is none yet.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(line) = self.read_line()? {
            return Ok(Some(line));
        }
        let open_metadata = self.file.get_ref().metadata()?;
        // The engine may append to the renamed file until its first write to the new file.
        let is_rotated = fs::metadata(&self.path).is_ok_and(|path_metadata| {
            path_metadata.len() > 0
                && (path_metadata.dev(), path_metadata.ino())
                    != (open_metadata.dev(), open_metadata.ino())
        });
        if is_rotated || open_metadata.len() < self.file.stream_position()? {
            if let Some(last) = self.read_line()? {
                return Ok(Some(last));
            }
            *self = Self::open(&self.path)?;
        }
        self.read_line()
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        (&mut self.file)
            .take(MAX_LINE_BYTES as u64)
            .read_until(b'\n', &mut line)?;
        if line.ends_with(b"\n") || line.len() == MAX_LINE_BYTES {
            return Ok(Some(line));
        }
        // Rewind over a partial line: the engine truncates it if the disk is full.
        self.file.seek_relative(-(line.len() as i64))?;
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn read_available(reader: &mut LogReader) -> String {
        let lines = std::iter::from_fn(|| reader.next_line().unwrap());
        String::from_utf8(lines.flatten().collect()).unwrap()
    }

    #[test]
    fn reader_follows_partial_write_rename_and_truncation() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("audit.log");
        let mut old_file = File::create(&path).unwrap();
        let mut reader = LogReader::open(&path).unwrap();
        old_file.write_all(b"one\ntw").unwrap();
        assert_eq!(read_available(&mut reader), "one\n");

        fs::rename(&path, directory.path().join("audit.1")).unwrap();
        fs::write(&path, "").unwrap();
        assert_eq!(read_available(&mut reader), "");
        old_file.write_all(b"o\n").unwrap();
        fs::write(&path, "three\n").unwrap();
        assert_eq!(read_available(&mut reader), "two\nthree\n");

        fs::write(&path, "4\n").unwrap();
        assert_eq!(read_available(&mut reader), "4\n");
    }
}
