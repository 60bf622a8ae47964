//! AWS's event streams, in which each message starts with its total length.
//!
//! A message ends in a checksum, which would often be withheld as the possible start of a secret
//! until the next message arrives.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

const MEDIA_TYPE: &[u8] = b"application/vnd.amazon.eventstream";
const LENGTH_BYTES: u32 = 4;

/// The position in the current message.
#[derive(Default)]
pub(super) struct EventStream {
    /// The bytes of the length that have been read, big-endian.
    length: u32,
    offset: u32,
}

impl EventStream {
    /// Returns whether `headers` describe an event stream.
    pub fn is_described_by(headers: &HeaderMap) -> bool {
        (headers.get(CONTENT_TYPE)).is_some_and(|value| value.as_bytes().starts_with(MEDIA_TYPE))
    }

    /// Advances `input`, and returns the bytes of it that are in the current message. Returns
    /// `None` once at the end of each message.
    pub fn read<'input>(&mut self, input: &mut &'input [u8]) -> Option<&'input [u8]> {
        let is_in_length = self.offset < LENGTH_BYTES;
        let end = if is_in_length {
            LENGTH_BYTES
        } else {
            self.length
        };
        if self.offset >= end {
            *self = Self::default();
            return None;
        }
        let (part, rest) = input.split_at(input.len().min((end - self.offset) as usize));
        if is_in_length {
            self.length =
                (part.iter()).fold(self.length, |length, byte| length << 8 | u32::from(*byte));
        }
        (*input, self.offset) = (rest, self.offset + part.len() as u32);
        Some(part)
    }
}
