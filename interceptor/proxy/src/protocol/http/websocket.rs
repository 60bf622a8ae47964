//! Relays WebSocket frames unchanged, scanning one direction for placeholders and the other for secrets.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::{Either, select};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::protocol::frame::{CloseFrame, Frame};

use super::scan_driver::{ScanDriver, ScanPolicy};
use crate::base::refusal::Refusal;
use crate::base::scheduler;
use crate::scan::{Framing, PatternSet, SecretMatcher};
use crate::upstream::BoxError;
use std::future::poll_fn;

/// The buffer starts small, since most sockets are idle, and grows while reads fill it.
const MIN_READ_BYTES: usize = 2 * 1024;
const MAX_READ_BYTES: usize = 64 * 1024;
/// How long one direction may go on after the other has ended.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_FRAME_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_CLOSE_REASON_BYTES: usize = 123;

/// Updated with each write, so that they are right also if the relay is cancelled.
#[derive(Clone, Copy)]
pub(super) struct ByteCounts<'a> {
    /// Bytes that went to the upstream.
    pub sent: &'a AtomicU64,
    /// Bytes that went to the client.
    pub received: &'a AtomicU64,
}

#[derive(Debug, thiserror::Error)]
enum RelayError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Runs until both directions end, either breaks, or a frame is refused. Returns the refusal.
pub(super) async fn relay_frames(
    client: impl AsyncRead + AsyncWrite + Unpin,
    upstream: impl AsyncRead + AsyncWrite + Unpin,
    placeholders: Option<Arc<PatternSet>>,
    matcher: Option<Arc<SecretMatcher>>,
    byte_counts: ByteCounts<'_>,
) -> Option<Refusal> {
    let (from_client, to_client) = tokio::io::split(client);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let mut to_client = FrameWriter::new(to_client, byte_counts.received);
    let mut to_upstream = FrameWriter::new(to_upstream, byte_counts.sent);
    let result = {
        let outbound = pin!(copy_frames(from_client, &mut to_upstream, placeholders));
        let inbound = pin!(copy_frames(from_upstream, &mut to_client, matcher));
        let (first, other) = match select(outbound, inbound).await {
            Either::Left((first, other)) => (first, Either::Left(other)),
            Either::Right((first, other)) => (first, Either::Right(other)),
        };
        match first {
            Ok(()) => (timeout(HALF_CLOSED_TIMEOUT, other).await).unwrap_or(Ok(())),
            stopped => stopped,
        }
    };
    let Err(RelayError::Refused(refusal)) = result else {
        return None;
    };
    let _ = timeout(CLOSE_FRAME_TIMEOUT, to_client.send_close_frame(&refusal)).await;
    Some(refusal)
}

struct FrameWriter<'a, W> {
    writer: W,
    count: &'a AtomicU64,
    /// False also where that isn't known.
    is_between_frames: bool,
}

impl<'a, W: AsyncWrite + Unpin> FrameWriter<'a, W> {
    fn new(writer: W, count: &'a AtomicU64) -> Self {
        Self {
            writer,
            count,
            is_between_frames: true,
        }
    }

    async fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.is_between_frames = false;
        while !bytes.is_empty() {
            match self.writer.write_buf(&mut bytes).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => self.count.fetch_add(written as u64, Ordering::Relaxed),
            };
        }
        Ok(())
    }

    /// Sends a Close frame, unless a frame is partly sent.
    async fn send_close_frame(mut self, refusal: &Refusal) -> Result<(), BoxError> {
        if self.is_between_frames {
            let mut reason = refusal.to_string();
            reason.truncate(reason.floor_char_boundary(MAX_CLOSE_REASON_BYTES));
            let close = CloseFrame {
                code: CloseCode::Policy,
                reason: reason.into(),
            };
            let mut encoded = Vec::new();
            Frame::close(Some(close)).format(&mut encoded)?;
            self.writer.write_all(&encoded).await?;
            self.writer.shutdown().await?;
        }
        Ok(())
    }
}

