//! Removes the line breaks from wrapped base64 or hex, and the spaces from spaced hex.
//!
//! Which regions are joined depends on their shape alone, never on a pattern. Ordinary text is only
//! sampled: one word per [`STRIDE`] bytes.

use memchr::memchr3;
use wide::u8x16;

/// The shortest encoded run that is detected: a line of base64, or 16 bytes in spaced hex.
const MIN_RUN_BYTES: usize = 47;
const WORD_BYTES: usize = 8;
/// Every run of [`MIN_RUN_BYTES`] bytes contains a sampled word.
const STRIDE: usize = MIN_RUN_BYTES - WORD_BYTES + 1;
/// A run of [`MIN_RUN_BYTES`] bytes extends at least this far on one side of any word in it.
const MARGIN_BYTES: usize = 16;
// `skip_short_runs` reads each word with its two margins as one window of `STRIDE` bytes.
const _: () = assert!(STRIDE == WORD_BYTES + 2 * MARGIN_BYTES);
const MAX_LINE_LENGTH: usize = 160;
/// How far a region extends after a sample: the rest of its line, and a shorter last line.
const REGION_LENGTH: usize = 2 * MAX_LINE_LENGTH + 64;
/// Bounds the buffer of joined text.
const MAX_SLICE_BYTES: usize = 4096;

/// Base64 in either alphabet, and the bytes that start an escape.
const BASE64: u8 = 1;
const SPACED_HEX: u8 = 2;
/// White space, or the start of an escape that may stand for it.
const SEPARATOR: u8 = 4;

static CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut index = 0;
    while index < classes.len() {
        let byte = index as u8;
        if is_base64_digit(byte) || matches!(byte, b'\\' | b'%') {
            classes[index] |= BASE64;
        }
        if byte.is_ascii_hexdigit() || byte == b' ' {
            classes[index] |= SPACED_HEX;
        }
        if byte.is_ascii_whitespace() || matches!(byte, b'\\' | b'%') {
            classes[index] |= SEPARATOR;
        }
        index += 1;
    }
    classes
};

/// Returns whether `byte` is in the standard or the URL-safe base64 alphabet.
pub const fn is_base64_digit(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_')
}

/// Finds the encoded regions of a stream and passes them on without separators, in bounded memory.
pub struct SeparatorFilter {
    /// The last bytes of the stream, in which a run may have begun.
    tail: [u8; MIN_RUN_BYTES],
    /// Offsets count the initial `tail` of zeros too.
    stream_length: u64,
    joined_offset: u64,
    region_end: u64,
    /// Between calls, an incomplete escape.
    joined: Vec<u8>,
}

impl Default for SeparatorFilter {
    fn default() -> Self {
        Self {
            tail: [0; MIN_RUN_BYTES],
            stream_length: MIN_RUN_BYTES as u64,
            joined_offset: 0,
            region_end: 0,
            joined: Vec::new(),
        }
    }
}

impl SeparatorFilter {
    /// Calls `consume` with the joined text of `chunk`, until it fails. A NUL precedes each region.
    pub fn push<E>(
        &mut self,
        chunk: &[u8],
        consume: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let offset = self.stream_length;
        let head = &chunk[..chunk.len().min(MIN_RUN_BYTES)];
        let mut boundary = [0; 2 * MIN_RUN_BYTES];
        let boundary = &mut boundary[..MIN_RUN_BYTES + head.len()];
        boundary[..MIN_RUN_BYTES].copy_from_slice(&self.tail);
        boundary[MIN_RUN_BYTES..].copy_from_slice(head);
        let last_bytes = chunk.last_chunk().or(boundary.last_chunk());
        self.tail = *last_bytes.unwrap_or(&self.tail);
        self.stream_length += chunk.len() as u64;

        if offset > MIN_RUN_BYTES as u64 {
            self.join_regions(boundary, offset - MIN_RUN_BYTES as u64, consume)?;
        }
        self.join_regions(chunk, offset, consume)
    }

    /// `offset` is that of `text` in the stream.
    fn join_regions<E>(
        &mut self,
        text: &[u8],
        offset: u64,
        consume: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut sampler = Sampler {
            text,
            index: 0,
            line_end: 0,
        };
        while let Some(index) = sampler.find_encoded_run() {
            let start = offset + index.saturating_sub(STRIDE) as u64;
            if start > self.region_end {
                self.join_region(text, offset, consume)?;
                self.joined.clear();
                self.joined.push(0);
                self.joined_offset = start;
            }
            self.region_end = self.region_end.max(offset + (index + REGION_LENGTH) as u64);
        }
        self.join_region(text, offset, consume)
    }

    /// Joins the part of the current region that is in `text`, and passes it to `consume`.
    fn join_region<E>(
        &mut self,
        text: &[u8],
        offset: u64,
        consume: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let end = self.region_end.min(offset + text.len() as u64);
        if end <= self.joined_offset.max(offset) {
            return Ok(());
        }
        let range = self.joined_offset.saturating_sub(offset) as usize..(end - offset) as usize;
        self.joined_offset = end;
        for slice in text[range].chunks(MAX_SLICE_BYTES) {
            append_without_separators(&mut self.joined, slice);
            let complete_length = self.joined.len() - incomplete_escape_length(&self.joined);
            consume(&self.joined[..complete_length])?;
            self.joined.drain(..complete_length);
        }
        Ok(())
    }
}

