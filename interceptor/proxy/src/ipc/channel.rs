//! Calls and replies, in both directions, on one socket.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use zeroize::Zeroizing;

use super::frame::{Frame, FrameKind, Payload};

/// Most messages fit, so that no reallocation leaves a copy of a token in freed memory.
const INITIAL_PAYLOAD_CAPACITY: usize = 8 * 1024;

/// The payload and the reply's sender of each unanswered call, by id. `None` once the channel is
/// closed.
type PendingCalls = Mutex<Option<BTreeMap<u64, (Payload, oneshot::Sender<Frame>)>>>;

/// Sends messages of type `M`. A message is queued at once, so calls keep their order.
pub struct Caller<M> {
    queue: mpsc::UnboundedSender<Frame>,
    pending_calls: Arc<PendingCalls>,
    next_call_id: AtomicU64,
    message_type: PhantomData<fn(M)>,
}

/// Does the channel's I/O. Dropping it closes the channel, and fails all pending calls.
pub struct Receiver {
    socket: UnixStream,
    reply_queue: mpsc::UnboundedSender<Frame>,
    unsent_frames: mpsc::UnboundedReceiver<Frame>,
    pending_calls: Arc<PendingCalls>,
}

/// Sends the reply to one call. Dropping it sends an error.
pub struct Responder {
    queue: mpsc::UnboundedSender<Frame>,
    /// 0 if no reply is expected, or it has been sent.
    call_id: u64,
}

/// Returns both halves of the channel on `socket`, which must be non-blocking. Call it in the
/// runtime that will run the receiver.
pub fn open_channel<M>(
    socket: std::os::unix::net::UnixStream,
) -> io::Result<(Caller<M>, Receiver)> {
    let (queue, unsent_frames) = mpsc::unbounded_channel();
    let pending_calls = Arc::new(Mutex::new(Some(BTreeMap::new())));
    let receiver = Receiver {
        socket: UnixStream::from_std(socket)?,
        reply_queue: queue.clone(),
        unsent_frames,
        pending_calls: pending_calls.clone(),
    };
    let caller = Caller {
        queue,
        pending_calls,
        // Random, so that a late reply to an earlier peer matches no call.
        next_call_id: AtomicU64::new(1 + RandomState::new().hash_one(()) / 2),
        message_type: PhantomData,
    };
    Ok((caller, receiver))
}

fn create_frame(
    kind: FrameKind,
    call_id: u64,
    value: &impl Serialize,
    descriptors: Vec<OwnedFd>,
) -> Frame {
    let mut payload = Zeroizing::new(Vec::with_capacity(INITIAL_PAYLOAD_CAPACITY));
    // A truncated payload makes the peer close the channel, which fails closed.
    serde_json::to_writer(&mut *payload, value).ok();
    Frame {
        kind,
        call_id,
        payload: payload.into(),
        descriptors,
        shared_descriptors: Vec::new(),
    }
}

/// serde's own error is discarded, because it can quote a token.
fn parse_payload<T: DeserializeOwned>(frame: &Frame) -> Result<T> {
    let describe = |error: serde_json::Error| anyhow!("invalid message at byte {}", error.column());
    serde_json::from_slice(&frame.payload).map_err(describe)
}

impl<M: Serialize> Caller<M> {
    /// Queues `message` with `descriptors`, and asks for no reply.
    pub fn send(&self, message: &M, descriptors: Vec<OwnedFd>) {
        // The owner of the receiver reports that the channel is closed.
        (self
            .queue
            .send(create_frame(FrameKind::Call, 0, message, descriptors)))
        .ok();
    }

    /// Like [`Self::send`], for descriptors that the caller keeps. Thousands of messages can be
    /// queued at once, and duplicates would count against `RLIMIT_NOFILE`.
    pub fn send_shared(&self, message: &M, shared_descriptors: Vec<Arc<OwnedFd>>) {
        let frame = Frame {
            shared_descriptors,
            ..create_frame(FrameKind::Call, 0, message, Vec::new())
        };
        self.queue.send(frame).ok();
    }

