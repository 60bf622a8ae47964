//! Computes how many trailing bytes of a stream are withheld because they could start a secret.
//!
//! Withholding only actual prefixes of a secret would leak it through timing, and withholding a
//! fixed length would stall streams. So the trailing run of token characters is withheld, up to a
//! maximum length, until its message ends. The run continues through the spaces of spaced hex and
//! the line breaks of wrapped base64.

use std::collections::VecDeque;

use super::escapes::MAX_ESCAPE_BYTES;
use super::separators::is_base64_digit;

/// The line lengths of `xxd -p`, Ruby, PEM and MIME.
const WRAPPED_LINE_LENGTHS: [usize; 3] = [60, 64, 76];
/// Enough preceding bytes to classify a separator: a line, its indentation and its line breaks.
const CONTEXT_LENGTH: usize = 96;

/// Sufficient for a secret of 1,365 bytes with every byte escaped.
const DEFAULT_MAX_WITHHELD_BYTES: usize = 8 * 1024;

/// The rule that selects the withheld bytes. It is the same for all secrets, except those that
/// exceed 1,365 bytes or contain a delimiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HoldBack {
    max_length: usize,
    withholds_delimiters: bool,
}

impl HoldBack {
    /// Withholds no bytes.
    pub const DISABLED: Self = Self {
        max_length: 0,
        withholds_delimiters: false,
    };

    /// Returns the rule that withholds any incomplete occurrence of one of `secrets`.
    pub(super) fn for_secrets(secrets: &[&[u8]]) -> Self {
        let max_secret_length = secrets.iter().map(|secret| secret.len()).max().unwrap_or(0);
        Self {
            max_length: (max_secret_length * MAX_ESCAPE_BYTES)
                .next_power_of_two()
                .max(DEFAULT_MAX_WITHHELD_BYTES),
            withholds_delimiters: !secrets
                .iter()
                .copied()
                .flatten()
                .copied()
                .all(is_token_byte),
        }
    }

    /// Returns the number of bytes to withhold at the end of `text`. `context` has the bytes that
    /// precede `text`.
    fn count_withheld_bytes(self, context: &[u8; CONTEXT_LENGTH], text: &[u8]) -> usize {
        let limit = text.len().saturating_sub(self.max_length);
        let mut start = text.len();
        loop {
            start -= if self.withholds_delimiters {
                count_trailing(&text[limit..start], |byte| byte >= b' ')
            } else {
                count_trailing(&text[limit..start], is_token_byte)
            };
            if start == limit || !ends_in_separator(&shift_context(context, &text[..start])) {
                return text.len() - start;
            }
            start -= 1;
        }
    }
}

/// Returns the last bytes of `context` followed by `text`.
fn shift_context(context: &[u8; CONTEXT_LENGTH], text: &[u8]) -> [u8; CONTEXT_LENGTH] {
    let text = &text[text.len().saturating_sub(CONTEXT_LENGTH)..];
    let mut shifted = [0; CONTEXT_LENGTH];
    let (old, new) = shifted.split_at_mut(CONTEXT_LENGTH - text.len());
    old.copy_from_slice(&context[text.len()..]);
    new.copy_from_slice(text);
    shifted
}

/// Returns whether the last byte of `text` is white space inside spaced hex or wrapped base64.
fn ends_in_separator(text: &[u8]) -> bool {
    if let [.., before, high, low, b' '] = text
        && high.is_ascii_hexdigit()
        && low.is_ascii_hexdigit()
    {
        return !before.is_ascii_alphanumeric();
    }
    // A line break, or the indentation after it. An empty line ends the encoded text.
    let (line, separator) = text.split_at(text.trim_ascii_end().len());
    if !matches!(trim_spaces(separator), b"\n" | b"\r" | b"\r\n") {
        return false;
    }
    let length = count_trailing(line, is_base64_digit);
    let prefix = trim_spaces(&line[..line.len() - length]);
    WRAPPED_LINE_LENGTHS.contains(&length) && matches!(prefix, [.., b'\n' | b'"' | b'>'])
}

fn trim_spaces(text: &[u8]) -> &[u8] {
    &text[..text.len() - count_trailing(text, |byte| byte == b' ')]
}

