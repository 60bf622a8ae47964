//! A connection's byte stream. It records reads and errors, and applies the write timeout.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::status::ConnectionStatus;
use crate::base::stream::{Readahead, ReadinessGate};

pub(super) type Stream = Either<ReadinessGate<TlsStream<Readahead<TcpStream>>>, TcpStream>;

pub(super) struct Transport {
    stream: Stream,
    status: Arc<ConnectionStatus>,
    applied_timeout_millis: u32,
}

impl Transport {
    pub fn new(stream: Stream, status: Arc<ConnectionStatus>) -> Self {
        Self {
            stream,
            status,
            applied_timeout_millis: 0,
        }
    }

    /// Returns `poll`, after recording its error, if any, in the status.
    fn record_error<T>(&self, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if let Poll::Ready(Err(error)) = &poll {
            self.status.record_error(error);
        }
        poll
    }

    /// Sets TCP_USER_TIMEOUT if the write timeout has changed. The kernel then fails the connection
    /// when data stays unacknowledged, or the receive window stays closed, for that long. This
    /// avoids a timer for each request.
    fn apply_write_timeout(&mut self) -> io::Result<()> {
        let millis = self.status.write_timeout_millis();
        if millis != self.applied_timeout_millis {
            let socket = match &self.stream {
                Either::Left(tls) => tls.get_ref().get_ref().0.get_ref(),
                Either::Right(socket) => socket,
            };
            sockopt::set_tcp_user_timeout(socket, millis)?;
            self.applied_timeout_millis = millis;
        }
        Ok(())
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let previous_length = buffer.filled().len();
        let poll = Pin::new(&mut self.stream).poll_read(context, buffer);
        match ready!(self.record_error(poll)) {
            // Many servers close without TLS's `close_notify`. HTTP's own framing still detects a
            // truncated message, unless it ends with the connection, which clients accept too.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            result => result?,
        }
        if let length @ 1.. = buffer.filled().len() - previous_length {
            self.status.record_read(length);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.apply_write_timeout()?;
        let poll = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.record_error(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.apply_write_timeout()?;
        let poll = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.record_error(poll)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_flush(context);
        self.record_error(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_shutdown(context);
        self.record_error(poll)
    }
}
