//! The entry point of the processes that the tests start.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use interceptor::process::{ProxyLauncher, enter_confinement};

use crate::harness::Child;
use crate::probes::{Inherited, run_probe};

pub const CONFINED: &str = "--child=confined";
pub const UNCONFINED: &str = "--child=unconfined";
/// Confined, but only after the lifeline has been closed.
pub const CONFINED_LATE: &str = "--child=confined-late";
pub const SUPERVISOR: &str = "--child=supervisor";

/// Runs before `main`, because the test harness starts threads and confinement requires one.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY_POINT: extern "C" fn() = run_if_child;

extern "C" fn run_if_child() {
    let result = match std::env::args().nth(1).as_deref() {
        Some(CONFINED) => serve_probes(enter_confinement),
        Some(UNCONFINED) => serve_probes(open_channel_unconfined),
        Some(CONFINED_LATE) => confine_after_lifeline_closes(),
        Some(SUPERVISOR) => supervise_child(),
        _ => return,
    };
    if let Err(error) = &result {
        eprintln!("{error:#}");
    }
    std::process::exit(result.is_err().into());
}

/// Answers each line, which names a probe, with a line that holds its result.
fn serve_probes(open_channel: fn() -> anyhow::Result<UnixStream>) -> anyhow::Result<()> {
    let inherited = Inherited::open()?;
    let channel = open_channel()?;
    // The filter allows `FIONBIO`.
    channel.set_nonblocking(false)?;
    for request in BufReader::new(&channel).lines() {
        let request = request?;
        let (name, argument) = request.split_once(' ').unwrap_or((&request, ""));
        match run_probe(name, argument, &inherited) {
            Ok(output) => writeln!(&channel, "ok {output}")?,
            Err(error) => writeln!(&channel, "error {error}")?,
        }
    }
    // Like a compromised proxy, it does not exit when the channel closes. The timeout only limits
    // how long a failed test leaves it behind.
    if std::env::args().any(|argument| argument == CONFINED) {
        std::thread::sleep(std::time::Duration::from_secs(300));
    }
    Ok(())
}

fn open_channel_unconfined() -> anyhow::Result<UnixStream> {
    let mut channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Discards the root directory.
    channel.read_exact(&mut [0])?;
    Ok(channel)
}

fn confine_after_lifeline_closes() -> anyhow::Result<()> {
    rustix::io::read(io::stdout(), &mut [0])?;
    let mut channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    match enter_confinement() {
        Ok(_) => write!(channel, "started")?,
        Err(error) => write!(channel, "{error}")?,
    }
    Ok(())
}

/// Starts a confined child that tries to disarm its lifeline, prints its PID, and waits for stdin.
fn supervise_child() -> anyhow::Result<()> {
    let mut child = Child::spawn(&ProxyLauncher::new()?, CONFINED);
    for probe in crate::restrictions::LIFELINE_PROBES {
        child.run_probe(probe).ok();
    }
    child.run_probe("print \x1b[2Jmessage").unwrap();
    println!("{}", child.process.pid());
    io::stdin().read_line(&mut String::new())?;
    Ok(())
}
