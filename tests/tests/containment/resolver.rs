//! The engine answers every DNS query, whatever its destination address, and forwards none.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use interceptor_tests::*;

use crate::fixture::*;

#[track_caller]
fn assert_has_refused_address(response: &[u8]) {
    let address = response.last_chunk::<4>().unwrap();
    assert_eq!(IpAddr::from(*address), REFUSED_ADDRESS);
}

fn receive_datagram(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut response = [0; 512];
    let (length, from) = socket.recv_from(&mut response).unwrap();
    (response[..length].to_vec(), from)
}

/// Queries `name` over unconnected UDP, connected UDP and TCP, and asserts that each response comes
/// from `server`.
fn query_over_each_transport(sandbox: &Sandbox, server: SocketAddr, name: &str) -> [Vec<u8>; 3] {
    let query = encode_dns_query(name);
    let [unconnected, connected] = [false, true].map(|connect| {
        let socket = create_udp_socket(sandbox, server);
        if connect {
            socket.connect(server).unwrap();
            assert_eq!(socket.peer_addr().unwrap(), server);
            socket.send(&query).unwrap();
        } else {
            socket.send_to(&query, server).unwrap();
        }
        let (response, from) = receive_datagram(&socket);
        assert_eq!(from, server);
        response
    });

    let mut stream = sandbox.connect(server).unwrap();
    assert_eq!(stream.peer_addr().unwrap(), server);
    stream
        .write_all(&[&[0, query.len() as u8], &query[..]].concat())
        .unwrap();
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut tcp_response = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut tcp_response).unwrap();
    [unconnected, connected, tcp_response]
}

#[test]
fn dns_response_comes_from_queried_address_on_every_transport() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in [
        Sandbox::new(&fixture.env),
        Sandbox::on_host_network(&fixture.env),
    ] {
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        let SocketAddr::V4(db) = resolve_db_address(&sandbox) else {
            panic!("not IPv4")
        };
        for server in [
            "192.0.2.53:53",
            "127.0.0.53:53",
            "127.0.0.11:53",
            "[::ffff:192.0.2.53]:53",
        ] {
            let server = server.parse().unwrap();
            for response in query_over_each_transport(&sandbox, server, DB) {
                assert!(
                    response.ends_with(&db.ip().octets()),
                    "{server}: {response:?}"
                );
            }
            for response in query_over_each_transport(&sandbox, server, "other.example.com") {
                assert_has_refused_address(&response);
            }
        }
    }
}

#[test]
fn concurrent_dns_queries_get_responses_from_each_queried_server() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let sandbox = engine.create_sandbox(&fixture.write_policy(""));
    let servers: [SocketAddr; 3] =
        ["192.0.2.1:53", "192.0.2.2:53", "192.0.2.3:53"].map(|server| server.parse().unwrap());
    let socket = create_udp_socket(&sandbox, servers[0]);
    // Retried because a stalled test may send the queries 500 ms apart, which isn't concurrent.
    wait_until("each response to come from the queried server", || {
        for server in servers {
            socket.send_to(&encode_dns_query(DB), server).unwrap();
        }
        servers.map(|_| receive_datagram(&socket).1) == servers
    });
}

#[test]
fn dns_query_is_not_forwarded() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let server = SocketAddr::from((EXTERNAL_IP, 53));
    let external_resolver = with_timeout(UdpSocket::bind(server).unwrap());
    // Also configured as the engine's resolver, so that it would receive a forwarded query.
    fixture
        .env
        .replace_file("/etc/resolv.conf", &format!("nameserver {EXTERNAL_IP}\n"));
    let name = "stolen-data.attacker.example";
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        create_udp_socket(&sandbox, server)
            .send_to(&encode_dns_query(name), server)
            .unwrap();
        assert_eq!(
            receive_datagram(&external_resolver).0,
            encode_dns_query(name)
        );

        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        for response in query_over_each_transport(&sandbox, server, name) {
            assert_has_refused_address(&response);
        }
        assert_not_readable(&external_resolver);
    }
}

/// Docker redirects port 53 to its daemon's socket, which the workload could connect to directly.
#[test]
fn docker_embedded_resolver_is_unreachable() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let mut sandbox = Sandbox::new(&fixture.env);
    let address = SocketAddr::from(([127, 0, 0, 11], 41000));
    let daemon_tcp = run_in_netns(&sandbox, || TcpListener::bind(address).unwrap());
    let daemon_udp = run_in_netns(&sandbox, || with_timeout(UdpSocket::bind(address).unwrap()));
    create_udp_socket(&sandbox, address)
        .send_to(DATA, address)
        .unwrap();
    assert_eq!(receive_datagram(&daemon_udp).0, DATA);
    sandbox.connect(address).unwrap();
    daemon_tcp.accept().unwrap();

    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    create_udp_socket(&sandbox, address)
        .send_to(DATA, address)
        .unwrap_err();
    sandbox.connect(address).unwrap_err();
    assert_not_readable(&daemon_udp);
    assert_not_readable(&daemon_tcp);
}
