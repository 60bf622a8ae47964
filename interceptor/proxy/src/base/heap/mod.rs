//! Measures each sandbox's heap memory, and enforces one limit on their sum.
//!
//! Quotas cover the bodies that the proxy chooses to buffer. TLS, HTTP and the decoders have
//! buffers of their own, which only the allocator can count.

mod account;
mod allocator;

pub use account::{HeapAccount, enforce_limit, get_total_bytes, report_growth};
pub use allocator::{HeapOwner, MeteredAllocator, run_as_owner, set_owner};
