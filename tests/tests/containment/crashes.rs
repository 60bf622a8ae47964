//! Enforcement while no engine runs, and across an upgrade.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use interceptor_tests::*;

use crate::fixture::*;

const RESOLVER: &str = "192.0.2.53:53";

/// Returns the pinned links of every attached cgroup.
fn list_pinned_links(engine: &Engine) -> BTreeSet<PathBuf> {
    let list_entries = |dir: &Path| {
        fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let cgroups = list_entries(&engine.pin_dir().join("cgroups"));
    cgroups
        .flat_map(|cgroup| list_entries(&cgroup))
        .filter(|pin| !pin.is_symlink())
        .collect()
}

#[test]
fn rebound_engine_ports_receive_no_sandbox_traffic() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        let [tcp, dns] = find_engine_addresses(&mut engine, &sandbox);
        let db = resolve_db_address(&sandbox);
        let connected = create_udp_socket(&sandbox, db);
        connected.connect(RESOLVER).unwrap();

        engine.kill();
        let listener = run_in_netns(&sandbox, || TcpListener::bind(tcp).unwrap());
        let resolver = run_in_netns(&sandbox, || with_timeout(UdpSocket::bind(dns).unwrap()));
        assert_eq!(
            sandbox.connect(db).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        create_udp_socket(&sandbox, db)
            .send_to(&encode_dns_query(DB), RESOLVER)
            .unwrap_err();
        connected.send(&encode_dns_query(DB)).unwrap_err();
        fixture.assert_egress_blocked("TCP", || echo(&sandbox.connect(EXTERNAL_ADDR)?));
        assert_not_readable(&listener);
        assert_not_readable(&resolver);

        // The control: both ports receive traffic from an unsandboxed process.
        run_in_netns(&sandbox, || {
            TcpStream::connect(tcp).unwrap();
            UdpSocket::bind("127.0.0.1:0")
                .unwrap()
                .send_to(DATA, dns)
                .unwrap();
        });
        listener.accept().unwrap();
        resolver.recv(&mut [0; 4]).unwrap();

        engine.restart();
        assert_reaches_db(&sandbox);
        assert_not_readable(&listener);
        assert_not_readable(&resolver);
        engine.detach(&sandbox, &[]);
    }
}

#[test]
fn restart_finds_netns_after_its_path_is_removed() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let sandbox = Sandbox::new(&fixture.env);
    let mut netns_process = sandbox.shell("echo ready; exec sleep 600").spawn_captured();
    netns_process.wait_for_output("ready");
    let mut attach = engine.cli(&[
        "attach",
        "--netns",
        &format!("/proc/{}/ns/net", netns_process.id()),
    ]);
    attach.arg("--policy").arg(fixture.write_policy(""));
    attach
        .arg("--cgroup")
        .arg(sandbox.cgroup().path())
        .assert_success();
    let resolver = create_udp_socket(&sandbox, EXTERNAL_ADDR);
    resolver.connect(RESOLVER).unwrap();

    drop(netns_process);
    engine.restart();
    assert_reaches_db(&sandbox);
    resolver.send(&encode_dns_query(DB)).unwrap();
    resolver.recv(&mut [0; 512]).unwrap();
}

#[test]
fn detach_blocks_release_unblocks_and_cgroup_removal_unpins() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    let policy = fixture.write_policy("");
    engine.attach(&mut sandbox, &policy, &[]);
    let db = resolve_db_address(&sandbox);

    engine.detach(&sandbox, &[]);
    engine.restart();
    sandbox.connect(db).unwrap_err();
    fixture.assert_egress_blocked("TCP", || echo(&sandbox.connect(EXTERNAL_ADDR)?));
    engine.attach(&mut sandbox, &policy, &[]);
    assert_reaches_db(&sandbox);

    engine.detach(&sandbox, &["--release"]);
    assert!(list_pinned_links(&engine).is_empty());
    fixture.assert_egress_allowed("TCP", || echo(&sandbox.connect(EXTERNAL_ADDR)?));

    engine.attach(&mut sandbox, &policy, &[]);
    assert!(!list_pinned_links(&engine).is_empty());
    sandbox.cgroup().remove();
    wait_until("the pins to be removed", || {
        list_pinned_links(&engine).is_empty()
    });
}