    /// Queues `message` with `descriptors`. The future returns the reply and its descriptors.
    pub fn call<R: DeserializeOwned>(
        &self,
        message: &M,
        descriptors: Vec<OwnedFd>,
    ) -> impl Future<Output = Result<(R, Vec<OwnedFd>)>> + use<M, R> {
        let call_id = self.next_call_id.fetch_add(1, Ordering::Relaxed);
        let (reply_sender, reply) = oneshot::channel();
        let frame = create_frame(FrameKind::Call, call_id, message, descriptors);
        if let Some(pending_calls) = &mut *self.pending_calls.lock() {
            pending_calls.insert(call_id, (frame.payload.clone(), reply_sender));
            self.queue.send(frame).ok();
        }
        async move {
            let frame = reply.await.ok().context("the other process has ended")?;
            match frame.kind {
                FrameKind::Error => Err(anyhow!(parse_payload::<String>(&frame)?)),
                _ => Ok((parse_payload(&frame)?, frame.descriptors)),
            }
        }
    }
}

impl Receiver {
    /// Sends the queued frames, and calls `handle_message` for each incoming message, in order.
    /// Returns why the channel has closed.
    pub async fn run<M: DeserializeOwned>(
        mut self,
        mut handle_message: impl FnMut(M, Vec<OwnedFd>, Responder),
    ) -> anyhow::Error {
        let running = self.run_until(|message, descriptors, responder| {
            handle_message(message, descriptors, responder);
            ControlFlow::<Infallible>::Continue(())
        });
        let Err(error) = running.await;
        error
    }

    /// Continues on the non-blocking `socket`, and repeats each unanswered call there, without its
    /// descriptors.
    pub fn replace_socket(&mut self, socket: std::os::unix::net::UnixStream) -> io::Result<()> {
        self.socket = UnixStream::from_std(socket)?;
        let pending_calls = self.pending_calls.lock();
        let mut frames = Vec::from_iter(std::iter::from_fn(|| self.unsent_frames.try_recv().ok()));
        frames.retain(|frame| frame.call_id == 0);
        let calls = pending_calls.iter().flatten();
        let calls = calls.map(|(call_id, (payload, _))| Frame {
            kind: FrameKind::Call,
            call_id: *call_id,
            payload: payload.clone(),
            descriptors: Vec::new(),
            shared_descriptors: Vec::new(),
        });
        for frame in calls.chain(frames) {
            self.reply_queue.send(frame).ok();
        }
        Ok(())
    }

    /// Like [`Self::run`], until `handle_message` breaks. A frame may then be partly written, so
    /// only [`Self::replace_socket`] can follow.
    pub async fn run_until<M: DeserializeOwned, T>(
        &mut self,
        mut handle_message: impl FnMut(M, Vec<OwnedFd>, Responder) -> ControlFlow<T>,
    ) -> Result<T> {
        let write_frames = async {
            // `self` holds a sender, so the queue never ends.
            while let Some(frame) = self.unsent_frames.recv().await {
                frame.write_to(&self.socket).await?;
            }
            Err(anyhow!("the channel was closed"))
        };
        let read_frames = async {
            loop {
                let frame = Frame::read_from(&self.socket).await?;
                if frame.kind == FrameKind::Call {
                    let responder = Responder {
                        queue: self.reply_queue.clone(),
                        call_id: frame.call_id,
                    };
                    let message = parse_payload(&frame)?;
                    if let ControlFlow::Break(value) =
                        handle_message(message, frame.descriptors, responder)
                    {
                        return Ok(value);
                    }
                } else if let Some(calls) = &mut *self.pending_calls.lock()
                    && let Some((_, reply_sender)) = calls.remove(&frame.call_id)
                {
                    // The caller may have been cancelled.
                    reply_sender.send(frame).ok();
                }
            }
        };
        tokio::select! {
            result = write_frames => result,
            result = read_frames => result,
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        *self.pending_calls.lock() = None;
    }
}

impl Responder {
    /// Sends `result`. An error that no caller awaits is logged.
    pub fn respond(self, result: Result<impl Serialize>) {
        self.respond_with_descriptors(result.map(|value| (value, Vec::new())));
    }

