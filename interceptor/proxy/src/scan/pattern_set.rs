//! The multi-pattern matcher for placeholders in requests and secrets in responses.

use std::fmt;

use http::{HeaderMap, HeaderName};
use zeroize::Zeroizing;

use super::escapes::{Alphabet, MAX_ESCAPE_BYTES, Unescaped, ambiguous_prefix_len};
use super::literals::{Literals, Pattern};
use super::separators::SeparatorFilter;

/// Buffer space for incomplete outer escapes, as in `%3%3%31`. Sufficient for 25 levels.
const MAX_INCOMPLETE_ESCAPE_BYTES: usize = 128;
/// A pattern's ambiguous prefix is dropped only as far as this many bytes remain.
const MIN_DISTINCTIVE_BYTES: usize = 16;

/// A set of byte strings, matched raw or under any mix and nesting of JSON escapes and
/// percent-encoding.
///
/// Only escapes of printable ASCII are decoded. Up to five leading hex digits of a long pattern are
/// not compared, because a preceding `%` would make them part of an escape. A pattern with extra
/// backslashes inserted may also match.
pub struct PatternSet {
    literals: Literals,
    alphabet: Alphabet,
    min_length: usize,
    /// The maximum distance, in unescaped bytes, that a match can extend from an escape or a chunk
    /// boundary.
    max_match_len: usize,
    ignores_separators: bool,
}

impl PatternSet {
    /// Builds a set from `inputs`. A match reports the index in `inputs`. Empty strings never
    /// match.
    pub fn new(inputs: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let alphabet = Alphabet::from_patterns(inputs.iter().map(AsRef::as_ref));
        let mut patterns = Vec::<Pattern>::new();
        for (input_index, text) in inputs.iter().map(AsRef::as_ref).enumerate() {
            let raw = &text[ambiguous_prefix_len(text)
                .min(text.len().saturating_sub(MIN_DISTINCTIVE_BYTES))..];
            // A token may itself contain escapes, which are decoded along with those of the text.
            let unescaped = Zeroizing::new(Unescaped::unescape_all(&alphabet, raw));
            for text in [Zeroizing::new(raw.to_vec()), unescaped] {
                if !text.is_empty() && patterns.iter().all(|pattern| pattern.text != text) {
                    patterns.push(Pattern { input_index, text });
                }
            }
        }
        let lengths = || patterns.iter().map(|pattern| pattern.text.len());
        Self {
            min_length: lengths().min().unwrap_or(usize::MAX),
            max_match_len: lengths().max().unwrap_or(0) + MAX_INCOMPLETE_ESCAPE_BYTES,
            literals: Literals::new(patterns),
            alphabet,
            ignores_separators: false,
        }
    }

    /// Makes the set also match inside wrapped base64, wrapped hex and spaced hex.
    #[must_use]
    pub fn ignoring_separators(mut self) -> Self {
        self.ignores_separators = true;
        self
    }

    /// Returns the index of a pattern that occurs in `text`.
    pub fn find(&self, text: &[u8]) -> Option<usize> {
        if text.len() < self.min_length {
            return None;
        }
        Scanner::default().search(self, text).err()
    }

    /// Returns the name of the first header whose name or value contains a pattern.
    pub fn find_header<'a>(&self, headers: &'a HeaderMap) -> Option<&'a HeaderName> {
        let contains_pattern = |text: &[u8]| self.find(text).is_some();
        let mut headers = headers.iter();
        let found = headers.find(|(name, value)| {
            contains_pattern(name.as_ref()) || contains_pattern(value.as_bytes())
        });
        found.map(|(name, _)| name)
    }
}

impl fmt::Debug for PatternSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PatternSet").finish_non_exhaustive()
    }
}

/// Matches a [`PatternSet`] across the chunks of a stream, in bounded memory.
#[derive(Default)]
pub struct Scanner {
    verbatim: EscapeScanner,
    filter: SeparatorFilter,
    /// Scans the output of `filter`.
    joined: EscapeScanner,
}

impl Scanner {
    /// Scans the next `chunk`. Returns the index of a pattern that ends in it.
    pub fn push(&mut self, patterns: &PatternSet, chunk: &[u8]) -> Option<usize> {
        let found = self.verbatim.push(patterns, chunk);
        found.or_else(|| self.search_joined(patterns, chunk).err())
    }

