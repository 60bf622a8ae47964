//! The CPU time of the current thread.

#![expect(unsafe_code, reason = "std has no clock of a thread's CPU time")]

use std::time::Duration;

/// Returns the calling thread's user and system time. Unlike `Instant::now`, it is a system call.
pub(super) fn read_thread_cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writes. On an error it stays zero.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec.unsigned_abs(), time.tv_nsec as u32)
}
