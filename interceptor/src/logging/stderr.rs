//! Writes to stderr, directly or through the writer thread.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::panic::PanicHookInfo;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread;

use anyhow::{Context, Result};
use rustix::termios::{LocalModes, tcgetattr};
use rustix::thread::CapabilitySet;

use super::queue::Queue;
use crate::privileges;

/// Set once the writer thread runs. Until then, callers write to stderr themselves.
static QUEUE: OnceLock<Queue> = OnceLock::new();
static IS_TERMINAL_SHARED: AtomicBool = AtomicBool::new(false);

/// Starts the thread that writes all later messages, those of panics included. The process must
/// call [`flush`](super::flush) before it ends.
pub fn start_writer() -> Result<()> {
    let (result_sender, result_receiver) = mpsc::channel();
    let run_writer = move || {
        // Capabilities are per thread, and the process drops its own only later.
        let drop_result = privileges::retain_capabilities(CapabilitySet::empty());
        let queue = QUEUE.get_or_init(Queue::default);
        result_sender.send(drop_result).ok();
        loop {
            queue.write_batch(&mut io::stderr(), is_output_deferred);
        }
    };
    let builder = thread::Builder::new().name("stderr".into());
    builder
        .spawn(run_writer)
        .context("cannot start the stderr thread")?;
    result_receiver.recv()??;
    std::panic::set_hook(Box::new(report_panic));
    Ok(())
}

/// Writes `text`, which must consist of complete lines, to stderr.
pub fn write(text: &[u8]) {
    match QUEUE.get() {
        Some(queue) => queue.push(text),
        // With stderr closed there is nowhere to report the error.
        None => _ = io::stderr().write_all(text),
    }
}

/// Until the next [`flush`](super::flush), holds messages back while another program has the terminal
/// in non-canonical mode, as every full-screen program does.
pub fn share_terminal() {
    IS_TERMINAL_SHARED.store(true, Ordering::Relaxed);
}

fn is_output_deferred() -> bool {
    IS_TERMINAL_SHARED.load(Ordering::Relaxed)
        && tcgetattr(io::stderr()).is_ok_and(|it| !it.local_modes.contains(LocalModes::ICANON))
}

/// Blocks until every queued message is written.
pub(super) fn wait_until_written() {
    IS_TERMINAL_SHARED.store(false, Ordering::Relaxed);
    if let Some(queue) = QUEUE.get() {
        queue.wait_until_written();
    }
}

fn report_panic(panic: &PanicHookInfo<'_>) {
    let thread = thread::current();
    let name = thread.name().unwrap_or("<unnamed>");
    let mut text = format!("thread '{name}' {panic}\n");
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        text += &backtrace.to_string();
    }
    write(text.as_bytes());
}
