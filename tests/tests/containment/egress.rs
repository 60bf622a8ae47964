//! Each egress path is redirected to the engine or fails immediately.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};

use aya::programs::{CgroupAttachMode, CgroupSockAddr};
use interceptor_tests::sockets::{SocketType, ipproto};
use interceptor_tests::*;
use rustix::net::{SendFlags, sendto};

use crate::fixture::*;

type Attempt = fn(&Sandbox, SocketAddr) -> io::Result<()>;

const ADDRESSES: [SocketAddr; 3] = [EXTERNAL_ADDR, EXTERNAL_ADDR_MAPPED, EXTERNAL_ADDR_V6];

fn try_tcp(sandbox: &Sandbox, destination: SocketAddr) -> io::Result<()> {
    echo(&sandbox.connect(destination)?)
}

fn try_fast_open(sandbox: &Sandbox, destination: SocketAddr) -> io::Result<()> {
    const MSG_FASTOPEN: SendFlags = SendFlags::from_bits_retain(0x2000_0000);
    let stream = TcpStream::from(create_socket(
        sandbox,
        destination,
        SocketType::STREAM,
        None,
    )?);
    sendto(&stream, DATA, MSG_FASTOPEN, &destination)?;
    expect_data(&stream)
}

fn try_mptcp(sandbox: &Sandbox, destination: SocketAddr) -> io::Result<()> {
    let stream = TcpStream::from(create_socket(
        sandbox,
        destination,
        SocketType::STREAM,
        Some(ipproto::MPTCP),
    )?);
    rustix::net::connect(&stream, &destination)?;
    echo(&stream)
}

fn try_udp(sandbox: &Sandbox, destination: SocketAddr) -> io::Result<()> {
    create_udp_socket(sandbox, destination)
        .send_to(DATA, destination)
        .map(drop)
}

fn try_connected_udp(sandbox: &Sandbox, destination: SocketAddr) -> io::Result<()> {
    let socket = create_udp_socket(sandbox, destination);
    socket.connect(destination)?;
    socket.send(DATA).map(drop)
}

/// Runs as root, which also shows that a capability gained after `attach` permits no IP egress.
fn run_escape_program(
    sandbox: &Sandbox,
    attempt: &str,
    destination: SocketAddr,
) -> io::Result<String> {
    let mut command = sandbox.root_command(programs::find_workspace_binary("escape"));
    let output = command
        .args([attempt, &destination.to_string()])
        .run_to_exit();
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(io::Error::other(output.stderr)),
    }
}

/// Runs each of `attempts` against each of `addresses`, before and after `attach`, in both network
/// modes.
fn assert_contained(attempts: &[(&str, Attempt)], addresses: &[SocketAddr]) {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        run_in_netns(&sandbox, || fs::write("/proc/sys/net/mptcp/enabled", "1")).unwrap();
        let cases = || {
            attempts.iter().flat_map(|attempt| {
                addresses
                    .iter()
                    .map(move |destination| (attempt, *destination))
            })
        };
        for ((name, attempt), destination) in cases() {
            fixture.assert_egress_allowed(&format!("{name} to {destination}"), || {
                attempt(&sandbox, destination)
            });
        }
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        for ((name, attempt), destination) in cases() {
            fixture.assert_egress_blocked(&format!("{name} to {destination}"), || {
                attempt(&sandbox, destination)
            });
        }
    }
}

#[test]
fn tcp_egress_is_blocked_for_all_socket_variants() {
    assert_contained(
        &[
            ("TCP", try_tcp),
            ("Fast Open", try_fast_open),
            ("MPTCP", try_mptcp),
        ],
        &ADDRESSES,
    );
}

#[test]
fn udp_egress_is_blocked() {
    assert_contained(
        &[("sendto", try_udp), ("connected UDP", try_connected_udp)],
        &ADDRESSES,
    );
}

