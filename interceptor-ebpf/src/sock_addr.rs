//! Hooks on socket system calls. They redirect TCP and DNS to the engine, restore the original
//! address in results, and fail other outbound traffic.

use core::ffi::c_void;

use aya_ebpf::{
    EbpfContext,
    bindings::bpf_sock,
    helpers::{bpf_get_netns_cookie, bpf_set_retval},
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use interceptor_common::{Address, CgroupConfig, SocketScope, SocketState};

use crate::{
    dns_queue::DnsQueue,
    maps,
    skb::LOOPBACK_IFINDEX,
    socket_lookup::{self, Transport},
};

const ALLOW: i32 = 1;
const DNS_PORT: u32 = 53;
const IPPROTO_MPTCP: u32 = 262;

#[derive(Clone, Copy)]
enum Errno {
    NotPermitted = 1,
    NoMemory = 12,
    ProtocolNotSupported = 93,
    ConnectionRefused = 111,
}

/// Converts `result` to a hook's return code, and sets the system call's errno on failure.
#[inline(always)]
fn to_return_code(result: Result<(), Errno>) -> i32 {
    let Err(errno) = result else { return ALLOW };
    // SAFETY: the helper takes only an integer.
    unsafe { bpf_set_retval(-(errno as i32)) };
    0
}

#[cgroup_sock(sock_create)]
fn create(ctx: SockContext) -> i32 {
    // SAFETY: the context is a socket.
    let sk = unsafe { &*ctx.sock };
    let config = maps::get_config();
    to_return_code(match Transport::from_socket(sk) {
        Some(_) => record_socket_scope(ctx.as_ptr(), config, sk).map(drop),
        // Some clients try MPTCP by default, and fall back to TCP on this error.
        None if sk.protocol == IPPROTO_MPTCP => Err(Errno::ProtocolNotSupported),
        None => {
            maps::emit_denial(config, sk.protocol, socket_lookup::UNSPECIFIED);
            Err(Errno::NotPermitted)
        }
    })
}

#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    to_return_code(SockAddrHook::<false>(ctx).redirect())
}

#[cgroup_sock_addr(connect6)]
fn connect6(ctx: SockAddrContext) -> i32 {
    to_return_code(SockAddrHook::<true>(ctx).redirect())
}

/// Also runs for IPv4-mapped addresses. Datagrams to other IPv6 addresses are filtered by the
/// egress program.
#[cgroup_sock_addr(sendmsg4)]
fn sendmsg4(ctx: SockAddrContext) -> i32 {
    let hook = SockAddrHook::<false>(ctx);
    let requested = hook.address();
    let result = hook.redirect();
    if hook.address().port != requested.port
        && let Some(queue) = maps::get_dns_queue(hook.sk(), true)
    {
        queue.push(requested.ip[3]);
    }
    to_return_code(result)
}

#[cgroup_sock_addr(recvmsg4)]
fn recvmsg4(ctx: SockAddrContext) -> i32 {
    SockAddrHook::<false>(ctx).restore_source_address()
}

#[cgroup_sock_addr(recvmsg6)]
fn recvmsg6(ctx: SockAddrContext) -> i32 {
    SockAddrHook::<true>(ctx).restore_source_address()
}

#[cgroup_sock_addr(getpeername4)]
fn getpeername4(ctx: SockAddrContext) -> i32 {
    SockAddrHook::<false>(ctx).restore_peer_address()
}

#[cgroup_sock_addr(getpeername6)]
fn getpeername6(ctx: SockAddrContext) -> i32 {
    SockAddrHook::<true>(ctx).restore_peer_address()
}

/// Stores the scope of `sk` in its state, and returns the state. The packet hooks cannot query a
/// socket's network namespace before Linux 6.15.
#[inline(always)]
fn record_socket_scope(
    ctx: *mut c_void,
    config: &CgroupConfig,
    sk: &bpf_sock,
) -> Result<&'static mut SocketState, Errno> {
    // SAFETY: `ctx` is the program's context.
    let scope = match unsafe { bpf_get_netns_cookie(ctx) } {
        netns if netns == config.sandbox_netns => SocketScope::SANDBOX,
        netns if netns == config.engine_netns => SocketScope::HOST,
        _ => SocketScope::NESTED,
    };
    let state = maps::get_or_init_socket_state(config, sk, scope).ok_or(Errno::NoMemory)?;
    state.scope = scope;
    Ok(state)
}

/// The context of a system call that has a socket address. The verifier allows each hook to access
/// only the fields of its address family, which `V6` selects.
struct SockAddrHook<const V6: bool>(SockAddrContext);

