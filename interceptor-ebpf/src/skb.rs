//! The packet filters. Only replies on an inbound port may use an interface other than loopback.
//!
//! A TCP connection is authorized at its handshake. Each later packet costs two storage lookups and
//! is not parsed. A connection that predates the attachment has no socket state, so all its packets
//! are dropped.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_TCP_LISTEN, BPF_TCP_SYN_SENT, bpf_sock},
    helpers::bpf_sk_fullsock,
    macros::{cgroup_skb, socket_filter},
    programs::SkBuffContext,
};
use aya_log_ebpf::warn;
use interceptor_common::{Address, CgroupConfig, SocketScope, SocketState, SynKey};

use crate::{
    maps,
    socket_lookup::{self, Transport},
};

/// The interface index of `lo` in every network namespace.
pub const LOOPBACK_IFINDEX: u32 = 1;

/// Marks a DNS query from a sandbox to the engine.
///
/// Marks are stored in `skb->priority`, which loopback preserves. A process needs `CAP_NET_ADMIN`
/// or `CAP_NET_RAW` to set a priority this high.
const DNS_QUERY_MARK: u32 = 0x7fff_0035;

/// Returns the mark of packets that are sent between two sockets of this sandbox.
#[inline(always)]
fn sandbox_mark(config: &CgroupConfig) -> u32 {
    config.tag as u32 | 1 << 31
}

/// The egress filter. Engines detect attached cgroups, including those of other engines, by this
/// program's name, so it must not change.
#[cgroup_skb(egress)]
fn interceptor_out(ctx: SkBuffContext) -> i32 {
    Packet(ctx).allow_egress().unwrap_or(false).into()
}

/// The ingress filter.
#[cgroup_skb(ingress)]
fn interceptor_in(ctx: SkBuffContext) -> i32 {
    Packet(ctx).allow_ingress().unwrap_or(false).into()
}

/// The socket filter on the engine's DNS sockets. Drops datagrams without `DNS_QUERY_MARK`, so that
/// processes outside the sandbox get no response.
#[socket_filter]
fn resolver_filter(ctx: SkBuffContext) -> i64 {
    let length = ctx.len().into();
    if Packet(ctx).priority_mark() == DNS_QUERY_MARK {
        length
    } else {
        0
    }
}

struct Packet(SkBuffContext);

impl Packet {
    /// Returns `Some(true)` if the packet may be sent. Any other result drops it.
    #[inline(always)]
    fn allow_egress(&self) -> Option<bool> {
        let config = maps::get_config();
        let sk = self.sk()?;
        let state = maps::get_socket_state(config, sk)?;
        // SAFETY: a field of the context.
        let is_on_loopback = unsafe { (*self.0.skb.skb).ifindex } == LOOPBACK_IFINDEX;
        let transport = Transport::from_socket(sk)?;
        if transport == Transport::Tcp {
            if sk.state != BPF_TCP_SYN_SENT {
                if is_on_loopback && state.allow_flags & SocketState::ALLOW_LOOPBACK != 0 {
                    self.set_priority_mark(sandbox_mark(config));
                    return Some(true);
                }
                return Some(is_allowed_inbound(config, state, sk));
            }
            state.allow_flags = 0;
        }

        let headers = self.parse_headers(transport)?;
        if transport == Transport::Tcp
            && state.is_redirected_to(&headers.destination)
            && !maps::try_count_syn(config)
        {
            // TCP retransmits the SYN, so this is a delay and not a denial.
            return Some(false);
        }
        let is_allowed =
            is_on_loopback && self.allow_loopback_destination(config, state, transport, &headers);
        if is_allowed {
            state.allow_flags = SocketState::ALLOW_LOOPBACK;
        } else {
            maps::emit_denial(config, transport as u32, headers.destination);
        }
        Some(is_allowed)
    }

    /// Returns true if a SYN or a datagram on loopback may reach its destination.
    #[inline(always)]
    fn allow_loopback_destination(
        &self,
        config: &CgroupConfig,
        state: &SocketState,
        transport: Transport,
        headers: &Headers,
    ) -> bool {
        let ctx = self.0.as_ptr();
        let port = state.engine_port;
        if state.is_redirected_to(&headers.destination) {
            if config.tcp_port == 0
                || !socket_lookup::is_engine_listening(ctx, config, transport, port)
            {
                return false;
            }
            match transport {
                Transport::Tcp => self.record_syn(config, state, headers),
                Transport::Udp => self.set_priority_mark(DNS_QUERY_MARK),
            }
            return true;
        }
        self.set_priority_mark(sandbox_mark(config));
        let source = match transport {
            // Another program changed the destination after the redirect.
            Transport::Tcp if port != 0 => return false,
            Transport::Tcp => socket_lookup::UNSPECIFIED,
            Transport::Udp => headers.source,
        };
        match state.scope {
            SocketScope::SANDBOX => !headers.destination.is_docker_resolver(),
            SocketScope::NESTED => socket_lookup::lookup_receiver_scope(
                ctx,
                config,
                transport,
                &source,
                &headers.destination,
            )
            .is_some(),
            _ => false,
        }
    }