async fn copy_frames<P: ScanPolicy>(
    mut from: impl AsyncRead + Unpin,
    to: &mut FrameWriter<'_, impl AsyncWrite + Unpin>,
    policy: Option<P>,
) -> Result<(), RelayError> {
    let mut driver =
        policy.map(|it| ScanDriver::new(it, Framing::websocket(), "WebSocket message"));
    let mut buffer = BytesMut::new();
    let mut read_size = MIN_READ_BYTES;
    loop {
        scheduler::yield_after_slice().await;
        buffer.reserve(read_size);
        match from.read_buf(&mut buffer).await {
            Ok(0) => break,
            Ok(read) if read >= read_size => read_size = MAX_READ_BYTES.min(read_size * 2),
            Ok(_) => {}
            // Many peers close TLS without notice.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        }
        let chunk = buffer.split().freeze();
        match &mut driver {
            None => to.send(&chunk).await?,
            Some(driver) => {
                driver.scanner.push(chunk, false);
                poll_fn(|context| driver.poll_scan(context)).await?;
                while let Some(clean) = driver.scanner.pop() {
                    to.send(&clean).await?;
                }
                to.is_between_frames = driver.scanner.is_between_frames();
            }
        }
        to.writer.flush().await?;
    }
    // What the scanner still holds belongs to a message that never ended.
    Ok(to.writer.shutdown().await?)
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;
    use crate::base::refusal::Reason;

    struct Relayed {
        sent: u64,
        received: u64,
        refusal: Option<Refusal>,
    }

    /// Each peer sends one text frame and half-closes. Returns what each one then read.
    async fn relay_one_frame_each_way(outbound: &str, inbound: &str) -> (Relayed, [Vec<u8>; 2]) {
        let ((client, client_end), (upstream, upstream_end)) = (duplex(64), duplex(64));
        let peer = async |mut stream: tokio::io::DuplexStream, text: &str| {
            let frame = [&[0x81, text.len() as u8], text.as_bytes()].concat();
            stream.write_all(&frame).await.unwrap();
            stream.shutdown().await.unwrap();
            let mut received_bytes = Vec::new();
            stream.read_to_end(&mut received_bytes).await.unwrap();
            received_bytes
        };
        let placeholders = Arc::new(PatternSet::new(["the-placeholder"]));
        let matcher = Arc::new(SecretMatcher::new([&b"the-real-secret"[..]]));
        let (sent, received) = (AtomicU64::new(0), AtomicU64::new(0));
        let byte_counts = ByteCounts {
            sent: &sent,
            received: &received,
        };
        let (at_client, at_upstream, refusal) = tokio::join!(
            peer(client, outbound),
            peer(upstream, inbound),
            relay_frames(
                client_end,
                upstream_end,
                Some(placeholders),
                Some(matcher),
                byte_counts
            ),
        );
        let relayed = Relayed {
            sent: sent.into_inner(),
            received: received.into_inner(),
            refusal,
        };
        (relayed, [at_client, at_upstream])
    }

    #[tokio::test]
    async fn frames_and_half_closes_pass_both_ways() {
        let (relayed, received_bytes) = relay_one_frame_each_way("ask", "answer").await;
        assert_eq!(received_bytes, [&b"\x81\x06answer"[..], b"\x81\x03ask"]);
        assert_eq!(
            (relayed.sent, relayed.received, relayed.refusal),
            (5, 8, None)
        );
    }

    #[tokio::test]
    async fn each_direction_has_its_own_refusal() {
        let (relayed, [_, at_upstream]) =
            relay_one_frame_each_way("the-placeholder", "answer").await;
        assert_eq!(relayed.refusal.unwrap().reason, Reason::PlaceholderMisuse);
        assert!(at_upstream.is_empty());

        let (relayed, [at_client, _]) = relay_one_frame_each_way("ask", "the-real-secret").await;
        assert_eq!(relayed.refusal.unwrap().reason, Reason::SecretReflected);
        let (close, reason) = at_client.split_at(4);
        assert_eq!(close, [0x88, reason.len() as u8 + 2, 0x03, 0xf0]);
        assert!(reason.starts_with(b"secret_reflected: "));
    }
}
