//! Creates sockets inside a sandbox, for use by the test process.
//!
//! The eBPF hooks apply according to the cgroup and network namespace in which a socket was
//! created. So `socket-helper`, a process in the sandbox, creates each socket and sends its
//! descriptor to the test.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, ToSocketAddrs};
use std::num::NonZero;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;

pub use rustix::net::{AddressFamily, Protocol, SocketType, ipproto};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, recvmsg, sendmsg, socket, socketpair, sockopt,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{CommandExt, Process, TEST_TIMEOUT};

#[derive(Serialize, Deserialize)]
enum Request {
    Socket {
        family: u16,
        kind: u32,
        protocol: u32,
    },
    Resolve(String),
}

#[derive(Serialize, Deserialize)]
enum Response {
    Socket,
    Errno(i32),
    Addresses(Vec<IpAddr>),
}

/// The test's end of a `socket-helper`.
pub(crate) struct SocketHelper {
    channel: OwnedFd,
    _process: Process,
}

impl SocketHelper {
    pub(crate) fn start(mut command: Command) -> Self {
        let (unix, seqpacket) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (channel, child_end) = socketpair(unix, seqpacket, SocketFlags::CLOEXEC, None).unwrap();
        sockopt::set_socket_timeout(&channel, sockopt::Timeout::Recv, Some(TEST_TIMEOUT)).unwrap();
        Self {
            channel,
            _process: command.stdin(child_end).spawn_captured(),
        }
    }

    pub(crate) fn create_socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<Protocol>,
    ) -> io::Result<OwnedFd> {
        let request = Request::Socket {
            family: family.as_raw(),
            kind: kind.as_raw(),
            protocol: protocol.map_or(0, |protocol| protocol.as_raw().get()),
        };
        match self.send_request(&request) {
            (Response::Errno(errno), _) => Err(io::Error::from_raw_os_error(errno)),
            (_, socket) => Ok(socket.expect("the test is out of descriptors")),
        }
    }

    pub(crate) fn resolve(&self, name: &str) -> Vec<IpAddr> {
        match self.send_request(&Request::Resolve(name.to_owned())) {
            (Response::Addresses(addresses), _) => addresses,
            _ => unreachable!("the response to Resolve is Addresses"),
        }
    }

    fn send_request(&self, request: &Request) -> (Response, Option<OwnedFd>) {
        send(self.channel.as_fd(), request, None);
        receive(self.channel.as_fd()).expect("socket-helper exited")
    }
}

/// The main loop of `socket-helper`: serves requests from `channel` until it closes.
pub fn serve_requests(channel: BorrowedFd<'_>) {
    while let Some((request, _)) = receive(channel) {
        match request {
            Request::Socket {
                family,
                kind,
                protocol,
            } => {
                let protocol = NonZero::new(protocol).map(Protocol::from_raw);
                match socket(
                    AddressFamily::from_raw(family),
                    SocketType::from_raw(kind),
                    protocol,
                ) {
                    Ok(socket) => send(channel, &Response::Socket, Some(socket.as_fd())),
                    Err(errno) => send(channel, &Response::Errno(errno.raw_os_error()), None),
                }
            }
            Request::Resolve(name) => {
                let resolved = (name, 0).to_socket_addrs().into_iter().flatten();
                let addresses = resolved.map(|address| address.ip()).collect();
                send(channel, &Response::Addresses(addresses), None);
            }
        }
    }
}

fn send(channel: BorrowedFd<'_>, message: &impl Serialize, socket: Option<BorrowedFd<'_>>) {
    let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    if socket.is_some() {
        control.push(SendAncillaryMessage::ScmRights(socket.as_slice()));
    }
    let bytes = serde_json::to_vec(message).unwrap();
    sendmsg(
        channel,
        &[IoSlice::new(&bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .unwrap();
}

fn receive<T: DeserializeOwned>(channel: BorrowedFd<'_>) -> Option<(T, Option<OwnedFd>)> {
    let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
    let mut bytes = [0; 1024];
    let received = rustix::io::retry_on_intr(|| {
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        recvmsg(channel, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
    });
    let message = serde_json::from_slice(&bytes[..received.ok()?.bytes]).ok()?;
    let socket = control.drain().find_map(|ancillary| match ancillary {
        RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
        _ => None,
    });
    Some((message, socket))
}