/// Returns whether `byte` is visible ASCII and does not terminate a value in JSON, CSV or XML.
#[inline]
fn is_token_byte(byte: u8) -> bool {
    let delimiter = (byte == b'"') | (byte == b',') | (byte == b'>') | (byte | 0x20 == b'}');
    byte.is_ascii_graphic() & !delimiter
}

fn count_trailing(text: &[u8], predicate: impl Fn(u8) -> bool) -> usize {
    const BLOCK_BYTES: usize = 32;
    // Whole blocks are tested without branches, which compiles to vector code.
    let is_block_match =
        |block: &&[u8; BLOCK_BYTES]| block.iter().fold(true, |all, &byte| all & predicate(byte));
    let block_bytes = text
        .as_rchunks()
        .1
        .iter()
        .rev()
        .take_while(is_block_match)
        .count()
        * BLOCK_BYTES;
    let rest = text[..text.len() - block_bytes].iter().rev();
    block_bytes + rest.take_while(|&&byte| predicate(byte)).count()
}

/// The first `encoded_offset` bytes of the stream decode to at most `decoded_offset` bytes.
struct Checkpoint {
    decoded_offset: u64,
    encoded_offset: u64,
}

/// Maps the withheld decoded bytes to an offset in the encoded stream, up to which it can be
/// released.
pub(super) struct ReleaseWatermark {
    rule: HoldBack,
    decoded_offset: u64,
    run_length: usize,
    context: [u8; CONTEXT_LENGTH],
    /// The checkpoints inside the withheld run, oldest first.
    checkpoints: VecDeque<Checkpoint>,
    releasable_offset: u64,
}

impl ReleaseWatermark {
    pub fn new(rule: HoldBack) -> Self {
        Self {
            rule,
            decoded_offset: 0,
            run_length: 0,
            context: [b'\n'; CONTEXT_LENGTH],
            checkpoints: VecDeque::new(),
            releasable_offset: 0,
        }
    }

    pub fn is_withholding(&self) -> bool {
        self.rule != HoldBack::DISABLED
    }

    pub fn stop_withholding(&mut self) {
        self.rule = HoldBack::DISABLED;
        self.run_length = 0;
    }

    /// Returns the offset in the encoded stream up to which bytes can be forwarded.
    pub fn releasable_offset(&self) -> u64 {
        self.releasable_offset
    }

    /// Records `text` as the next decoded bytes.
    pub fn record_decoded(&mut self, text: &[u8]) {
        let run_length = self.rule.count_withheld_bytes(&self.context, text);
        self.context = shift_context(&self.context, text);
        let previous_length = if run_length == text.len() {
            self.run_length
        } else {
            0
        };
        self.run_length = (previous_length + run_length).min(self.rule.max_length);
        self.decoded_offset += text.len() as u64;
    }

    /// Records `text`, which has the same length in the encoded stream and ends at
    /// `encoded_offset`.
    pub fn record_verbatim(&mut self, text: &[u8], encoded_offset: u64) {
        self.record_decoded(text);
        if self.run_length <= text.len() {
            self.release_to(encoded_offset - self.run_length as u64);
        }
    }

    /// Records that the stream up to `encoded_offset` decodes only to text that is already
    /// recorded.
    pub fn add_checkpoint(&mut self, encoded_offset: u64) {
        if self.run_length == 0 {
            return self.release_to(encoded_offset);
        }
        let decoded_offset = self.decoded_offset;
        self.checkpoints
            .pop_back_if(|checkpoint| checkpoint.decoded_offset == decoded_offset);
        self.checkpoints.push_back(Checkpoint {
            decoded_offset,
            encoded_offset,
        });
        let run_start = decoded_offset - self.run_length as u64;
        while let Some(checkpoint) = self
            .checkpoints
            .pop_front_if(|checkpoint| checkpoint.decoded_offset <= run_start)
        {
            self.releasable_offset = checkpoint.encoded_offset;
        }
    }

    /// Releases everything up to `encoded_offset`, where a message ends.
    pub fn end_message(&mut self, encoded_offset: u64) {
        self.run_length = 0;
        self.release_to(encoded_offset);
    }

    fn release_to(&mut self, encoded_offset: u64) {
        self.checkpoints.clear();
        self.releasable_offset = encoded_offset;
    }
}
