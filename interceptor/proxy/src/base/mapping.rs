//! A file mapped into memory.

#![expect(unsafe_code, reason = "mmap(2) returns a raw pointer")]

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// A shared, writable mapping, accessed as atomic words. A store survives the process's death.
pub struct Mapping {
    start: *mut AtomicU64,
    byte_count: usize,
}

// SAFETY: the memory is owned by this value, and is accessed only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps all of `file`. Access to a part that is later truncated raises SIGBUS.
    pub fn new(file: &File) -> io::Result<Self> {
        let byte_count = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let address = std::ptr::null_mut();
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start = unsafe { mmap(address, byte_count, protection, MapFlags::SHARED, file, 0) }?;
        Ok(Self {
            start: start.cast(),
            byte_count,
        })
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the range is page-aligned and mapped until `drop`, and any bits are a valid word.
        unsafe { std::slice::from_raw_parts(self.start, self.byte_count / size_of::<u64>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no reference to it outlives `self`.
        unsafe { munmap(self.start.cast(), self.byte_count) }.ok();
    }
}
