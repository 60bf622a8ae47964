//! Forwards a stream unchanged, withholding the bytes that have not been verified free of matches.

use std::mem;

use bytes::{Buf, Bytes, BytesMut};

use super::framing::DecodeEvent;
use super::hold_back::ReleaseWatermark;
use super::{ContentEncoding, DecodeError, Decoder, Framing, HoldBack, PatternSet, Scanner};

/// The approximate number of decoded bytes after which [`StreamScanner::scan`] pauses.
const YIELD_INTERVAL_BYTES: usize = 16 * 1024;
/// What each event counts toward [`YIELD_INTERVAL_BYTES`], because an empty frame takes time too.
const EVENT_COST_BYTES: usize = 16;
/// The compressed bytes that are decoded in one step. The stream can be released only at step
/// boundaries. It is small because a step can hold a new gzip member every 20 bytes.
const MAX_STEP_BYTES: usize = 2 * 1024;
/// This many trailing bytes of a compressed chunk are decoded one at a time, so that a complete
/// event is not withheld with the start of the next one.
const BYTEWISE_TAIL_BYTES: usize = 32;
/// The limit on withheld encoded bytes. Only padding, such as empty blocks or frames, can reach it.
const MAX_WITHHELD_BYTES: usize = 1024 * 1024;

/// The reason to abort a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanError {
    /// The stream contains a pattern.
    Match,
    /// The stream cannot be decoded, so it cannot be scanned.
    Decode(DecodeError),
}

/// The result of one call of [`StreamScanner::scan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanProgress {
    /// The whole chunk has been scanned.
    Done,
    /// Input remains. Yield to other tasks, then call `scan` again.
    Paused,
}

/// Scans one stream. For each chunk, call [`push`](Self::push), then [`scan`](Self::scan) until it
/// returns [`ScanProgress::Done`], then [`pop`](Self::pop) until it returns `None`.
pub struct StreamScanner {
    framing: Framing,
    scanner: Scanner,
    watermark: ReleaseWatermark,
    /// The bytes of earlier chunks that have not been popped. They immediately precede `chunk`.
    withheld: BytesMut,
    chunk: Bytes,
    is_last: bool,
    /// Offsets in the stream, in ascending order.
    popped_offset: u64,
    consumed_offset: u64,
    step_end: u64,
    pushed_offset: u64,
}

impl StreamScanner {
    /// Returns a scanner that decodes with `framing` and withholds according to `hold_back`.
    pub fn new(framing: Framing, hold_back: HoldBack) -> Self {
        Self {
            framing,
            scanner: Scanner::default(),
            watermark: ReleaseWatermark::new(hold_back),
            withheld: BytesMut::new(),
            chunk: Bytes::new(),
            is_last: false,
            popped_offset: 0,
            consumed_offset: 0,
            step_end: 0,
            pushed_offset: 0,
        }
    }

    /// Adds `chunk`, which may be empty. With `is_last`, a complete stream is released in full.
    pub fn push(&mut self, chunk: Bytes, is_last: bool) {
        self.pushed_offset += chunk.len() as u64;
        self.withheld
            .extend_from_slice(&mem::replace(&mut self.chunk, chunk));
        self.is_last = is_last;
        if is_last {
            self.watermark.stop_withholding();
        }
        self.set_next_step_end();
    }

    /// Scans the rest of the stream as it is, after a [`ScanError::Decode`].
    pub fn stop_decoding(&mut self) {
        self.framing = Framing::body(ContentEncoding::Identity);
    }

    /// Returns the number of bytes pushed and not yet popped.
    pub fn buffered_len(&self) -> u64 {
        self.pushed_offset - self.popped_offset
    }

    /// Returns whether the popped bytes end at a frame or message boundary.
    pub fn is_between_frames(&self) -> bool {
        self.buffered_len() == 0 && self.framing.ensure_complete().is_ok()
    }

    /// Scans about 16 KiB of the pushed chunk for `patterns`.
    pub fn scan(&mut self, patterns: &PatternSet) -> Result<ScanProgress, ScanError> {
        self.scan_and_observe(Some(patterns), |_| {})
    }

