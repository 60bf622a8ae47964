//! The BPF maps. The engine pins them, so they outlive it and are reused after an upgrade.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{
        BPF_F_CLONE, BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE, bpf_map_type, bpf_sock,
    },
    btf_maps::{LruHashMap, RingBuf},
    helpers::{bpf_get_local_storage, bpf_ktime_get_ns, generated::bpf_sk_storage_get},
    macros::btf_map,
};
use interceptor_common::{Address, CgroupConfig, DenialEvent, SocketScope, SocketState, SynKey};

use crate::dns_queue::DnsQueue;

/// The per-sandbox rate limit, which prevents one sandbox from filling the shared ring buffer.
const MAX_EVENTS_PER_SECOND: u16 = 100;
/// The per-sandbox limit on new entries in `HANDSHAKES`. At this rate one sandbox needs 16 seconds
/// to evict another's entry, and the engine normally consumes that within a millisecond.
const MAX_SYNS_PER_SECOND: u16 = 4096;

/// The BTF definition of a storage map. aya's definitions key cgroup storage by attach type, and
/// cannot set `BPF_F_CLONE`.
#[repr(C)]
struct Storage<K, V, const TYPE: usize, const FLAGS: usize> {
    r#type: *const [i32; TYPE],
    key: *const K,
    value: *const V,
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the fields only carry types for the loader, and are never read.
unsafe impl<K, V, const TYPE: usize, const FLAGS: usize> Sync for Storage<K, V, TYPE, FLAGS> {}

impl<K, V, const TYPE: usize, const FLAGS: usize> Storage<K, V, TYPE, FLAGS> {
    const fn new() -> Self {
        Self {
            r#type: ptr::null(),
            key: ptr::null(),
            value: ptr::null(),
            map_flags: ptr::null(),
        }
    }

    fn as_ptr(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }
}

impl<V, const FLAGS: usize> Storage<i32, V, SOCKET_STORAGE, FLAGS> {
    #[inline(always)]
    fn get(&self, sk: &bpf_sock, create: bool) -> Option<&'static mut V> {
        let sk = ptr::from_ref(sk).cast_mut().cast();
        let flags = if create {
            BPF_SK_STORAGE_GET_F_CREATE
        } else {
            0
        };
        // SAFETY: the helper returns null or a value that is valid while the program runs.
        unsafe {
            bpf_sk_storage_get(self.as_ptr(), sk, ptr::null_mut(), flags.into())
                .cast::<V>()
                .as_mut()
        }
    }
}

const CGROUP_STORAGE: usize = bpf_map_type::BPF_MAP_TYPE_CGROUP_STORAGE_DEPRECATED as usize;
const SOCKET_STORAGE: usize = bpf_map_type::BPF_MAP_TYPE_SK_STORAGE as usize;
const CLONE_ON_ACCEPT: usize = (BPF_F_NO_PREALLOC | BPF_F_CLONE) as usize;

/// Keyed by the cgroup to which the program is attached, even when it runs for a descendant. The
/// newer map type, `CGRP_STORAGE`, requires Linux 6.2.
#[btf_map]
static SANDBOXES: Storage<u64, CgroupConfig, CGROUP_STORAGE, 0> = Storage::new();

#[btf_map]
static SOCKETS: Storage<i32, SocketState, SOCKET_STORAGE, CLONE_ON_ACCEPT> = Storage::new();

#[btf_map]
static QUERIES: Storage<i32, DnsQueue, SOCKET_STORAGE, { BPF_F_NO_PREALLOC as usize }> =
    Storage::new();

/// The original destination of each connection that the engine has not accepted yet.
#[btf_map]
pub static HANDSHAKES: LruHashMap<SynKey, Address, 65536> = LruHashMap::new();

#[btf_map]
static REPORTS: RingBuf<DenialEvent, { 1 << 18 }> = RingBuf::new();

/// Returns the configuration of the cgroup to which the running program is attached.
#[inline(always)]
pub fn get_config() -> &'static mut CgroupConfig {
    // SAFETY: the helper never fails, and the value is valid while the program runs.
    unsafe { &mut *bpf_get_local_storage(SANDBOXES.as_ptr(), 0).cast() }
}

/// Returns the DNS queue of `sk`. If it has none, allocates one when `create` is true.
#[inline(always)]
pub fn get_dns_queue(sk: &bpf_sock, create: bool) -> Option<&'static mut DnsQueue> {
    QUERIES.get(sk, create)
}

/// Returns the state of `sk` if it has the tag of `config` and that tag is not 0.
#[inline(always)]
pub fn get_socket_state(config: &CgroupConfig, sk: &bpf_sock) -> Option<&'static mut SocketState> {
    SOCKETS
        .get(sk, false)
        .filter(|state| state.tag == config.tag && config.tag != 0)
}

/// Returns the state of `sk`, reinitialized with `scope` if it does not have the tag of `config`.
/// Returns `None` if allocation fails.
#[inline(always)]
pub fn get_or_init_socket_state(
    config: &CgroupConfig,
    sk: &bpf_sock,
    scope: SocketScope,
) -> Option<&'static mut SocketState> {
    let state = SOCKETS.get(sk, true)?;
    if state.tag != config.tag {
        *state = SocketState::new(config.tag, scope);
    }
    Some(state)
}

/// Resets the counts of `config` if its rate-limit window has passed.
#[inline(always)]
fn advance_window(config: &mut CgroupConfig) {
    // SAFETY: the helper takes no arguments.
    let second = unsafe { bpf_ktime_get_ns() } / 1_000_000_000;
    if config.event_window_second != second {
        config.event_window_second = second;
        config.event_count = 0;
        config.syn_count = 0;
    }
}

/// Counts a SYN to the engine. Returns false if it exceeds `MAX_SYNS_PER_SECOND`.
#[inline(always)]
pub fn try_count_syn(config: &mut CgroupConfig) -> bool {
    advance_window(config);
    let is_within_limit = config.syn_count < MAX_SYNS_PER_SECOND;
    if is_within_limit {
        config.syn_count += 1;
    }
    is_within_limit
}

/// Sends a denial event to the engine for its audit log, subject to `MAX_EVENTS_PER_SECOND`.
#[inline(always)]
pub fn emit_denial(config: &mut CgroupConfig, protocol: u32, destination: Address) {
    advance_window(config);
    if config.event_count < MAX_EVENTS_PER_SECOND {
        config.event_count += 1;
        let event = DenialEvent {
            cgroup: config.cgroup,
            destination,
            protocol,
        };
        // If the ring buffer is full the event is lost, but the traffic is still denied.
        let _ = REPORTS.output(event, 0);
    }
}