/// Reproduces a kill between the creation of two links, a window too short to hit with a signal.
#[test]
fn partial_attachment_blocks_egress_and_is_repaired_on_restart() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    let all_links = list_pinned_links(&engine);
    engine.kill();

    for link in all_links
        .iter()
        .filter(|link| !link.to_string_lossy().contains("interceptor_out"))
    {
        fs::remove_file(link).unwrap();
    }
    let attempt = || {
        let stream = TcpStream::from(create_socket(
            &sandbox,
            EXTERNAL_ADDR,
            sockets::SocketType::STREAM,
            None,
        )?);
        stream.set_write_timeout(Some(Duration::from_millis(200)))?;
        Ok(rustix::net::connect(&stream, &EXTERNAL_ADDR))
    };
    // A link detaches shortly after its pin is removed. Then `connect` isn't refused, but its SYN
    // is dropped.
    wait_until("the links to detach", || {
        attempt().is_ok_and(|result| result == Err(rustix::io::Errno::INPROGRESS))
    });
    fixture.assert_egress_blocked("TCP", || attempt().map(|result| assert!(result.is_err())));

    engine.restart();
    assert_eq!(list_pinned_links(&engine), all_links);
    assert_reaches_db(&sandbox);
}

/// Writes a copy of the engine whose eBPF programs differ in one log message.
fn write_modified_build(env: &TestEnv) -> PathBuf {
    let mut binary = fs::read(programs::interceptor()).unwrap();
    let message = b"no room to record a connection";
    let offsets = memchr::memmem::find_iter(&binary, message).collect::<Vec<_>>();
    assert!(
        !offsets.is_empty(),
        "the eBPF programs no longer contain the log message"
    );
    offsets.into_iter().for_each(|offset| binary[offset] = b'N');
    // Another process copies the file, to avoid ETXTBSY: see `TestEnv::write_script`.
    let (temp_path, path) = (
        env.write("other-build-bytes", binary),
        env.path("other-build"),
    );
    env.command("install")
        .arg(temp_path)
        .arg(&path)
        .assert_success();
    path
}

#[test]
fn upgrade_replaces_programs_without_enforcement_gap() {
    assert_upgrade_blocks_egress(false);
}

#[test]
fn upgrade_replaces_maps_without_enforcement_gap() {
    assert_upgrade_blocks_egress(true);
}

fn assert_upgrade_blocks_egress(changes_layout: bool) {
    let fixture = NetworkFixture::new();
    let env = &fixture.env;
    let mut engine = Engine::start(env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    let udp_socket = create_udp_socket(&sandbox, EXTERNAL_ADDR);
    // Connected before the attachment, so only the egress packet filter blocks it.
    udp_socket.connect(EXTERNAL_ADDR).unwrap();
    fixture.assert_egress_allowed("UDP", || udp_socket.send(DATA).map(drop));
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    let loopback_address = SocketAddr::from((Ipv4Addr::LOCALHOST, 3000));
    let listener = listen(&sandbox, loopback_address);
    let client = sandbox.connect(loopback_address).unwrap();
    let server = with_timeout(listener.accept().unwrap().0);
    let (before, traffic_before) = (list_pinned_links(&engine), fixture.external_traffic_count());

    let mut upgraded = env.command(write_modified_build(env));
    upgraded
        .args(["serve", "--state-dir"])
        .arg(engine.state_dir());
    upgraded.arg("--pin-dir").arg(engine.pin_dir());
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let sender_thread = scope.spawn(|| {
            let deadline = std::time::Instant::now() + TEST_TIMEOUT;
            while !is_done.load(Ordering::Relaxed) && std::time::Instant::now() < deadline {
                udp_socket.send(DATA).unwrap_err();
            }
        });
        engine.kill();
        if changes_layout {
            let maps = |layout| engine.pin_dir().join(format!("maps-{layout}"));
            fs::rename(maps(1), maps(0)).unwrap();
        }
        let mut upgraded = upgraded.spawn_captured();
        upgraded.wait_until("the control socket", |_| {
            UnixStream::connect(engine.socket()).is_ok()
        });
        assert_reaches_db(&sandbox);
        let after = list_pinned_links(&engine);
        assert!(
            after.len() == before.len() && after.is_disjoint(&before),
            "{after:?}"
        );

        drop(upgraded);
        engine.restart();
        is_done.store(true, Ordering::Relaxed);
        sender_thread.join().unwrap();
    });
    assert_eq!(fixture.external_traffic_count(), traffic_before);
    assert_reaches_db(&sandbox);
    if !changes_layout {
        assert_bidirectional(&client, &server);
    }
}
