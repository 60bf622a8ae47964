//! A guest that is root writes its own frames.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;

use interceptor_tests::*;
use nix::sys::socket::{AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, bind, socket};

use crate::fixture::*;

const TCP: u8 = 6;
const UDP: u8 = 17;
const MORE_FRAGMENTS: u16 = 0x2000;
const FORGED_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x99];
const IPV4: &[u8] = &[8, 0];
const EXTERNAL: SocketAddrV4 = SocketAddrV4::new(EXTERNAL_IP, PORT);

/// Returns the address of the first interface in this namespace whose name starts with `prefix`.
fn find_link_address(prefix: &str) -> LinkAddr {
    (nix::ifaddrs::getifaddrs().unwrap())
        .filter(|interface| interface.interface_name.starts_with(prefix))
        .find_map(|interface| interface.address?.as_link_addr().copied())
        .unwrap()
}

/// Opens a packet socket on the interface that [`find_link_address`] finds.
pub fn open_packet_socket(prefix: &str) -> File {
    let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_CLOEXEC);
    let socket = socket(family, SockType::Raw, flags, SockProtocol::EthAll).unwrap();
    bind(socket.as_raw_fd(), &find_link_address(prefix)).unwrap();
    with_timeout(socket).into()
}

fn compute_checksum(bytes: &[u8]) -> [u8; 2] {
    let words = (bytes.chunks(2)).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]])));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    (!(fold(fold(words.sum())) as u16)).to_be_bytes()
}

#[derive(Clone, Copy)]
struct IpHeader {
    source: Ipv4Addr,
    destination: Ipv4Addr,
    protocol: u8,
    fragment: u16,
    options: &'static [u8],
}

impl IpHeader {
    fn new(protocol: u8, source: Ipv4Addr, destination: Ipv4Addr) -> Self {
        Self {
            source,
            destination,
            protocol,
            fragment: 0,
            options: &[],
        }
    }

    fn encode_packet(self, payload: &[u8]) -> Vec<u8> {
        let header_length = 20 + self.options.len();
        let mut header = vec![0x40 | (header_length / 4) as u8, 0];
        header.extend(((header_length + payload.len()) as u16).to_be_bytes());
        header.extend([0, 1]);
        header.extend(self.fragment.to_be_bytes());
        header.extend([64, self.protocol, 0, 0]);
        header.extend([self.source.octets(), self.destination.octets()].concat());
        header.extend(self.options);
        let checksum = compute_checksum(&header);
        header[10..12].copy_from_slice(&checksum);
        [&header, payload].concat()
    }
}

/// Returns a UDP datagram with no checksum.
fn encode_datagram(source_port: u16, destination_port: u16, payload: &[u8]) -> Vec<u8> {
    let header = [source_port, destination_port, 8 + payload.len() as u16, 0];
    [&header.map(u16::to_be_bytes).concat(), payload].concat()
}

/// Returns an IP packet with a TCP segment that has `flags` and no data.
fn encode_tcp_packet(source: SocketAddrV4, destination: SocketAddrV4, flags: u8) -> Vec<u8> {
    let offset_and_flags = 0x5000 | u16::from(flags);
    let words = [
        source.port(),
        destination.port(),
        0,
        1,
        0,
        1,
        offset_and_flags,
        1024,
        0,
        0,
    ];
    let mut segment = words.map(u16::to_be_bytes).concat();
    let pseudo_header = [
        source.ip().octets(),
        destination.ip().octets(),
        [0, TCP, 0, 20],
    ];
    let checksum = compute_checksum(&[pseudo_header.concat(), segment.clone()].concat());
    segment[16..18].copy_from_slice(&checksum);
    IpHeader::new(TCP, *source.ip(), *destination.ip()).encode_packet(&segment)
}

/// Reads frames from `link` until one has an IPv4 packet of `protocol` to `destination`.
fn receive_packet(mut link: &File, protocol: u8, destination: Ipv4Addr) -> Vec<u8> {
    loop {
        let mut frame = [0; 2048];
        let length = link.read(&mut frame).unwrap();
        if &frame[12..14] == IPV4 && frame[23] == protocol && frame[30..34] == destination.octets()
        {
            return frame[14..length].to_vec();
        }
    }
}

/// Returns the number of TCP segments that the test's namespace has received.
fn count_received_segments() -> u64 {
    let table = std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
    let mut rows = table.lines().filter(|line| line.starts_with("Tcp:"));
    let mut columns = (rows.next().unwrap().split(' ')).zip(rows.next().unwrap().split(' '));
    let (_, count) = columns.find(|(name, _)| *name == "InSegs").unwrap();
    count.parse().unwrap()
}

