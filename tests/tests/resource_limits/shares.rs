//! What sandboxes share is counted, and none can take another's part of it.

use std::io::Write;

use aya::maps::{HashMap, Map, MapData};
use interceptor_common::{Address, SynKey};
use interceptor_tests::api::HOST;
use interceptor_tests::snowflake::Snowflake;
use interceptor_tests::*;
use nix::sys::signal::Signal;

use crate::{
    MIB, build_download_request, build_statement, format_statement_head, post_statement,
    read_metric, start_endless_download_server,
};

#[test]
fn unread_http2_downloads_count_toward_buffer_limit() {
    let env = TestEnv::new();
    let (server, _) = start_endless_download_server(&env, &[HOST]);
    let engine = Engine::start(&env);
    let policy = api::write_policy(&env, "[limits]\nbuffered_bytes = 2097152", &[&server]);
    let sandbox = engine.create_sandbox(&policy);
    let mut client = sandbox.http2(HOST);
    let mut start_download = || {
        env.block_on(client.send_streaming(build_download_request()))
            .unwrap()
    };

    let unread = Vec::from_iter((0..16).map(|_| start_download()));
    assert!(unread.iter().all(|response| response.status() == 200));
    assert_eq!(read_metric(&engine, "buffered_bytes"), 2 * MIB);
    assert_eq!(start_download().status(), 429);
    assert_eq!(server.requests().len(), 16);
    drop(unread);
    wait_until("the quota to be released", || {
        start_download().status() == 200
    });
}

#[test]
fn sandbox_keeps_its_share_of_full_global_buffer() {
    const HELD_BYTES: usize = MIB * 11 / 10;
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--max-buffered-bytes", &(10 * MIB).to_string()]);
    });
    let policy = mock.write_policy(&env, "");
    let [neighbor, others @ ..] = [(); 10].map(|()| engine.create_sandbox(&policy));
    let _stalled_streams = others.each_ref().map(|sandbox| {
        let mut stream = sandbox.tls(snowflake::HOST, &[]).unwrap();
        let head = format_statement_head(sandbox, HELD_BYTES + 1);
        raw_io::send(&mut stream, &(head + &" ".repeat(HELD_BYTES)));
        stream
    });
    wait_until("nine bodies to be buffered", || {
        read_metric(&engine, "buffered_bytes") == 9 * HELD_BYTES
    });

    let send = |size| {
        let mut client = neighbor.http1(snowflake::HOST);
        post_statement(&mut client, &neighbor, "identity", build_statement(size))
    };
    assert_eq!(send(MIB * 9 / 10).status, 200);
    send(HELD_BYTES).assert_refused("limit_exceeded");
}

/// No quota counts a request head, so only the heap limit bounds these.
#[test]
fn heap_limit_closes_connections_of_largest_sandboxes() {
    const MAX_HEAP_BYTES: usize = 2 * MIB + 128 * MIB;
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args(["--max-buffered-bytes", &MIB.to_string()]);
    });
    let extra_toml = "[limits]\nheader_bytes = 2097152\nheader_timeout = '1h'";
    let policy = api::write_policy(&env, extra_toml, &[&server]);
    let [neighbor, flooders @ ..] = [(); 9].map(|()| engine.create_sandbox(&policy));
    let mut client = neighbor.http1(HOST);
    let baseline_bytes = engine.process().read_memory_bytes("VmHWM") as usize;

    let partial_head = format!("GET / HTTP/1.1\r\nX: {}", "a".repeat(2 * MIB));
    let mut open_streams = Vec::new();
    for flooder in flooders.iter().cycle().take(400) {
        let mut stream = flooder.tcp(HOST, 80).unwrap();
        stream.write_all(partial_head.as_bytes()).ok();
        open_streams.push(stream);
        assert_eq!(client.get("/").text(), "hello");
    }
    let event = engine
        .audit()
        .wait_for(|event| event["reason"] == "limit_exceeded");
    assert_ne!(event["sandbox"], neighbor.id());
    let peak_bytes = engine.process().read_peak_growth(baseline_bytes as u64) as usize;
    assert!(peak_bytes < 2 * MAX_HEAP_BYTES, "{peak_bytes}");

    drop(open_streams);
    wait_until("the heap to be freed", || {
        read_metric(&engine, "heap_bytes") < MIB
    });
}

