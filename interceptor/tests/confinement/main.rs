//! Tests the proxy's confinement from inside. Requires root.
//!
//! Each test executes this binary again through `ProxyLauncher`. That child enters the confinement,
//! or skips it as a control, and runs the probes that the test names over the channel.

#![expect(unsafe_code, reason = "the probes make raw system calls")]

mod child;
mod harness;
mod lifecycle;
mod probes;
mod restrictions;
mod runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
