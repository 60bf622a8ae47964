//! Finds and decodes the JSON escapes and percent-encoding that could encode part of a pattern.

use memchr::{memchr2, memchr2_iter};
use wide::{i8x16, u8x16};

/// The length of `\u0041`.
pub const MAX_ESCAPE_BYTES: usize = 6;
const BLOCK_BYTES: usize = 128;
const SAMPLE_BYTES: usize = 16;
/// Below this, sampling costs more than reading each block.
const MIN_SAMPLE_STRIDE: usize = 8;

/// The set of bytes that can occur in a pattern, raw or escaped.
pub struct Alphabet {
    members: [bool; 256],
    /// Whether `\\` and `\"` can encode a byte of a pattern.
    has_json_syntax: bool,
    /// The lowest member as a signed byte. For a token, that is above white space, quotes and all
    /// that isn't ASCII.
    lowest_member: i8,
}

impl Alphabet {
    /// Returns the alphabet of `patterns`.
    pub fn from_patterns<'a>(patterns: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut members = std::array::from_fn(|byte| (byte as u8).is_ascii_alphanumeric());
        for &byte in patterns.flatten() {
            members[usize::from(byte)] = true;
        }
        let has_json_syntax = members[usize::from(b'\\')] || members[usize::from(b'"')];
        members[usize::from(b'\\')] = true;
        members[usize::from(b'%')] = true;
        let lowest_member =
            (i8::MIN..=i8::MAX).find(|byte| members[usize::from(byte.cast_unsigned())]);
        Self {
            members,
            has_json_syntax,
            lowest_member: lowest_member.unwrap_or(i8::MIN),
        }
    }

    /// Returns whether `byte` is in the alphabet.
    #[inline]
    pub fn contains(&self, byte: u8) -> bool {
        self.members[usize::from(byte)]
    }

    /// Returns the byte that the hex digits `high` and `low` encode, if it is in the alphabet.
    #[inline]
    fn decode_hex_pair(&self, high: u8, low: u8) -> Option<u8> {
        let low = char::from(low).to_digit(16)? as u8;
        let byte = is_high_digit(high).then(|| (high - b'0') << 4 | low)?;
        self.contains(byte).then_some(byte)
    }

    /// Returns whether a backslash before `byte` could encode part of a pattern. `\\` is common in
    /// JSON, and is skipped: if it only wraps another escape, that escape is found directly.
    #[inline]
    fn has_short_escape(&self, byte: u8) -> bool {
        self.has_json_syntax || (byte == b'/' && self.contains(byte))
    }

    fn starts_with_escape(&self, text: &[u8]) -> bool {
        match *text {
            [b'\\', byte, ..] if self.has_short_escape(byte) => true,
            [b'%', high, low, ..] | [b'\\', b'u', b'0', b'0', high, low, ..] => {
                self.decode_hex_pair(high, low).is_some()
            }
            _ => false,
        }
    }

    /// Returns the index of the next escape, from `index`, that could be part of a pattern of at
    /// least `min_length` bytes. With nested escapes, the innermost one always appears literally.
    pub fn find_next_escape(
        &self,
        text: &[u8],
        mut index: usize,
        min_length: usize,
    ) -> Option<usize> {
        loop {
            index = self.skip_delimited(
                text,
                index + find_escape_prefix(text.get(index..)?)?,
                min_length,
            );
            let block = text[index..]
                .first_chunk()
                .filter(|_| !self.has_json_syntax);
            if block.is_none_or(has_likely_escape) {
                let skipped = self.skip_short_runs(text, index, min_length);
                if skipped > index {
                    index = skipped;
                    continue;
                }
                let found = memchr2_iter(
                    b'%',
                    b'\\',
                    &text[index..text.len().min(index + BLOCK_BYTES)],
                )
                .find(|offset| self.starts_with_escape(&text[index + offset..]));
                if let Some(offset) = found {
                    return Some(index + offset);
                }
            }
            index += BLOCK_BYTES;
        }
    }

    /// Skips from `from` while samples show that bytes below the alphabet are at most `min_length`
    /// apart, as in prose, JSON and binary data. Returns the new index.
    fn skip_delimited(&self, text: &[u8], from: usize, min_length: usize) -> usize {
        let stride = min_length.saturating_sub(SAMPLE_BYTES - 1);
        if from < SAMPLE_BYTES || stride < MIN_SAMPLE_STRIDE {
            return from;
        }
        let lowest_member = i8x16::splat(self.lowest_member);
        let (mut skipped, mut probe) = (from, from - SAMPLE_BYTES);
        while let Some(sample) = text.get(probe..).and_then(<[u8]>::first_chunk)
            && u8x16::from_array(*sample)
                .cast_signed()
                .simd_lt(lowest_member)
                .any()
        {
            skipped = probe;
            probe = probe.saturating_add(stride);
        }
        skipped.max(from)
    }

    /// Skips up to 8 blocks from `from` while the runs of alphabet bytes are shorter than
    /// `min_length`. Returns the new index.
    fn skip_short_runs(&self, text: &[u8], from: usize, min_length: usize) -> usize {
        let find_last_run_start = |start: usize, end: usize| {
            let last = text
                .get(start..end)?
                .iter()
                .rposition(|&byte| !self.contains(byte))?;
            Some(start + last + 1)
        };
        let Some(mut start) = find_last_run_start(from.saturating_sub(min_length), from) else {
            return from;
        };
        while start < from + 8 * BLOCK_BYTES
            && let Some(next) = find_last_run_start(start, start.saturating_add(min_length))
        {
            start = next;
        }
        start.max(from)
    }
}

