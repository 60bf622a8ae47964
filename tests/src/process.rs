//! Runs commands with a timeout, and captures their output.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, ExitStatus};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::wait::poll;

/// Runs a [`Command`] with its standard output and standard error captured.
pub trait CommandExt {
    /// Spawns the command without waiting for it.
    fn spawn_captured(&mut self) -> Process;

    /// Runs the command until it exits, with any status.
    #[track_caller]
    fn run_to_exit(&mut self) -> Output {
        self.spawn_captured().wait()
    }

    /// Runs the command, and asserts that its exit status is 0.
    #[track_caller]
    fn assert_success(&mut self) -> Output {
        let output = self.run_to_exit();
        assert!(output.status.success(), "{output:?}");
        output
    }

    /// Runs the command, and asserts that its exit status is not 0.
    #[track_caller]
    fn assert_failure(&mut self) -> Output {
        let output = self.run_to_exit();
        assert!(!output.status.success(), "expected a failure: {output:?}");
        output
    }
}

impl CommandExt for Command {
    fn spawn_captured(&mut self) -> Process {
        let (stdout, stderr) = (Capture::new(), Capture::new());
        let arguments: Vec<_> = self.get_args().map(|arg| arg.to_string_lossy()).collect();
        let command = format!(
            "{} {:.600}",
            self.get_program().display(),
            arguments.join(" ")
        );
        let child = self
            .stdout(stdout.0.try_clone().unwrap())
            .stderr(stderr.0.try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("can't start {command}: {error}"));
        Process {
            command,
            child,
            stdout,
            stderr,
        }
    }
}

/// Captures output in a file. A pipe would block the writer unless it were drained.
struct Capture(File);

impl Capture {
    fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        // Lets an unprivileged child open /dev/stdout.
        file.set_permissions(Permissions::from_mode(0o666)).unwrap();
        Self(file)
    }

    fn read_text(&self) -> String {
        // Reopening the file leaves the writer's offset unchanged.
        let bytes = fs::read(format!("/proc/self/fd/{}", self.0.as_raw_fd())).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// A running command. Dropping it kills the process, and prints its output if the test is
/// panicking.
pub struct Process {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the child, for access to a piped standard input.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    pub fn stdout(&self) -> String {
        self.stdout.read_text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.read_text()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            send_signal(self.id(), signal);
        }
    }

    /// Polls until `condition` is true. Panics immediately if the process exits first.
    #[track_caller]
    pub fn wait_until(&mut self, description: &str, mut condition: impl FnMut(&Self) -> bool) {
        let outcome = poll(|| {
            let has_exited = !self.is_running();
            let is_satisfied = condition(self);
            (is_satisfied || has_exited).then_some(is_satisfied)
        });
        assert!(outcome.is_some(), "timed out waiting for {description}");
        assert!(
            outcome == Some(true),
            "the process exited before {description}"
        );
    }

    /// Waits until `text` appears on its standard output or error.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(&format!("the output {text:?}"), |process| {
            process.stdout().contains(text) || process.stderr().contains(text)
        });
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let Some(status) = poll(|| self.child.try_wait().unwrap()) else {
            panic!("timed out waiting for {}", self.command);
        };
        Output {
            command: self.command.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Returns the ids of the engine's proxy processes, which are children of this process.
    pub fn list_proxy_ids(&self) -> Vec<u32> {
        let Ok(threads) = fs::read_dir(format!("/proc/{}/task", self.id())) else {
            return Vec::new();
        };
        let children =
            threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("children")).ok());
        let children = children.collect::<String>();
        let is_proxy = |id: &u32| {
            let arguments = fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default();
            arguments.split(|byte| *byte == 0).nth(1) == Some(b"proxy")
        };
        children
            .split_whitespace()
            .map(|id| id.parse().unwrap())
            .filter(is_proxy)
            .collect()
    }

    /// Returns the id of the engine's one proxy process.
    pub fn get_proxy_id(&self) -> u32 {
        let [id] = self.list_proxy_ids()[..] else {
            panic!("expected one proxy process of {}", self.command)
        };
        id
    }

    /// Returns the ids of this process and its proxy processes.
    pub fn list_engine_ids(&self) -> Vec<u32> {
        [vec![self.id()], self.list_proxy_ids()].concat()
    }

    /// Returns `field` of `/proc/PID/status` in bytes, such as `VmRSS` or its peak, `VmHWM`. It is
    /// the sum over this process and its proxy processes.
    pub fn read_memory_bytes(&self, field: &str) -> u64 {
        let read_field = |id| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap();
            let line = status.lines().find(|line| line.starts_with(field)).unwrap();
            line.split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<u64>()
                .unwrap()
                * 1024
        };
        self.list_engine_ids().into_iter().map(read_field).sum()
    }

    /// Returns how far `VmHWM` has risen above `initial_bytes`. The kernel updates it lazily, so it
    /// can also fall.
    pub fn read_peak_growth(&self, initial_bytes: u64) -> u64 {
        (self.read_memory_bytes("VmHWM")).saturating_sub(initial_bytes)
    }

    /// Resets `VmHWM`, so that an earlier peak can't mask a later one.
    pub fn reset_peak_memory(&self) {
        for id in self.list_engine_ids() {
            fs::write(format!("/proc/{id}/clear_refs"), "5").unwrap();
        }
    }

    /// Returns the sum over this process and its proxy processes.
    pub fn count_open_descriptors(&self) -> usize {
        let count = |id| fs::read_dir(format!("/proc/{id}/fd")).unwrap().count();
        self.list_engine_ids().into_iter().map(count).sum()
    }

    /// Sends SIGKILL, and waits for this process and for its proxy processes, which the kernel then
    /// kills.
    pub fn kill_engine(&mut self) {
        let proxy_ids = self.list_proxy_ids();
        self.signal(Signal::SIGKILL);
        self.wait();
        crate::wait_until("the proxy to exit", || {
            !proxy_ids.iter().copied().any(is_process_running)
        });
    }

    /// Sends `signal` to the proxy process.
    pub fn signal_proxy(&self, signal: Signal) {
        send_signal(self.get_proxy_id(), signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("---- {}\n{}{}", self.command, self.stdout(), self.stderr());
        }
    }
}

/// Sends `signal` to the process `id`. After `SIGSTOP`, waits until every thread has stopped.
fn send_signal(id: u32, signal: Signal) {
    kill(Pid::from_raw(id.cast_signed()), signal).unwrap();
    if signal == Signal::SIGSTOP {
        crate::wait_until("the process to stop", || {
            let threads = fs::read_dir(format!("/proc/{id}/task")).unwrap().flatten();
            let mut statuses = threads.flat_map(|it| fs::read_to_string(it.path().join("status")));
            statuses.all(|status| status.contains("State:\tT"))
        });
    }
}

/// Returns whether any thread of the process `id` has not exited. Until the last one has, the
/// process holds its sockets and file locks.
pub fn is_process_running(id: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status"));
    status.is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

/// The exit status and output of a command.
pub struct Output {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Parses the standard output as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}\n{}\n-- stdout\n{}\n-- stderr\n{}",
            self.command, self.status, self.stdout, self.stderr
        )
    }
}
