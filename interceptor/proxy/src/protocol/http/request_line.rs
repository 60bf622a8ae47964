//! Percent-encodes the bytes of an HTTP/1 URL that servers accept and hyper rejects.
//!
//! hyper consumes a head before it rejects the URL, so a head with such a byte is recorded. The
//! input is changed only after hyper has rejected it, so a body never is.

use bytes::Bytes;
use percent_encoding::percent_encode_byte;

/// More than hyper buffers for one head under the default `header_bytes`.
const MAX_RECORDED_BYTES: usize = 256 * 1024;

/// The input since the start of a head, unless its first line is known to need no encoding.
pub(super) struct HeadRecorder {
    /// `None` if the head is not recorded.
    input: Option<Vec<u8>>,
    has_whole_line: bool,
}

impl Default for HeadRecorder {
    fn default() -> Self {
        Self {
            input: Some(Vec::new()),
            has_whole_line: false,
        }
    }
}

impl HeadRecorder {
    /// Adds the next `bytes` of the input. It doesn't allocate for an ordinary head.
    pub fn push(&mut self, bytes: &[u8]) {
        let Some(input) = &mut self.input else { return };
        let mut is_needed = input.len() + bytes.len() <= MAX_RECORDED_BYTES;
        if !self.has_whole_line
            && let Some(line_end) = memchr::memchr(b'\n', bytes)
        {
            self.has_whole_line = true;
            is_needed &= has_rejected_byte(input) || has_rejected_byte(&bytes[..line_end]);
        }
        match is_needed {
            true => input.extend_from_slice(bytes),
            false => self.input = None,
        }
    }

    /// Returns the recorded input with its first line encoded. Returns `None` if that changes
    /// nothing, or if more than one head precedes the last `unparsed_length` bytes.
    pub fn into_encoded(self, unparsed_length: usize) -> Option<Bytes> {
        let input = self.input.filter(|_| self.has_whole_line)?;
        let consumed = &input[..input.len().checked_sub(unparsed_length)?];
        if memchr::memmem::find(consumed.trim_ascii_end(), b"\n\r\n").is_some() {
            return None;
        }
        let (line, rest) = input.split_at(memchr::memchr(b'\n', &input)?);
        let mut encoded = Vec::with_capacity(input.len());
        for &byte in line {
            match is_rejected(byte) {
                true => encoded.extend_from_slice(percent_encode_byte(byte).as_bytes()),
                false => encoded.push(byte),
            }
        }
        encoded.extend_from_slice(rest);
        Some(encoded.into())
    }
}

/// Returns whether hyper rejects `byte` in a path or a query. It accepts other than ASCII only as
/// valid UTF-8.
fn is_rejected(byte: u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..)
}

fn has_rejected_byte(bytes: &[u8]) -> bool {
    // Without a branch, this compiles to vector code.
    (bytes.iter()).fold(false, |found, &byte| found | is_rejected(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_in_two_reads(input: &[u8], split_index: usize, unparsed: usize) -> Option<Bytes> {
        let mut recorder = HeadRecorder::default();
        recorder.push(&input[..split_index]);
        recorder.push(&input[split_index..]);
        recorder.into_encoded(unparsed)
    }

    #[test]
    fn only_request_line_is_encoded_at_any_read_boundary() {
        let input = b"POST /<?q=\"a\">\xe9 HTTP/1.1\r\nIf-Match: \"a\"\r\n\r\n<a>";
        let expected = b"POST /%3C?q=%22a%22%3E%E9 HTTP/1.1\r\nIf-Match: \"a\"\r\n\r\n<a>";
        for split_index in 0..input.len() {
            assert_eq!(
                encode_in_two_reads(input, split_index, 3).unwrap(),
                &expected[..]
            );
        }
    }

    #[test]
    fn ordinary_head_and_earlier_request_are_not_parsed_again() {
        for input in [
            &b"GET / HTTP/1.1\r\nIf-Match: \"a\"\r\n\r\n"[..],
            b"GET /\" HTTP/1.1\r\n\r\nGET /> HTTP/1.1\r\n\r\n",
        ] {
            for split_index in 0..input.len() {
                assert_eq!(encode_in_two_reads(input, split_index, 0), None);
            }
        }
    }
}
