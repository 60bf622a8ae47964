//! A timer on the wall clock. Tokio's timers pause while the host is suspended.

#![expect(unsafe_code, reason = "the timerfd calls take raw pointers")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::SystemTime;

use interceptor_proxy::base::async_fd::register_readable;
use nix::errno::Errno;
use tokio::io::{Interest, unix::AsyncFd};

/// A `timerfd_create(2)` timer on `CLOCK_REALTIME`, for one waiter at a time.
pub struct WallClockTimer(AsyncFd<OwnedFd>);

impl WallClockTimer {
    /// Creates a timer. Must be called within a Tokio runtime.
    pub fn new() -> io::Result<Self> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the call takes no pointer, and returns a new descriptor.
        let timer = unsafe {
            let fd = Errno::result(libc::timerfd_create(libc::CLOCK_REALTIME, flags))?;
            OwnedFd::from_raw_fd(fd)
        };
        Ok(Self(register_readable(timer)?))
    }

    /// Returns when the wall clock has reached `deadline`, also by a step. It is cancel safe.
    pub async fn sleep_until(&self, deadline: SystemTime) {
        let since_epoch = deadline.duration_since(SystemTime::UNIX_EPOCH);
        let since_epoch = since_epoch.unwrap_or_default();
        let setting = libc::itimerspec {
            it_interval: libc::timespec {
                tv_sec: 0,
                tv_nsec: 0,
            },
            it_value: libc::timespec {
                tv_sec: since_epoch.as_secs().try_into().unwrap_or(i64::MAX),
                // A value of zero would disarm the timer.
                tv_nsec: since_epoch.subsec_nanos().max(1).into(),
            },
        };
        let (fd, flags) = (self.0.as_raw_fd(), libc::TFD_TIMER_ABSTIME);
        // SAFETY: the kernel only reads `setting`, and the old value is optional.
        let result = unsafe { libc::timerfd_settime(fd, flags, &setting, std::ptr::null_mut()) };
        Errno::result(result).expect("the descriptor and the time are valid");
        let read = |timer: &OwnedFd| Ok(rustix::io::read(timer, &mut [0; 8])?);
        // It fails only while the runtime shuts down.
        if self.0.async_io(Interest::READABLE, read).await.is_err() {
            std::future::pending().await
        }
    }
}
