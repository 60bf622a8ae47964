//! Tracks the connections that peers have opened to guests. A guest can't add one.
//!
//! Established connections have their own map, so that closed and half-open ones, of any guest, can't
//! evict an idle one. A FIN or a reset only moves an entry, because retransmissions may follow.

use aya_ebpf::{btf_maps::LruHashMap, macros::btf_map};

use crate::frame::Tcp;

/// The values of `TRANSIENT_FLOWS`.
const OPENING: u8 = 0;
const CLOSING: u8 = 1;

/// Identifies a TCP connection to a guest. The ports are in network byte order.
#[repr(C)]
pub struct Flow {
    /// The [`GuestConfig::tag`].
    pub tag: u64,
    pub guest_ip: [u8; 4],
    pub peer_ip: [u8; 4],
    pub guest_port: u32,
    pub peer_port: u32,
}

#[btf_map]
static FLOWS: LruHashMap<Flow, u8, 65536> = LruHashMap::new();

#[btf_map]
static TRANSIENT_FLOWS: LruHashMap<Flow, u8, 65536> = LruHashMap::new();

impl Flow {
    /// Updates the connection for the peer's segment `tcp`. Returns `None` if it can't be added.
    #[inline(always)]
    pub fn track_peer_segment(&self, tcp: &Tcp) -> Option<()> {
        // Only a SYN opens a flow, because the guest can make a host send it other segments.
        if tcp.is_connection_request() {
            return TRANSIENT_FLOWS.insert(self, OPENING, 0).ok();
        }
        if tcp.flags & (Tcp::FIN | Tcp::RST) != 0 {
            self.mark_closing();
        } else if let Some(state) = TRANSIENT_FLOWS.get_ptr(self)
            // SAFETY: the value is valid while the program runs.
            && unsafe { *state } == OPENING
            && FLOWS.insert(self, 0, 0).is_ok()
        {
            let _ = TRANSIENT_FLOWS.remove(self);
        }
        Some(())
    }

    /// Updates the connection for the guest's segment `tcp`. Returns false if it is not tracked.
    #[inline(always)]
    pub fn track_guest_segment(&self, tcp: &Tcp) -> bool {
        if tcp.flags & Tcp::RST != 0 {
            self.mark_closing();
        }
        // An entry is inserted before it is removed, so a concurrent move hides it from one lookup.
        FLOWS.get_ptr(self).is_some()
            || TRANSIENT_FLOWS.get_ptr(self).is_some()
            || FLOWS.get_ptr(self).is_some()
    }

    #[inline(always)]
    fn mark_closing(&self) {
        if FLOWS.get_ptr(self).is_some() && TRANSIENT_FLOWS.insert(self, CLOSING, 0).is_ok() {
            let _ = FLOWS.remove(self);
        }
    }
}
