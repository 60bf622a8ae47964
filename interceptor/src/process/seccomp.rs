//! The system calls that the proxy process may make. Every other call fails with `ENOSYS`, which
//! makes libraries fall back, as glibc does from `clone3` to `clone`.
//!
//! The kernel skips the filter for a call that is allowed whatever its arguments, so the calls on a
//! request's path have no conditions. A condition on a descriptor's number protects only that number
//! and not the open file, because the process can duplicate descriptors.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::lifeline::LIFELINE_FD;

const UNCONDITIONAL_SYSCALLS: &[c_long] = &[
    // Streams and sockets.
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_pipe2,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmmsg,
    libc::SYS_recvmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_splice,
    libc::SYS_write,
    libc::SYS_writev,
    // Readiness.
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    // The resolver files, and the audit files that the supervisor opens.
    libc::SYS_fallocate,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_statx,
    // Memory.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_msync,
    libc::SYS_munmap,
    // Threads and signal handlers.
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    // The log's writer thread drops its capabilities. With an empty permitted set it can gain none.
    libc::SYS_capget,
    libc::SYS_capset,
    // Time, randomness and identity.
    libc::SYS_clock_getres,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_getcpu,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getgid,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_getrusage,
    libc::SYS_gettid,
    libc::SYS_gettimeofday,
    libc::SYS_getuid,
    libc::SYS_nanosleep,
    libc::SYS_sysinfo,
    libc::SYS_uname,
];

/// `F_SETFL`, `F_SETOWN` and `F_SETSIG` would disarm the lifeline, or signal other processes.
const FCNTL_COMMANDS: [c_int; 4] = [
    libc::F_DUPFD_CLOEXEC,
    libc::F_GETFD,
    libc::F_GETFL,
    libc::F_SETFD,
];
const IOCTL_REQUESTS: [c_int; 4] = [
    libc::FIONBIO as c_int,
    libc::FIONREAD as c_int,
    // On a socket, the number of unsent bytes.
    libc::TIOCOUTQ as c_int,
    // For a link-local name server, such as `fe80::1%eth0`.
    libc::SIOCGIFINDEX as c_int,
];
const PRCTL_OPTIONS: [c_int; 3] = [libc::PR_GET_NAME, libc::PR_SET_NAME, libc::PR_SET_VMA];
const BPF_MAP_LOOKUP_AND_DELETE_ELEM: c_int = 21;
/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: c_int = 0xf;

/// The conditions that must all hold for a call to be allowed.
type Rule = Vec<SeccompCondition>;

/// Applies the filter to the calling thread, and to the threads that it spawns later.
pub(super) fn apply_filter() -> Result<()> {
    let mut rules = BTreeMap::new();
    for &syscall in UNCONDITIONAL_SYSCALLS {
        rules.insert(syscall, Vec::new());
    }
    for (syscall, alternatives) in build_conditional_rules()? {
        let alternatives = alternatives.into_iter().map(SeccompRule::new);
        rules.insert(syscall, alternatives.collect::<Result<_, _>>()?);
    }
    let default_action = SeccompAction::Errno(libc::ENOSYS as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, default_action, SeccompAction::Allow, architecture)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// Returns the calls that are allowed only if their arguments match one of their rules.
fn build_conditional_rules() -> Result<Vec<(c_long, Vec<Rule>)>> {
    let not_executable = vec![match_masked(2, libc::PROT_EXEC, 0)?];
    let not_lifeline = vec![compare_argument(0, SeccompCmpOp::Ne, LIFELINE_FD)?];
    let thread_flags = libc::CLONE_THREAD | libc::CLONE_FILES | libc::CLONE_FS;
    let new_thread = vec![match_masked(0, thread_flags, thread_flags)?];
    // A path relative to a directory descriptor could lead out of the root directory.
    let read_only_in_root = vec![
        match_value(0, libc::AT_FDCWD)?,
        match_masked(2, libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC, 0)?,
    ];
    // Tokio's signal driver needs a pair. A datagram pair could send to the host's abstract sockets.
    let stream_pair = vec![
        match_value(0, libc::AF_UNIX)?,
        match_masked(1, SOCKET_TYPE_MASK, libc::SOCK_STREAM)?,
    ];
    let null_new_limit = SeccompCondition::new(2, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, 0)?;
    let read_own_limit = vec![match_value(0, 0)?, null_new_limit];
    let own_pid = rustix::process::getpid().as_raw_pid();
    Ok(vec![
        (
            libc::SYS_bpf,
            match_any(0, &[BPF_MAP_LOOKUP_AND_DELETE_ELEM])?,
        ),
        (libc::SYS_clone, vec![new_thread]),
        (libc::SYS_close, vec![not_lifeline]),
        (libc::SYS_fcntl, match_any(1, &FCNTL_COMMANDS)?),
        (libc::SYS_ioctl, match_any(1, &IOCTL_REQUESTS)?),
        (libc::SYS_mmap, vec![not_executable.clone()]),
        (libc::SYS_mprotect, vec![not_executable]),
        (libc::SYS_openat, vec![read_only_in_root]),
        (libc::SYS_prctl, match_any(0, &PRCTL_OPTIONS)?),
        (libc::SYS_prlimit64, vec![read_own_limit]),
        (libc::SYS_socket, build_socket_rules()?),
        (libc::SYS_socketpair, vec![stream_pair]),
        // For `abort`.
        (libc::SYS_tgkill, match_any(0, &[own_pid])?),
    ])
}

/// Allows TCP and UDP. `getaddrinfo` also tries netlink and nscd's socket, but needs neither.
fn build_socket_rules() -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        for (socket_type, protocol) in [
            (libc::SOCK_STREAM, 0),
            (libc::SOCK_STREAM, libc::IPPROTO_TCP),
            (libc::SOCK_DGRAM, 0),
            (libc::SOCK_DGRAM, libc::IPPROTO_UDP),
        ] {
            rules.push(vec![
                match_value(0, family)?,
                match_masked(1, SOCKET_TYPE_MASK, socket_type)?,
                match_value(2, protocol)?,
            ]);
        }
    }
    Ok(rules)
}

fn match_any(index: u8, values: &[c_int]) -> Result<Vec<Rule>> {
    let build_rule = |&value| Ok(vec![match_value(index, value)?]);
    values.iter().map(build_rule).collect()
}

fn match_value(index: u8, value: c_int) -> Result<SeccompCondition> {
    compare_argument(index, SeccompCmpOp::Eq, value)
}

fn match_masked(index: u8, mask: c_int, value: c_int) -> Result<SeccompCondition> {
    let operator = SeccompCmpOp::MaskedEq(mask.cast_unsigned().into());
    compare_argument(index, operator, value)
}

/// Compares the low 32 bits of the argument `index`: the kernel ignores the rest of an `int`.
fn compare_argument(index: u8, operator: SeccompCmpOp, value: c_int) -> Result<SeccompCondition> {
    let (length, value) = (SeccompCmpArgLen::Dword, value.cast_unsigned().into());
    Ok(SeccompCondition::new(index, length, operator, value)?)
}
