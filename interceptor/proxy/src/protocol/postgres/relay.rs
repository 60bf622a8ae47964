//! Relays the messages of an open session, with one write for each read and two fixed buffers.
//!
//! The server's messages are not scanned for the password. It may be guessable, and a scan would
//! confirm a guess.
//!
//! A session outlives its client until the server closes or sends more. A statement that the client
//! has left running is therefore still audited, and subject to a revocation.
//!
//! After a fatal refusal, the server gets the earlier messages and then the end of the stream, so it
//! rolls back. The client gets the replies to those messages, and then the refusal.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::io::ReadBuf;
use tokio::time::timeout;

use super::error::append_refusal;
use super::wire::{self, Stream};
use crate::base::buffer_sizes::STEP_BYTES;
use crate::base::refusal::Refusal;
use crate::base::stream::ReadinessGate;
use crate::sandbox::Operation;
use crate::scan::PatternSet;
use crate::service::postgres::{FrameReader, MessageFilter};

/// Relays until the server closes, or a reply can't be sent. A message with one of `patterns` is
/// refused. If that ends the session, it does so within `refusal_timeout`.
///
/// If the future is dropped while a statement may be running, `on_abort` gets `server`.
pub(super) async fn relay_messages<S: Stream>(
    operation: &Operation,
    (client, server): (impl Stream, S),
    patterns: Arc<PatternSet>,
    refusal_timeout: Duration,
    on_abort: impl FnOnce(ReadinessGate<S>),
) {
    let relay = Relay {
        operation,
        client: ReadinessGate::new(client),
        server: ReadinessGate::new(server),
        requests: Pipe::new(),
        replies: Pipe::new(),
        filter: MessageFilter::new(patterns),
        reply_frames: FrameReader::default(),
        ready_count: 0,
        refusal: None,
    };
    let mut relay = scopeguard::guard(relay, |relay| {
        if !relay.filter.is_answered_by(relay.ready_count) {
            on_abort(relay.server);
        }
    });
    poll_fn(|context| relay.poll_session(context)).await;
    if relay.refusal.is_some() {
        let mut unread_bytes = relay.filter.remaining_bytes();
        let reporting = poll_fn(|context| relay.poll_refusal(context, &mut unread_bytes));
        timeout(refusal_timeout, reporting).await.ok();
    }
    ScopeGuard::into_inner(relay);
}

/// Reads into `buffer`, and returns the number of bytes. It is 0 at the end or after an error.
fn poll_read_length(
    context: &mut Context<'_>,
    reader: &mut impl Stream,
    buffer: &mut [u8],
) -> Poll<usize> {
    let mut buffer = ReadBuf::new(buffer);
    let result = ready!(Pin::new(reader).poll_read(context, &mut buffer));
    Poll::Ready(result.map_or(0, |()| buffer.filled().len()))
}

#[derive(Clone, Copy, PartialEq)]
enum PipeState {
    Open,
    /// Nothing more is read. The writer is shut down after the pending bytes.
    Closing,
    Closed,
}

/// One direction of the session.
struct Pipe {
    buffer: Vec<u8>,
    /// The part of `buffer` that is still to be written.
    pending: Range<usize>,
    needs_flush: bool,
    state: PipeState,
}

impl Pipe {
    fn new() -> Self {
        Self {
            buffer: vec![0; STEP_BYTES],
            pending: 0..0,
            needs_flush: false,
            state: PipeState::Open,
        }
    }

    /// Reads the next pending bytes, and adds their number to `byte_count`. Returns false at the
    /// end of the stream.
    fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        reader: &mut impl Stream,
        byte_count: &AtomicU64,
    ) -> Poll<bool> {
        self.buffer.resize(STEP_BYTES, 0);
        let length = ready!(poll_read_length(context, reader, &mut self.buffer));
        self.pending = 0..length;
        byte_count.fetch_add(length as u64, Ordering::Relaxed);
        Poll::Ready(length > 0)
    }

    /// Writes the pending bytes. Returns whether the pipe is still open.
    fn poll_write(&mut self, context: &mut Context<'_>, writer: &mut impl Stream) -> Poll<bool> {
        if self.state != PipeState::Closed
            && (ready!(self.poll_drain(context, Pin::new(writer))).is_err()
                || self.state == PipeState::Closing)
        {
            self.state = PipeState::Closed;
        }
        Poll::Ready(self.state == PipeState::Open)
    }

    fn poll_drain(
        &mut self,
        context: &mut Context<'_>,
        mut writer: Pin<&mut impl Stream>,
    ) -> Poll<io::Result<()>> {
        while !self.pending.is_empty() {
            let bytes = &self.buffer[self.pending.clone()];
            match ready!(writer.as_mut().poll_write(context, bytes))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.pending.start += length,
            }
            self.needs_flush = true;
        }
        if self.needs_flush {
            ready!(writer.as_mut().poll_flush(context))?;
            self.needs_flush = false;
        }
        match self.state {
            PipeState::Closing => writer.poll_shutdown(context),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Returns the last read, before any of it is written.
    fn chunk(&self) -> &[u8] {
        &self.buffer[self.pending.clone()]
    }

    /// Makes `bytes` pending, in place of the last read.
    fn replace_chunk(&mut self, bytes: Vec<u8>) {
        (self.pending, self.buffer) = (0..bytes.len(), bytes);
    }
}

