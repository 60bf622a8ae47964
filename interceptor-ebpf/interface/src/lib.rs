//! The tc programs that capture a guest behind a tap or veth. `cargo xtask build` compiles them.
//!
//! ```text
//!         the orchestrator's namespace          │ the engine's namespace for this guest
//!                                               │
//! guest ─► from_guest ──────────────────────────┼─► to_engine ─► the engine's sockets
//! guest ◄─ to_guest ◄─ from_engine ◄─ uplink ◄──┼─────────────────────────┘
//! ```
//!
//! The engine's namespace has no other interface or socket. Whatever addresses the guest forges,
//! its packets and the kernel's responses to them can reach nothing else. Only ARP replies and the
//! guest's side of an inbound connection enter the network stack of the orchestrator's namespace.

#![cfg(target_arch = "bpf")]
#![no_std]
#![expect(unsafe_code, reason = "contexts and helpers are raw pointers")]

mod engine_side;
mod flows;
mod frame;
mod guest_side;
mod maps;
mod reply;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program from which this loop is reachable.
    loop {}
}
