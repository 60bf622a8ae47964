//! Searches for several long byte strings at once by sampling the text.
//!
//! An occurrence of a long pattern covers one of the words sampled at a fixed stride. So the
//! search hashes one word per stride, and compares only where that word is part of a pattern.
//! Its cost doesn't grow with the number of patterns, and its tables are a few KiB.

use memchr::memmem;
use zeroize::Zeroizing;

const WORD_BYTES: usize = size_of::<u64>();
/// A pattern whose maximum stride is below this is searched for separately, with `memmem`.
const MIN_STRIDE: usize = 4;
/// Wider strides need larger tables and gain little, since each sample touches a cache line.
const MAX_STRIDE: usize = 48;
const MAX_FILTER_WORDS: usize = 512;

/// A byte string to search for, and the index to report when it matches.
pub struct Pattern {
    pub input_index: usize,
    pub text: Zeroizing<Vec<u8>>,
}

impl Pattern {
    /// Returns the largest stride that never samples the first third of the pattern. A token's
    /// prefix is public, and a sandbox could extend it byte by byte if near matches took longer to
    /// search.
    fn compute_max_stride(&self) -> usize {
        (self.text.len() * 2 / 3).saturating_sub(WORD_BYTES - 1)
    }
}

/// An exact matcher for a set of patterns.
pub struct Literals {
    short: Vec<Pattern>,
    long: Vec<Pattern>,
    stride: usize,
    /// One bit for each hash in `words`.
    filter: Zeroizing<Vec<u64>>,
    /// The last `stride` words of each long pattern: its hash, and `pattern * stride + n` for the
    /// nth word from the end. Sorted.
    words: Zeroizing<Vec<(u32, u32)>>,
}

impl Literals {
    /// Builds the hash tables for `patterns`.
    pub fn new(patterns: Vec<Pattern>) -> Self {
        let (long, short): (Vec<_>, Vec<_>) = patterns
            .into_iter()
            .partition(|pattern| pattern.compute_max_stride() >= MIN_STRIDE);
        let stride = (long.iter().map(Pattern::compute_max_stride)).fold(MAX_STRIDE, usize::min);

        let mut words = Zeroizing::new(Vec::with_capacity(long.len() * stride));
        let hashes = long.iter().flat_map(|pattern| {
            (1..=stride)
                .filter_map(|n| read_word(&pattern.text, pattern.text.len() + 1 - WORD_BYTES - n))
                .map(hash_word)
        });
        words.extend(hashes.zip(0..));
        words.sort_unstable();

        let size = (words.len() * 4).next_power_of_two().min(MAX_FILTER_WORDS);
        let mut filter = Zeroizing::new(vec![0; size]);
        for &(hash, _) in words.iter() {
            let (slot, bit) = locate_filter_bit(hash, size);
            filter[slot] |= bit;
        }
        Self {
            short,
            long,
            stride,
            filter,
            words,
        }
    }

    /// Returns the `input_index` of a pattern that occurs in `text`.
    pub fn find(&self, text: &[u8]) -> Option<usize> {
        let occurs = |pattern: &&Pattern| memmem::find(text, &pattern.text).is_some();
        let found = self
            .short
            .iter()
            .find(occurs)
            .or_else(|| self.find_long(text));
        found.map(|pattern| pattern.input_index)
    }

    fn find_long(&self, text: &[u8]) -> Option<&Pattern> {
        let filter = self.filter.as_slice();
        let mut index = 0;
        while let Some(word) = read_word(text, index) {
            let hash = hash_word(word);
            let (slot, bit) = locate_filter_bit(hash, filter.len());
            if filter[slot] & bit != 0
                && let Some(pattern) = self.verify_candidates(text, index, hash)
            {
                return Some(pattern);
            }
            index += self.stride;
        }
        None
    }

    #[cold]
    fn verify_candidates(&self, text: &[u8], index: usize, hash: u32) -> Option<&Pattern> {
        let first = self.words.partition_point(|&(other, _)| other < hash);
        let mut candidates = self.words[first..].iter().take_while(|word| word.0 == hash);
        candidates.find_map(|&(_, entry)| {
            let pattern = &self.long[entry as usize / self.stride];
            let end = index + WORD_BYTES + entry as usize % self.stride;
            text.get(..end)?.ends_with(&pattern.text).then_some(pattern)
        })
    }
}

/// Returns the little-endian word at `index`, or `None` if fewer than 8 bytes remain.
#[inline]
fn read_word(text: &[u8], index: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*text.get(index..)?.first_chunk()?))
}

/// Fibonacci hashing: the high bits of the product depend on every byte.
#[inline]
fn hash_word(word: u64) -> u32 {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// Returns the word index and bit mask of `hash` in a filter of `size` words.
#[inline]
fn locate_filter_bit(hash: u32, size: usize) -> (usize, u64) {
    ((hash >> 17) as usize & (size - 1), 1 << (hash >> 26))
}
