//! The filters on the guest's interface. They trust no field of a frame that the guest sends.

use aya_ebpf::{
    helpers::{bpf_check_mtu, bpf_redirect_peer},
    macros::classifier,
    programs::TcContext,
};
use interceptor_common::{
    Address,
    guest::{DENIED_ETHER_TYPE, DENIED_IP_HEADER, GuestConfig},
};

use crate::{flows::Flow, frame::*, maps, reply};

/// The ingress filter: redirects TCP and DNS to the engine, and denies the rest.
#[classifier]
fn from_guest(ctx: TcContext) -> i32 {
    Frame::apply(ctx, filter_ingress)
}

/// The egress filter: allows only the engine's packets, ARP and inbound connections.
#[classifier]
fn to_guest(ctx: TcContext) -> i32 {
    Frame::apply(ctx, filter_egress)
}

#[inline(always)]
fn get_config(frame: &Frame) -> Option<&'static mut GuestConfig> {
    maps::get_config(frame).filter(|config| config.ifindex == frame.ifindex())
}

#[inline(always)]
fn filter_ingress(frame: &Frame) -> Verdict {
    let config = get_config(frame)?;
    let ethernet = frame.load_ethernet()?;
    if ethernet.ether_type == ETHER_TYPE_ARP {
        return reply::handle_arp(frame, config, &ethernet);
    }
    // Every guest sends discovery protocols to these addresses, so they are not logged.
    let is_multicast = ethernet.destination[0] & 1 != 0;
    if is_multicast {
        return None;
    }
    if ethernet.ether_type != ETHER_TYPE_IPV4 {
        let protocol = DENIED_ETHER_TYPE + u32::from(u16::from_be(ethernet.ether_type));
        maps::emit_denial(frame, config, protocol, Address::v4(0, 0));
        return None;
    }
    let ip: Ipv4 = frame.load(IP_OFFSET)?;
    let destination = |port| Address::v4(u32::from_ne_bytes(ip.destination), u16::from_be(port));
    if !ip.is_plain() {
        maps::emit_denial(frame, config, DENIED_IP_HEADER, destination(0));
        return None;
    }

    if ip.protocol == TCP {
        let tcp: Tcp = frame.load(TRANSPORT_OFFSET)?;
        if is_inbound_reply(config, &ip, &tcp) {
            return frame.deliver();
        }
        if config.is_active == 0 || tcp.is_connection_request() && !has_uplink(frame, config) {
            return reply::reset_connection(frame, &ethernet, &ip, &tcp);
        }
    } else {
        let ports: Ports = frame.load(TRANSPORT_OFFSET)?;
        if ip.protocol != UDP || ports.destination != DNS_PORT {
            let destination = destination(ports.destination);
            maps::emit_denial(frame, config, ip.protocol.into(), destination);
            return reply::report_unreachable(frame, &ethernet, &ip);
        }
        if config.is_active == 0 || !has_uplink(frame, config) {
            return reply::report_unreachable(frame, &ethernet, &ip);
        }
        config.resolvers[frame.get_resolver_index(ports.source)?] = ip.destination;
    }
    config.guest_mac = ethernet.source;
    frame.mark_redirected();
    // SAFETY: the helper takes only integers.
    Some(unsafe { bpf_redirect_peer(config.uplink_ifindex, 0) } as i32)
}

/// Returns false once the engine's namespace, and the uplink with it, has ended with its sockets.
#[inline(always)]
fn has_uplink(frame: &Frame, config: &GuestConfig) -> bool {
    let (ctx, mut mtu) = (frame.as_ptr().cast(), 0);
    // SAFETY: `ctx` is the program's context. Only a missing interface gives a negative result.
    unsafe { bpf_check_mtu(ctx, config.uplink_ifindex, &raw mut mtu, 0, 0) as i32 >= 0 }
}

/// Returns true if the guest's segment belongs to a connection that a peer opened to it.
#[inline(always)]
fn is_inbound_reply(config: &GuestConfig, ip: &Ipv4, tcp: &Tcp) -> bool {
    let flow = Flow {
        tag: config.tag,
        guest_ip: ip.source,
        peer_ip: ip.destination,
        guest_port: tcp.ports.source.into(),
        peer_port: tcp.ports.destination.into(),
    };
    // A listener takes a SYN without ACK, and treats no other segment as a new connection.
    !tcp.is_connection_request()
        && is_inbound_port(config, tcp.ports.source)
        && flow.track_guest_segment(tcp)
}

#[inline(always)]
fn filter_egress(frame: &Frame) -> Verdict {
    if frame.is_redirected() {
        return PASS;
    }
    let config = get_config(frame)?;
    match frame.load_ethernet()?.ether_type {
        ETHER_TYPE_ARP => return PASS,
        ETHER_TYPE_IPV4 => {}
        _ => return None,
    }
    let ip = frame.load(IP_OFFSET).filter(Ipv4::is_plain)?;
    if ip.protocol == ICMP {
        // Inbound connections need path MTU discovery.
        const FRAGMENTATION_NEEDED: u16 = 0x0304_u16.to_be();
        let type_and_code: u16 = frame.load(TRANSPORT_OFFSET)?;
        let is_allowed = type_and_code == FRAGMENTATION_NEEDED && config.inbound[0] != 0;
        return PASS.filter(|_| is_allowed);
    }
    let tcp: Tcp = frame.load(TRANSPORT_OFFSET)?;
    if ip.protocol != TCP || !is_inbound_port(config, tcp.ports.destination) {
        return None;
    }
    let flow = Flow {
        tag: config.tag,
        guest_ip: ip.destination,
        peer_ip: ip.source,
        guest_port: tcp.ports.destination.into(),
        peer_port: tcp.ports.source.into(),
    };
    flow.track_peer_segment(&tcp)?;
    PASS
}

/// Returns true if `port`, in network byte order, is listed in `config`. It is evaluated for every
/// packet, so that removing a port also stops its established connections.
#[inline(always)]
fn is_inbound_port(config: &GuestConfig, port: u16) -> bool {
    (config.inbound.iter())
        .take_while(|inbound_port| **inbound_port != 0)
        .any(|inbound_port| *inbound_port == u16::from_be(port))
}
