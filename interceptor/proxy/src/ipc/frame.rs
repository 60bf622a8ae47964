//! Reads and writes frames, with their file descriptors, on a Unix stream socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use zeroize::Zeroizing;

/// Holds the largest policy, session list and result URL set of a sandbox.
const MAX_PAYLOAD_BYTES: usize = 64 << 20;
const MAX_DESCRIPTORS: usize = 2 + 2 * crate::policy::Allow::MAX_LOOPBACK_TCP;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// The payload's length (4 bytes), the kind (1), and the call id (8), little-endian.
const HEADER_BYTES: usize = 13;

pub(super) type Payload = Arc<Zeroizing<Vec<u8>>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FrameKind {
    Call,
    Reply,
    /// A reply whose payload is an error message, as a JSON string.
    Error,
}

pub(super) struct Frame {
    pub kind: FrameKind,
    /// Pairs a reply with its call. 0 marks a call that gets no reply.
    pub call_id: u64,
    /// JSON. It may hold tokens.
    pub payload: Payload,
    /// A receiver that has reached its descriptor limit gets fewer than were sent.
    pub descriptors: Vec<OwnedFd>,
    /// Sent after `descriptors`. A received frame has none.
    pub shared_descriptors: Vec<Arc<OwnedFd>>,
}

impl Frame {
    pub async fn write_to(&self, socket: &UnixStream) -> io::Result<()> {
        let length = u32::try_from(self.payload.len()).map_err(io::Error::other)?;
        let header = [
            &length.to_le_bytes()[..],
            &[self.kind as u8],
            &self.call_id.to_le_bytes(),
        ]
        .concat();
        let mut slices = [IoSlice::new(&header), IoSlice::new(&self.payload)];
        let mut unsent = &mut slices[..];
        let mut descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
        descriptors.extend(self.shared_descriptors.iter().map(AsFd::as_fd));
        while !unsent.is_empty() {
            let send = || {
                let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
                let mut ancillary = SendAncillaryBuffer::new(&mut space);
                if !descriptors.is_empty() {
                    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
                }
                Ok(sendmsg(
                    socket,
                    unsent,
                    &mut ancillary,
                    SendFlags::NOSIGNAL,
                )?)
            };
            let sent_bytes = socket.async_io(Interest::WRITABLE, send).await?;
            IoSlice::advance_slices(&mut unsent, sent_bytes);
            descriptors.clear();
        }
        Ok(())
    }

    /// Reads no byte past the frame, so that all descriptors that it receives are the frame's.
    pub async fn read_from(socket: &UnixStream) -> io::Result<Self> {
        let (mut header, mut descriptors) = ([0; HEADER_BYTES], Vec::new());
        read_exact(socket, &mut header, &mut descriptors).await?;
        let [l0, l1, l2, l3, kind, call_id @ ..] = header;
        let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        let kinds = [FrameKind::Call, FrameKind::Reply, FrameKind::Error];
        let kind = kinds
            .get(usize::from(kind))
            .filter(|_| length <= MAX_PAYLOAD_BYTES);
        let kind = *kind.ok_or(ErrorKind::InvalidData)?;
        let mut payload = Zeroizing::new(vec![0; length]);
        read_exact(socket, &mut payload, &mut descriptors).await?;
        Ok(Self {
            kind,
            call_id: u64::from_le_bytes(call_id),
            payload: payload.into(),
            descriptors,
            shared_descriptors: Vec::new(),
        })
    }
}

async fn read_exact(
    socket: &UnixStream,
    mut buffer: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<()> {
    while !buffer.is_empty() {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let slices = &mut [IoSliceMut::new(buffer)];
            let received = recvmsg(socket, slices, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    descriptors.extend(received);
                }
            }
            descriptors.truncate(MAX_DESCRIPTORS);
            Ok(received.bytes)
        };
        match socket.async_io(Interest::READABLE, receive).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => buffer = &mut buffer[length..],
        }
    }
    Ok(())
}
