//! Encodes and exchanges `netlink(7)` messages.

use std::{io, os::fd::OwnedFd};

use rustix::{
    io::{Errno, read, write},
    net::{AddressFamily, Protocol, SocketFlags, SocketType, socket_with},
};

/// The sizes of `nlmsghdr` and `nlattr`.
const HEADER_BYTES: usize = 16;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
/// The maximum size of one datagram of a netlink dump.
pub const MAX_REPLY_BYTES: usize = 32 << 10;

/// A netlink socket. It addresses, and keeps alive, the network namespace in which it was opened.
pub struct NetlinkSocket(OwnedFd);

impl NetlinkSocket {
    /// Opens a socket of the netlink family `protocol`. `None` is `NETLINK_ROUTE`.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = socket_with(family, SocketType::DGRAM, flags, protocol)?;
        Ok(Self(socket))
    }

    /// Sends one request, and returns the payloads of the replies before `NLMSG_DONE` or
    /// `NLMSG_ERROR`. `flags` must have `NLM_F_ACK` or `NLM_F_DUMP`.
    pub fn send_request(
        &self,
        message_type: u16,
        flags: i32,
        payload: &[&[u8]],
    ) -> io::Result<Vec<Vec<u8>>> {
        let payload = payload.concat();
        let request: [&[u8]; 5] = [
            &((HEADER_BYTES + payload.len()) as u32).to_ne_bytes(),
            &message_type.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            &payload,
        ];
        write(&self.0, &request.concat())?;
        let (mut payloads, mut buffer) = (Vec::new(), vec![0; MAX_REPLY_BYTES]);
        loop {
            let length = rustix::io::retry_on_intr(|| read(&self.0, &mut buffer))?;
            let mut replies = &buffer[..length];
            while !replies.is_empty() {
                let (message_type, body) = take_message(&mut replies).ok_or(Errno::BADMSG)?;
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&message_type.into()) {
                    return match read_bytes(body, 0).map_or(0, i32::from_ne_bytes) {
                        0.. => Ok(payloads),
                        errno => Err(io::Error::from_raw_os_error(-errno)),
                    };
                }
                payloads.push(body.to_vec());
            }
        }
    }
}

/// Removes the first netlink message from `replies`, and returns its type and payload.
pub fn take_message<'a>(replies: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32::from_ne_bytes(read_bytes(replies, 0)?) as usize;
    let message = (
        u16::from_ne_bytes(read_bytes(replies, 4)?),
        replies.get(HEADER_BYTES..length)?,
    );
    *replies = (replies.get(length.next_multiple_of(4)..)).unwrap_or_default();
    Some(message)
}

/// Returns the attribute `attribute_type` with `value`, padded.
pub fn encode_attribute(attribute_type: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let length = (ATTRIBUTE_HEADER_BYTES + value.len()) as u16;
    let mut bytes = [&length.to_ne_bytes(), &attribute_type.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Returns the value of the first of `attributes` that has `attribute_type`.
pub fn find_attribute(mut attributes: &[u8], attribute_type: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(read_bytes(attributes, 0)?));
        let value = attributes.get(ATTRIBUTE_HEADER_BYTES..length)?;
        let type_and_flags = u16::from_ne_bytes(read_bytes(attributes, 2)?);
        if type_and_flags & libc::NLA_TYPE_MASK as u16 == attribute_type {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// Returns the `N` bytes at `offset`, or `None` if `bytes` is too short.
pub fn read_bytes<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
