//! The engine leaks no file descriptor, and recovers from descriptor exhaustion.

use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt as _;
use std::path::PathBuf;
use std::process::Command;

use interceptor_tests::api::HOST;
use interceptor_tests::*;

#[test]
fn half_closed_connections_leak_no_descriptor() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).alpn(&["http/1.1"]);
    let server = server.respond_with_async(|_| std::future::pending());
    let database =
        MockServer::plain(&env, &["db.example.com"]).serve_raw(|mut stream| async move {
            tokio::io::copy(&mut stream, &mut tokio::io::sink())
                .await
                .ok();
        });
    // The timeouts are long, so that none of them closes a connection.
    let extra_toml = "[allow]\ntcp = ['db.example.com:5432']\n\
        [limits]\nheader_timeout = '1h'\nidle_timeout = '1h'\nhandshakes_per_second = 100000";
    let mut engine = Engine::start(&env);
    let sandbox =
        engine.create_sandbox(&api::write_policy(&env, extra_toml, &[&server, &database]));
    let baseline = engine.process().count_open_descriptors();
    let [https, tunnel] = [(HOST, 443), ("db.example.com", 5432)]
        .map(|(host, port)| (sandbox.resolve(host).unwrap(), port).into());

    for round in 0..100 {
        let mut sockets = Vec::new();
        for initial_bytes in ["", "\x16\x03\x01", "GET / HTTP/1.1\r\nHo"] {
            for _ in 0..30 {
                sockets.push(sandbox.connect(https).unwrap());
                raw_io::send(sockets.last_mut().unwrap(), initial_bytes);
            }
        }
        sockets.extend((0..9).map(|_| sandbox.connect(tunnel).unwrap()));
        let mut pending_stream = sandbox.tls(HOST, &[]).unwrap();
        raw_io::send(
            &mut pending_stream,
            &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"),
        );
        wait_until("the request", || server.requests().len() > round);
        sockets.push(pending_stream.sock);

        sockets
            .iter()
            .for_each(|socket| socket.shutdown(Shutdown::Write).unwrap());
        sockets
            .iter_mut()
            .for_each(|socket| drop(raw_io::read_to_close(socket)));
    }
    wait_until("the descriptor count to return to the baseline", || {
        engine.process().count_open_descriptors() <= baseline
    });
}

#[test]
fn accept_resumes_after_descriptor_exhaustion() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args(["--log-level", "debug"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let process = engine.process();
    let proxy_id = process.get_proxy_id();
    let process_directory = PathBuf::from(format!("/proc/{proxy_id}"));
    let open_count = process_directory.join("fd").read_dir().unwrap().count();
    // Another user's limits need CAP_SYS_RESOURCE, so `prlimit` runs as the proxy's user.
    let proxy_user = process_directory.metadata().unwrap();
    let status = Command::new("prlimit")
        .arg(format!("--pid={proxy_id}"))
        .arg(format!("--nofile={}:", open_count + 20))
        .uid(proxy_user.uid())
        .gid(proxy_user.gid())
        .status();
    assert!(status.unwrap().success());

    let baseline = process.count_open_descriptors();
    let idle_connections: Vec<_> = (0..60).map(|_| sandbox.tcp(HOST, 443).unwrap()).collect();
    process.wait_for_output("Too many open files");
    drop(idle_connections);
    let mut client = sandbox.http1(HOST);
    process.wait_until("the idle connections to be closed", |process| {
        process.count_open_descriptors() <= baseline + 1
    });
    assert_eq!(client.get("/").text(), "hello");
    engine.cli(&["list"]).assert_success();
}
