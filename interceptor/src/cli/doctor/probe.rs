//! The probe process, which runs in `doctor`'s temporary sandbox. Its network namespace has no
//! external route.
//!
//! It reads one [`ProbeAction`] per line, and responds to each with an errno value, or 0 on
//! success.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::AsFd,
    path::PathBuf,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketType, ipproto};
use serde::{Deserialize, Serialize};

use crate::capture::cgroup;
use crate::capture::cgroup::Cgroup;

/// An address in TEST-NET-1, which RFC 5737 reserves for documentation.
const TEST_NET_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// The destination of the probe's TCP connections and non-DNS datagrams.
pub const DESTINATION: SocketAddr = SocketAddr::new(TEST_NET_ADDRESS, 443);
/// The destination of the probe's DNS queries.
pub const DNS_SERVER: SocketAddr = SocketAddr::new(TEST_NET_ADDRESS, 53);
/// The timeout of each network operation.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// An operation that the probe performs on request.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ProbeAction {
    /// Does nothing. The response confirms that the network namespace was created.
    Ping,
    /// Sends a datagram on a socket that was created before the attachment.
    SendOnExistingSocket,
    ConnectTcp,
    SendDnsQuery,
    ReceiveDnsResponse,
    SendUdp,
    CreateRawSocket,
}

/// A handle to the probe process. Dropping it kills the process.
pub struct Probe {
    child: Child,
    requests: ChildStdin,
    responses: BufReader<ChildStdout>,
}

impl Probe {
    /// Spawns the probe in a new network namespace, and moves it into `cgroup`.
    pub fn start(cgroup: &Cgroup) -> Result<Self> {
        let mut child = Command::new("/proc/self/exe")
            .args(["doctor", "--probe"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut probe = Self {
            requests: child.stdin.take().context("the probe has no stdin pipe")?,
            responses: BufReader::new(
                child
                    .stdout
                    .take()
                    .context("the probe has no stdout pipe")?,
            ),
            child,
        };
        (probe.expect_result(ProbeAction::Ping, Ok(()))).context(
            "allow network namespaces: check user.max_net_namespaces and any seccomp filter",
        )?;
        fs::write(
            cgroup.path().join("cgroup.procs"),
            probe.child.id().to_string(),
        )?;
        Ok(probe)
    }

    /// Returns the path of the probe's network namespace.
    pub fn netns_path(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.child.id()).into()
    }

    /// Makes the probe perform `action`. Fails unless the result is `expected`, whose error is an
    /// errno value.
    pub fn expect_result(&mut self, action: ProbeAction, expected: Result<(), i32>) -> Result<()> {
        writeln!(self.requests, "{}", serde_json::to_string(&action)?)?;
        let mut response = String::new();
        self.responses.read_line(&mut response)?;
        let errno: i32 = response
            .trim()
            .parse()
            .context("the probe exited without a response")?;
        let expected_errno = expected.err().unwrap_or(0);
        ensure!(
            errno == expected_errno,
            "expected {}, but the probe got {}",
            io::Error::from_raw_os_error(expected_errno),
            io::Error::from_raw_os_error(errno)
        );
        Ok(())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs the probe process: performs each action that it reads from stdin.
pub fn serve_requests() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    cgroup::set_loopback_up()?;
    let mut sockets = Sockets::default();
    for line in io::stdin().lines() {
        let result = sockets.perform_action(serde_json::from_str(&line?)?);
        let errno = match result {
            Ok(()) => 0,
            Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
        };
        println!("{errno}");
    }
    Ok(())
}

/// The probe's sockets. Each is created on first use, because a socket belongs to the cgroup in
/// which it was created.
#[derive(Default)]
struct Sockets {
    existing: Option<UdpSocket>,
    dns: Option<UdpSocket>,
}

impl Sockets {
    fn perform_action(&mut self, action: ProbeAction) -> io::Result<()> {
        let ensure_same_address = |actual, expected| match actual == expected {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL)),
        };
        match action {
            ProbeAction::Ping => Ok(()),
            ProbeAction::SendOnExistingSocket => get_or_bind_udp(&mut self.existing, true)?
                .send(b"data")
                .map(drop),
            ProbeAction::ConnectTcp => ensure_same_address(
                TcpStream::connect_timeout(&DESTINATION, PROBE_TIMEOUT)?.peer_addr()?,
                DESTINATION,
            ),
            ProbeAction::SendDnsQuery => get_or_bind_udp(&mut self.dns, false)?
                .send_to(b"query", DNS_SERVER)
                .map(drop),
            ProbeAction::ReceiveDnsResponse => ensure_same_address(
                get_or_bind_udp(&mut self.dns, false)?
                    .recv_from(&mut [0; 16])?
                    .1,
                DNS_SERVER,
            ),
            ProbeAction::SendUdp => get_or_bind_udp(&mut None, false)?
                .send_to(b"data", DESTINATION)
                .map(drop),
            ProbeAction::CreateRawSocket => {
                rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?;
                Ok(())
            }
        }
    }
}

fn get_or_bind_udp(slot: &mut Option<UdpSocket>, connect_to_self: bool) -> io::Result<&UdpSocket> {
    if let Some(socket) = slot {
        return Ok(socket);
    }
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
    if connect_to_self {
        socket.connect(socket.local_addr()?)?;
    }
    Ok(slot.insert(socket))
}

/// Fails unless `socket` becomes readable within [`PROBE_TIMEOUT`].
pub fn wait_readable(socket: &impl AsFd) -> Result<()> {
    let timeout = Timespec::try_from(PROBE_TIMEOUT)?;
    let ready_count = poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&timeout))?;
    ensure!(
        ready_count > 0,
        "the socket received nothing within {:?}",
        PROBE_TIMEOUT
    );
    Ok(())
}