struct Relay<'a, C, S> {
    operation: &'a Operation,
    client: ReadinessGate<C>,
    server: ReadinessGate<S>,
    requests: Pipe,
    replies: Pipe,
    filter: MessageFilter,
    reply_frames: FrameReader,
    /// How many `ReadyForQuery` messages the server has sent.
    ready_count: u64,
    /// The refusal that ends the session.
    refusal: Option<Refusal>,
}

impl<C: Stream, S: Stream> Relay<'_, C, S> {
    /// Resolves when the session has ended, or must end with a refusal.
    fn poll_session(&mut self, context: &mut Context<'_>) -> Poll<()> {
        _ = self.poll_requests(context);
        if self.refusal.is_some() {
            return Poll::Ready(());
        }
        self.poll_replies(context)
    }

    /// Resolves when the client has been sent the refusal and has closed. A close with unread input
    /// would be a reset. `unread_bytes` counts the rest of the refused message: a driver that is
    /// still sending it would report only that the connection has closed.
    fn poll_refusal(&mut self, context: &mut Context<'_>, unread_bytes: &mut usize) -> Poll<()> {
        _ = self.requests.poll_write(context, &mut self.server);
        let input = self.poll_discard(context, unread_bytes);
        if *unread_bytes == 0 || input.is_ready() {
            ready!(self.poll_replies(context));
        }
        input
    }

    /// Discards the client's input until it ends, and subtracts its length from `unread_bytes`.
    fn poll_discard(&mut self, context: &mut Context<'_>, unread_bytes: &mut usize) -> Poll<()> {
        let mut discarded = [0; STEP_BYTES];
        loop {
            match ready!(poll_read_length(context, &mut self.client, &mut discarded)) {
                0 => return Poll::Ready(()),
                length => *unread_bytes = unread_bytes.saturating_sub(length),
            }
        }
    }

    /// Resolves when the server gets no more requests. Its last replies are still due.
    fn poll_requests(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let (pipe, byte_count) = (&mut self.requests, &self.operation.request_bytes);
        while ready!(pipe.poll_write(context, &mut self.server)) {
            if !ready!(pipe.poll_read(context, &mut self.client, byte_count)) {
                pipe.state = PipeState::Closing;
            } else if let Some(filtered) = self.filter.filter_chunk(pipe.chunk()) {
                pipe.replace_chunk(filtered.bytes);
                (filtered.refusals.iter()).for_each(|it| self.operation.record_refusal(it));
                if let Some(refusal) = filtered.fatal_refusal {
                    pipe.state = PipeState::Closing;
                    self.refusal = Some(self.operation.set_refusal(refusal));
                }
            }
        }
        Poll::Ready(())
    }

    fn poll_replies(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while ready!(self.replies.poll_write(context, &mut self.client)) {
            let byte_count = &self.operation.response_bytes;
            if !ready!((self.replies).poll_read(context, &mut self.server, byte_count)) {
                self.end_replies(0);
            } else if let Some(length) = self.find_end_of_replies() {
                self.end_replies(length);
            }
        }
        Poll::Ready(())
    }

    /// Follows the messages of the last read. Returns how many of its bytes to relay, if they are
    /// the last. After a refusal, the server's error about the closed stream would hide the cause.
    fn find_end_of_replies(&mut self) -> Option<usize> {
        let chunk = self.replies.chunk();
        let mut input = chunk;
        while let Some(&first_byte) = input.first() {
            let offset = chunk.len() - input.len();
            match (self.reply_frames.is_at_boundary(), first_byte) {
                (true, wire::READY_FOR_QUERY) => self.ready_count += 1,
                (true, wire::ERROR_RESPONSE) if self.refusal.is_some() => return Some(offset),
                _ => {}
            }
            if self.reply_frames.read_part(&mut input).is_none() {
                return Some(offset);
            }
        }
        None
    }

    /// Relays `length` bytes of the last read, and then the refusal, if there is one.
    fn end_replies(&mut self, length: usize) {
        let mut bytes = self.replies.buffer[..length].to_vec();
        if let Some(refusal) = &self.refusal
            && self.reply_frames.is_at_boundary()
        {
            append_refusal(&mut bytes, refusal);
        }
        self.replies.replace_chunk(bytes);
        self.replies.state = PipeState::Closing;
    }
}
