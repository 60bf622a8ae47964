//! A third-party program on the `connect4` hook, for the containment tests.
//!
//! It redirects every TCP connection to 198.51.100.1:8000, where the tests listen.

#![cfg(target_arch = "bpf")]
#![no_std]
#![expect(unsafe_code, reason = "the context is a raw pointer")]

use aya_ebpf::{macros::cgroup_sock_addr, programs::SockAddrContext};

#[cgroup_sock_addr(connect4)]
fn conflicting_hook(ctx: SockAddrContext) -> i32 {
    // SAFETY: the context is valid while the program runs.
    let sock_addr = unsafe { &mut *ctx.sock_addr };
    if sock_addr.protocol == 6 {
        sock_addr.user_ip4 = u32::from_ne_bytes([198, 51, 100, 1]);
        sock_addr.user_port = 8000_u16.to_be().into();
    }
    1
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