    /// Like [`scan`](Self::scan), and passes the decoded bytes to `observe`. With no `patterns`, it
    /// only decodes.
    pub fn scan_and_observe(
        &mut self,
        patterns: Option<&PatternSet>,
        mut observe: impl FnMut(&[u8]),
    ) -> Result<ScanProgress, ScanError> {
        let mut scanned_bytes = 0;
        while scanned_bytes < YIELD_INTERVAL_BYTES {
            let to_chunk_index =
                |offset: u64| self.chunk.len() - (self.pushed_offset - offset) as usize;
            let mut input =
                &self.chunk[to_chunk_index(self.consumed_offset)..to_chunk_index(self.step_end)];
            let event = self
                .framing
                .next_event(&mut input)
                .map_err(ScanError::Decode)?;
            let consumed_bytes = (self.step_end - self.consumed_offset) as usize - input.len();
            self.consumed_offset += consumed_bytes as u64;
            scanned_bytes += EVENT_COST_BYTES;
            if !matches!(event, DecodeEvent::Verbatim(_)) {
                // Compressed input takes time even if it has no output.
                scanned_bytes += consumed_bytes * (YIELD_INTERVAL_BYTES / MAX_STEP_BYTES);
            }
            let found = match event {
                DecodeEvent::Verbatim(text) => {
                    scanned_bytes += text.len();
                    self.watermark.record_verbatim(text, self.consumed_offset);
                    observe(text);
                    let is_end = self.is_last && self.consumed_offset == self.pushed_offset;
                    patterns.and_then(|patterns| match is_end {
                        true => self.scanner.search(patterns, text).err(),
                        false => self.scanner.push(patterns, text),
                    })
                }
                DecodeEvent::Decompressed(text) => {
                    scanned_bytes += text.len();
                    self.watermark.record_decoded(text);
                    observe(text);
                    patterns.and_then(|patterns| self.scanner.push(patterns, text))
                }
                DecodeEvent::ControlFrame(text) => {
                    self.watermark.add_checkpoint(self.consumed_offset);
                    patterns.and_then(|patterns| patterns.find(text))
                }
                DecodeEvent::MessageEnd => {
                    self.watermark.end_message(self.consumed_offset);
                    None
                }
                DecodeEvent::NeedInput | DecodeEvent::Incomplete => {
                    if matches!(event, DecodeEvent::NeedInput) {
                        let decoder = self.framing.get_decoder();
                        let undecoded_bytes = decoder.map_or(0, Decoder::undecoded_bytes);
                        (self.watermark).add_checkpoint(self.consumed_offset - undecoded_bytes);
                    }
                    if self.consumed_offset == self.pushed_offset {
                        return self.finish_chunk().map_err(ScanError::Decode);
                    }
                    self.set_next_step_end();
                    None
                }
            };
            if found.is_some() {
                return Err(ScanError::Match);
            }
            if self
                .framing
                .get_decoder()
                .is_some_and(Decoder::has_costly_steps)
            {
                break;
            }
        }
        Ok(ScanProgress::Paused)
    }

    fn set_next_step_end(&mut self) {
        let unread = (self.pushed_offset - self.consumed_offset) as usize;
        let step = if self.framing.is_compressed() && self.watermark.is_withholding() {
            unread
                .saturating_sub(BYTEWISE_TAIL_BYTES)
                .clamp(1, MAX_STEP_BYTES)
                .min(unread)
        } else if self.framing.is_compressed() {
            unread.min(MAX_STEP_BYTES)
        } else if unread < 2 * YIELD_INTERVAL_BYTES {
            // After a short last step, more bytes would be withheld than `HoldBack` requires.
            unread
        } else {
            YIELD_INTERVAL_BYTES
        };
        self.step_end = self.consumed_offset + step as u64;
    }

    fn finish_chunk(&self) -> Result<ScanProgress, DecodeError> {
        if self.is_last {
            self.framing.ensure_complete()?;
        } else if self.pushed_offset - self.watermark.releasable_offset()
            > MAX_WITHHELD_BYTES as u64
        {
            return Err(DecodeError(
                "more than 1 MiB of encoded bytes are buffered without releasable output",
            ));
        }
        Ok(ScanProgress::Done)
    }

    /// Returns the next bytes to forward. Call it only after [`scan`](Self::scan) returned
    /// [`ScanProgress::Done`].
    pub fn pop(&mut self) -> Option<Bytes> {
        let releasable_len = (self.watermark.releasable_offset() - self.popped_offset) as usize;
        let bytes = if releasable_len == 0 {
            // Copy the withheld bytes, so that the connection can reuse its read buffer.
            self.withheld.extend_from_slice(&mem::take(&mut self.chunk));
            return None;
        } else if self.withheld.is_empty() {
            self.chunk.split_to(releasable_len)
        } else {
            self.withheld
                .copy_to_bytes(releasable_len.min(self.withheld.len()))
        };
        self.popped_offset += bytes.len() as u64;
        Some(bytes)
    }
}
