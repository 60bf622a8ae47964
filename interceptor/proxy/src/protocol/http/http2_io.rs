//! The stream under an HTTP/2 server. It makes a client repeat a request whose URL `h2` rejects.
//!
//! `h2` resets such a stream with PROTOCOL_ERROR. With HTTP_1_1_REQUIRED in its place, curl and
//! browsers send the request again over HTTP/1.1, where `request_line` encodes the URL.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::http2_rejection::take_url_rejection_count;

const FRAME_HEADER_BYTES: usize = 9;
const RST_STREAM: u8 = 0x3;
/// The last byte of each error code. The other three are 0.
const PROTOCOL_ERROR: u8 = 0x1;
const HTTP_1_1_REQUIRED: u8 = 0xd;

/// Changes the error code of one RST_STREAM for each rejected URL, and no other byte.
pub(super) struct Http2Io<S> {
    stream: S,
    cursor: FrameCursor,
    /// The number of rejected URLs whose RST_STREAM has not been written.
    pending_reset_count: usize,
}

impl<S> Http2Io<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            cursor: FrameCursor::default(),
            pending_reset_count: 0,
        }
    }
}

/// The position in the frames that the server has written.
#[derive(Clone, Default)]
struct FrameCursor {
    header: [u8; FRAME_HEADER_BYTES],
    header_length: usize,
    remaining_payload_bytes: usize,
}

impl FrameCursor {
    fn advance(&mut self, mut bytes: &[u8]) {
        while let Some(&byte) = bytes.first() {
            if self.remaining_payload_bytes > 0 {
                let length = bytes.len().min(self.remaining_payload_bytes);
                self.remaining_payload_bytes -= length;
                bytes = &bytes[length..];
                continue;
            }
            self.header[self.header_length] = byte;
            self.header_length = (self.header_length + 1) % FRAME_HEADER_BYTES;
            bytes = &bytes[1..];
            if self.header_length == 0 {
                let [high, middle, low, ..] = self.header;
                self.remaining_payload_bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
            }
        }
    }

    /// Returns the index in the next `bytes` of the last byte of a PROTOCOL_ERROR reset.
    fn find_protocol_error(mut self, bytes: &[u8]) -> Option<usize> {
        for (index, &byte) in bytes.iter().enumerate() {
            let is_code = self.header[3] == RST_STREAM && self.remaining_payload_bytes == 1;
            if is_code && byte == PROTOCOL_ERROR {
                return Some(index);
            }
            self.advance(&[byte]);
        }
        None
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Http2Io<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Http2Io<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let stream = Pin::new(&mut this.stream);
        this.pending_reset_count += take_url_rejection_count();
        let first_slice = slices.iter().find(|slice| !slice.is_empty());
        let written_length = match first_slice.filter(|_| this.pending_reset_count > 0) {
            None => ready!(stream.poll_write_vectored(context, slices))?,
            // Each write stops before the code, which is then written alone.
            Some(bytes) => match this.cursor.clone().find_protocol_error(bytes) {
                Some(0) => {
                    let length = ready!(stream.poll_write(context, &[HTTP_1_1_REQUIRED]))?;
                    this.pending_reset_count -= length;
                    length
                }
                index => {
                    ready!(stream.poll_write(context, &bytes[..index.unwrap_or(bytes.len())]))?
                }
            },
        };
        let mut remaining_length = written_length;
        for slice in slices {
            let length = slice.len().min(remaining_length);
            this.cursor.advance(&slice[..length]);
            remaining_length -= length;
        }
        Poll::Ready(Ok(written_length))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn only_pending_protocol_error_reset_is_changed_at_any_write_boundary() {
        let encode_reset = |code| vec![0, 0, 4, RST_STREAM, 0, 0, 0, 0, 1, 0, 0, 0, code];
        let data_frame = [&[0, 0, 13, 0, 0, 0, 0, 0, 3][..], &encode_reset(1)].concat();
        let empty_frame = vec![0, 0, 0, 4, 1, 0, 0, 0, 0];
        let encode_frames = |code| {
            let resets = [2, code, PROTOCOL_ERROR].map(encode_reset).concat();
            [&data_frame[..], &empty_frame, &resets].concat()
        };
        let frames = encode_frames(PROTOCOL_ERROR);
        for chunk_length in 1..=frames.len() {
            let mut io = Http2Io::new(Vec::new());
            io.pending_reset_count = 1;
            for chunk in frames.chunks(chunk_length) {
                io.write_all(chunk).await.unwrap();
            }
            assert_eq!(io.stream, encode_frames(HTTP_1_1_REQUIRED));
        }
    }
}
