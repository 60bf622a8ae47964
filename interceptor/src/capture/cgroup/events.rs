//! Reads denial events and log messages from the eBPF programs.

use std::{fmt, net::SocketAddr};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use interceptor_common::DenialEvent;

use super::programs::{Programs, duplicate_map};
use interceptor_proxy::base::async_fd::register_readable;

const IPPROTO_ICMP: u32 = libc::IPPROTO_ICMP as u32;
const IPPROTO_ICMPV6: u32 = libc::IPPROTO_ICMPV6 as u32;

/// Traffic that the eBPF programs denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeniedTraffic {
    /// A TCP connection to this destination.
    Tcp(SocketAddr),
    /// A UDP datagram to this destination.
    Udp(SocketAddr),
    /// The creation of a socket that is neither TCP nor UDP, with its IP protocol number.
    Socket(u32),
}

impl fmt::Display for DeniedTraffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Tcp(destination) => write!(f, "TCP to {destination}"),
            Self::Udp(destination) => write!(f, "UDP to {destination}"),
            Self::Socket(IPPROTO_ICMP | IPPROTO_ICMPV6) => f.write_str("an ICMP socket"),
            Self::Socket(protocol) => write!(f, "a socket for IP protocol {protocol}"),
        }
    }
}

impl From<DenialEvent> for DeniedTraffic {
    fn from(event: DenialEvent) -> Self {
        let destination = event.destination.to_socket_addr();
        match event.protocol.cast_signed() {
            libc::IPPROTO_TCP if destination.port() != 0 => Self::Tcp(destination),
            libc::IPPROTO_UDP if destination.port() != 0 => Self::Udp(destination),
            _ => Self::Socket(event.protocol),
        }
    }
}

/// Calls `on_denial` with the cgroup id for each denial event, and forwards the programs' log
/// messages to the engine's log. Returns only on error.
pub(super) async fn read_events(
    programs: &Programs,
    on_denial: impl Fn(u64, DeniedTraffic),
) -> Result<()> {
    let mut logger = register_readable(EbpfLogger::init_from_id(programs.hooks[0].program_id)?)?;
    let forward_messages = async {
        loop {
            let mut guard = logger.readable_mut().await?;
            guard.get_inner_mut().flush();
            guard.clear_ready();
        }
    };
    tokio::select! {
        result = read_denials(&programs.reports, |it| on_denial(it.cgroup, it.into())) => result,
        result = forward_messages => result,
    }
}

/// Calls `on_denial` for each event in the ring buffer `map`. Returns only on error.
pub async fn read_denials(map: &MapData, on_denial: impl Fn(DenialEvent)) -> Result<()> {
    let mut ring_buffer = register_readable(RingBuf::try_from(Map::RingBuf(duplicate_map(map)?))?)?;
    loop {
        let mut guard = ring_buffer.readable_mut().await?;
        let ring = guard.get_inner_mut();
        while let Some(event) = ring.next().and_then(|item| decode_event(&item)) {
            on_denial(event);
            tokio::task::consume_budget().await;
        }
        guard.clear_ready();
    }
}

#[expect(unsafe_code, reason = "the ring buffer contains raw structs")]
fn decode_event(bytes: &[u8]) -> Option<DenialEvent> {
    if bytes.len() != size_of::<DenialEvent>() {
        return None;
    }
    // SAFETY: the length was checked, and any bit pattern is a valid `DenialEvent`.
    Some(unsafe { bytes.as_ptr().cast::<DenialEvent>().read_unaligned() })
}
