//! `sandbox-init`, PID 1 of the sandbox: builds the root file system, starts the command, reaps
//! orphans and cleans up.
//!
//! It runs as root and outside the cgroup, so the command cannot signal or trace it, and it can
//! remove the cgroup even if `run` was killed. If it is killed, the kernel kills every process in
//! its PID namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, getpid, setpgid};
use rustix::process::{WaitOptions, wait};
use rustix::thread::CapabilitySet;
use serde::de::DeserializeOwned;

use super::file_guard::FileGuard;
use super::mount_entry::Entry;
use super::mount_plan::KIT_DIRECTORY;
use super::mounts::RootFileSystem;
use super::protocol::{ExecRequest, InitCommand, InitEvent, SetupRequest, write_message};
use super::streams::{self, Terminal};
use super::trust::{RootEditor, TrustAnchor};
use super::user::User;
use super::{network, restrict};
use crate::capture::cgroup::netns;
use crate::privileges;

/// The exit statuses that shells use for a command that could not be executed.
const EXIT_CANNOT_EXECUTE: i32 = 126;
const EXIT_NOT_FOUND: i32 = 127;
/// As the target of `kill`: every process in the PID namespace except the caller.
const ALL_PROCESSES: Pid = Pid::from_raw(-1);

/// Runs `sandbox-init`. `commands` and `events` are inherited sockets that are connected to `run`.
pub fn run_init(commands: RawFd, events: RawFd) -> Result<()> {
    ensure!(
        getpid().as_raw() == 1,
        "sandbox-init must be started by `interceptor run`, as PID 1"
    );
    // SAFETY: `run` passed these descriptors, and nothing else here owns them.
    let [commands, events] = [commands, events].map(|fd| unsafe { UnixStream::from_raw_fd(fd) });
    rustix::thread::set_name(c"sandbox-init")?;
    let final_event = run_sandbox(commands, &events)
        .unwrap_or_else(|error| InitEvent::Failed(format!("{error:#}")));
    // This fails if `run` was killed.
    write_message(&events, &final_event).ok();
    Ok(())
}

/// Sets up the sandbox and runs the command. Returns the event that reports the command's exit.
fn run_sandbox(commands: UnixStream, events: &UnixStream) -> Result<InitEvent> {
    let mut reader = BufReader::new(commands);
    let setup: SetupRequest = read_message(&mut reader)?;
    let cgroup = CgroupGuard::open(&setup.cgroup)?;
    let user = &setup.user;
    netns::set_loopback_up()?;
    network::add_loopback_alias()
        .context("cannot add an address to the sandbox's loopback interface")?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
    let original_umask = umask(Mode::empty());
    let root = RootFileSystem::enter(&setup.entries, user)?;
    umask(original_umask);
    write_message(events, &InitEvent::Ready)?;

    let request: ExecRequest = read_message(&mut reader)?;
    root.make_read_only()?;
    let file_guard = FileGuard::create(&setup.guarded_paths)?;
    install_trust_anchor(&setup)?;
    streams::chown_pipes(user)?;
    let Some(command_pid) = cgroup
        .fork()
        .context("cannot start a process in the cgroup")?
    else {
        exec_command(&request, user)
    };
    // Both parent and child call `setpgid`, so the group exists whichever runs first.
    setpgid(command_pid, command_pid).ok();
    if let Some(file_guard) = &file_guard {
        file_guard.spawn(kill_all_processes)?;
    }
    streams::redirect_to_dev_null()?;
    // Needed to signal the command, and to remove the cgroup from a parent that a user owns.
    privileges::retain_capabilities(CapabilitySet::KILL | CapabilitySet::DAC_OVERRIDE)?;
    std::thread::Builder::new().spawn(move || handle_commands(reader, command_pid))?;
    let exit_event = wait_for_exit(command_pid, events);
    drop(cgroup);
    match file_guard.map(|file_guard| file_guard.finish()) {
        Some(Err(error)) => Ok(InitEvent::FileViolation(format!("{error:#}"))),
        _ => exit_event,
    }
}

fn kill_all_processes() {
    kill(ALL_PROCESSES, Signal::SIGKILL).ok();
}

/// Adds the kit's CA to the sandbox's trust stores.
fn install_trust_anchor(setup: &SetupRequest) -> Result<()> {
    let anchor = TrustAnchor::read(Path::new(KIT_DIRECTORY))?;
    let mut root = RootEditor::open(Path::new("/"), true, Path::new("/proc/self"))?;
    let home = setup.user.home();
    // `--mount` can share the user's real home directory, which must stay unchanged.
    let mut entries = setup.entries.iter();
    if entries.any(|(path, entry)| home == *path && !matches!(entry, Entry::Host { .. })) {
        root.add_private_mount(&home);
    }
    for warning in anchor.install(root, Some(&home)) {
        writeln!(io::stderr(), "interceptor: {warning}").ok();
    }
    Ok(())
}

