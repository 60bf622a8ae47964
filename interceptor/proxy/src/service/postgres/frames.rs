//! Follows the messages of an open session as they stream, in constant memory.

/// A type byte and a length. The length counts itself.
const HEADER_BYTES: usize = 5;
const LENGTH_BYTES: u32 = 4;

/// Finds the message boundaries in one direction of a session.
#[derive(Default)]
pub struct FrameReader {
    header: [u8; HEADER_BYTES],
    header_length: usize,
    remaining_bytes: usize,
}

impl FrameReader {
    /// Returns whether the next byte is the type of a message.
    pub fn is_at_boundary(&self) -> bool {
        self.header_length == 0 && self.remaining_bytes == 0
    }

    /// Returns how many bytes of the current message's body are still to come.
    pub fn remaining_bytes(&self) -> usize {
        self.remaining_bytes
    }

    /// Returns the type of the message that was read last.
    pub fn message_type(&self) -> u8 {
        self.header[0]
    }

    /// Consumes `input` up to the end of one message. Returns the part of the message's body that
    /// it consumed, or `None` if the message has an invalid length.
    pub fn read_part<'a>(&mut self, input: &mut &'a [u8]) -> Option<&'a [u8]> {
        if self.remaining_bytes == 0 {
            let missing = &mut self.header[self.header_length..];
            let part = input.split_off(..missing.len().min(input.len()))?;
            missing[..part.len()].copy_from_slice(part);
            self.header_length += part.len();
            if self.header_length < HEADER_BYTES {
                return Some(&[]);
            }
            let [_, length @ ..] = self.header;
            let length = u32::from_be_bytes(length).checked_sub(LENGTH_BYTES)?;
            (self.header_length, self.remaining_bytes) = (0, length as usize);
        }
        let part = input.split_off(..self.remaining_bytes.min(input.len()))?;
        self.remaining_bytes -= part.len();
        Some(part)
    }
}