    /// Like [`Self::respond`], for a reply that has descriptors.
    pub fn respond_with_descriptors(mut self, result: Result<(impl Serialize, Vec<OwnedFd>)>) {
        let frame = match (std::mem::take(&mut self.call_id), result) {
            (0, Ok(_)) => return,
            (0, Err(error)) => return tracing::error!("{error:#}"),
            (id, Ok((value, descriptors))) => {
                create_frame(FrameKind::Reply, id, &value, descriptors)
            }
            (id, Err(error)) => {
                create_frame(FrameKind::Error, id, &format!("{error:#}"), Vec::new())
            }
        };
        self.queue.send(frame).ok();
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.call_id != 0 {
            let message = "the call was cancelled";
            let frame = create_frame(FrameKind::Error, self.call_id, &message, Vec::new());
            self.queue.send(frame).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    fn open_pair() -> [(Caller<String>, Receiver); 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
            socket.set_nonblocking(true).unwrap();
            open_channel(socket).unwrap()
        })
    }

    #[tokio::test]
    async fn large_call_returns_reply_and_descriptor() {
        let [(caller, client), (_, server)] = open_pair();
        tokio::spawn(client.run(|(): (), _, _| {}));
        tokio::spawn(server.run(|text: String, descriptors, responder| {
            responder.respond_with_descriptors(Ok((text.len(), descriptors)));
        }));
        let (reader, mut writer) = std::io::pipe().unwrap();
        let first = caller.call::<usize>(&"x".repeat(3 << 20), Vec::new());
        let second = caller.call::<usize>(&"y".repeat(2 << 20), vec![reader.into()]);
        let (length, descriptors) = first.await.unwrap();
        assert_eq!((length, descriptors.len()), (3 << 20, 0));
        let (length, mut descriptors) = second.await.unwrap();
        assert_eq!((length, descriptors.len()), (2 << 20, 1));
        writer.write_all(b"!").unwrap();
        let mut byte = [0];
        (std::fs::File::from(descriptors.remove(0)).read_exact(&mut byte)).unwrap();
        assert_eq!(&byte, b"!");
    }

    #[tokio::test]
    async fn replaced_socket_repeats_unanswered_calls_once_in_order() {
        let [(caller, mut client), (first_caller, first_server)] = open_pair();
        let sent_call = caller.call::<usize>(&"sent".into(), Vec::new());
        let mut responders = Vec::new();
        tokio::spawn(first_server.run(move |_: String, _, responder| {
            responders.push(responder);
            first_caller.send(&"switch".into(), Vec::new());
        }));
        let running = client.run_until(|_: String, _, _| ControlFlow::Break(()));
        running.await.unwrap();
        let queued_call = caller.call::<usize>(&"queued".into(), Vec::new());

        let (socket, server_socket) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        server_socket.set_nonblocking(true).unwrap();
        client.replace_socket(socket).unwrap();
        tokio::spawn(client.run(|(): (), _, _| {}));
        let (_, server) = open_channel::<()>(server_socket).unwrap();
        let mut call_count = 0;
        tokio::spawn(server.run(move |_: String, _, responder| {
            call_count += 1;
            responder.respond(Ok(call_count));
        }));
        let last_call = caller.call::<usize>(&"last".into(), Vec::new());
        for (index, call) in [sent_call, queued_call, last_call].into_iter().enumerate() {
            assert_eq!(call.await.unwrap().0, index + 1);
        }
    }

    #[tokio::test]
    async fn invalid_message_closes_channel_without_quoting_it() {
        let [(caller, client), (_, server)] = open_pair();
        tokio::spawn(client.run(|(): (), _, _| {}));
        let server = tokio::spawn(server.run(|_: u8, _, _| {}));
        assert!(
            caller
                .call::<()>(&"hunter2".into(), Vec::new())
                .await
                .is_err()
        );
        let error = format!("{:#}", server.await.unwrap());
        assert!(
            error.contains("invalid message") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
