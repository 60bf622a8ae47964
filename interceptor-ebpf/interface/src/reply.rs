//! Rewrites a guest's frame into the response to it, and sends that back on the same interface. No
//! route is involved, so a forged source address can't direct a response elsewhere.

use aya_ebpf::helpers::bpf_skb_change_tail;
use interceptor_common::guest::GuestConfig;

use crate::frame::*;

/// An ARP packet for IPv4 over Ethernet.
#[repr(C)]
struct Arp {
    address_types: [u8; 6],
    operation: u16,
    sender_mac: [u8; 6],
    sender_ip: [u8; 4],
    target_mac: [u8; 6],
    target_ip: [u8; 4],
}

#[repr(C)]
struct IcmpError {
    r#type: u8,
    code: u8,
    checksum: u16,
    unused: u32,
    original_ip: Ipv4,
    original_payload: [u8; 8],
}

/// Answers an ARP request for any address with the interface's MAC address. The host sees only
/// replies, which add no entry to its neighbor table, so a guest can't fill that.
#[inline(always)]
pub fn handle_arp(frame: &Frame, config: &GuestConfig, ethernet: &Ethernet) -> Verdict {
    const REQUEST: u16 = 1_u16.to_be();
    const REPLY: u16 = 2_u16.to_be();
    let arp: Arp = frame.load(IP_OFFSET)?;
    if arp.operation == REPLY {
        return PASS.filter(|_| config.inbound[0] != 0);
    }
    let sender_ip = u32::from_ne_bytes(arp.sender_ip);
    // A response to a probe or an announcement would report an address conflict.
    if arp.operation != REQUEST || sender_ip == 0 || sender_ip == u32::from_ne_bytes(arp.target_ip)
    {
        return None;
    }
    let reply = Arp {
        address_types: arp.address_types,
        operation: REPLY,
        sender_mac: config.gateway_mac,
        sender_ip: arp.target_ip,
        target_mac: arp.sender_mac,
        target_ip: arp.sender_ip,
    };
    frame.store(IP_OFFSET, &reply)?;
    frame.store(0, &[ethernet.source, config.gateway_mac])?;
    frame.transmit(frame.ifindex())
}

/// Responds to `tcp` with a reset, as a closed port does (RFC 9293, section 3.10.7.1).
#[inline(always)]
pub fn reset_connection(frame: &Frame, ethernet: &Ethernet, ip: &Ipv4, tcp: &Tcp) -> Verdict {
    if tcp.flags & Tcp::RST != 0 {
        return None;
    }
    let (sequence, acknowledgment, flags) = match tcp.flags & Tcp::ACK {
        0 => {
            let next_sequence = u32::from_be(tcp.sequence).wrapping_add(1);
            (0, next_sequence.to_be(), Tcp::RST | Tcp::ACK)
        }
        _ => (tcp.acknowledgment, 0, Tcp::RST),
    };
    let mut reset = Tcp {
        ports: Ports {
            source: tcp.ports.destination,
            destination: tcp.ports.source,
        },
        sequence,
        acknowledgment,
        data_offset: 5 << 4,
        flags,
        window: 0,
        checksum: 0,
        urgent_pointer: 0,
    };
    let pseudo_header = [
        u32::from_ne_bytes(ip.source),
        u32::from_ne_bytes(ip.destination),
        u32::from_ne_bytes([0, TCP, 0, size_of::<Tcp>() as u8]),
    ];
    reset.checksum = fold_checksum(sum_words(&pseudo_header) + sum_words(&reset));
    send_packet(frame, ethernet, ip, TCP, &reset)
}

/// Responds with an ICMP error, so that the guest's call fails at once.
#[inline(always)]
pub fn report_unreachable(frame: &Frame, ethernet: &Ethernet, ip: &Ipv4) -> Verdict {
    const DESTINATION_UNREACHABLE: u8 = 3;
    const ECHO_REQUEST: u8 = 8;
    const PORT_UNREACHABLE: u8 = 3;
    const PROHIBITED: u8 = 13;
    let original_payload: [u8; 8] = frame.load(TRANSPORT_OFFSET)?;
    let code = match ip.protocol {
        ICMP if original_payload[0] != ECHO_REQUEST => return None,
        UDP => PORT_UNREACHABLE,
        _ => PROHIBITED,
    };
    let mut error = IcmpError {
        r#type: DESTINATION_UNREACHABLE,
        code,
        checksum: 0,
        unused: 0,
        original_ip: *ip,
        original_payload,
    };
    error.checksum = fold_checksum(sum_words(&error));
    send_packet(frame, ethernet, ip, ICMP, &error)
}

/// Replaces the frame with a packet that carries `payload` to the sender of `request`.
#[inline(always)]
fn send_packet<T>(
    frame: &Frame,
    ethernet: &Ethernet,
    request: &Ipv4,
    protocol: u8,
    payload: &T,
) -> Verdict {
    let length = size_of::<Ipv4>() + size_of::<T>();
    let mut ip = Ipv4 {
        version_and_length: Ipv4::WITHOUT_OPTIONS,
        service_type: 0,
        total_length: (length as u16).to_be(),
        id: 0,
        fragment: 0,
        ttl: 64,
        protocol,
        checksum: 0,
        source: request.destination,
        destination: request.source,
    };
    ip.checksum = fold_checksum(sum_words(&ip));
    // SAFETY: the pointer is the program's context.
    if unsafe { bpf_skb_change_tail(frame.as_ptr(), (IP_OFFSET + length) as u32, 0) } != 0 {
        return None;
    }
    frame.store(0, &[ethernet.source, ethernet.destination])?;
    frame.store(IP_OFFSET, &ip)?;
    frame.store(TRANSPORT_OFFSET, payload)?;
    frame.transmit(frame.ifindex())
}

/// Returns the sum of the 32-bit words of `header`, which must have no padding.
#[inline(always)]
fn sum_words<T>(header: &T) -> u64 {
    const { assert!(align_of::<T>() == 4) };
    let words = core::ptr::from_ref(header).cast::<u32>();
    // SAFETY: each word is aligned, initialized and within `header`.
    let read_word = |index| u64::from(unsafe { words.add(index).read() });
    (0..size_of::<T>() / 4).map(read_word).sum()
}

/// Returns the Internet checksum (RFC 1071) for a result of [`sum_words`].
#[inline(always)]
fn fold_checksum(sum: u64) -> u16 {
    let fold = |sum: u64| (sum & 0xffff) + (sum >> 16);
    !(fold(fold(fold(fold(sum)))) as u16)
}
