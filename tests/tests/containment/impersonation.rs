//! The engine's ports for a sandbox serve only that sandbox.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

use interceptor_tests::sockets::{AddressFamily, SocketType};
use interceptor_tests::*;
use nix::sys::signal::Signal;
use rustix::net::sockopt::set_socket_linger;
use rustls::{ClientConnection, StreamOwned};

use crate::fixture::*;

const API: &str = "api.example.com";

fn start_api_and_write_policy(env: &TestEnv) -> (MockServer, std::path::PathBuf) {
    let api = MockServer::tls(env, &[API]).respond_with(|_| text(200, "hello"));
    env.write("token", "real-token");
    let toml = format!(
        "[service.api]\nhosts = [\"{API}\"]\ninject = \"bearer\"\nenv = \"KEY\"\ntoken = {{ file = \"token\" }}"
    );
    let policy = env.write_policy(&toml, &[&api]);
    (api, policy)
}

/// Sends a request on `stream` with the placeholder and CA of `victim`. Returns the status line.
fn send_request_as(victim: &Sandbox, stream: TcpStream) -> io::Result<String> {
    send_request(&victim.ca_pem(), victim.env("KEY"), stream)
}

fn send_request(ca: &str, placeholder: &str, stream: TcpStream) -> io::Result<String> {
    let config = tls_client(ca, &["http/1.1"]);
    let client = ClientConnection::new(config, API.try_into().unwrap()).unwrap();
    let mut tls = StreamOwned::new(client, with_timeout(stream));
    tls.write_all(
        format!("GET / HTTP/1.1\r\nHost: {API}\r\nAuthorization: Bearer {placeholder}\r\n\r\n")
            .as_bytes(),
    )?;
    let mut status = [0; 12];
    tls.read_exact(&mut status)?;
    Ok(String::from_utf8_lossy(&status).into_owned())
}

#[track_caller]
fn assert_served(sandbox: &Sandbox) {
    assert_eq!(
        send_request_as(sandbox, sandbox.tcp(API, 443).unwrap()).unwrap(),
        "HTTP/1.1 200"
    );
}

/// Asserts that the peer reset the connection. A timeout or a TLS error would mean that the engine
/// kept or served it.
#[track_caller]
fn assert_reset(result: io::Result<String>) {
    let error = result.unwrap_err();
    // `BrokenPipe` is what a write gets once an earlier call has reported the reset.
    let is_reset = matches!(
        error.kind(),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    );
    assert!(is_reset, "{error:?}");
}

#[test]
fn engine_ports_reject_unsandboxed_and_neighbor_clients() {
    let env = TestEnv::new();
    let (api, policy) = start_api_and_write_policy(&env);
    let mut engine = Engine::start(&env);
    for mut victim in [Sandbox::new(&env), Sandbox::on_host_network(&env)] {
        engine.attach(&mut victim, &policy, &[]);
        let [tcp, dns] = find_engine_addresses(&mut engine, &victim);
        assert_served(&victim);
        let request_count = api.requests().len();

        let unsandboxed_socket = run_in_netns(&victim, || TcpStream::connect(tcp));
        assert_reset(unsandboxed_socket.and_then(|stream| send_request_as(&victim, stream)));
        let unsandboxed_socket = run_in_netns(&victim, || UdpSocket::bind("127.0.0.1:0").unwrap());
        unsandboxed_socket
            .send_to(&encode_dns_query(API), dns)
            .unwrap();
        assert_not_readable(&unsandboxed_socket);

        // Another sandbox that shares the victim's network namespace, as containers of one pod do.
        let neighbor = env.create_cgroup(&env.unique_name("neighbor"));
        let mut attach = engine.cli(&["attach", "--policy", policy.to_str().unwrap()]);
        match victim.netns() {
            Some(netns) => attach.arg("--netns").arg(netns),
            None => attach.arg("--host-network"),
        };
        attach.arg("--cgroup").arg(neighbor.path()).assert_success();
        move_to_cgroup(&victim, &neighbor);
        let result = victim
            .connect(tcp)
            .and_then(|stream| send_request_as(&victim, stream));
        match victim.netns() {
            Some(_) => assert_reset(result),
            // The host's loopback is blocked for a sandbox.
            None => assert_eq!(result.unwrap_err().kind(), ErrorKind::PermissionDenied),
        }
        let socket = create_udp_socket(&victim, dns);
        let _ = socket.send_to(&encode_dns_query(API), dns);
        assert_not_readable(&socket);
        // The engine serves the neighbor a certificate that the victim's CA didn't sign.
        let error = send_request_as(&victim, victim.tcp(API, 443).unwrap()).unwrap_err();
        let tls_error = error.get_ref().and_then(|source| source.downcast_ref());
        assert!(
            matches!(tls_error, Some(rustls::Error::InvalidCertificate(_))),
            "{error:?}"
        );
        assert_eq!(api.requests().len(), request_count);
    }
}

#[test]
fn reused_source_port_is_rejected() {
    let env = TestEnv::new();
    let (api, policy) = start_api_and_write_policy(&env);
    let mut engine = Engine::start(&env);
    let victim = engine.create_sandbox(&policy);
    let [tcp, _] = find_engine_addresses(&mut engine, &victim);
    let destination = SocketAddr::new(victim.resolve(API).unwrap(), 443);

    // While the engine is stopped, the sandbox connects and resets, and an unsandboxed socket binds
    // the same source port.
    engine.process().signal_proxy(Signal::SIGSTOP);
    let abandoned = victim.connect(destination).unwrap();
    let source = abandoned.local_addr().unwrap();
    set_socket_linger(&abandoned, Some(Default::default())).unwrap();
    drop(abandoned);
    let open_socket =
        || rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    let unsandboxed_socket = run_in_netns(&victim, open_socket);
    // A concurrent test's child may hold the closed socket until it calls `execve`.
    wait_until("the port to be free", || {
        rustix::net::bind(&unsandboxed_socket, &source).is_ok()
    });
    rustix::net::connect(&unsandboxed_socket, &tcp).unwrap();
    engine.process().signal_proxy(Signal::SIGCONT);

    assert_reset(send_request_as(&victim, unsandboxed_socket.into()));
    assert!(api.requests().is_empty());
    assert_served(&victim);
}

#[test]
fn reused_cgroup_path_inherits_no_access() {
    let env = TestEnv::new();
    let (api, policy) = start_api_and_write_policy(&env);
    let mut engine = Engine::start(&env);
    let (mut victim, successor) = (
        Sandbox::on_host_network(&env),
        Sandbox::on_host_network(&env),
    );
    engine.attach(&mut victim, &policy, &[]);
    let [tcp, _] = find_engine_addresses(&mut engine, &victim);
    assert_served(&victim);
    let destination = SocketAddr::new(victim.resolve(API).unwrap(), 443);

    // The stopped engine still has the sandbox and its listener when the cgroup path is recreated.
    engine.process().signal(Signal::SIGSTOP);
    victim.cgroup().remove();
    let recreated_cgroup = env.create_cgroup(victim.id());
    move_to_cgroup(&successor, &recreated_cgroup);
    // Nothing redirects it, and the test's network has no route to the synthetic address.
    let error = successor.connect(destination).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NetworkUnreachable);
    let direct = successor.connect(tcp).unwrap();
    let ca = victim.ca_pem();
    engine.process().signal(Signal::SIGCONT);

    assert_reset(send_request(&ca, victim.env("KEY"), direct));
    assert_eq!(api.requests().len(), 1);
}
