//! `interceptor doctor`

mod guest;
mod probe;
mod report;

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};

use self::probe::{DESTINATION, Probe, ProbeAction, wait_readable};
use self::report::Report;
use crate::capture::cgroup;
use crate::capture::cgroup::{CaptureSockets, Cgroup, CgroupBackend, Network};
use crate::privileges;

const MIN_KERNEL_VERSION: (u32, u32) = (6, 1);
const MIN_OPEN_FILE_LIMIT: u64 = 4096;

/// Check this host, then test enforcement on a temporary cgroup and a temporary guest.
#[derive(clap::Args)]
pub struct Args {
    /// The directory in which `serve` will pin its eBPF objects.
    #[arg(long, value_name = "DIR", default_value = cgroup::DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,

    /// Run as the probe process inside the temporary sandbox.
    #[arg(long, hide = true)]
    probe: bool,

    #[command(flatten)]
    _engine: super::options::UnusedStateDir,
}

/// Runs the checks and prints their results. Returns a failure code if any check failed.
pub fn run(args: Args) -> Result<ExitCode> {
    if args.probe {
        return probe::serve_requests().map(|()| ExitCode::SUCCESS);
    }
    let mut report = Report { is_healthy: true };
    report.record_check("Linux 6.1 or later", check_kernel_version());
    report.record_check("the open file limit is sufficient", check_open_file_limit());
    if report
        .record_check("root privileges", privileges::require_capabilities())
        .is_some()
    {
        report.record_check(
            "a bpffs that outlives the engine",
            cgroup::check_pin_dir(&args.pin_dir),
        );
        let kernel = report.record_check("the eBPF programs load", CgroupBackend::load(None));
        let name = format!("interceptor-doctor-{}", std::process::id());
        let cgroup = report.record_check(
            "a writable cgroup v2 hierarchy",
            Cgroup::create_child(&name),
        );
        if let Some(cgroup) = cgroup {
            if let Some(kernel) = kernel {
                run_enforcement_checks(&mut report, &kernel, &cgroup);
            }
            report.record_check("the temporary cgroup is removed", cgroup.destroy());
        }
        guest::run_checks(&mut report);
    }
    Ok(if report.is_healthy {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn check_kernel_version() -> Result<()> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|number| number.parse().ok());
    let version = numbers.next().zip(numbers.next());
    ensure!(
        version >= Some(MIN_KERNEL_VERSION),
        "the kernel version is {}: upgrade the kernel",
        release.trim()
    );
    Ok(())
}

fn check_open_file_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    ensure!(
        limit >= MIN_OPEN_FILE_LIMIT,
        "the hard limit on open files is {limit}; the minimum is {MIN_OPEN_FILE_LIMIT}, \
         because each sandbox and each connection uses two: \
         raise it with `ulimit -Hn` or the unit's LimitNOFILE"
    );
    Ok(())
}

/// Attaches `cgroup` with a probe process in it, and checks which traffic is redirected or denied.
/// Returns `None` if a setup step failed.
fn run_enforcement_checks(
    report: &mut Report,
    kernel: &CgroupBackend,
    cgroup: &Cgroup,
) -> Option<()> {
    let mut probe =
        report.record_check("a network namespace can be created", Probe::start(cgroup))?;
    let netns_path = probe.netns_path();
    let baseline = probe.expect_result(ProbeAction::SendOnExistingSocket, Ok(()));
    report.record_check("before attaching, the probe's traffic flows", baseline)?;
    let network = Network::Namespace(netns_path.clone());
    let attach_result = kernel.attach_without_validation("doctor", cgroup, &network, &[]);
    let attach_result = attach_result.and_then(|sockets| Capture::new(kernel, sockets));
    let capture = report.record_check("the programs attach", attach_result)?;

    let denied = Err(libc::EPERM);
    report.record_enforcement_check(
        "TCP reaches the engine, and the connection is authenticated",
        check_tcp_redirect(&mut probe, &capture),
    );
    report.record_enforcement_check(
        "DNS reaches the engine, for any server address",
        check_dns_redirect(&mut probe, &capture),
    );
    report.record_enforcement_check(
        "other UDP is refused",
        probe.expect_result(ProbeAction::SendUdp, denied),
    );
    report.record_enforcement_check(
        "raw sockets are refused",
        probe.expect_result(ProbeAction::CreateRawSocket, denied),
    );
    report.record_enforcement_check(
        "a socket created before attaching cannot send",
        probe.expect_result(ProbeAction::SendOnExistingSocket, denied),
    );
    report.record_enforcement_check(
        "a connection from outside the sandbox is rejected",
        check_external_client_rejected(&netns_path, &capture),
    );
    drop(capture);
    let result = probe.expect_result(ProbeAction::ConnectTcp, Err(libc::ECONNREFUSED));
    report.record_enforcement_check("with the engine gone, nothing gets out", result);
    Some(())
}

fn check_tcp_redirect(probe: &mut Probe, capture: &Capture) -> Result<()> {
    probe.expect_result(ProbeAction::ConnectTcp, Ok(()))?;
    let original_dst = accept_connection(capture)?;
    ensure!(
        original_dst == Some(DESTINATION),
        "expected the original destination {DESTINATION}, got {original_dst:?}"
    );
    Ok(())
}

fn check_dns_redirect(probe: &mut Probe, capture: &Capture) -> Result<()> {
    probe.expect_result(ProbeAction::SendDnsQuery, Ok(()))?;
    wait_readable(&capture.dns)?;
    let (_, client_address) = capture.dns.recv_from(&mut [0; 16])?;
    capture.dns.send_to(b"answer", client_address)?;
    probe.expect_result(ProbeAction::ReceiveDnsResponse, Ok(()))
}

fn check_external_client_rejected(netns_path: &Path, capture: &Capture) -> Result<()> {
    let engine_address = capture.tcp.local_addr()?;
    let _connection = cgroup::run_in_netns(&File::open(netns_path)?, || {
        Ok(TcpStream::connect(engine_address)?)
    })?;
    ensure!(
        accept_connection(capture)?.is_none(),
        "the connection was attributed to the sandbox"
    );
    Ok(())
}

/// The probe's redirected sockets, and the means to authenticate their connections.
struct Capture {
    tcp: std::net::TcpListener,
    dns: std::net::UdpSocket,
    verifier: interceptor_proxy::server::ConnectionVerifier,
}

impl Capture {
    fn new(
        kernel: &CgroupBackend,
        CaptureSockets { tcp, dns, tag }: CaptureSockets,
    ) -> Result<Self> {
        let map = kernel.open_handshake_map()?.into();
        let verifier = interceptor_proxy::server::ConnectionVerifier::new(map, tag);
        Ok(Self { tcp, dns, verifier })
    }
}

/// Accepts one connection. Returns its original destination if it came from the sandbox.
fn accept_connection(capture: &Capture) -> Result<Option<SocketAddr>> {
    wait_readable(&capture.tcp)?;
    Ok(capture.verifier.take_original_dst(&capture.tcp.accept()?.0))
}
