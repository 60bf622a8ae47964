//! Tracks the original destination of each pending DNS query of an unconnected UDP socket, so that
//! each response can be given the source address that the client expects.
//!
//! The `recvmsg` hook cannot read a response's transaction id. The engine responds in order, so a
//! FIFO queue is sufficient.

use aya_ebpf::helpers::bpf_ktime_get_ns;

/// musl sends two queries to each of three servers concurrently.
const CAPACITY: usize = 8;

/// Pending queries are discarded after this interval, which is shorter than any resolver's retry
/// interval.
const QUERY_TIMEOUT_NS: u64 = 500_000_000;

/// A ring buffer of the IPv4 server addresses of pending queries.
#[repr(C)]
pub struct DnsQueue {
    servers: [u32; CAPACITY],
    sent_count: u32,
    answered_count: u32,
    last_sent_ns: u64,
}

impl DnsQueue {
    /// Appends `server`, after discarding the pending entries if they have timed out.
    #[inline(always)]
    pub fn push(&mut self, server: u32) {
        // SAFETY: the helper takes no arguments.
        let now_ns = unsafe { bpf_ktime_get_ns() };
        if now_ns.wrapping_sub(self.last_sent_ns) > QUERY_TIMEOUT_NS {
            self.answered_count = self.sent_count;
        }
        self.last_sent_ns = now_ns;
        self.servers[self.sent_count as usize % CAPACITY] = server;
        self.sent_count = self.sent_count.wrapping_add(1);
    }

    /// Removes the oldest pending query and returns its server address.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<u32> {
        if self.answered_count == self.sent_count {
            return None;
        }
        let server = self.servers[self.answered_count as usize % CAPACITY];
        self.answered_count = self.answered_count.wrapping_add(1);
        Some(server)
    }
}
