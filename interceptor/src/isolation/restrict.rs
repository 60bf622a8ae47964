//! The restrictions that are applied to the command's process before `exec`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use landlock::{AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr};
use nix::errno::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::user::User;
use crate::privileges;

/// The address families that the eBPF programs filter, or that the namespaces isolate.
const ALLOWED_SOCKET_FAMILIES: [libc::c_int; 4] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
];
/// These ioctls inject input into a terminal, or change its line discipline.
const DENIED_TTY_IOCTLS: [libc::Ioctl; 3] = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD];
const DENIED_SYSCALLS: [libc::c_long; 8] = [
    // io_uring can create sockets without `socket(2)`, which would bypass this filter.
    libc::SYS_io_uring_setup,
    libc::SYS_bpf,
    // The user's keyring is shared across these namespaces, and can hold Kerberos tickets.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // These can create a mount, to which the file guard would not apply.
    libc::SYS_fsopen,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
];
const SYS_OPEN_TREE_ATTR: libc::c_long = 467;
/// x32 system calls report the x86-64 architecture, but have this bit in their numbers.
const X32: libc::c_long = 0x4000_0000;

/// Marks inherited descriptors close-on-exec, switches to `user` with no capabilities, and applies
/// the Landlock rules and the seccomp filter.
pub fn apply_restrictions(user: &User) -> Result<()> {
    set_cloexec_on_inherited_fds().context("cannot close the inherited descriptors")?;
    set_credentials(user).with_context(|| format!("cannot switch to the user {}", user.name))?;
    deny_host_unix_sockets().context("cannot apply the Landlock rules")?;
    for filter in [build_seccomp_filter()?, build_clone3_filter()?] {
        seccompiler::apply_filter(&filter).context("cannot apply the seccomp filter")?;
    }
    Ok(())
}

fn set_cloexec_on_inherited_fds() -> nix::Result<()> {
    let flags = libc::CLOSE_RANGE_CLOEXEC;
    // SAFETY: with this flag no descriptor is closed before `exec`.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, flags) }).map(drop)
}

fn set_credentials(user: &User) -> rustix::io::Result<()> {
    privileges::limit_bounding_set(CapabilitySet::empty())?;
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    thread::set_thread_groups(&Vec::from_iter(
        user.groups.iter().copied().map(Gid::from_raw),
    ))?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let no_capabilities = CapabilitySet::empty();
    let sets = CapabilitySets {
        effective: no_capabilities,
        permitted: no_capabilities,
        inheritable: no_capabilities,
    };
    thread::set_capabilities(None, sets)?;
    thread::set_no_new_privs(true)
}

/// Denies access to every Unix socket that was bound outside the sandbox. On a kernel whose
/// Landlock lacks this feature, only the mount plan's masks apply, and they cover only the sockets
/// that existed at startup.
fn deny_host_unix_sockets() -> Result<()> {
    Ruleset::default()
        // Every Landlock ruleset denies moving files between directories unless it grants `Refer`.
        .handle_access(AccessFs::ResolveUnix | AccessFs::Refer)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .restrict_self()?;
    Ok(())
}

fn build_seccomp_filter() -> Result<BpfProgram> {
    // The kernel reads only the low 32 bits of these arguments, so the filter must do the same.
    let argument_condition = |index, operator, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)
    };
    let conditions = ALLOWED_SOCKET_FAMILIES
        .map(|family| argument_condition(0, SeccompCmpOp::Ne, family as u64));
    let denied_family_rules = vec![SeccompRule::new(
        conditions.into_iter().collect::<Result<_, _>>()?,
    )?];
    let tty_injection_rules = DENIED_TTY_IOCTLS
        .into_iter()
        .map(|request| {
            SeccompRule::new(vec![argument_condition(1, SeccompCmpOp::Eq, request as _)?])
        })
        .collect::<Result<_, _>>()?;

    let mut rules = BTreeMap::from(DENIED_SYSCALLS.map(|syscall| (syscall, Vec::new())));
    rules.insert(libc::SYS_socket, denied_family_rules.clone());
    rules.insert(libc::SYS_socketpair, denied_family_rules);
    rules.insert(libc::SYS_ioctl, tty_injection_rules);
    // A new mount namespace has copies of the mounts, to which the file guard would not apply.
    let flag = libc::CLONE_NEWNS as u64;
    let has_flag = argument_condition(0, SeccompCmpOp::MaskedEq(flag), flag)?;
    let mount_namespace_rules = vec![SeccompRule::new(vec![has_flag])?];
    rules.insert(libc::SYS_clone, mount_namespace_rules.clone());
    rules.insert(libc::SYS_unshare, mount_namespace_rules);
    if cfg!(target_arch = "x86_64") {
        const X32_IOCTL: libc::c_long = 514;
        let syscalls = Vec::from_iter(rules.keys().copied().chain([X32_IOCTL]));
        rules.extend(
            syscalls
                .into_iter()
                .map(|syscall| (X32 | syscall, Vec::new())),
        );
    }
    compile_filter(rules, libc::EPERM)
}

/// seccomp cannot read the flags of `clone3`. On `ENOSYS`, libc uses `clone` instead.
fn build_clone3_filter() -> Result<BpfProgram> {
    let syscalls = [libc::SYS_clone3, X32 | libc::SYS_clone3];
    compile_filter(
        syscalls.map(|syscall| (syscall, Vec::new())).into(),
        libc::ENOSYS,
    )
}

fn compile_filter(
    rules: BTreeMap<i64, Vec<SeccompRule>>,
    errno: libc::c_int,
) -> Result<BpfProgram> {
    let deny_action = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, deny_action, architecture)?.try_into()?)
}
