//! The supervisor's side of starting a proxy process.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt};
use std::process::Command;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tracing::level_filters::LevelFilter;

use super::{ProxyChild, root_directory::RootDirectory};

/// The variables that configure glibc, backtraces and CA roots. Others can hold secrets.
const INHERITED_VARIABLES: [&str; 6] = [
    "GLIBC_TUNABLES",
    "LOCALDOMAIN",
    "RES_OPTIONS",
    "RUST_BACKTRACE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];
const INHERITED_VARIABLE_PREFIX: &str = "MIMALLOC_";
/// A service manager can send these to the whole cgroup. The supervisor decides when the proxy ends.
const IGNORED_SIGNALS: [Signal; 3] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];

/// Starts proxy processes, and owns the root directory that they share.
pub struct ProxyLauncher {
    root_directory: RootDirectory,
}

impl ProxyLauncher {
    /// Creates the proxy's root directory. Requires `CAP_SYS_ADMIN`.
    pub fn new() -> Result<Self> {
        let root_directory =
            RootDirectory::create().context("cannot create the proxy's root directory")?;
        Ok(Self { root_directory })
    }

    /// Executes this program as `interceptor proxy`, and returns the process and its non-blocking
    /// channel. The calling thread needs `CAP_SETUID`, `CAP_SETGID`, `CAP_SETPCAP` and
    /// `CAP_SYS_CHROOT`.
    pub fn spawn(&self) -> Result<(ProxyChild, UnixStream)> {
        let log_level = LevelFilter::current().to_string();
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("interceptor")
            .args(["proxy", "--log-level", &log_level]);
        self.spawn_command(command)
    }

    /// Like [`Self::spawn`], but executes `command`, which must call
    /// [`enter_confinement`](super::enter_confinement). Replaces its environment and its streams.
    pub fn spawn_command(&self, command: Command) -> Result<(ProxyChild, UnixStream)> {
        self.start_process(command)
            .context("cannot start the proxy process")
    }

    /// Copies the host's resolver files into the proxy's root directory again if they changed.
    pub fn refresh_resolver_files(&self) -> io::Result<()> {
        self.root_directory.refresh_resolver_files()
    }

    fn start_process(&self, mut command: Command) -> io::Result<(ProxyChild, UnixStream)> {
        let (channel, child_channel) = UnixStream::pair()?;
        self.root_directory.send_descriptor(&channel)?;
        channel.set_nonblocking(true)?;
        let (lifeline_reader, lifeline_writer) = io::pipe()?;
        let (stderr_reader, stderr_writer) = io::pipe()?;
        command
            .env_clear()
            .envs(select_glibc_tunables().map(|tunables| ("GLIBC_TUNABLES", tunables)))
            .envs(get_inherited_variables())
            .stdin(OwnedFd::from(child_channel))
            .stdout(lifeline_reader)
            .stderr(stderr_writer);
        #[expect(unsafe_code, reason = "`Command` has no safe form of these steps")]
        // SAFETY: `prepare_child` makes only async-signal-safe system calls, and does not allocate.
        let process = unsafe { command.pre_exec(prepare_child) }.spawn()?;
        // The process has not been reaped, so its PID cannot have been reused.
        let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty())?;
        let descriptors = [lifeline_writer.into(), pidfd, stderr_reader.into()];
        Ok((ProxyChild::adopt(process.id(), descriptors)?, channel))
    }
}

/// Makes `memcpy` avoid `rep movsb` on AMD processors, where it is slow for the unaligned buffers
/// of TLS records.
fn select_glibc_tunables() -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
        return Some("glibc.cpu.x86_rep_movsb_threshold=0x10000000");
    }
    None
}

fn get_inherited_variables() -> impl Iterator<Item = (OsString, OsString)> {
    let is_inherited = |name: &OsStr| {
        let prefix = INHERITED_VARIABLE_PREFIX.as_bytes();
        name.as_bytes().starts_with(prefix) || INHERITED_VARIABLES.map(OsStr::new).contains(&name)
    };
    std::env::vars_os().filter(move |(name, _)| is_inherited(name))
}

/// Runs between `fork` and `exec`, so that no signal can end the process during its startup.
#[expect(
    unsafe_code,
    reason = "it makes system calls that no crate wraps safely"
)]
fn prepare_child() -> io::Result<()> {
    rustix::process::setsid()?;
    for ignored_signal in IGNORED_SIGNALS {
        // SAFETY: `SigIgn` installs no handler, and the previous handler is not used.
        unsafe { signal(ignored_signal, SigHandler::SigIgn) }?;
    }
    let flags = libc::CLOSE_RANGE_CLOEXEC;
    // SAFETY: with this flag no descriptor is closed before `exec`.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, flags) })?;
    Ok(())
}
