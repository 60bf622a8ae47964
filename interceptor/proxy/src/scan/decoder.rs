//! Decodes a content encoding in bounded steps.

use super::decompressor::Decompressor;
use super::{Compression, ContentEncoding, DecodeError};

const MAX_OUTPUT_BYTES: usize = 32 * 1024;
/// The input of the inner layer in one step of a stacked encoding. The outer layer's output is not
/// limited by the size of the body, and the inner layer can consume it with no output of its own.
const MAX_STACKED_STEP_BYTES: usize = 2 * 1024;

/// Decodes a [`ContentEncoding`] incrementally, so that the caller can bound memory and CPU time.
pub struct Decoder(Layers);

enum Layers {
    Identity,
    Single(Layer),
    Stacked(Box<Stack>),
}

impl Decoder {
    /// Returns a decoder for `encoding`.
    pub fn new(encoding: ContentEncoding) -> Self {
        Self(match encoding {
            ContentEncoding::Identity => Layers::Identity,
            ContentEncoding::Single(compression) => Layers::Single(Layer::new(compression)),
            ContentEncoding::Stacked { inner, outer } => Layers::Stacked(Box::new(Stack {
                outer: Layer::new(outer),
                consumed_bytes: 0,
                inner: Layer::new(inner),
            })),
        })
    }

    pub(super) fn is_identity(&self) -> bool {
        matches!(self.0, Layers::Identity)
    }

    /// Returns whether a step can take a time that neither its input nor its output shows.
    pub(super) fn has_costly_steps(&self) -> bool {
        match &self.0 {
            Layers::Identity => false,
            Layers::Single(layer) => layer.compression == Compression::Zstd,
            Layers::Stacked(_) => true,
        }
    }

    /// Advances `input` and returns the next decoded bytes, at most 32 KiB. Call it until it
    /// returns an empty slice: output can remain even when `input` is empty. For zstd or a stacked
    /// encoding, also call it again unless [`Self::is_drained`].
    pub fn feed<'a, 'input: 'a>(
        &'a mut self,
        input: &mut &'input [u8],
    ) -> Result<&'a [u8], DecodeError> {
        match &mut self.0 {
            Layers::Identity => Ok(input
                .split_off(..input.len().min(MAX_OUTPUT_BYTES))
                .unwrap_or_default()),
            Layers::Single(layer) => layer.feed(input),
            Layers::Stacked(stack) => stack.feed(input),
        }
    }

    /// Returns whether all output for the input consumed so far has been returned.
    pub fn is_drained(&self) -> bool {
        match &self.0 {
            Layers::Identity => true,
            Layers::Single(layer) => layer.is_drained(),
            Layers::Stacked(stack) => stack.is_drained(),
        }
    }

    /// Returns how many of the last consumed bytes can't be decoded until more input arrives.
    pub(super) fn undecoded_bytes(&self) -> u64 {
        let outer = match &self.0 {
            Layers::Identity => return 0,
            Layers::Single(layer) => layer,
            Layers::Stacked(stack) => &stack.outer,
        };
        (outer.stream.as_ref()).map_or(0, |stream| stream.undecoded_bytes())
    }

    /// Fails if the input was truncated. Empty input is a valid empty body in every encoding.
    pub fn finish(self) -> Result<(), DecodeError> {
        self.ensure_complete()
    }

    pub(crate) fn ensure_complete(&self) -> Result<(), DecodeError> {
        let is_truncated = match &self.0 {
            Layers::Identity => false,
            Layers::Single(layer) => layer.stream.is_some(),
            Layers::Stacked(stack) => stack.outer.stream.is_some() || stack.inner.stream.is_some(),
        };
        match is_truncated {
            true => Err(DecodeError("the compressed data is truncated")),
            false => Ok(()),
        }
    }
}

/// Decodes one compression: a sequence of streams, if the format allows several.
struct Layer {
    compression: Compression,
    /// The decompressor, between the start and the end of a compressed stream.
    stream: Option<Box<Decompressor>>,
    has_started: bool,
    /// Whether the last step stopped at the end of a stream, perhaps before the end of its input.
    is_paused: bool,
    decoded: Vec<u8>,
}

impl Layer {
    fn new(compression: Compression) -> Self {
        Self {
            compression,
            stream: None,
            has_started: false,
            is_paused: false,
            decoded: Vec::new(),
        }
    }

    fn feed(&mut self, input: &mut &[u8]) -> Result<&[u8], DecodeError> {
        let mut may_have_more = !self.is_drained();
        self.decoded.clear();
        self.is_paused = false;
        while self.decoded.is_empty() && !self.is_paused && (may_have_more || !input.is_empty()) {
            may_have_more = false;
            let stream = match (&mut self.stream, input.first()) {
                (Some(stream), _) => stream,
                (None, None) => break,
                (None, Some(_)) if self.has_started && !self.compression.allows_concatenation() => {
                    return Err(DecodeError("unexpected bytes follow the compressed data"));
                }
                (stream, Some(&first_byte)) => {
                    stream.insert(Decompressor::new(self.compression, first_byte).into())
                }
            };
            self.has_started = true;
            self.decoded.reserve_exact(MAX_OUTPUT_BYTES);
            if stream.decompress(input, &mut self.decoded)? {
                self.stream = None;
                // A frame of 9 bytes can allocate a whole window.
                self.is_paused = self.compression == Compression::Zstd;
            }
        }
        Ok(&self.decoded)
    }

    fn is_drained(&self) -> bool {
        self.decoded.len() < MAX_OUTPUT_BYTES && !self.is_paused
    }
}

/// Two layers. The output of `outer` is the input of `inner`.
struct Stack {
    outer: Layer,
    /// How much of the last output of `outer` has been consumed by `inner`.
    consumed_bytes: usize,
    inner: Layer,
}

impl Stack {
    fn feed(&mut self, input: &mut &[u8]) -> Result<&[u8], DecodeError> {
        if self.consumed_bytes == self.outer.decoded.len() && self.inner.is_drained() {
            self.outer.feed(input)?;
            self.consumed_bytes = 0;
        }
        let unread = &self.outer.decoded[self.consumed_bytes..];
        let mut step = &unread[..unread.len().min(MAX_STACKED_STEP_BYTES)];
        let step_length = step.len();
        let decoded = self.inner.feed(&mut step)?;
        self.consumed_bytes += step_length - step.len();
        Ok(decoded)
    }

    /// The outer layer has consumed all of its input only when it returns no output.
    fn is_drained(&self) -> bool {
        self.outer.decoded.is_empty() && self.outer.is_drained() && self.inner.is_drained()
    }
}
