//! Key and value types of the BPF maps, shared by the engine and the eBPF programs.
//!
//! Every struct is `repr(C)`, has no implicit padding, and is valid for any bit pattern.
//! Ports are in host byte order.

#![no_std]

pub mod guest;
#[cfg(feature = "user")]
mod user;

/// The version in the name of the pinned maps' directory. Increment it when the memory layout of a
/// type in this crate, or the definition of a map, changes.
pub const LAYOUT_VERSION: u32 = 1;

/// The maximum number of inbound ports per sandbox.
pub const MAX_INBOUND: usize = 64;

/// The configuration of one attached cgroup. The kernel initializes it to all zeroes, which denies
/// all traffic.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CgroupConfig {
    /// A random identifier of this attachment. A socket with a different tag was created before the
    /// attachment, or belongs to another sandbox.
    pub tag: u64,
    /// The id of the attached cgroup.
    pub cgroup: u64,
    /// The cookie of the sandbox's network namespace, or 0 if it uses the host's network.
    pub sandbox_netns: u64,
    /// The cookie of the engine's network namespace.
    pub engine_netns: u64,
    /// The port of the engine's TCP listener on 127.0.0.1, or 0 while the sandbox is blocked.
    pub tcp_port: u16,
    /// The port of the engine's DNS socket on 127.0.0.1, or 0 while the sandbox is blocked.
    pub dns_port: u16,
    /// The number of denial events emitted during `event_window_second`.
    pub event_count: u16,
    /// The number of SYNs sent to the engine during `event_window_second`.
    pub syn_count: u16,
    /// The current rate-limit window, in seconds of the monotonic clock.
    pub event_window_second: u64,
    /// The ports that accept external connections. The list ends at the first 0.
    pub inbound: [u16; MAX_INBOUND],
}

impl CgroupConfig {
    /// The all-zero configuration, which denies all traffic.
    pub const BLOCKED: Self = Self {
        tag: 0,
        cgroup: 0,
        sandbox_netns: 0,
        engine_netns: 0,
        tcp_port: 0,
        dns_port: 0,
        event_count: 0,
        syn_count: 0,
        event_window_second: 0,
        inbound: [0; MAX_INBOUND],
    };
}

/// The owner of a socket, and the network namespace in which it was created.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SocketScope(u8);

impl SocketScope {
    /// A workload socket in the engine's namespace. It is denied access to loopback services.
    pub const HOST: Self = Self(0);
    /// A workload socket in the sandbox's namespace. It may use loopback.
    pub const SANDBOX: Self = Self(1);
    /// A workload socket in any other namespace. It may reach only the sandbox's other sockets.
    pub const NESTED: Self = Self(2);
    /// The engine's TCP listener or DNS socket for this sandbox.
    pub const ENGINE: Self = Self(3);
}

/// Per-socket state. It is freed with the socket. An accepted socket inherits its listener's.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SocketState {
    /// The [`CgroupConfig::tag`] under which this state was initialized.
    pub tag: u64,
    /// The destination that the workload requested before its most recent redirect.
    pub original_dst: Address,
    /// The engine port to which the socket was redirected, or 0.
    pub engine_port: u16,
    /// The socket's owner and network namespace.
    pub scope: SocketScope,
    /// The TCP traffic that is allowed: a bit set of `ALLOW_LOOPBACK` and `ALLOW_INBOUND`.
    pub allow_flags: u8,
}

impl SocketState {
    /// The socket's TCP handshake on loopback was allowed.
    pub const ALLOW_LOOPBACK: u8 = 1;
    /// The socket listens on an inbound port, or was accepted on one.
    pub const ALLOW_INBOUND: u8 = 2;

    /// Creates the state of a socket that is not redirected and has no allow flags.
    pub const fn new(tag: u64, scope: SocketScope) -> Self {
        Self {
            tag,
            original_dst: Address::v4(0, 0),
            engine_port: 0,
            scope,
            allow_flags: 0,
        }
    }

    /// Returns true if `address` is the engine address to which this socket was redirected.
    pub const fn is_redirected_to(&self, address: &Address) -> bool {
        self.engine_port != 0 && address.is_localhost(self.engine_port)
    }
}

/// An IP address and port. An IPv4 address is stored in its IPv4-mapped IPv6 form.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Address {
    /// The address, in network byte order.
    pub ip: [u32; 4],
    /// The port, in host byte order.
    pub port: u32,
}

impl Address {
    const IPV4_MAPPED_PREFIX: u32 = 0xffff_u32.to_be();
    const LOCALHOST: u32 = 0x7f00_0001_u32.to_be();

    /// Creates an IPv4 address. `ip` is in network byte order.
    pub const fn v4(ip: u32, port: u16) -> Self {
        Self {
            ip: [0, 0, Self::IPV4_MAPPED_PREFIX, ip],
            port: port as u32,
        }
    }

    /// Returns `127.0.0.1:port`. The engine listens on that IP address.
    pub const fn localhost(port: u16) -> Self {
        Self::v4(Self::LOCALHOST, port)
    }

    /// Returns true for an IPv4-mapped address.
    pub const fn is_v4(&self) -> bool {
        self.ip[0] | self.ip[1] | (self.ip[2] ^ Self::IPV4_MAPPED_PREFIX) == 0
    }

    const fn is_localhost(&self, port: u16) -> bool {
        self.is_v4() && self.ip[3] == Self::LOCALHOST && self.port == port as u32
    }

    /// Returns true for 127.0.0.11. Docker's daemon listens there inside a container and forwards
    /// DNS queries to external servers, which would bypass the engine.
    pub const fn is_docker_resolver(&self) -> bool {
        self.is_v4() && self.ip[3] == 0x7f00_000b_u32.to_be()
    }

    /// Returns true for a loopback address, and for an unspecified address, which Linux treats as
    /// loopback when it is a destination.
    pub const fn is_loopback(&self) -> bool {
        let last_word = u32::from_be(self.ip[3]);
        if self.is_v4() {
            last_word == 0 || last_word >> 24 == 127
        } else {
            self.ip[0] | self.ip[1] | self.ip[2] | (last_word >> 1) == 0
        }
    }
}

/// The key of the `HANDSHAKES` map: identifies a connection to the engine by its SYN packet.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SynKey {
    /// The [`CgroupConfig::tag`] of the sandbox that sent the SYN.
    pub tag: u64,
    /// The SYN's ports and sequence number, in network byte order.
    pub tcp_header: [u8; 8],
}

/// An entry of the `REPORTS` ring buffer: a denied packet, connection or socket creation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DenialEvent {
    /// The id of the attached cgroup, or the key of a guest's configuration.
    pub cgroup: u64,
    /// The denied destination. Its port is 0 if the creation of the socket was denied.
    pub destination: Address,
    /// An `IPPROTO_` number.
    pub protocol: u32,
}

#[cfg(not(target_arch = "bpf"))]
impl Address {
    /// Returns it as a socket address. An IPv4-mapped address becomes an IPv4 address.
    pub fn to_socket_addr(self) -> core::net::SocketAddr {
        let words = self.ip.map(|word| u128::from(u32::from_be(word)));
        let bits = words.into_iter().fold(0, |bits, word| bits << 32 | word);
        let ip = core::net::Ipv6Addr::from_bits(bits).to_canonical();
        core::net::SocketAddr::new(ip, self.port as u16)
    }
}
