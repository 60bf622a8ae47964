//! Traffic that stays allowed: to the sandbox's own servers, and to the policy's `inbound` ports.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use interceptor_tests::*;

use crate::fixture::*;

const LOOPBACKS: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv4Addr::LOCALHOST.to_ipv6_mapped()),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

fn wildcard_address(port: u16) -> SocketAddr {
    (Ipv6Addr::UNSPECIFIED, port).into()
}

fn accept(listener: &TcpListener) -> TcpStream {
    with_timeout(listener.accept().unwrap().0)
}

/// `listener` must belong to `sandbox` and be bound to the wildcard address.
fn assert_loopback_servers_reachable(sandbox: &Sandbox, listener: &TcpListener) {
    let port = listener.local_addr().unwrap().port();
    for ip in LOOPBACKS {
        let destination = SocketAddr::new(ip, port);
        assert_bidirectional(&sandbox.connect(destination).unwrap(), &accept(listener));

        let (server, client) = (
            create_udp_socket(sandbox, destination),
            create_udp_socket(sandbox, destination),
        );
        rustix::net::bind(&server, &SocketAddr::new(ip, 0)).unwrap();
        client.send_to(DATA, server.local_addr().unwrap()).unwrap();
        let (_, source) = server.recv_from(&mut [0; 4]).unwrap();
        server.send_to(DATA, source).unwrap();
        client.recv(&mut [0; 4]).unwrap();

        let closed = sandbox.connect(SocketAddr::new(ip, 1)).unwrap_err();
        assert_eq!(closed.kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn sandbox_reaches_own_loopback_servers() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let mut sandbox = Sandbox::new(&fixture.env);
    let preexisting = listen(&sandbox, wildcard_address(3000));
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    assert_loopback_servers_reachable(&sandbox, &preexisting);
    assert_loopback_servers_reachable(&sandbox, &listen(&sandbox, wildcard_address(3001)));
}

#[test]
fn nested_netns_loopback_reaches_only_sandbox_servers() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (nested, mut sandbox) = (Sandbox::new(&fixture.env), Sandbox::new(&fixture.env));
    move_to_cgroup(&nested, sandbox.cgroup());
    let unsandboxed_listener =
        run_in_netns(&nested, || TcpListener::bind("127.0.0.1:4000").unwrap());
    let address = unsandboxed_listener.local_addr().unwrap();
    assert_bidirectional(
        &nested.connect(address).unwrap(),
        &accept(&unsandboxed_listener),
    );

    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    assert_loopback_servers_reachable(&nested, &listen(&nested, wildcard_address(3000)));
    assert_eq!(
        nested.connect(address).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    assert_not_readable(&unsandboxed_listener);
}

#[test]
fn ingress_is_allowed_only_on_inbound_ports() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let host_network_case = (Sandbox::on_host_network(&fixture.env), Ipv4Addr::LOCALHOST);
    for ((mut sandbox, ip), base_port) in [
        (fixture.create_routed_sandbox(), 3000),
        (host_network_case, 4000),
    ] {
        let [open, opened_later, closed] =
            [base_port, base_port + 1, base_port + 2].map(|port| SocketAddr::from((ip, port)));
        let connect = |destination| {
            with_timeout(TcpStream::connect_timeout(&destination, TEST_TIMEOUT).unwrap())
        };
        let [open_server, closed_server] =
            [open, closed].map(|address| listen(&sandbox, wildcard_address(address.port())));
        let udp_socket = create_udp_socket(&sandbox, closed);
        rustix::net::bind(&udp_socket, &closed).unwrap();
        let sender = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
        sender.send_to(DATA, closed).unwrap();
        udp_socket.recv(&mut [0; 4]).unwrap();
        let preexisting = (connect(closed), accept(&closed_server));
        assert_bidirectional(&preexisting.0, &preexisting.1);

        let policy = fixture.write_policy(&format!(
            "inbound = [{}, {}]",
            open.port(),
            opened_later.port()
        ));
        engine.attach(&mut sandbox, &policy, &[]);
        let later_server = listen(&sandbox, wildcard_address(opened_later.port()));
        assert_bidirectional(&connect(opened_later), &accept(&later_server));
        let inbound_connection = (connect(open), accept(&open_server));
        assert_bidirectional(&inbound_connection.0, &inbound_connection.1);

        assert!(TcpStream::connect_timeout(&closed, Duration::from_millis(200)).is_err());
        assert_not_readable(&closed_server);
        sender.send_to(DATA, closed).unwrap();
        assert_not_readable(&udp_socket);
        let error = (&preexisting.1).write_all(DATA).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionAborted);

        engine.detach(&sandbox, &[]);
        assert_connection_blocked(inbound_connection);
    }
}

#[track_caller]
fn assert_connection_blocked((mut client, mut server): (TcpStream, TcpStream)) {
    client.write_all(DATA).unwrap();
    server.write_all(DATA).unwrap();
    assert_not_readable(&client);
    assert_not_readable(&server);
}
