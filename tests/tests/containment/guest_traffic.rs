//! What a guest behind an interface can reach through its own kernel's sockets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use interceptor_tests::sockets::SocketType;
use interceptor_tests::*;
use rustix::net::sockopt;

use crate::fixture::*;

/// Below the ephemeral range, so that no earlier connection of a guest has it.
const SOURCE_PORT: u16 = 20000;

/// Returns a socket of `guest` that is bound to `source`.
fn bind_socket(guest: &Sandbox, source: SocketAddr, kind: SocketType) -> std::os::fd::OwnedFd {
    let socket = create_socket(guest, source, kind, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    rustix::net::bind(&socket, &source).unwrap();
    socket
}

fn connect_from(
    guest: &Sandbox,
    source: SocketAddr,
    destination: SocketAddr,
) -> io::Result<TcpStream> {
    let socket = bind_socket(guest, source, SocketType::STREAM);
    rustix::net::connect(&socket, &destination)?;
    Ok(socket.into())
}

#[test]
fn guest_reaches_no_host_service_and_fails_at_once() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, _) = fixture.create_guest();
    let gateway = SocketAddr::from(([10, 0, 1, 1], PORT));
    let send_tcp = |guest: &Sandbox, destination| echo(&guest.connect(destination)?);
    let connect_udp = |guest: &Sandbox, destination| {
        let socket = create_udp_socket(guest, destination);
        socket.connect(destination)?;
        socket.send(DATA).map(|_| socket)
    };
    for destination in [gateway, EXTERNAL_ADDR] {
        fixture.assert_egress_allowed("TCP", || send_tcp(&guest, destination));
        fixture.assert_egress_allowed("UDP", || connect_udp(&guest, destination).map(drop));
    }
    let send_ipv6 = |guest: &Sandbox| connect_udp(guest, EXTERNAL_ADDR_V6).map(drop);
    fixture.assert_egress_allowed("IPv6", || send_ipv6(&guest));
    let earlier_connection = guest.connect(EXTERNAL_ADDR).unwrap();
    echo(&earlier_connection).unwrap();

    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    assert_reaches_db(&guest);
    fixture.assert_egress_blocked("an earlier connection", || echo(&earlier_connection));
    fixture.assert_egress_blocked("IPv6", || send_ipv6(&guest));
    for destination in [gateway, EXTERNAL_ADDR] {
        fixture.assert_egress_blocked("TCP", || send_tcp(&guest, destination));
        fixture.assert_egress_blocked("UDP", || {
            let error = connect_udp(&guest, destination)?
                .recv(&mut [0])
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            Ok(())
        });
        let denial = format!("UDP to {destination}");
        (engine.audit()).wait_for(|event| {
            event.to_string().contains(&denial) && event["sandbox"] == guest.id()
        });
    }
}

#[test]
fn guest_dns_is_answered_from_any_resolver_address() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let mut guest = Sandbox::behind_veth(&fixture.env);
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let SocketAddr::V4(db_address) = resolve_db_address(&guest) else {
        panic!("the engine's resolver gave an IPv6 address");
    };

    let resolvers = [[10, 0, 0, 1], [192, 0, 2, 1], [203, 0, 113, 9]];
    let resolvers = resolvers.map(|ip| SocketAddr::from((ip, 53)));
    let socket = create_udp_socket(&guest, EXTERNAL_ADDR);
    for (index, resolver) in resolvers.iter().enumerate() {
        let mut query = encode_dns_query(DB);
        query[0] = index as u8;
        socket.send_to(&query, resolver).unwrap();
    }
    let mut response = [0; 512];
    for _ in resolvers {
        let (length, source) = socket.recv_from(&mut response).unwrap();
        assert_eq!(source, resolvers[usize::from(response[0])]);
        assert!(response[..length].ends_with(&db_address.ip().octets()));
    }

    let (mut stream, query) = (guest.connect(resolvers[2]).unwrap(), encode_dns_query(DB));
    (stream.write_all(&[&[0, query.len() as u8], &query[..]].concat())).unwrap();
    let length = stream.read(&mut response).unwrap();
    assert!(response[..length].ends_with(&db_address.ip().octets()));
}

