//! The supervisor's side of the tests.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use interceptor::process::{ProxyChild, ProxyLauncher};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::child::CONFINED;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Moves the calling thread into a network namespace that has only loopback, and a mount namespace
/// with an empty `/etc`. Returns a launcher whose children share both.
pub fn create_isolated_launcher() -> ProxyLauncher {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.expect("requires root");
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .unwrap();
    mount("tmpfs", "/etc", "tmpfs", MountFlags::empty(), None).unwrap();
    let status = Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .status();
    assert!(status.unwrap().success());
    std::fs::write("/etc/hosts", "192.0.2.1 first.test\n").unwrap();
    std::fs::write("/etc/secret", "secret").unwrap();
    ProxyLauncher::new().unwrap()
}

pub fn build_command(mode: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(mode);
    command
}

pub struct Child {
    pub process: ProxyChild,
    pub channel: BufReader<UnixStream>,
}

impl Child {
    pub fn spawn(launcher: &ProxyLauncher, mode: &str) -> Self {
        let (process, channel) = launcher.spawn_command(build_command(mode)).unwrap();
        channel.set_nonblocking(false).unwrap();
        channel.set_read_timeout(Some(TIMEOUT)).unwrap();
        let channel = BufReader::new(channel);
        Self { process, channel }
    }

    /// Returns a child that has finished entering the confinement.
    pub fn spawn_confined(launcher: &ProxyLauncher) -> Self {
        let mut child = Self::spawn(launcher, CONFINED);
        child.assert_alive();
        child
    }

    /// Returns the output or the error message of the probe that `request` names.
    pub fn run_probe(&mut self, request: &str) -> Result<String, String> {
        writeln!(self.channel.get_ref(), "{request}").unwrap();
        let mut reply = String::new();
        self.channel.read_line(&mut reply).unwrap();
        match reply.trim_end_matches('\n').split_once(' ') {
            Some(("ok", output)) => Ok(output.into()),
            Some(("error", message)) => Err(message.into()),
            _ => panic!("the child ended during the probe {request:?}"),
        }
    }

    pub fn assert_alive(&mut self) {
        assert_eq!(self.run_probe("echo alive").unwrap(), "alive");
    }

    pub fn read_proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.process.pid())).unwrap()
    }
}
