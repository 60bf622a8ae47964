//! The BPF maps. The engine pins them, so they outlive it and are reused after an upgrade.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{HashMap, RingBuf},
    helpers::bpf_ktime_get_ns,
    macros::btf_map,
};
use interceptor_common::{Address, DenialEvent, guest::GuestConfig};

use crate::frame::Frame;

/// The per-guest rate limit, which prevents one guest from filling the shared ring buffer.
const MAX_EVENTS_PER_SECOND: u16 = 100;

#[btf_map]
static GUESTS: HashMap<u32, GuestConfig, 65536, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map]
static DENIALS: RingBuf<DenialEvent, { 1 << 18 }> = RingBuf::new();

/// Returns the configuration that the running filter's class id selects.
#[inline(always)]
pub fn get_config(frame: &Frame) -> Option<&'static mut GuestConfig> {
    // SAFETY: the value is valid while the program runs.
    unsafe { GUESTS.get_ptr_mut(frame.class_id())?.as_mut() }
}

/// Sends a denial event to the engine for its audit log, subject to `MAX_EVENTS_PER_SECOND`.
#[inline(always)]
pub fn emit_denial(frame: &Frame, config: &mut GuestConfig, protocol: u32, destination: Address) {
    // SAFETY: the helper takes no arguments.
    let second = unsafe { bpf_ktime_get_ns() } / 1_000_000_000;
    if config.event_window_second != second {
        config.event_window_second = second;
        config.event_count = 0;
    }
    if config.event_count < MAX_EVENTS_PER_SECOND {
        config.event_count += 1;
        let event = DenialEvent {
            cgroup: frame.class_id().into(),
            destination,
            protocol,
        };
        // If the ring buffer is full the event is lost, but the traffic is still denied.
        let _ = DENIALS.output(event, 0);
    }
}
