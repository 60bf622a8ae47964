//! Reads and writes the headers of an Ethernet frame. Header fields are in network byte order.

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_OK, TC_ACT_SHOT},
    helpers::bpf_redirect,
    programs::TcContext,
};
use interceptor_common::guest::RESOLVER_SLOT_COUNT;

pub const IP_OFFSET: usize = size_of::<Ethernet>();
pub const TRANSPORT_OFFSET: usize = IP_OFFSET + size_of::<Ipv4>();

pub const ETHER_TYPE_IPV4: u16 = 0x0800_u16.to_be();
pub const ETHER_TYPE_ARP: u16 = 0x0806_u16.to_be();
pub const ETHER_TYPE_VLAN: u16 = 0x8100_u16.to_be();
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const DNS_PORT: u16 = 53_u16.to_be();

/// The `skb->mark` of a frame that one of these programs has redirected. Setting a mark needs
/// `CAP_NET_ADMIN` or `CAP_NET_RAW` in the namespace, and a veth clears it between namespaces.
const REDIRECTED_MARK: u32 = 0x7fff_0047;
const PACKET_HOST: u32 = 0;

/// A tc action. `None` drops the frame.
pub type Verdict = Option<i32>;
pub const PASS: Verdict = Some(TC_ACT_OK);

#[repr(C)]
pub struct Ethernet {
    pub destination: [u8; 6],
    pub source: [u8; 6],
    pub ether_type: u16,
}

#[repr(C, align(4))]
#[derive(Clone, Copy)]
pub struct Ipv4 {
    pub version_and_length: u8,
    pub service_type: u8,
    pub total_length: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: [u8; 4],
    pub destination: [u8; 4],
}

impl Ipv4 {
    /// Version 4, with a header of five words.
    pub const WITHOUT_OPTIONS: u8 = 0x45;

    /// Returns true if the transport header is at [`TRANSPORT_OFFSET`], and no option can route the
    /// packet elsewhere.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff_u16.to_be();
        self.version_and_length == Self::WITHOUT_OPTIONS
            && self.fragment & MORE_FRAGMENTS_AND_OFFSET == 0
    }
}

/// The start of a TCP or UDP header.
#[repr(C)]
pub struct Ports {
    pub source: u16,
    pub destination: u16,
}

#[repr(C)]
pub struct Tcp {
    pub ports: Ports,
    pub sequence: u32,
    pub acknowledgment: u32,
    pub data_offset: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent_pointer: u16,
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    /// Returns true for the first segment of a handshake.
    #[inline(always)]
    pub fn is_connection_request(&self) -> bool {
        self.flags & (Self::SYN | Self::ACK) == Self::SYN
    }
}

pub struct Frame(pub TcContext);

impl Frame {
    /// Runs `filter` on the frame in `ctx`, and returns the program's result.
    #[inline(always)]
    pub fn apply(ctx: TcContext, filter: impl FnOnce(&Self) -> Verdict) -> i32 {
        filter(&Self(ctx)).unwrap_or(TC_ACT_SHOT)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut __sk_buff {
        self.0.skb.skb
    }

    #[inline(always)]
    pub fn load<T>(&self, offset: usize) -> Option<T> {
        self.0.load(offset).ok()
    }

    #[inline(always)]
    pub fn store<T>(&self, offset: usize, value: &T) -> Option<()> {
        self.0.store(offset, value, 0).ok()
    }

    /// Returns the Ethernet header as it was on the wire. The kernel has moved any VLAN tag out of it.
    #[inline(always)]
    pub fn load_ethernet(&self) -> Option<Ethernet> {
        let mut ethernet: Ethernet = self.load(0)?;
        // SAFETY: a field of the context.
        if unsafe { (*self.as_ptr()).vlan_present } != 0 {
            ethernet.ether_type = ETHER_TYPE_VLAN;
        }
        Some(ethernet)
    }

    /// Returns the index in `GuestConfig::resolvers` of this DNS message.
    #[inline(always)]
    pub fn get_resolver_index(&self, guest_port: u16) -> Option<usize> {
        const UDP_HEADER_BYTES: usize = 8;
        let transaction_id: u16 = self.load(TRANSPORT_OFFSET + UDP_HEADER_BYTES)?;
        let hash = guest_port ^ transaction_id;
        Some(usize::from(hash ^ hash >> 8) % RESOLVER_SLOT_COUNT)
    }

    /// Returns the class id with which the running filter was attached.
    #[inline(always)]
    pub fn class_id(&self) -> u32 {
        // SAFETY: a field of the context.
        unsafe { (*self.as_ptr()).tc_classid }
    }

    /// Returns the index of the interface on which the program runs.
    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        // SAFETY: a field of the context.
        unsafe { (*self.as_ptr()).ifindex }
    }

    #[inline(always)]
    pub fn mark_redirected(&self) {
        self.0.set_mark(REDIRECTED_MARK);
    }

    #[inline(always)]
    pub fn is_redirected(&self) -> bool {
        // SAFETY: a field of the context.
        unsafe { (*self.as_ptr()).mark == REDIRECTED_MARK }
    }

    /// Transmits the frame on the interface `ifindex`.
    #[inline(always)]
    pub fn transmit(&self, ifindex: u32) -> Verdict {
        self.mark_redirected();
        // SAFETY: the helper takes only integers.
        Some(unsafe { bpf_redirect(ifindex, 0) } as i32)
    }

    /// Passes the frame to this namespace's IP stack, whatever its destination MAC address is. A
    /// guest that was restored from a snapshot remembers that of another interface.
    #[inline(always)]
    pub fn deliver(&self) -> Verdict {
        self.0.change_type(PACKET_HOST).ok()?;
        PASS
    }
}