    /// Like [`Self::push`] for the last chunk. Returns the pattern's index as the error.
    pub(super) fn search(&mut self, patterns: &PatternSet, text: &[u8]) -> Result<(), usize> {
        self.verbatim.search(patterns, text)?;
        self.search_joined(patterns, text)
    }

    fn search_joined(&mut self, patterns: &PatternSet, chunk: &[u8]) -> Result<(), usize> {
        if !patterns.ignores_separators {
            return Ok(());
        }
        let mut scan = |text: &[u8]| self.joined.push(patterns, text).map_or(Ok(()), Err);
        self.filter.push(chunk, &mut scan)
    }
}

/// Finds contiguous patterns, raw or escaped.
#[derive(Default)]
struct EscapeScanner {
    /// The unescaped suffix of the text so far that could be the start of a match.
    run: Unescaped,
}

impl EscapeScanner {
    /// Scans the next `chunk`. Returns the index of a pattern that ends in it.
    fn push(&mut self, patterns: &PatternSet, chunk: &[u8]) -> Option<usize> {
        self.search(patterns, chunk)
            .map(|unread| self.retain_tail(patterns, unread))
            .err()
    }

    /// Searches all of `text` raw, and unescaped around each relevant escape. Returns the index of
    /// a matching pattern as the error, or else the part of `text` that follows the last unescaped
    /// run.
    fn search<'a>(&mut self, patterns: &PatternSet, text: &'a [u8]) -> Result<&'a [u8], usize> {
        patterns.literals.find(text).map_or(Ok(()), Err)?;
        let mut consumed = 0;
        if !self.run.is_empty() {
            consumed = self.scan_escaped_run(patterns, text)?;
        }
        while consumed < text.len() {
            // An escape may span the offset at which the previous run stopped.
            let overlap = if self.run.is_empty() {
                0
            } else {
                MAX_ESCAPE_BYTES - 1
            };
            let from = consumed.saturating_sub(overlap);
            let Some(escape) = patterns
                .alphabet
                .find_next_escape(text, from, patterns.min_length)
            else {
                break;
            };
            let start = escape.max(consumed);
            self.retain_tail(patterns, &text[consumed..start]);
            consumed = start + self.scan_escaped_run(patterns, &text[start..])?;
        }
        Ok(&text[consumed..])
    }

    /// Unescapes and searches the start of `text`, until the run of alphabet bytes ends or has had
    /// no escape for `max_match_len` bytes. Returns the number of bytes consumed.
    fn scan_escaped_run(&mut self, patterns: &PatternSet, text: &[u8]) -> Result<usize, usize> {
        let mut consumed = 0;
        for slice in text.chunks(patterns.max_match_len) {
            let end = slice
                .iter()
                .position(|&byte| !patterns.alphabet.contains(byte));
            let has_decoded_escape = self.append(patterns, &slice[..end.unwrap_or(slice.len())]);
            if self.run.text().len() >= patterns.min_length {
                patterns
                    .literals
                    .find(self.run.text())
                    .map_or(Ok(()), Err)?;
            }
            if let Some(end) = end {
                self.run.clear();
                return Ok(consumed + end + 1);
            }
            consumed += slice.len();
            if !has_decoded_escape {
                break;
            }
        }
        Ok(consumed)
    }

    /// Retains the suffix of `text` that could start a match. `text` itself contains none.
    fn retain_tail(&mut self, patterns: &PatternSet, text: &[u8]) {
        // Backslashes are not counted, because each level of JSON doubles them.
        let mut remaining = patterns.max_match_len;
        let boundary = text.iter().rposition(|&byte| {
            remaining -= usize::from(byte != b'\\');
            remaining == 0 || !patterns.alphabet.contains(byte)
        });
        if boundary.is_some() {
            self.run.clear();
        }
        for slice in text[boundary.map_or(0, |index| index + 1)..].chunks(patterns.max_match_len) {
            self.append(patterns, slice);
        }
    }

    fn append(&mut self, patterns: &PatternSet, slice: &[u8]) -> bool {
        self.run.retain_last(patterns.max_match_len);
        self.run.append(&patterns.alphabet, slice)
    }
}
