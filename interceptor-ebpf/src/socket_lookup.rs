//! Looks up the socket that would receive a packet. A port number does not identify the receiver,
//! because any process can bind a port once it is free.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, bpf_sock},
    helpers::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release},
};
use interceptor_common::{Address, CgroupConfig, SocketScope};

use crate::maps;

const SOCK_STREAM: u32 = 1;
const SOCK_DGRAM: u32 = 2;

/// The permitted transport protocols. The discriminants are IP protocol numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

impl Transport {
    /// Returns the protocol of `sk`, or `None` for raw, ICMP, MPTCP, SCTP and all other sockets.
    #[inline(always)]
    pub fn from_socket(sk: &bpf_sock) -> Option<Self> {
        match (sk.type_, sk.protocol) {
            (SOCK_STREAM, 6) => Some(Self::Tcp),
            (SOCK_DGRAM, 17) => Some(Self::Udp),
            _ => None,
        }
    }
}

/// The IPv4 or IPv6 member of the kernel's `bpf_sock_tuple` union.
#[repr(C)]
struct Tuple<Ip> {
    ips: [Ip; 2],
    ports: [u16; 2],
}

/// A source address that matches no connection, so that a lookup returns the listener.
pub const UNSPECIFIED: Address = Address {
    ip: [0; 4],
    port: 0,
};

/// Returns the scope of the socket that would receive a packet from `source` to `destination`, or
/// `None` if there is no such socket or it does not have the tag of `config`.
#[inline(always)]
pub fn lookup_receiver_scope(
    ctx: *mut c_void,
    config: &CgroupConfig,
    transport: Transport,
    source: &Address,
    destination: &Address,
) -> Option<SocketScope> {
    let ports = [
        (source.port as u16).to_be(),
        (destination.port as u16).to_be(),
    ];
    let sk = if destination.is_v4() {
        let ips = [source.ip[3], destination.ip[3]];
        lookup_socket(ctx, transport, Tuple { ips, ports })
    } else {
        let ips = [source.ip, destination.ip];
        lookup_socket(ctx, transport, Tuple { ips, ports })
    };
    // SAFETY: a lookup returns null, or a socket that is valid until it is released.
    let scope = maps::get_socket_state(config, unsafe { sk.as_ref() }?).map(|state| state.scope);
    // SAFETY: `sk` is not null, and is not used again.
    unsafe { bpf_sk_release(sk.cast()) };
    scope
}

#[inline(always)]
fn lookup_socket<Ip>(
    ctx: *mut c_void,
    transport: Transport,
    mut tuple: Tuple<Ip>,
) -> *mut bpf_sock {
    let size = size_of::<Tuple<Ip>>() as u32;
    let tuple = (&raw mut tuple).cast();
    let netns = BPF_F_CURRENT_NETNS as u64;
    // SAFETY: `ctx` is the program's context, and `tuple` points at `size` bytes.
    unsafe {
        match transport {
            Transport::Tcp => bpf_sk_lookup_tcp(ctx, tuple, size, netns, 0),
            Transport::Udp => bpf_sk_lookup_udp(ctx, tuple, size, netns, 0),
        }
    }
}

/// Returns true if the engine's socket for this sandbox is bound to `127.0.0.1:port`.
#[inline(always)]
pub fn is_engine_listening(
    ctx: *mut c_void,
    config: &CgroupConfig,
    transport: Transport,
    port: u16,
) -> bool {
    let engine = Address::localhost(port);
    lookup_receiver_scope(ctx, config, transport, &UNSPECIFIED, &engine)
        == Some(SocketScope::ENGINE)
}