    /// Stores the original destination under this SYN's key. The engine looks it up to authenticate
    /// the connection.
    #[inline(always)]
    fn record_syn(&self, config: &CgroupConfig, state: &SocketState, headers: &Headers) {
        let syn_key = SynKey {
            tag: config.tag,
            tcp_header: headers.transport_header,
        };
        if maps::HANDSHAKES
            .insert(syn_key, state.original_dst, 0)
            .is_err()
        {
            warn!(&self.0, "no room to record a connection; it will be closed");
        }
    }

    /// Returns `Some(true)` if the packet may be delivered. Any other result drops it.
    #[inline(always)]
    fn allow_ingress(&self) -> Option<bool> {
        let config = maps::get_config();
        let sk = self.sk()?;
        // SAFETY: a field of the context.
        let is_on_loopback = unsafe { (*self.0.skb.skb).ingress_ifindex } == LOOPBACK_IFINDEX;
        let transport = Transport::from_socket(sk)?;
        if transport == Transport::Tcp && sk.state != BPF_TCP_LISTEN {
            let state = maps::get_socket_state(config, sk)?;
            let is_allowed_loopback =
                is_on_loopback && state.allow_flags & SocketState::ALLOW_LOOPBACK != 0;
            return Some(is_allowed_loopback || is_allowed_inbound(config, state, sk));
        }

        // A server socket that predates the attachment has no state, so its namespace is unknown.
        let is_from_sandbox = self.priority_mark() == sandbox_mark(config);
        let assumed_scope = if is_from_sandbox {
            SocketScope::NESTED
        } else {
            SocketScope::HOST
        };
        let state = maps::get_or_init_socket_state(config, sk, assumed_scope)?;
        if is_on_loopback && (is_from_sandbox || state.scope == SocketScope::SANDBOX) {
            if state.scope == SocketScope::HOST {
                state.scope = assumed_scope;
            }
            state.allow_flags |= SocketState::ALLOW_LOOPBACK;
            return Some(true);
        }
        Some(match transport {
            Transport::Tcp => {
                state.allow_flags |= SocketState::ALLOW_INBOUND;
                is_allowed_inbound(config, state, sk)
            }
            Transport::Udp => {
                let source = self.parse_headers(transport)?.source;
                is_on_loopback && state.is_redirected_to(&source)
            }
        })
    }

    #[inline(always)]
    fn sk(&self) -> Option<&bpf_sock> {
        // SAFETY: both pointers are null or valid while the program runs.
        unsafe {
            let sk = (*self.0.skb.skb).__bindgen_anon_2.sk;
            if sk.is_null() {
                return None;
            }
            bpf_sk_fullsock(sk).as_ref()
        }
    }

    #[inline(always)]
    fn priority_mark(&self) -> u32 {
        // SAFETY: a field of the context.
        unsafe { (*self.0.skb.skb).priority }
    }

    #[inline(always)]
    fn set_priority_mark(&self, mark: u32) {
        // SAFETY: a field of the context that these hooks may write.
        unsafe { (*self.0.skb.skb).priority = mark }
    }

    /// Parses the IP and transport headers. Returns `None` for a truncated packet, and for one with
    /// IPv6 extension headers, which could route it to another destination.
    #[inline(always)]
    fn parse_headers(&self, transport: Transport) -> Option<Headers> {
        let first_byte: u8 = self.0.load(0).ok()?;
        let (source, destination, length) = if first_byte >> 4 == 4 {
            let [source, destination] = self.0.load::<[u32; 2]>(12).ok()?;
            let length = usize::from(first_byte & 0xf) * 4;
            (
                Address::v4(source, 0).ip,
                Address::v4(destination, 0).ip,
                length,
            )
        } else if self.0.load::<u8>(6).ok()? == transport as u8 {
            let [source, destination] = self.0.load::<[[u32; 4]; 2]>(8).ok()?;
            (source, destination, 40)
        } else {
            return None;
        };
        let transport_header: [u8; 8] = self.0.load(length).ok()?;
        let address = |ip, offset: usize| Address {
            ip,
            port: u16::from_be_bytes([transport_header[offset], transport_header[offset + 1]])
                .into(),
        };
        Some(Headers {
            source: address(source, 0),
            destination: address(destination, 2),
            transport_header,
        })
    }
}

struct Headers {
    source: Address,
    destination: Address,
    /// The first 8 bytes of the TCP or UDP header.
    transport_header: [u8; 8],
}

/// Returns true if `sk` is an inbound socket whose port is still listed in `config`. It is
/// evaluated for every packet, so that removing a port also stops its established connections.
#[inline(always)]
fn is_allowed_inbound(config: &CgroupConfig, state: &SocketState, sk: &bpf_sock) -> bool {
    let port = sk.src_port as u16;
    state.allow_flags & SocketState::ALLOW_INBOUND != 0
        && (config.inbound.iter())
            .take_while(|inbound_port| **inbound_port != 0)
            .any(|inbound_port| *inbound_port == port)
}