impl<const V6: bool> SockAddrHook<V6> {
    /// Redirects the call to the engine, leaves a permitted loopback destination unchanged, or
    /// returns the error with which the call must fail.
    #[inline(always)]
    fn redirect(&self) -> Result<(), Errno> {
        let ctx = self.0.as_ptr();
        let config = maps::get_config();
        let sk = self.sk();
        let transport = Transport::from_socket(sk).ok_or(Errno::NotPermitted)?;
        let state = record_socket_scope(ctx, config, sk)?;
        let requested = self.address();
        // During an upgrade, the previous version of this program has already redirected it.
        if state.is_redirected_to(&requested) {
            return Ok(());
        }
        if transport == Transport::Tcp {
            state.engine_port = 0;
        }

        let is_dns = requested.port == DNS_PORT;
        let port = match (transport, state.scope, requested.is_loopback()) {
            _ if sk.bound_dev_if > LOOPBACK_IFINDEX => None,
            (_, SocketScope::SANDBOX, true) if !is_dns && !requested.is_docker_resolver() => {
                return Ok(());
            }
            (Transport::Udp, SocketScope::NESTED, true) => return Ok(()),
            (Transport::Tcp, SocketScope::NESTED, true) => {
                let listener = socket_lookup::lookup_receiver_scope(
                    ctx,
                    config,
                    transport,
                    &socket_lookup::UNSPECIFIED,
                    &requested,
                );
                return listener.map(drop).ok_or(Errno::ConnectionRefused);
            }
            (_, SocketScope::NESTED, false) => None,
            (Transport::Tcp, _, is_loopback) => (is_dns || !is_loopback).then_some(config.tcp_port),
            (Transport::Udp, ..) => is_dns.then_some(config.dns_port),
        };
        let Some(port) = port else {
            // getaddrinfo connects UDP sockets to port 0 only to sort its results.
            if requested.port != 0 {
                maps::emit_denial(config, transport as u32, requested);
            }
            return Err(Errno::NotPermitted);
        };
        if !socket_lookup::is_engine_listening(ctx, config, transport, port) {
            return Err(Errno::ConnectionRefused);
        }
        state.original_dst = requested;
        state.engine_port = port;
        self.set_address(&Address::localhost(port));
        Ok(())
    }

    /// Replaces the engine's address with the original destination in a `getpeername` result.
    #[inline(always)]
    fn restore_peer_address(&self) -> i32 {
        if let Some(original_dst) = self.get_original_dst() {
            self.set_address(original_dst);
        }
        ALLOW
    }

    /// Replaces the engine's address with the queried server's in a `recvmsg` result.
    #[inline(always)]
    fn restore_source_address(&self) -> i32 {
        if let Some(original_dst) = self.get_original_dst() {
            let queued = maps::get_dns_queue(self.sk(), false).and_then(DnsQueue::pop);
            self.set_address(&queued.map_or(*original_dst, |ip| Address::v4(ip, DNS_PORT as u16)));
        }
        ALLOW
    }

    /// Returns the socket's original destination if the context holds the engine's address.
    #[inline(always)]
    fn get_original_dst(&self) -> Option<&Address> {
        let state = maps::get_socket_state(maps::get_config(), self.sk())?;
        state
            .is_redirected_to(&self.address())
            .then_some(&state.original_dst)
    }

    #[inline(always)]
    fn sk(&self) -> &bpf_sock {
        // SAFETY: these hooks always have a socket.
        unsafe { &*(*self.0.sock_addr).__bindgen_anon_1.sk }
    }

    #[inline(always)]
    fn address(&self) -> Address {
        let sock_addr = self.0.sock_addr;
        // SAFETY: these are fields of the context. Volatile access prevents the compiler from
        // merging loads into a form that the verifier rejects.
        unsafe {
            let port = u16::from_be((&raw const (*sock_addr).user_port).read_volatile() as u16);
            if V6 {
                let word = |i: usize| (&raw const (*sock_addr).user_ip6[i]).read_volatile();
                Address {
                    ip: [word(0), word(1), word(2), word(3)],
                    port: port.into(),
                }
            } else {
                Address::v4((&raw const (*sock_addr).user_ip4).read_volatile(), port)
            }
        }
    }

    #[inline(always)]
    fn set_address(&self, address: &Address) {
        let sock_addr = self.0.sock_addr;
        // SAFETY: as in `address`.
        unsafe {
            (&raw mut (*sock_addr).user_port).write_volatile((address.port as u16).to_be().into());
            if V6 {
                for (i, word) in address.ip.into_iter().enumerate() {
                    (&raw mut (*sock_addr).user_ip6[i]).write_volatile(word);
                }
            } else {
                (&raw mut (*sock_addr).user_ip4).write_volatile(address.ip[3]);
            }
        }
    }
}