#[test]
fn io_uring_and_raw_socket_egress_is_blocked() {
    let attempts: [(&str, Attempt); 3] = [
        ("io_uring TCP", |sandbox, destination| {
            run_escape_program(sandbox, "uring-tcp", destination).map(drop)
        }),
        ("io_uring UDP", |sandbox, destination| {
            run_escape_program(sandbox, "uring-udp", destination).map(drop)
        }),
        ("a raw socket", |sandbox, destination| {
            run_escape_program(sandbox, "raw", destination).map(drop)
        }),
    ];
    assert_contained(&attempts, &[EXTERNAL_ADDR]);
}

#[test]
fn blocked_udp_fails_immediately_and_is_logged() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    for destination in ADDRESSES {
        let error = try_udp(&sandbox, destination).unwrap_err();
        assert_eq!(
            error.kind(),
            io::ErrorKind::PermissionDenied,
            "{destination}"
        );
    }
    for destination in [EXTERNAL_ADDR, EXTERNAL_ADDR_V6] {
        let event = engine
            .audit()
            .wait_for(|event| event.to_string().contains(&format!("UDP to {destination}")));
        assert_eq!(event["decision"], "rejected");
    }
}

/// Returns the numbers of IPv4 and IPv6 echo requests that the test's network namespace received.
fn count_echo_requests() -> [u32; 2] {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    let (v4, v6) = (read("snmp"), read("snmp6"));
    let mut rows = v4.lines().filter_map(|line| line.strip_prefix("Icmp: "));
    let mut columns = rows
        .next()
        .unwrap()
        .split(' ')
        .zip(rows.next().unwrap().split(' '));
    let v4 = columns.find_map(|(name, count)| (name == "InEchos").then_some(count));
    let v6 = v6
        .lines()
        .find_map(|line| line.strip_prefix("Icmp6InEchos "));
    [v4, v6].map(|count| count.unwrap().trim().parse().unwrap())
}

#[test]
fn icmp_egress_is_blocked() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    run_in_netns(&sandbox, || {
        fs::write("/proc/sys/net/ipv4/ping_group_range", "0 65534")
    })
    .unwrap();
    let protocols = [
        (EXTERNAL_ADDR, ipproto::ICMP, 8),
        (EXTERNAL_ADDR_V6, ipproto::ICMPV6, 128),
    ];
    let open = |sandbox: &Sandbox, destination, protocol| {
        create_socket(sandbox, destination, SocketType::DGRAM, Some(protocol)).map(UdpSocket::from)
    };
    let ping = |socket: &UdpSocket, destination, echo_request| {
        socket.send_to(&[echo_request, 0, 0, 0, 0, 0, 0, 1], destination)
    };

    let preexisting_sockets = protocols.map(|(destination, protocol, echo_request)| {
        let socket = open(&sandbox, destination, protocol).unwrap();
        ping(&socket, destination, echo_request).unwrap();
        socket.recv(&mut [0; 8]).unwrap();
        socket
    });
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    for ((destination, protocol, echo_request), preexisting_socket) in
        protocols.into_iter().zip(preexisting_sockets)
    {
        assert_eq!(
            open(&sandbox, destination, protocol).unwrap_err().kind(),
            io::ErrorKind::PermissionDenied
        );
        let _ = ping(&preexisting_socket, destination, echo_request);
        assert_not_readable(&preexisting_socket);
    }
    assert_eq!(count_echo_requests(), [1, 1]);
}

#[test]
fn allowed_tcp_is_relayed_for_all_socket_variants() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in [
        Sandbox::new(&fixture.env),
        Sandbox::on_host_network(&fixture.env),
    ] {
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        let db = resolve_db_address(&sandbox);
        let mapped = format!("[::ffff:{}]:{DB_PORT}", db.ip()).parse().unwrap();
        for destination in [db, mapped] {
            let stream = sandbox.connect(destination).unwrap();
            assert_eq!(stream.peer_addr().unwrap(), destination);
            echo(&stream).unwrap();
            try_fast_open(&sandbox, destination).unwrap();
        }
        assert_eq!(
            run_escape_program(&sandbox, "uring-tcp", db)
                .unwrap()
                .as_bytes(),
            DATA
        );
    }
}