struct Sampler<'a> {
    text: &'a [u8],
    index: usize,
    /// The next possible line break, if it is after `index`.
    line_end: usize,
}

impl Sampler<'_> {
    /// Returns the next sampled index that is in spaced hex or in a line of base64.
    fn find_encoded_run(&mut self) -> Option<usize> {
        loop {
            let index = skip_short_runs(self.text, self.index);
            let word: &[u8; WORD_BYTES] = self.text.get(index..)?.first_chunk()?;
            self.index = index + STRIDE;
            let classes = word.iter().fold(u8::MAX, |classes, &byte| {
                classes & CLASSES[usize::from(byte)]
            });
            let is_encoded = if classes & BASE64 != 0 {
                self.reaches_line_end(index) && self.is_in_run(index, BASE64)
            } else {
                // Indentation alone is in the class `SEPARATOR` too.
                classes == SPACED_HEX && self.is_in_run(index, SPACED_HEX)
            };
            if is_encoded {
                return Some(index);
            }
        }
    }

    /// Returns whether base64 continues from `index` to a possible line break.
    fn reaches_line_end(&mut self, index: usize) -> bool {
        if self.line_end <= index {
            let rest = &self.text[index..];
            self.line_end = index + memchr3(b'\n', b'\\', b'%', rest).unwrap_or(rest.len());
        }
        let line = &self.text[index..self.line_end];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let is_base64 = |&byte: &u8| CLASSES[usize::from(byte)] & BASE64 != 0;
        line.len() <= MAX_LINE_LENGTH && line.iter().rev().all(is_base64)
    }

    fn is_in_run(&self, index: usize, class: u8) -> bool {
        let is_member = |byte: &&u8| CLASSES[usize::from(**byte)] & class != 0;
        let (before, after) = self.text.split_at(index);
        let after = after
            .iter()
            .take(MIN_RUN_BYTES)
            .take_while(is_member)
            .count();
        let before = before.iter().rev().take(MIN_RUN_BYTES - after);
        before.take_while(is_member).count() + after == MIN_RUN_BYTES
    }
}

/// Advances the sample `index` while its word has a delimiter within [`MARGIN_BYTES`] on both sides,
/// so that its run is shorter than [`MIN_RUN_BYTES`]. This skips most JSON, CSV and binary data.
#[inline]
fn skip_short_runs(text: &[u8], mut index: usize) -> usize {
    let start = index.checked_sub(MARGIN_BYTES);
    let rest = start
        .and_then(|start| text.get(start..))
        .unwrap_or_default();
    for window in rest.as_chunks::<STRIDE>().0 {
        if !window.first_chunk().is_some_and(has_delimiter)
            || !window.last_chunk().is_some_and(has_delimiter)
        {
            break;
        }
        index += STRIDE;
    }
    index
}

/// Returns whether `bytes` has a `"`, a `,` or a non-ASCII byte. No encoded run contains those.
#[inline]
fn has_delimiter(bytes: &[u8; MARGIN_BYTES]) -> bool {
    let bytes = u8x16::from_array(*bytes);
    let punctuation = bytes.simd_eq(u8x16::splat(b'"')) | bytes.simd_eq(u8x16::splat(b','));
    // The mask has the high bit of each byte, which is also set outside ASCII.
    (punctuation | bytes).to_bitmask() != 0
}

/// Drops white space, `\n` and `\r` at any depth of JSON, `%0A` and `%0D`.
fn append_without_separators(joined: &mut Vec<u8>, mut text: &[u8]) {
    while let Some((&byte, rest)) = text.split_first() {
        text = rest;
        match (&joined[..], byte) {
            (_, byte) if byte.is_ascii_whitespace() => {}
            ([.., b'\\'], b'n' | b'r') => while joined.pop_if(|last| *last == b'\\').is_some() {},
            ([.., b'%', b'0'], b'A' | b'a' | b'D' | b'd') => joined.truncate(joined.len() - 2),
            ([.., b'%'], _) | (_, b'\\' | b'%') => joined.push(byte),
            _ => {
                let is_separator = |&byte: &u8| CLASSES[usize::from(byte)] & SEPARATOR != 0;
                let length = rest.iter().position(is_separator).unwrap_or(rest.len());
                joined.push(byte);
                joined.extend_from_slice(&rest[..length]);
                text = &rest[length..];
            }
        }
    }
}

fn incomplete_escape_length(text: &[u8]) -> usize {
    /// Enough for five levels of JSON.
    const MAX_BACKSLASH_COUNT: usize = 16;
    match text {
        [.., b'%'] => 1,
        [.., b'%', b'0'] => 2,
        _ => (text.iter().rev().take(MAX_BACKSLASH_COUNT))
            .take_while(|&&byte| byte == b'\\')
            .count(),
    }
}
