//! A body whose frames are in memory.

use std::collections::VecDeque;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};

use crate::base::buffer_sizes::HTTP1_BUFFER_BYTES;
use crate::base::quota::MemoryReservation;

/// The type-erased error of a body.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Smaller chunks after the first are copied into blocks of this size. Each chunk retains its entire
/// read buffer, so a body of 1-byte chunks would otherwise use far more memory than it reserved.
const BLOCK_BYTES: usize = HTTP1_BUFFER_BYTES / 2;

/// Frames that are already in memory.
#[derive(Default)]
pub struct BufferedBody {
    /// The first chunk. It is stored inline, so that a body of one chunk needs no allocation.
    first: Option<Bytes>,
    blocks: VecDeque<Bytes>,
    /// The block that is being filled, which follows `blocks`.
    tail: Vec<u8>,
    length: usize,
    /// The trailers that follow the data.
    pub trailers: Option<Box<HeaderMap>>,
    /// The quota reservation for the data, released when the body is dropped.
    pub reservation: Option<Box<MemoryReservation>>,
}

impl BufferedBody {
    /// Appends `chunk` to the data.
    pub fn push(&mut self, chunk: Bytes) {
        let is_first = self.length == 0;
        self.length += chunk.len();
        if is_first {
            self.first = Some(chunk);
            return;
        }
        if chunk.len() >= BLOCK_BYTES {
            self.tail.shrink_to_fit();
            self.freeze_tail();
            return self.blocks.push_back(chunk);
        }
        let mut rest = &chunk[..];
        while !rest.is_empty() {
            if self.tail.len() == BLOCK_BYTES {
                self.freeze_tail();
            }
            self.tail.reserve_exact(BLOCK_BYTES - self.tail.len());
            let (head, remainder) = rest.split_at(rest.len().min(BLOCK_BYTES - self.tail.len()));
            self.tail.extend_from_slice(head);
            rest = remainder;
        }
    }

    fn freeze_tail(&mut self) {
        if !self.tail.is_empty() {
            self.blocks.push_back(std::mem::take(&mut self.tail).into());
        }
    }

    /// Returns the same frames without copying their bytes. `memory` stays with `self`.
    pub(super) fn share_frames(&mut self) -> Self {
        self.freeze_tail();
        Self {
            first: self.first.clone(),
            blocks: self.blocks.clone(),
            length: self.length,
            trailers: self.trailers.clone(),
            ..Self::default()
        }
    }

    /// Returns the number of data bytes that remain.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Returns whether neither data nor trailers remain.
    pub fn is_empty(&self) -> bool {
        self.length == 0 && self.trailers.is_none()
    }

    /// Returns the remaining data in order, without consuming it.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.first
            .as_deref()
            .into_iter()
            .chain(self.blocks.iter().map(Bytes::as_ref))
            .chain(Some(&self.tail[..]).filter(|tail| !tail.is_empty()))
    }

    /// Removes and returns the next frame: data first, then trailers.
    pub fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.length == 0 {
            return self
                .trailers
                .take()
                .map(|trailers| Frame::trailers(*trailers));
        }
        let chunk = self
            .first
            .take()
            .or_else(|| self.blocks.pop_front())
            .unwrap_or_else(|| std::mem::take(&mut self.tail).into());
        self.length -= chunk.len();
        Some(Frame::data(chunk))
    }

    /// Returns the size of these frames plus `rest`. It is unknown if there are trailers, because
    /// HTTP/1 sends those only with chunked encoding.
    pub fn size_hint(&self, rest: SizeHint) -> SizeHint {
        match rest.exact() {
            Some(rest) if self.trailers.is_none() => {
                SizeHint::with_exact(self.length as u64 + rest)
            }
            _ => SizeHint::default(),
        }
    }
}

impl From<Bytes> for BufferedBody {
    fn from(bytes: Bytes) -> Self {
        let mut body = Self::default();
        body.push(bytes);
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_chunks_are_not_copied_and_keep_their_order() {
        let lengths = [1, 2, BLOCK_BYTES, 3, BLOCK_BYTES - 1, 2 * BLOCK_BYTES, 4];
        let chunks = lengths.map(|length| Bytes::from(vec![length as u8; length]));
        let mut body = BufferedBody::default();
        chunks.iter().for_each(|chunk| body.push(chunk.clone()));
        let frames = std::iter::from_fn(|| body.next_frame()?.into_data().ok());
        let frames: Vec<_> = frames.collect();
        assert_eq!(frames.concat(), chunks.concat());
        for large in [&chunks[2], &chunks[5]] {
            assert!(frames.iter().any(|frame| frame.as_ptr() == large.as_ptr()));
        }
    }
}