/// A buffer that decodes each escape as soon as it is complete, so that the result can be part of
/// another escape.
///
/// Backslashes are counted and not stored. This avoids deciding whether two of them are an escaped
/// backslash, or start an outer and an inner escape.
#[derive(Default)]
pub struct Unescaped {
    text: Vec<u8>,
    backslashes_before: Vec<u8>,
    trailing_backslashes: u8,
}

impl Unescaped {
    /// Returns `text` unescaped, in a single allocation so that the caller can zeroize it.
    pub fn unescape_all(alphabet: &Alphabet, text: &[u8]) -> Vec<u8> {
        let mut unescaped = Self::default();
        unescaped.text.reserve_exact(text.len());
        unescaped.append(alphabet, text);
        unescaped.text
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.trailing_backslashes == 0
    }

    pub fn clear(&mut self) {
        self.truncate(0);
        self.trailing_backslashes = 0;
    }

    /// Discards all but the last `length` bytes.
    pub fn retain_last(&mut self, length: usize) {
        let excess = ..self.text.len().saturating_sub(length);
        self.text.drain(excess);
        self.backslashes_before.drain(excess);
    }

    /// Appends `text`. Returns whether it decoded an escape that could encode part of a pattern.
    pub fn append(&mut self, alphabet: &Alphabet, text: &[u8]) -> bool {
        let (head, tail) = text.split_at(text.len().min(MAX_ESCAPE_BYTES));
        let mut has_decoded_escape = self.push_bytes(alphabet, head);
        if has_decoded_escape || find_escape_prefix(text).is_some() {
            has_decoded_escape |= self.push_bytes(alphabet, tail);
        } else {
            self.text.extend_from_slice(tail);
            self.backslashes_before.resize(self.text.len(), 0);
        }
        has_decoded_escape
    }

    fn push_bytes(&mut self, alphabet: &Alphabet, text: &[u8]) -> bool {
        let mut has_decoded_escape = false;
        for &byte in text {
            has_decoded_escape |= self.trailing_backslashes > 0 && alphabet.has_short_escape(byte);
            let mut next = Some(byte);
            while let Some(byte) = next {
                next = self.push(alphabet, byte);
                has_decoded_escape |= next.is_some();
            }
        }
        has_decoded_escape
    }

    /// Appends `byte`. If that completes an escape, removes the escape and returns the decoded
    /// byte.
    #[inline]
    fn push(&mut self, alphabet: &Alphabet, byte: u8) -> Option<u8> {
        if byte == b'\\' {
            self.trailing_backslashes = self.trailing_backslashes.saturating_add(1);
            return None;
        }
        let escape = match (&self.text[..], &self.backslashes_before[..]) {
            (&[.., b'%', high], &[.., count, _]) => Some((2, high, count)),
            (&[.., b'u', b'0', b'0', high], &[.., count @ 1..=u8::MAX, _, _, _]) => {
                Some((4, high, count - 1))
            }
            _ => None,
        };
        if let Some((length, high, remaining_backslashes)) = escape
            && let Some(decoded_byte) = alphabet.decode_hex_pair(high, byte)
        {
            self.truncate(self.text.len() - length);
            self.trailing_backslashes = remaining_backslashes;
            return Some(decoded_byte);
        }
        self.text.push(byte);
        self.backslashes_before
            .push(std::mem::take(&mut self.trailing_backslashes));
        None
    }

    fn truncate(&mut self, length: usize) {
        self.text.truncate(length);
        self.backslashes_before.truncate(length);
    }
}

/// Returns the number of leading bytes of `pattern` that a preceding `%` or `\` could turn into
/// part of an escape.
pub fn ambiguous_prefix_len(pattern: &[u8]) -> usize {
    if pattern.starts_with(b"u00") {
        return MAX_ESCAPE_BYTES - 1;
    }
    let head = pattern.iter().take(MAX_ESCAPE_BYTES - 1);
    head.take_while(|byte| byte.is_ascii_hexdigit()).count()
}

fn find_escape_prefix(text: &[u8]) -> Option<usize> {
    memchr2(b'%', b'\\', text)
}

/// Returns whether `byte` is the first hex digit of a printable ASCII character.
#[inline]
fn is_high_digit(byte: u8) -> bool {
    byte.wrapping_sub(b'2') < 6
}

/// Returns whether `block` has `%2` to `%7`, `\u0?2` to `\u0?7`, or `\/`. It is branchless, so that
/// it is vectorized and its cost is independent of the number of `\n` and `\"`.
fn has_likely_escape(block: &[u8; BLOCK_BYTES + MAX_ESCAPE_BYTES]) -> bool {
    let mut any = false;
    for index in 0..BLOCK_BYTES {
        let (first, second) = (block[index], block[index + 1]);
        let percent = (first == b'%') & is_high_digit(second);
        let unicode =
            (second == b'u') & (block[index + 2] == b'0') & is_high_digit(block[index + 4]);
        any |= percent | ((first == b'\\') & (unicode | (second == b'/')));
    }
    any
}
