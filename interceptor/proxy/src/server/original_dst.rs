//! Authenticates an accepted connection, and finds the address that the sandbox dialed.

#![expect(unsafe_code, reason = "rustix wraps neither TCP_SAVED_SYN nor bpf")]

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use interceptor_common::{Address, SynKey, guest};

/// The longest IPv4 header and the longest TCP header.
const MAX_SYN_BYTES: usize = 120;
const BPF_MAP_LOOKUP_AND_DELETE_ELEM: libc::c_int = 21;

/// The members of `union bpf_attr` that the map element commands use.
#[repr(C)]
struct MapElementAttributes {
    map_fd: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// Looks up the SYN of an accepted socket in the `HANDSHAKES` map, under one sandbox's tag.
pub struct ConnectionVerifier {
    handshake_map: Arc<OwnedFd>,
    tag: u64,
}

impl ConnectionVerifier {
    /// `handshake_map` must be the supervisor's `HANDSHAKES` map.
    pub fn new(handshake_map: Arc<OwnedFd>, tag: u64) -> Self {
        Self { handshake_map, tag }
    }

    /// Returns the original destination of `accepted`, or `None` if this sandbox did not open the
    /// connection. The lookup consumes the entry, so a second call returns `None`.
    ///
    /// The key includes the SYN's sequence number, so reusing a source port does not match it.
    pub fn take_original_dst(&self, accepted: &TcpStream) -> Option<SocketAddr> {
        if self.tag == guest::CAPTURE_TAG {
            // Only the guest can reach its listener, and its packets are not rewritten.
            return accepted.local_addr().ok();
        }
        let syn = take_saved_syn(accepted)?;
        let ip_header_length = usize::from(syn[0] & 0xf) * 4;
        let key = SynKey {
            tag: self.tag,
            tcp_header: *syn[ip_header_length..].first_chunk()?,
        };
        let mut address = Address::v4(0, 0);
        let attributes = MapElementAttributes {
            map_fd: self.handshake_map.as_raw_fd().unsigned_abs(),
            padding: 0,
            key: (&raw const key) as u64,
            value: (&raw mut address) as u64,
            flags: 0,
        };
        let (command, size) = (BPF_MAP_LOOKUP_AND_DELETE_ELEM, size_of_val(&attributes));
        // SAFETY: the supervisor has checked the map's key and value sizes against these types.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw const attributes, size) };
        (result == 0).then(|| address.to_socket_addr())
    }
}

/// Returns the IPv4 and TCP headers of the SYN of `accepted`, padded with zeroes. The kernel frees
/// them on the first read.
fn take_saved_syn(accepted: &impl AsFd) -> Option<[u8; MAX_SYN_BYTES]> {
    let (mut syn, mut length) = ([0; MAX_SYN_BYTES], MAX_SYN_BYTES as libc::socklen_t);
    let (fd, buffer) = (accepted.as_fd().as_raw_fd(), syn.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes.
    let result = unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_SAVED_SYN,
            buffer,
            &raw mut length,
        )
    };
    (result == 0).then_some(syn)
}