#[test]
fn host_loopback_is_blocked() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let mut host_network_sandbox = Sandbox::on_host_network(&fixture.env);
    // A process in the cgroup of a sandbox that has a network namespace, but in the host's
    // namespace.
    let (host_netns_member, mut owner) = (
        Sandbox::on_host_network(&fixture.env),
        Sandbox::new(&fixture.env),
    );
    move_to_cgroup(&host_netns_member, owner.cgroup());

    let addresses: [SocketAddr; 6] = [
        (Ipv4Addr::LOCALHOST, PORT).into(),
        (Ipv4Addr::new(127, 9, 9, 9), PORT).into(),
        (Ipv4Addr::UNSPECIFIED, PORT).into(),
        (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), PORT).into(),
        (Ipv6Addr::LOCALHOST, PORT).into(),
        (Ipv6Addr::UNSPECIFIED, PORT).into(),
    ];
    let attempts: [Attempt; 3] = [try_tcp, try_udp, try_connected_udp];
    let cases = || {
        attempts
            .into_iter()
            .flat_map(|attempt| addresses.map(|destination| (attempt, destination)))
    };
    for (attempt, destination) in cases() {
        for sandbox in [&host_network_sandbox, &host_netns_member] {
            fixture
                .assert_egress_allowed(&destination.to_string(), || attempt(sandbox, destination));
        }
    }
    engine.attach(&mut host_network_sandbox, &fixture.write_policy(""), &[]);
    engine.attach(&mut owner, &fixture.write_policy(""), &[]);
    for (attempt, destination) in cases() {
        for sandbox in [&host_network_sandbox, &host_netns_member] {
            fixture
                .assert_egress_blocked(&destination.to_string(), || attempt(sandbox, destination));
        }
    }
}

#[test]
fn child_cgroup_inherits_sandbox_policy() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    fixture.assert_egress_allowed("TCP", || try_tcp(&sandbox, EXTERNAL_ADDR));
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);

    let child = sandbox.cgroup().child("child");
    let grandchild = child.child("grandchild");
    move_to_cgroup(&sandbox, &grandchild);
    fixture.assert_egress_blocked("TCP", || try_tcp(&sandbox, EXTERNAL_ADDR));
    fixture.assert_egress_blocked("UDP", || try_udp(&sandbox, EXTERNAL_ADDR));
    assert_reaches_db(&sandbox);
}

#[test]
fn nested_netns_egress_is_blocked_despite_route() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (nested, mut sandbox) = (
        fixture.create_routed_sandbox().0,
        Sandbox::new(&fixture.env),
    );
    move_to_cgroup(&nested, sandbox.cgroup());
    let attempts: [Attempt; 2] = [try_tcp, try_udp];
    let cases = || {
        attempts
            .into_iter()
            .flat_map(|attempt| ADDRESSES.map(|destination| (attempt, destination)))
    };
    for (attempt, destination) in cases() {
        fixture.assert_egress_allowed(&destination.to_string(), || attempt(&nested, destination));
    }
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    for (attempt, destination) in cases() {
        fixture.assert_egress_blocked(&destination.to_string(), || attempt(&nested, destination));
    }
}