#[test]
fn idle_upstream_connections_are_closed_at_socket_limit() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--workers", "4"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(
        &env,
        "[limits]\nstreams = 4",
        &[&server],
    ));
    let mut clients = [(); 40].map(|()| sandbox.http1(HOST));
    for client in &mut clients {
        assert_eq!(client.get("/").text(), "hello");
    }
    assert_eq!(server.connection_count(), 40);
    assert_eq!(
        read_metric(&engine, r#"open_connections{peer="sandbox"}"#),
        40
    );
    assert!((1..=12).contains(&read_metric(
        &engine,
        r#"open_connections{peer="upstream"}"#
    )));
    let socket_count = env.count_connections_to(&server);
    // A socket closes just after its slot is released.
    assert!(socket_count <= 13, "{socket_count}");
}

/// Sends SYNs with new sequence numbers from one socket. The limit on its duration keeps the
/// number that the rate limit permits below the size of the handshake map.
const SEND_SYNS: &str = r#"
import ctypes, socket, sys, time
libc, sender = ctypes.CDLL(None), socket.socket()
sender.setblocking(False)
deadline = time.monotonic() + 8
for _ in range(100_000):
    sender.connect_ex((sys.argv[1], 443))
    assert libc.connect(sender.fileno(), bytes(16), 16) == 0  # AF_UNSPEC disconnects.
    if time.monotonic() > deadline:
        break
"#;

#[test]
fn syn_flood_evicts_no_pending_connection_of_neighbor() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let policy = api::write_policy(&env, "", &[&server]);
    let [neighbor, flooder] = [(); 2].map(|()| engine.create_sandbox(&policy));
    let address = neighbor.resolve(HOST).unwrap();

    // A running supervisor kills a proxy that doesn't reply for 10 seconds.
    engine.process().signal(Signal::SIGSTOP);
    engine.process().signal_proxy(Signal::SIGSTOP);
    let mut pending = neighbor.connect((address, 80).into()).unwrap();
    let mut flood = flooder.command("python3");
    flood
        .args(["-c", SEND_SYNS, &address.to_string()])
        .assert_success();
    let mut pin_directories = std::fs::read_dir(engine.pin_dir()).unwrap().flatten();
    let map = pin_directories.find_map(|it| MapData::from_pin(it.path().join("HANDSHAKES")).ok());
    let map = HashMap::<_, SynKey, Address>::try_from(Map::LruHashMap(map.unwrap())).unwrap();
    // The flood overlaps at most 10 windows of one second.
    let entry_count = map.keys().count();
    assert!((2..=1 + 10 * 4096).contains(&entry_count), "{entry_count}");
    engine.process().signal_proxy(Signal::SIGCONT);
    engine.process().signal(Signal::SIGCONT);
    raw_io::send(
        &mut pending,
        &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"),
    );
    raw_io::read_until(&mut pending, "HTTP/1.1 ");
    wait_until("the flooder to be served again", || {
        flooder.try_curl(&[&format!("https://{HOST}/")]).is_ok()
    });
}

/// Each thread lists the same descriptors, so checking them all takes minutes.
const HOLD_THREADS_AND_DESCRIPTORS: &str = r#"
import os, resource, threading, time
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
descriptors = [os.dup(0) for _ in range(4000)]
threading.stack_size(65536)
for _ in range(3000):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
print("ready", flush=True)
time.sleep(600)
"#;

#[test]
fn slow_attach_validation_does_not_block_control_api() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let policy = api::write_policy(&env, "", &[&server]);
    let slow = Sandbox::new(&env);
    let mut workload = slow.command("python3");
    let mut workload = workload
        .args(["-c", HOLD_THREADS_AND_DESCRIPTORS])
        .spawn_captured();
    workload.wait_for_output("ready");

    let mut attach = engine.attach_command(&slow, &policy).spawn_captured();
    let engine_descriptors = format!("/proc/{}/fd", engine.process().id());
    wait_until("the engine to list a thread's descriptors", || {
        let entries = std::fs::read_dir(&engine_descriptors).unwrap().flatten();
        let mut targets = entries.flat_map(|entry| std::fs::read_link(entry.path()));
        targets.any(|target| target.starts_with("/proc") && target.ends_with("fd"))
    });
    let neighbor = engine.create_sandbox(&policy);
    assert_eq!(api::get(&neighbor, "/").text(), "hello");
    engine.detach(&neighbor, &[]);
    assert!(attach.is_running());
    workload.signal(Signal::SIGKILL);
    attach.wait();
}
