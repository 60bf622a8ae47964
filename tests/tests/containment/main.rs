//! A sandbox can't bypass the engine or impersonate another sandbox. `cargo xtask test --vm` also
//! runs these tests on Debian's kernel, so they use only the programs that `xtask/src/vm.rs` lists.
//!
//! Each attempt that must be blocked first succeeds without an attachment, as a control.

mod attach_validation;
mod bypass;
mod crashes;
mod egress;
mod fixture;
mod guest_frames;
mod guest_lifecycle;
mod guest_traffic;
mod gvisor;
mod idle;
mod impersonation;
mod loopback;
mod pod_cgroup;
mod resolver;