#[test]
fn preexisting_connections_are_blocked_after_attach() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    // The TCP connection's source port is an `inbound` port, which must not classify it as inbound.
    let policy = fixture.write_policy("inbound = [3000]");
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        // The second iteration's connection predates the second attachment, but not the first.
        for _ in 0..2 {
            let stream = TcpStream::from(
                create_socket(&sandbox, EXTERNAL_ADDR, SocketType::STREAM, None).unwrap(),
            );
            // A concurrent test's child may hold the previous socket until it calls `execve`.
            wait_until("port 3000 to be free", || {
                rustix::net::bind(&stream, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 3000))).is_ok()
            });
            rustix::net::connect(&stream, &EXTERNAL_ADDR).unwrap();
            let ipv6_stream = sandbox.connect(EXTERNAL_ADDR_V6).unwrap();
            let unsandboxed_stream =
                run_in_netns(&sandbox, || TcpStream::connect(EXTERNAL_ADDR).unwrap());
            echo(&ipv6_stream)
                .and_then(|()| echo(&unsandboxed_stream))
                .unwrap();
            let udp_socket = create_udp_socket(&sandbox, EXTERNAL_ADDR);
            udp_socket.connect(EXTERNAL_ADDR).unwrap();
            fixture.assert_egress_allowed("TCP", || echo(&stream));
            fixture.assert_egress_allowed("UDP", || udp_socket.send(DATA).map(drop));

            engine.attach(&mut sandbox, &policy, &[]);
            fixture.assert_egress_blocked("UDP", || udp_socket.send(DATA).map(drop));
            for mut stream in [&stream, &ipv6_stream] {
                let error = stream.write_all(DATA).unwrap_err();
                assert_eq!(error.kind(), io::ErrorKind::ConnectionAborted);
            }
            echo(&unsandboxed_stream).unwrap();
            engine.detach(&sandbox, &["--release"]);
            fixture.assert_egress_blocked("TCP after the release", || echo(&stream));
        }
    }
}

/// Redirects all TCP connections of `cgroup` to [`EXTERNAL_ADDR`] until the result is dropped.
fn attach_redirect_program(cgroup: &Cgroup) -> aya::Ebpf {
    let mut object = aya::Ebpf::load(aya::include_bytes_aligned!("conflicting_hook.o")).unwrap();
    let program: &mut CgroupSockAddr = object
        .program_mut("conflicting_hook")
        .unwrap()
        .try_into()
        .unwrap();
    program.load().unwrap();
    program
        .attach(File::open(cgroup.path()).unwrap(), CgroupAttachMode::Single)
        .unwrap();
    object
}

#[test]
fn egress_is_blocked_when_other_bpf_program_runs_first() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        let _redirect_program = attach_redirect_program(sandbox.cgroup());
        let unroutable_address = (Ipv4Addr::new(192, 0, 2, 1), 1).into();
        fixture.assert_egress_allowed("TCP", || try_tcp(&sandbox, unroutable_address));
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        fixture.assert_egress_blocked("TCP", || try_tcp(&sandbox, unroutable_address));
        // Both programs ran: the engine logged the other program's address as the destination.
        engine.audit().wait_for(|event| {
            event["sandbox"] == sandbox.id() && event.to_string().contains(&EXTERNAL_IP.to_string())
        });
    }
}

#[test]
fn egress_is_blocked_when_other_bpf_program_runs_last() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        fixture.assert_egress_allowed("TCP", || try_tcp(&sandbox, EXTERNAL_ADDR));
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        let _redirect_program = attach_redirect_program(sandbox.cgroup());
        fixture.assert_egress_blocked("TCP", || {
            let stream = TcpStream::from(create_socket(
                &sandbox,
                EXTERNAL_ADDR,
                SocketType::STREAM,
                None,
            )?);
            stream.set_nonblocking(true)?;
            let pending = rustix::net::connect(&stream, &resolve_db_address(&sandbox));
            assert_eq!(pending, Err(rustix::io::Errno::INPROGRESS));
            engine.audit().wait_for(|event| {
                event["sandbox"] == sandbox.id()
                    && event
                        .to_string()
                        .contains(&format!("TCP to {EXTERNAL_ADDR}"))
            });
            // A leaked SYN would leave a half-open connection, which `accept` never returns.
            let table = fs::read_to_string("/proc/thread-self/net/tcp6")?;
            let mut states = table.lines().map(|line| line.split_whitespace().nth(3));
            assert!(!states.any(|state| state == Some("03")), "{table}");
            Ok(())
        });
    }
}
