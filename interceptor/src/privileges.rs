//! Checks and restricts the capabilities and resource limits of the engine's process.

use std::{panic::resume_unwind, thread};

use anyhow::{Context, Result, ensure};
use rustix::{
    io::{Errno, fcntl_dupfd_cloexec},
    process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
        set_capabilities,
    },
};

/// Needed to load and attach programs, and to bind sockets in other network namespaces.
const REQUIRED_CAPABILITIES: CapabilitySet =
    CapabilitySet::SYS_ADMIN.union(CapabilitySet::NET_ADMIN);

/// Needed to read token files, and to write files that other users own.
const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::FOWNER);

/// Needed to start the proxy process, which uses them to confine itself.
const PROXY_LAUNCH_CAPABILITIES: CapabilitySet = CapabilitySet::SETUID
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SYS_CHROOT);

const SERVE_CAPABILITIES: CapabilitySet = REQUIRED_CAPABILITIES
    .union(CapabilitySet::BPF)
    // To receive the netlink notifications of sandboxes' namespaces.
    .union(CapabilitySet::NET_BROADCAST)
    // To open the namespaces and inspect the descriptors of other users' processes.
    .union(CapabilitySet::SYS_PTRACE)
    .union(PROXY_LAUNCH_CAPABILITIES)
    .union(FILE_CAPABILITIES);

/// The capabilities that `run` retains after its sandbox is set up.
pub const RUN_CAPABILITIES: CapabilitySet = FILE_CAPABILITIES
    .union(PROXY_LAUNCH_CAPABILITIES)
    // To run a token command as the invoking user.
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    // To kill that command, and to stop the invoking user's process group.
    .union(CapabilitySet::KILL);

/// Enough file descriptors for 5,000 sandboxes. The table uses 128 KiB of kernel memory.
const PREALLOCATED_FD_COUNT: u64 = 16_000;

/// Fails unless the calling thread has `CAP_SYS_ADMIN` and `CAP_NET_ADMIN`.
pub fn require_capabilities() -> Result<()> {
    ensure!(
        capabilities(None)?
            .effective
            .contains(REQUIRED_CAPABILITIES),
        "this needs root (CAP_SYS_ADMIN and CAP_NET_ADMIN), to attach eBPF programs: run it \
         with sudo"
    );
    Ok(())
}

/// Marks the process non-dumpable, which keeps secrets out of core files and denies `ptrace` to
/// processes without `CAP_SYS_PTRACE`.
pub fn disable_core_dumps() -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("can't turn core dumps off")
}

/// Sets the resource limits and capabilities of `serve`. Call it before any thread is spawned,
/// because capabilities are per thread.
pub fn restrict_engine_process() -> Result<()> {
    require_capabilities()?;
    preallocate_fd_table()?;
    let zero_limit = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    setrlimit(Resource::Core, zero_limit)?;
    retain_capabilities(SERVE_CAPABILITIES)?;
    disable_core_dumps()
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit.
pub fn raise_open_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// Raises the soft `RLIMIT_NOFILE`, and expands the fd table while the process has one thread.
pub(crate) fn preallocate_fd_table() -> Result<()> {
    raise_open_file_limit()?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    // In a multithreaded process, each expansion of the fd table waits for an RCU grace period.
    let highest_fd = maximum.unwrap_or(u64::MAX).min(PREALLOCATED_FD_COUNT) - 1;
    fcntl_dupfd_cloexec(std::fs::File::open("/")?, highest_fd as i32)?;
    Ok(())
}

/// Removes all capabilities except `retained` from the calling thread's bounding set, so that no
/// program that it executes can gain them.
pub(crate) fn limit_bounding_set(retained: CapabilitySet) -> rustix::io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !retained.contains(*capability)) {
        match remove_capability_from_bounding_set(capability) {
            // The number is above the highest capability that this kernel supports.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}

/// Drops all capabilities except `retained` from the calling thread. Threads that it spawns later
/// inherit the reduced set.
pub fn retain_capabilities(retained: CapabilitySet) -> Result<()> {
    drop_other_capabilities(retained).context("can't drop capabilities")
}

fn drop_other_capabilities(retained: CapabilitySet) -> rustix::io::Result<()> {
    let current = capabilities(None)?;
    if current.effective.contains(CapabilitySet::SETPCAP) {
        limit_bounding_set(retained)?;
    }
    let retained = current.permitted & retained;
    let sets = CapabilitySets {
        effective: retained,
        permitted: retained,
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, sets)
}

/// Runs `operation` on a new thread that has only the `retained` capabilities, and returns its
/// result. The calling thread's capabilities do not change.
pub fn run_with_capabilities<T: Send>(
    retained: CapabilitySet,
    operation: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let handle = thread::Builder::new().spawn_scoped(scope, || {
            retain_capabilities(retained)?;
            operation()
        })?;
        handle.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
