//! Reduces the number of read system calls in bulk transfers.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, ReadBuf};

use crate::base::buffer_sizes;

/// A read buffer between TLS, which reads 4 KiB at a time, and the socket. It is allocated only
/// after a read has filled the caller's buffer, so small messages are not copied and idle
/// connections use no memory.
pub struct Readahead<S> {
    pub(super) stream: S,
    buffer: BytesMut,
    is_buffering: bool,
}

impl<S> Readahead<S> {
    /// Wraps `stream`.
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            buffer: BytesMut::new(),
            is_buffering: false,
        }
    }

    /// Returns the wrapped stream.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Readahead<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            stream,
            buffer,
            is_buffering,
        } = self.get_mut();
        if buffer.is_empty() {
            if !*is_buffering {
                ready!(Pin::new(stream).poll_read(context, output))?;
                *is_buffering = output.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            let mut new_buffer = BytesMut::with_capacity(buffer_sizes::READAHEAD_BYTES);
            *is_buffering = ready!(tokio_util::io::poll_read_buf(
                Pin::new(stream),
                context,
                &mut new_buffer
            ))? > output.remaining();
            *buffer = new_buffer;
        }
        let length = buffer.len().min(output.remaining());
        output.put_slice(&buffer[..length]);
        buffer.advance(length);
        if buffer.is_empty() {
            *buffer = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn readahead_preserves_data_and_frees_buffer() {
        let sent: Vec<u8> = (0..300_000_u32).map(|index| (index % 251) as u8).collect();
        let mut reader = Readahead::new(&sent[..]);
        let (mut received, mut chunk) = (Vec::<u8>::new(), [0; 4096]);
        while received.len() < sent.len() {
            let length = reader.read(&mut chunk).await.unwrap();
            received.extend(&chunk[..length]);
        }
        assert_eq!(received, sent);
        assert_eq!(reader.buffer.capacity(), 0);
    }
}