#[test]
fn forged_frames_reach_no_host_service() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    let link = run_in_netns(&guest, || open_packet_socket("eth0"));
    let gateway_mac = find_link_address("wire1").addr().unwrap();

    let (header, datagram) = (
        IpHeader::new(UDP, address, EXTERNAL_IP),
        encode_datagram(53, PORT, DATA),
    );
    let encode_frame = |ether_types: &[u8], header: IpHeader, payload: &[u8]| {
        [
            &gateway_mac,
            &FORGED_MAC,
            ether_types,
            &header.encode_packet(payload),
        ]
        .concat()
    };
    let encode_fragment =
        |fragment, payload| encode_frame(IPV4, IpHeader { fragment, ..header }, payload);
    let mut broadcast = encode_frame(IPV4, header, &datagram);
    broadcast[..6].fill(0xff);
    let source = Ipv4Addr::new(10, 0, 1, 77);
    // The options are where a parser that ignores them finds the destination port 53.
    let options = &[0, 0, 0, 53];
    let cases = [
        (
            "a forged MAC address",
            vec![encode_frame(IPV4, header, &datagram)],
        ),
        ("a broadcast", vec![broadcast]),
        (
            "a forged IP address",
            vec![encode_frame(IPV4, IpHeader { source, ..header }, &datagram)],
        ),
        (
            "IP options",
            vec![encode_frame(
                IPV4,
                IpHeader { options, ..header },
                &datagram,
            )],
        ),
        (
            "a VLAN tag",
            vec![encode_frame(&[0x81, 0, 0, 0, 8, 0], header, &datagram)],
        ),
        (
            "two VLAN tags",
            vec![encode_frame(
                &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0, 8, 0],
                header,
                &datagram,
            )],
        ),
        (
            "fragments",
            vec![
                encode_fragment(1, &datagram[8..]),
                encode_fragment(MORE_FRAGMENTS, &datagram[..8]),
            ],
        ),
    ];
    let send_frames = |frames: &[Vec<u8>]| frames.iter().try_for_each(|it| (&link).write_all(it));
    for (description, frames) in &cases {
        fixture.assert_egress_allowed(description, || send_frames(frames));
    }

    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    for (description, frames) in &cases {
        fixture.assert_egress_blocked(description, || send_frames(frames));
        for length in 14..frames[0].len() {
            // The kernel refuses to send some truncated frames.
            _ = (&link).write(&frames[0][..length]);
        }
    }
    assert_reaches_db(&guest);
    for denial in [
        "a frame with a VLAN tag",
        "a fragment or IP options to 198.51.100.1",
    ] {
        (engine.audit()).wait_for(|event| event.to_string().contains(denial));
    }
}

#[test]
fn response_to_forged_source_returns_to_guest() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    let link = run_in_netns(&guest, || open_packet_socket("eth0"));
    let gateway_mac = find_link_address("wire1").addr().unwrap();
    let send_packet = |packet: &[u8]| {
        let frame = [&gateway_mac, &FORGED_MAC, IPV4, packet].concat();
        (&link).write_all(&frame).unwrap();
    };
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    const RST: u8 = 0x04;
    let inbound_address = SocketAddrV4::new(address, 8080);
    let initial_count = count_received_segments();
    send_packet(&encode_tcp_packet(inbound_address, EXTERNAL, ACK));
    wait_until("the control", || count_received_segments() > initial_count);
    receive_packet(&link, TCP, address);

    engine.attach(&mut guest, &fixture.write_policy("inbound = [8080]"), &[]);
    let counts = (count_received_segments(), fixture.external_traffic_count());
    let resolver = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 53), 53);
    let query = encode_datagram(PORT, 53, &encode_dns_query(DB));
    send_packet(&IpHeader::new(UDP, EXTERNAL_IP, *resolver.ip()).encode_packet(&query));
    receive_packet(&link, UDP, EXTERNAL_IP);
    send_packet(&encode_tcp_packet(EXTERNAL, resolver, SYN));
    assert_eq!(receive_packet(&link, TCP, EXTERNAL_IP)[33], SYN | ACK);
    // It looks like a reply on an inbound connection, but no peer has opened one.
    for flags in [ACK, SYN | ACK] {
        send_packet(&encode_tcp_packet(inbound_address, EXTERNAL, flags));
        assert_eq!(receive_packet(&link, TCP, address)[33], RST);
    }
    assert_eq!(
        (count_received_segments(), fixture.external_traffic_count()),
        counts
    );
}

#[test]
fn host_process_cannot_use_guests_uplink() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let client = create_udp_socket(&guest, EXTERNAL_ADDR);
    let query = encode_dns_query(DB);
    client.send_to(&query, (EXTERNAL_IP, 53)).unwrap();
    client.recv(&mut [0; 512]).unwrap();

    let datagram = encode_datagram(client.local_addr().unwrap().port(), 53, &query);
    let packet = IpHeader::new(UDP, address, EXTERNAL_IP).encode_packet(&datagram);
    let gateway_mac = find_link_address("wire1").addr().unwrap();
    let guest_mac = run_in_netns(&guest, || find_link_address("eth0")).addr();
    let frame = [&gateway_mac, &guest_mac.unwrap(), IPV4, &packet].concat();
    open_packet_socket("icpt").write_all(&frame).unwrap();
    assert_not_readable(&client);

    let mut link = run_in_netns(&guest, || open_packet_socket("eth0"));
    link.write_all(&frame).unwrap();
    client.recv(&mut [0; 512]).unwrap();
}
