//! The eBPF programs that are attached to a sandbox's cgroup. `cargo xtask build` compiles them.
//!
//! [`sock_addr`] redirects socket system calls to the engine, and fails denied calls immediately.
//! [`skb`] is the enforcement point: it filters the packets that are actually sent. Containment
//! therefore depends neither on the order of the programs on a hook, nor on a system call having
//! passed through [`sock_addr`].

#![cfg(target_arch = "bpf")]
#![no_std]
#![expect(unsafe_code, reason = "contexts and helpers are raw pointers")]

mod dns_queue;
mod maps;
mod skb;
mod sock_addr;
mod socket_lookup;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program from which this loop is reachable.
    loop {}
}
