//! Tests the capture of a guest's interface, between two temporary network namespaces that have no
//! external route.

use std::{
    fs::File,
    io::ErrorKind,
    net::{Ipv4Addr, TcpStream, UdpSocket},
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};

use super::probe::{DESTINATION, DNS_SERVER, PROBE_TIMEOUT, wait_readable};
use super::report::Report;
use crate::capture::cgroup::{CaptureSockets, netns::create_netns, run_in_netns};
use crate::capture::interface::rtnetlink::{RouteSocket, VethEnd};
use crate::capture::interface::{Interface, InterfaceBackend};

const HOST_END: VethEnd = VethEnd {
    index: 100,
    name: "host",
};
const GUEST_END: VethEnd = VethEnd {
    index: 101,
    name: "guest",
};
const GATEWAY_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const GUEST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const MTU: u32 = 1500;

/// Runs the checks. A host that can't attach an interface is still healthy for cgroups.
pub fn run_checks(report: &mut Report) {
    let attach = || {
        let guest = Guest::create()?;
        guest.send_to_host_service()?;
        wait_readable(&guest.host_service).context("the guest's link passes no traffic")?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", guest.host_netns.as_raw_fd()));
        let interface = Interface::resolve(Some(&path), HOST_END.name)?;
        let sockets = InterfaceBackend::open(None)?.attach("doctor", &interface, &[])?;
        anyhow::Ok((guest, sockets))
    };
    let (guest, sockets) = match attach() {
        Ok(attached) => attached,
        Err(error) => {
            return report.record_warning("`attach --interface` is not available", &error);
        }
    };
    report.record_check(
        "a guest's TCP reaches the engine",
        guest.check_tcp_redirect(&sockets),
    );
    report.record_check(
        "a guest's DNS reaches the engine, for any server address",
        guest.check_dns_redirect(&sockets),
    );
    report.record_check(
        "a guest is refused a service of the host",
        guest.check_host_service_refused(),
    );
    drop(sockets);
    report.record_check(
        "with the engine gone, a guest is blocked",
        guest.check_blocked(),
    );
}

/// A network namespace behind a veth, and a UDP service on the other side of it.
struct Guest {
    netns: File,
    host_netns: File,
    host_service: UdpSocket,
}

impl Guest {
    fn create() -> Result<Self> {
        let (netns, host_netns) = (create_netns()?, create_netns()?);
        let configure = |socket: &RouteSocket, end: &VethEnd, address: Ipv4Addr| {
            socket.add_address(end.index, address.octets(), 30)?;
            socket.set_link_flags(end.index, libc::IFF_UP, libc::IFF_UP)
        };
        let host_service = run_in_netns(&host_netns, || {
            let socket = RouteSocket::open()?;
            socket.create_veth(&HOST_END, &GUEST_END, netns.as_fd(), MTU)?;
            configure(&socket, &HOST_END, GATEWAY_IP)?;
            Ok(UdpSocket::bind((GATEWAY_IP, 0))?)
        })?;
        run_in_netns(&netns, || {
            let socket = RouteSocket::open()?;
            configure(&socket, &GUEST_END, GUEST_IP)?;
            Ok(socket.add_default_route(GUEST_END.index, GATEWAY_IP.octets())?)
        })?;
        Ok(Self {
            netns,
            host_netns,
            host_service,
        })
    }

    fn bind_udp(&self) -> Result<UdpSocket> {
        let socket = run_in_netns(&self.netns, || Ok(UdpSocket::bind((GUEST_IP, 0))?))?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
        Ok(socket)
    }

    fn connect_tcp(&self) -> Result<std::io::Result<TcpStream>> {
        let connect = || Ok(TcpStream::connect_timeout(&DESTINATION, PROBE_TIMEOUT));
        run_in_netns(&self.netns, connect)
    }

    fn send_to_host_service(&self) -> Result<UdpSocket> {
        let socket = self.bind_udp()?;
        socket.connect(self.host_service.local_addr()?)?;
        socket.send(b"data")?;
        Ok(socket)
    }

    fn check_tcp_redirect(&self, sockets: &CaptureSockets) -> Result<()> {
        let _connection = self.connect_tcp()??;
        wait_readable(&sockets.tcp)?;
        let original_dst = sockets.tcp.accept()?.0.local_addr()?;
        ensure!(
            original_dst == DESTINATION,
            "expected the original destination {DESTINATION}, got {original_dst}"
        );
        Ok(())
    }

    fn check_dns_redirect(&self, sockets: &CaptureSockets) -> Result<()> {
        let (client, mut buffer) = (self.bind_udp()?, [0; 16]);
        client.send_to(b"query", DNS_SERVER)?;
        wait_readable(&sockets.dns)?;
        let (length, client_address) = sockets.dns.recv_from(&mut buffer)?;
        sockets.dns.send_to(&buffer[..length], client_address)?;
        let (_, source) = client.recv_from(&mut buffer)?;
        ensure!(
            source == DNS_SERVER,
            "expected a response from {DNS_SERVER}, got one from {source}"
        );
        Ok(())
    }

    /// The service is listening, so only the programs can refuse the datagram.
    fn check_host_service_refused(&self) -> Result<()> {
        expect_refusal(self.send_to_host_service()?.recv(&mut [0]))
    }

    fn check_blocked(&self) -> Result<()> {
        expect_refusal(self.connect_tcp()?)?;
        self.check_host_service_refused()
    }
}

fn expect_refusal<T>(result: std::io::Result<T>) -> Result<()> {
    let error = result.err().context("expected a refusal, got a response")?;
    ensure!(
        error.kind() == ErrorKind::ConnectionRefused,
        "expected a refusal, got: {error}"
    );
    Ok(())
}
