//! The types and constants of the programs that capture a guest behind a network interface.

use crate::MAX_INBOUND;

/// The version in the name of these programs' pinned maps. Increment it when the memory layout of a
/// type in this module, or the definition of one of their maps, changes.
pub const LAYOUT_VERSION: u32 = 1;

/// The capture tag of a guest's sockets. They are in a network namespace that only the guest's
/// frames can enter, so they need no handshake map. No cgroup has this tag.
pub const CAPTURE_TAG: u64 = 0;

/// The IPv4 address of the engine's sockets in that namespace. The guest never sees it.
pub const ENGINE_IP: [u8; 4] = [169, 254, 0, 2];
/// The port of both sockets.
pub const ENGINE_PORT: u16 = 15001;

/// The number of entries in [`GuestConfig::resolvers`].
pub const RESOLVER_SLOT_COUNT: usize = 64;

/// The [`DenialEvent::protocol`](crate::DenialEvent::protocol) of an IPv4 fragment, or of a packet
/// with IP options.
pub const DENIED_IP_HEADER: u32 = 0x100;
/// Added to the EtherType of a denied frame that is not IPv4, in the same field.
pub const DENIED_ETHER_TYPE: u32 = 0x1_0000;

/// The configuration of one attached interface. Its key is the class id of the interface's filters,
/// because tc programs can't identify their network namespace before Linux 6.13.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct GuestConfig {
    /// A random identifier of this attachment.
    pub tag: u64,
    /// The current rate-limit window, in seconds of the monotonic clock.
    pub event_window_second: u64,
    /// The index of the guest's interface.
    pub ifindex: u32,
    /// The index of the veth that leads to the engine's sockets.
    pub uplink_ifindex: u32,
    /// The MAC address of the guest's interface, on the host's side.
    pub gateway_mac: [u8; 6],
    /// The source address of the guest's latest redirected frame. The programs write it.
    pub guest_mac: [u8; 6],
    /// 0 while the guest is blocked.
    pub is_active: u16,
    /// The number of denial events emitted during `event_window_second`.
    pub event_count: u16,
    /// The guest's ports that accept external connections. The list ends at the first 0.
    pub inbound: [u16; MAX_INBOUND],
    /// The server addresses of recent DNS queries, by a hash of the source port and transaction id.
    /// The programs write it.
    pub resolvers: [[u8; 4]; RESOLVER_SLOT_COUNT],
}

impl GuestConfig {
    /// The all-zero configuration, which denies all traffic.
    pub const BLOCKED: Self = Self {
        tag: 0,
        event_window_second: 0,
        ifindex: 0,
        uplink_ifindex: 0,
        gateway_mac: [0; 6],
        guest_mac: [0; 6],
        is_active: 0,
        event_count: 0,
        inbound: [0; MAX_INBOUND],
        resolvers: [[0; 4]; RESOLVER_SLOT_COUNT],
    };
}
