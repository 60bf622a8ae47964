//! Job control: makes `run` and its command behave as one job in the invoking shell.
//!
//! The command has its own process group, because a shell in another PID namespace cannot refer to
//! `run`'s group. `run` therefore acts as a shell does: it makes the command the terminal's
//! foreground group, forwards signals, stops when the command stops, and exits with its status.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::{self, Stream};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, killpg, raise, sigaction};
use nix::unistd::getpgrp;
use tokio::signal::unix::{SignalKind, signal};

use super::protocol::{ExecRequest, InitCommand, InitEvent};
use super::sandbox::NamespaceSandbox;
use super::streams::{self, Terminal};

/// Forwarded to the command's process group, as a terminal would deliver them.
const GROUP_SIGNALS: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH];
/// Forwarded to the command's process only.
const PROCESS_SIGNALS: [Signal; 4] = [SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// The command to run in a sandbox.
pub struct Job {
    /// The executable's path, or its name in the sandbox's `PATH`.
    pub program: OsString,
    /// The arguments that follow `program`.
    pub arguments: Vec<OsString>,
    /// The complete environment.
    pub environment: Vec<(OsString, OsString)>,
    /// The working directory.
    pub working_directory: PathBuf,
}

impl Job {
    /// Runs the command in `sandbox`. Returns after it and all other processes there have exited.
    pub async fn run_in_sandbox(self, sandbox: &mut NamespaceSandbox) -> Result<CommandExit> {
        let mut signals = catch_signals()?;
        let mut control = JobControl {
            terminal: Terminal::open(),
            needs_terminal: streams::is_interactive(),
            is_command_foreground: false,
            is_stop_requested: false,
        };
        sandbox.send(&ExecRequest {
            program: self.program,
            arguments: self.arguments,
            environment: self.environment,
            working_directory: self.working_directory.into(),
            take_foreground: control.transfer_foreground(),
        })?;
        streams::redirect_to_dev_null()?;
        loop {
            let init_command = tokio::select! {
                Some(signal) = signals.next() => Some(control.forward_signal(signal)),
                event = sandbox.receive_event() => {
                    let event = event?;
                    let InitEvent::Changed { wait_status, was_foreground } = event else {
                        bail!("expected Changed from sandbox-init, got {event:?}");
                    };
                    control.is_command_foreground = was_foreground;
                    control.restore_foreground();
                    let status = ExitStatus::from_raw(wait_status);
                    match status.stopped_signal() {
                        Some(signal) => {
                            let signal = signal.try_into()?;
                            control.handle_command_stop(signal, was_foreground, sandbox)?
                        }
                        None => return Ok(CommandExit { status, was_foreground }),
                    }
                }
            };
            if let Some(init_command) = init_command {
                // This fails if the sandbox has just exited. The next event reports that.
                sandbox.send(&init_command).ok();
            }
        }
    }
}

struct JobControl {
    terminal: Option<Terminal>,
    /// False for a pipeline stage until it first tries to use the terminal.
    needs_terminal: bool,
    is_command_foreground: bool,
    is_stop_requested: bool,
}

impl JobControl {
    fn is_in_foreground(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::is_foreground)
    }

    /// Returns true if the command should become the foreground group now, and records that.
    /// `sandbox-init` performs the change.
    fn transfer_foreground(&mut self) -> bool {
        let should_transfer = self.needs_terminal && self.is_in_foreground();
        self.is_command_foreground |= should_transfer;
        should_transfer
    }

    /// Makes `run`'s process group the foreground group again, if the command had the terminal.
    fn restore_foreground(&mut self) {
        if std::mem::take(&mut self.is_command_foreground)
            && let Some(terminal) = &self.terminal
        {
            terminal.set_foreground_group(getpgrp());
        }
    }

    fn resume(&mut self) -> InitCommand {
        self.is_stop_requested = false;
        InitCommand::Resume {
            take_foreground: self.transfer_foreground(),
        }
    }

    fn forward_signal(&mut self, signal: Signal) -> InitCommand {
        if signal == SIGCONT {
            return self.resume();
        }
        self.is_stop_requested |= signal == SIGTSTP;
        InitCommand::Signal {
            number: signal as i32,
            to_process_group: GROUP_SIGNALS.contains(&signal),
        }
    }

    /// Stops `run` too if job control stopped the command with `signal`. Returns the message that
    /// resumes the command, if one must be sent.
    fn handle_command_stop(
        &mut self,
        signal: Signal,
        was_foreground: bool,
        sandbox: &NamespaceSandbox,
    ) -> Result<Option<InitCommand>> {
        if [SIGTTIN, SIGTTOU].contains(&signal) && self.terminal.is_some() {
            self.needs_terminal = true;
            if !self.is_in_foreground() {
                // `fg` sends the signal that resumes the command.
                sandbox.run_while_frozen(|| raise_with_default_action(signal, false))?;
                return Ok(None);
            }
        } else if was_foreground || self.is_stop_requested {
            sandbox.run_while_frozen(|| raise_with_default_action(SIGTSTP, was_foreground))?;
        } else {
            // Another process stopped the command and will continue it, so the engine must keep
            // running.
            return Ok(None);
        }
        Ok(Some(self.resume()))
    }
}

impl Drop for JobControl {
    fn drop(&mut self) {
        self.restore_foreground();
    }
}

/// The command's exit status.
pub struct CommandExit {
    status: ExitStatus,
    was_foreground: bool,
}

impl CommandExit {
    /// Terminates this process with the signal that killed the command. If the command exited
    /// normally, returns its exit code.
    pub fn propagate(self) -> ExitCode {
        let Some(number) = self.status.signal() else {
            return ExitCode::from(self.status.code().unwrap_or(1) as u8);
        };
        if let Ok(signal) = Signal::try_from(number) {
            // A script that invoked `run` would also have received the terminal's SIGINT.
            raise_with_default_action(signal, self.was_foreground && signal == SIGINT);
        }
        ExitCode::from(128 + number as u8)
    }
}

fn catch_signals() -> Result<impl Stream<Item = Signal> + Unpin> {
    let mut signal_streams = Vec::new();
    for signal_name in GROUP_SIGNALS.into_iter().chain(PROCESS_SIGNALS) {
        let mut receiver = signal(SignalKind::from_raw(signal_name as i32))?;
        signal_streams.push(stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|_| Some(signal_name))
        }));
    }
    Ok(stream::select_all(signal_streams))
}

/// Sends `signal` to this process, or to its whole process group if `to_process_group` is true,
/// with the default disposition in effect. That stops or terminates this process.
fn raise_with_default_action(signal: Signal, to_process_group: bool) {
    let default_action = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action runs no code. The call fails for SIGKILL, which has no handler.
    let previous_action = unsafe { sigaction(signal, &default_action) };
    if to_process_group {
        killpg(getpgrp(), signal).ok();
    } else {
        raise(signal).ok();
    }
    if let Ok(previous_action) = previous_action {
        // SAFETY: this restores the previous handler.
        unsafe { sigaction(signal, &previous_action) }.ok();
    }
}