fn read_message<T: DeserializeOwned>(reader: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Executes each [`InitCommand`]. When `run` closes the socket, kills all other processes.
fn handle_commands(mut reader: impl BufRead, command_pid: Pid) {
    // Sending a signal fails only if the command has exited, which `wait_for_exit` reports.
    while let Ok(init_command) = read_message(&mut reader) {
        match init_command {
            InitCommand::Signal {
                number,
                to_process_group,
            } => {
                let send_signal = if to_process_group { killpg } else { kill };
                send_signal(command_pid, Signal::try_from(number).ok()).ok();
            }
            InitCommand::Resume { take_foreground } => {
                if take_foreground && let Some(terminal) = Terminal::open() {
                    terminal.set_foreground_group(command_pid);
                }
                killpg(command_pid, Signal::SIGCONT).ok();
            }
        }
    }
    kill_all_processes();
}

/// Reaps orphans, sends an event each time the command stops, and returns the event for its exit.
fn wait_for_exit(command_pid: Pid, events: &UnixStream) -> Result<InitEvent> {
    loop {
        let Some((pid, status)) = rustix::io::retry_on_intr(|| wait(WaitOptions::UNTRACED))? else {
            continue;
        };
        if pid.as_raw_pid() != command_pid.as_raw() {
            continue;
        }
        let event = InitEvent::Changed {
            wait_status: status.as_raw(),
            was_foreground: Terminal::open()
                .is_some_and(|terminal| terminal.is_foreground_in_pid_namespace()),
        };
        if !status.stopped() {
            return Ok(event);
        }
        write_message(events, &event)?;
    }
}

/// Applies the restrictions and executes the command. Exits with status 126 or 127 on failure.
fn exec_command(request: &ExecRequest, user: &User) -> ! {
    let program = request.program.display();
    let (status, message) = match prepare_command(request, user) {
        Err(error) => (EXIT_CANNOT_EXECUTE, format!("{error:#}")),
        Ok(mut command) => match command.exec() {
            error if error.kind() == io::ErrorKind::NotFound => (
                EXIT_NOT_FOUND,
                format!(
                    "{program}: not found in the sandbox; if it or its interpreter is outside \
                     the system directories and the working directory, \
                     pass its directory with --mount"
                ),
            ),
            error => (
                EXIT_CANNOT_EXECUTE,
                format!("cannot run {program} as {}: {error}", user.name),
            ),
        },
    };
    eprintln!("interceptor: {message}");
    std::process::exit(status)
}

fn prepare_command(request: &ExecRequest, user: &User) -> Result<Command> {
    setpgid(getpid(), getpid())?;
    if request.take_foreground
        && let Some(terminal) = Terminal::open()
    {
        terminal.set_foreground_group(getpid());
    }
    unshare(CloneFlags::CLONE_NEWCGROUP)?;
    std::env::set_current_dir(&request.working_directory)
        .context("cannot enter the working directory")?;
    // `main` has disabled them, and the command would inherit that.
    rustix::thread::disable_transparent_huge_pages(false)?;
    restrict::apply_restrictions(user)?;
    let mut command = Command::new(&request.program);
    command
        .args(&request.arguments)
        .env_clear()
        .envs(request.environment.iter().cloned());
    Ok(command)
}

/// The command's cgroup, held by descriptors because it is not mounted in the new root. Dropping
/// the guard kills all other processes in the sandbox, and removes the cgroup.
struct CgroupGuard<'a> {
    path: &'a Path,
    cgroup: File,
    parent: File,
}

impl<'a> CgroupGuard<'a> {
    fn open(path: &'a Path) -> io::Result<Self> {
        Ok(Self {
            path,
            cgroup: File::open(path)?,
            parent: File::open(path.join(".."))?,
        })
    }

    /// Forks directly into the cgroup, because migrating a process takes tens of milliseconds.
    /// Returns the child's PID in the parent, and `None` in the child.
    fn fork(&self) -> nix::Result<Option<Pid>> {
        // libc declares this constant as an `int`, which truncates it.
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        // SAFETY: the struct contains only integers, and zero is the default of each field.
        let mut clone_args: libc::clone_args = unsafe { std::mem::zeroed() };
        clone_args.flags = CLONE_INTO_CGROUP;
        clone_args.exit_signal = libc::SIGCHLD as u64;
        clone_args.cgroup = self.cgroup.as_raw_fd() as u64;
        // SAFETY: the process is single-threaded, so the child inherits no locked mutex.
        let pid = unsafe {
            libc::syscall(
                libc::SYS_clone3,
                &raw const clone_args,
                size_of_val(&clone_args),
            )
        };
        Ok((Errno::result(pid)? != 0).then(|| Pid::from_raw(pid as libc::pid_t)))
    }
}

impl Drop for CgroupGuard<'_> {
    fn drop(&mut self) {
        kill_all_processes();
        while rustix::io::retry_on_intr(|| wait(WaitOptions::empty())).is_ok() {}
        if let Some(name) = self.path.file_name() {
            rustix::fs::unlinkat(&self.parent, name, rustix::fs::AtFlags::REMOVEDIR).ok();
        }
    }
}
