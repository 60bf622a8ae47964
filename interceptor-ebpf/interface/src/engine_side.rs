//! The filters on both ends of the uplink, the veth that leads to the engine's sockets.

use core::mem::offset_of;

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, bpf_sock},
    helpers::{bpf_sk_assign, bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp},
    macros::classifier,
    programs::TcContext,
};
use interceptor_common::guest::{ENGINE_IP, ENGINE_PORT, GuestConfig};

use crate::{frame::*, maps, reply};

/// The IPv4 member of the kernel's `bpf_sock_tuple` union.
#[repr(C, align(4))]
struct Tuple {
    ips: [[u8; 4]; 2],
    ports: [u16; 2],
}

/// Matches no connection, so a lookup returns the engine's listener or DNS socket.
const ENGINE_TUPLE: Tuple = Tuple {
    ips: [[0; 4], ENGINE_IP],
    ports: [0, ENGINE_PORT.to_be()],
};

/// The ingress filter in the engine's namespace: assigns each packet to a socket, whatever its
/// destination is.
#[classifier]
fn to_engine(ctx: TcContext) -> i32 {
    Frame::apply(ctx, assign_socket)
}

/// The ingress filter in the orchestrator's namespace: sends each packet to the guest.
#[classifier]
fn from_engine(ctx: TcContext) -> i32 {
    Frame::apply(ctx, forward_to_guest)
}

#[inline(always)]
fn assign_socket(frame: &Frame) -> Verdict {
    // Any process in the orchestrator's namespace can transmit on the uplink.
    if !frame.is_redirected() {
        return None;
    }
    let ip: Ipv4 = frame.load(IP_OFFSET)?;
    if ip.protocol != TCP {
        if try_assign(frame, lookup_socket(frame, UDP, ENGINE_TUPLE)) {
            return frame.deliver();
        }
        return reply::report_unreachable(frame, &frame.load(0)?, &ip);
    }
    let tcp: Tcp = frame.load(TRANSPORT_OFFSET)?;
    let tuple = Tuple {
        ips: [ip.source, ip.destination],
        ports: [tcp.ports.source, tcp.ports.destination],
    };
    // The listener also resets a connection that an earlier engine had accepted.
    if try_assign(frame, lookup_socket(frame, TCP, tuple))
        || try_assign(frame, lookup_socket(frame, TCP, ENGINE_TUPLE))
    {
        return frame.deliver();
    }
    reply::reset_connection(frame, &frame.load(0)?, &ip, &tcp)
}

#[inline(always)]
fn lookup_socket(frame: &Frame, protocol: u8, mut tuple: Tuple) -> *mut bpf_sock {
    let (ctx, size) = (frame.as_ptr().cast(), size_of::<Tuple>() as u32);
    let (tuple, netns) = ((&raw mut tuple).cast(), BPF_F_CURRENT_NETNS as u64);
    // SAFETY: `ctx` is the program's context, and `tuple` points at `size` bytes.
    unsafe {
        match protocol {
            TCP => bpf_skc_lookup_tcp(ctx, tuple, size, netns, 0),
            _ => bpf_sk_lookup_udp(ctx, tuple, size, netns, 0),
        }
    }
}

/// Assigns the packet to `sk`, the result of a lookup, and releases it. Returns true on success.
#[inline(always)]
fn try_assign(frame: &Frame, sk: *mut bpf_sock) -> bool {
    if sk.is_null() {
        return false;
    }
    // SAFETY: `sk` is valid until it is released, and is not used afterwards.
    unsafe {
        let result = bpf_sk_assign(frame.as_ptr().cast(), sk.cast(), 0);
        bpf_sk_release(sk.cast());
        result == 0
    }
}

/// It also runs while the guest is blocked, so that the guest sees its connections close.
#[inline(always)]
fn forward_to_guest(frame: &Frame) -> Verdict {
    let config = maps::get_config(frame).filter(|it| it.uplink_ifindex == frame.ifindex())?;
    if frame.load_ethernet()?.ether_type != ETHER_TYPE_IPV4 {
        return None;
    }
    let ip = frame.load(IP_OFFSET).filter(Ipv4::is_plain)?;
    if ip.protocol == UDP {
        restore_resolver_address(frame, config, &ip)?;
    }
    frame.store(0, &[config.guest_mac, config.gateway_mac])?;
    frame.transmit(config.ifindex)
}

/// Gives a DNS response the source address and port to which the guest sent its query.
#[inline(always)]
fn restore_resolver_address(frame: &Frame, config: &GuestConfig, ip: &Ipv4) -> Option<()> {
    const IP_CHECKSUM_OFFSET: usize = IP_OFFSET + offset_of!(Ipv4, checksum);
    const UDP_CHECKSUM_OFFSET: usize = TRANSPORT_OFFSET + 6;
    let ports: Ports = frame.load(TRANSPORT_OFFSET)?;
    let resolver = config.resolvers[frame.get_resolver_index(ports.destination)?];
    let old_ip = u32::from_ne_bytes(ip.source).into();
    let new_ip = u32::from_ne_bytes(resolver).into();
    // The low bits of the flags are the size of the field.
    let replace_in_udp_checksum = |old, new, flags: u32| {
        let flags = (flags | BPF_F_MARK_MANGLED_0).into();
        (frame
            .0
            .l4_csum_replace(UDP_CHECKSUM_OFFSET, old, new, flags))
        .ok()
    };
    replace_in_udp_checksum(old_ip, new_ip, BPF_F_PSEUDO_HDR | 4)?;
    replace_in_udp_checksum(ports.source.into(), DNS_PORT.into(), 2)?;
    (frame
        .0
        .l3_csum_replace(IP_CHECKSUM_OFFSET, old_ip, new_ip, 4))
    .ok()?;
    frame.store(IP_OFFSET + offset_of!(Ipv4, source), &resolver)?;
    frame.store(TRANSPORT_OFFSET, &DNS_PORT)
}