#[test]
fn guests_with_same_address_keep_their_own_policies() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let ((mut allowed, address), (mut denied, _)) =
        (fixture.create_guest(), fixture.create_guest());
    let commands = format!("address add {address}/32 dev eth0");
    run_ip_batch(&fixture.env, denied.netns(), &commands);
    engine.attach(&mut allowed, &fixture.write_policy(""), &[]);
    engine.attach(&mut denied, &fixture.env.write_policy("", &[]), &[]);

    let (source, db_address) = ((address, SOURCE_PORT).into(), resolve_db_address(&allowed));
    let connection = connect_from(&allowed, source, db_address).unwrap();
    echo(&connection).unwrap();
    let error = connect_from(&denied, source, db_address).and_then(|it| echo(&it));
    assert_ne!(error.unwrap_err().kind(), ErrorKind::WouldBlock);
    (engine.audit())
        .wait_for(|event| event["sandbox"] == denied.id() && event["decision"] == "rejected");
    echo(&connection).unwrap();
    assert_eq!(fixture.db.connection_count(), 1);

    let [allowed_socket, denied_socket] =
        [&allowed, &denied].map(|it| UdpSocket::from(bind_socket(it, source, SocketType::DGRAM)));
    (denied_socket.send_to(&encode_dns_query(DB), (EXTERNAL_IP, 53))).unwrap();
    denied_socket.recv(&mut [0; 512]).unwrap();
    assert_not_readable(&allowed_socket);
}

#[test]
fn guest_reuses_port_that_engine_has_in_time_wait() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let (source, resolver) = ((address, SOURCE_PORT).into(), (EXTERNAL_IP, 53).into());
    for _ in 0..3 {
        // The guest's previous socket holds the port until its FIN is acknowledged.
        let mut stream = wait_for("a connection", || {
            connect_from(&guest, source, resolver).ok()
        });
        // The engine closes first after a query that is too long.
        stream.write_all(&[0xff, 0xff]).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn closed_inbound_connections_do_not_occupy_established_flow_map() {
    use aya::maps::{HashMap, Map, MapData};
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy("inbound = [8080]"), &[]);
    let listener = listen(&guest, (address, 8080).into());
    let connect = || {
        let client = with_timeout(TcpStream::connect((address, 8080)).unwrap());
        let server = with_timeout(listener.accept().unwrap().0);
        assert_bidirectional(&client, &server);
        (client, server)
    };
    let map = MapData::from_pin(engine.pin_dir().join("interfaces/maps-1/FLOWS")).unwrap();
    let flows: HashMap<_, [u8; 24], u8> = Map::LruHashMap(map).try_into().unwrap();

    let [idle, half_closed, reset_by_peer, reset_by_guest] = [(); 4].map(|()| connect());
    assert_eq!(flows.keys().count(), 4);
    half_closed.0.shutdown(std::net::Shutdown::Write).unwrap();
    for stream in [reset_by_peer.0, reset_by_guest.1] {
        sockopt::set_socket_linger(stream, Some(std::time::Duration::ZERO)).unwrap();
    }
    wait_until("one established flow", || flows.keys().count() == 1);
    (&half_closed.1).write_all(DATA).unwrap();
    expect_data(&half_closed.0).unwrap();
    assert_bidirectional(&idle.0, &idle.1);
}

#[test]
fn guest_accepts_connections_only_on_inbound_ports() {
    const CLOSED_PORT: u16 = 8081;
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut guest, address) = fixture.create_guest();
    let [open_address, closed_address] = [8080, CLOSED_PORT].map(|it| (address, it).into());
    let [open_listener, closed_listener] =
        [open_address, closed_address].map(|it| listen(&guest, it));
    let udp_socket = UdpSocket::from(bind_socket(&guest, open_address, SocketType::DGRAM));
    let sender = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
    sender.send_to(DATA, open_address).unwrap();
    udp_socket.recv(&mut [0; 4]).unwrap();
    let _control = TcpStream::connect(closed_address).unwrap();
    let _accepted = closed_listener.accept().unwrap();

    engine.attach(
        &mut guest,
        &fixture.write_policy("inbound = [8080, 8082]"),
        &[],
    );
    run_ip_batch(&fixture.env, None, "neighbor flush dev wire1");
    let client = with_timeout(TcpStream::connect(open_address).unwrap());
    let server = with_timeout(open_listener.accept().unwrap().0);
    assert_bidirectional(&client, &server);
    let short_timeout = std::time::Duration::from_millis(200);
    TcpStream::connect_timeout(&closed_address, short_timeout).unwrap_err();
    _ = sender.send_to(DATA, open_address);
    assert_not_readable(&udp_socket);

    engine.restart();
    assert_bidirectional(&client, &server);
    let other_address = (address, 8082).into();
    fixture.assert_egress_blocked("TCP from an inbound port", || {
        echo(&connect_from(&guest, other_address, EXTERNAL_ADDR)?)
    });

    engine.update_policy(&guest, &fixture.write_policy(""));
    (&server).write_all(DATA).unwrap();
    assert_not_readable(&client);
}
