//! The stream under an HTTP/1 server, which observes what hyper doesn't report.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::half_close::HalfClosed;
use super::request_line::HeadRecorder;
use crate::base::stream::{Readahead, ReadinessGate};
use crate::sandbox::Connection;

pub(super) type ClientStream = Either<ReadinessGate<TlsStream<Readahead<TcpStream>>>, TcpStream>;

pub(super) fn get_socket(stream: &ClientStream) -> &TcpStream {
    match stream {
        Either::Left(tls) => tls.get_ref().get_ref().0.get_ref(),
        Either::Right(socket) => socket,
    }
}

/// What the server's service tells its [`Http1Io`].
#[derive(Default)]
pub(super) struct Phase {
    /// Whether hyper is writing one of the pipeline's responses, rather than its own.
    pub is_responding: AtomicBool,
    /// Whether the connection carries WebSocket frames from now on.
    pub is_upgraded: AtomicBool,
}

/// Records when a request head begins, for its timeout, and detects a client that leaves before
/// its response. Also discards the empty response that hyper sends for a head that it can't parse,
/// so that the head can be parsed again, or a refusal with a reason can be sent.
pub(super) struct Http1Io {
    pub stream: ClientStream,
    connection: Arc<Connection>,
    phase: Arc<Phase>,
    pub has_discarded_response: bool,
    /// Returned before any more bytes of `stream`.
    unread_bytes: Bytes,
    head_recorder: HeadRecorder,
    /// Whether hyper itself has read the end of the stream, or an error.
    has_reported_end: bool,
    half_closed: Option<Box<HalfClosed>>,
}

impl Http1Io {
    pub fn new(stream: ClientStream, connection: Arc<Connection>, phase: Arc<Phase>) -> Self {
        Self {
            stream,
            connection,
            phase,
            has_discarded_response: false,
            unread_bytes: Bytes::new(),
            head_recorder: HeadRecorder::default(),
            has_reported_end: false,
            half_closed: None,
        }
    }

    /// Makes `input`, which starts with a head that hyper has rejected, the next bytes to read.
    pub fn unread(&mut self, input: &[u8]) {
        self.unread_bytes = [input, &self.unread_bytes].concat().into();
        self.has_discarded_response = false;
        self.head_recorder = HeadRecorder::default();
    }

    /// Returns the input since the start of the last head, with its URL percent-encoded, if hyper
    /// rejects a byte of that URL. `unparsed_length` is how much input hyper has not consumed.
    pub fn take_encoded_request(&mut self, unparsed_length: usize) -> Option<Bytes> {
        std::mem::take(&mut self.head_recorder).into_encoded(unparsed_length)
    }

    fn is_responding(&self) -> bool {
        self.phase.is_responding.load(Ordering::Relaxed)
    }

    /// Fails if the client has closed the connection. hyper doesn't read while it responds.
    fn check_client(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if let Some(half_closed) = &mut self.half_closed {
            return half_closed.check(get_socket(&self.stream), context);
        }
        if self.has_reported_end || !self.unread_bytes.is_empty() {
            return Ok(());
        }
        let mut byte = [0];
        let mut buffer = ReadBuf::new(&mut byte);
        if (Pin::new(&mut self.stream).poll_read(context, &mut buffer))?.is_pending() {
            return Ok(());
        }
        if buffer.filled().is_empty() {
            let timeout = self
                .connection
                .sandbox
                .load_snapshot()
                .limits()
                .idle_timeout;
            self.half_closed = Some(Box::new(HalfClosed::new(get_socket(&self.stream), timeout)));
        } else {
            self.unread_bytes = Bytes::copy_from_slice(buffer.filled());
        }
        context.waker().wake_by_ref();
        Ok(())
    }
}

impl AsyncRead for Http1Io {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buffer.filled().len();
        if this.unread_bytes.is_empty() {
            let result = ready!(Pin::new(&mut this.stream).poll_read(context, buffer));
            this.has_reported_end = buffer.filled().len() == start;
            result?;
        } else {
            let length = this.unread_bytes.len().min(buffer.remaining());
            buffer.put_slice(&this.unread_bytes.copy_to_bytes(length));
            // hyper flushes after each read of a body, so `check_client` would otherwise limit each
            // read to its one byte. The next read reports an end or an error.
            if buffer.remaining() > 0 {
                _ = Pin::new(&mut this.stream).poll_read(context, buffer);
            }
        }
        this.connection.activity.record_read();
        if !this.is_responding() {
            this.head_recorder.push(&buffer.filled()[start..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http1Io {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_responding() {
            if let Some(half_closed) = &mut self.half_closed {
                half_closed.record_write();
            }
            return Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        }
        self.has_discarded_response = true;
        Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes only when its own buffer is empty, so the last response has been written.
        if self.is_responding() && self.connection.activity.is_idle() {
            self.phase.is_responding.store(false, Ordering::Relaxed);
            self.head_recorder = HeadRecorder::default();
        } else if self.is_responding() && !self.phase.is_upgraded.load(Ordering::Relaxed) {
            self.check_client(context)?;
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_discarded_response {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
