//! Each request that goes upstream has exactly one line in the audit log, however it ends.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use http::{Request, Response};
use interceptor_tests::api::{self, HOST, TOKEN};
use interceptor_tests::*;
use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

const HEAD_END: &str = "\r\n\r\n";

fn format_head(sandbox: &Sandbox, method_and_path: &str, headers: &str) -> String {
    let bearer = api::bearer_header(sandbox);
    format!(
        "{method_and_path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: {bearer}\r\n{headers}\r\n"
    )
}

fn build_request(bearer: &str, method: &str, path: &str) -> Request<Body> {
    let request = Request::builder().method(method).uri(path);
    request
        .header("authorization", bearer)
        .body(full(""))
        .unwrap()
}

/// Returns a server that sends one event of a stream, and then keeps the stream open.
fn start_stream_server(env: &TestEnv) -> MockServer {
    let senders = Arc::new(Mutex::new(Vec::new()));
    MockServer::tls(env, &[HOST]).serve_streaming(move |_| {
        let senders = senders.clone();
        async move {
            let (mut sender, body) = channel();
            sender.send_data("data: first\n\n".into()).await.unwrap();
            senders.lock().unwrap().push(sender);
            Response::new(body)
        }
    })
}

fn open_stream(sandbox: &Sandbox) -> TlsStream {
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    raw_io::send(&mut stream, &format_head(sandbox, "GET /stream", ""));
    raw_io::read_until(&mut stream, "data: first");
    stream
}

/// Asserts that each of `expected_paths` has one line, which names the credential's field.
#[track_caller]
fn assert_logged_once(events: &[Value], expected_paths: impl IntoIterator<Item = String>) {
    let mut events_by_path = BTreeMap::<_, Vec<_>>::new();
    for event in events {
        let path = event["path"].as_str().unwrap();
        events_by_path.entry(path).or_default().push(event);
    }
    for path in expected_paths {
        let events = events_by_path.remove(&*path).unwrap_or_default();
        assert_eq!(events.len(), 1, "{path}: {events:?}");
        let event = events[0];
        assert!(
            event["injected_at"].is_string() && event["count"].is_null(),
            "{event}"
        );
    }
}

fn list_received_paths(server: &MockServer) -> Vec<String> {
    let requests = server.requests();
    requests
        .iter()
        .map(|request| request.path().to_owned())
        .collect()
}

#[test]
fn dropped_posts_each_get_a_line() {
    let env = TestEnv::new();
    let received_count = Arc::new(AtomicUsize::new(0));
    let counter = received_count.clone();
    let server = MockServer::tls(&env, &[HOST])
        .alpn(&["http/1.1"])
        .serve_raw(move |mut stream| {
            let counter = counter.clone();
            async move {
                if raw_io::receive_until(&mut stream, HEAD_END).await.is_some() {
                    counter.fetch_add(1, SeqCst);
                }
            }
        });
    let mut engine = Engine::start(&env);
    // A low rate makes the result independent of the machine's speed.
    let limits = "[limits]\nlogged_refusals_per_second = 1";
    let sandbox = engine.create_sandbox(&api::write_policy(&env, limits, &[&server]));
    let paths: Vec<_> = (0..1000).map(|index| format!("/{index}")).collect();
    let (mut client, bearer) = (sandbox.http2(HOST), api::bearer_header(&sandbox));
    for path in &paths {
        let reply = client.try_send(build_request(&bearer, "POST", path));
        assert!(!reply.is_ok_and(|reply| reply.status == 200));
    }
    engine.stop();
    assert_eq!(received_count.load(SeqCst), 1000);
    assert_logged_once(&engine.audit().events(), paths);
}

#[test]
fn broken_deletes_each_get_a_line_beside_a_flood() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(|request| async {
        let _request = request;
        std::future::pending().await
    });
    let mut engine = Engine::start(&env);
    let rules = "routes.deny = ['GET /**']\n[limits]\nlogged_refusals_per_second = 1";
    let sandbox = engine.create_sandbox(&api::write_policy(&env, rules, &[&server]));
    let mut flood_client = sandbox.http2(HOST);
    for index in 0..20 {
        let mut stream = sandbox.tls(HOST, &[]).unwrap();
        let head = format_head(
            &sandbox,
            &format!("DELETE /{index}"),
            "Transfer-Encoding: chunked\r\n",
        );
        raw_io::send(&mut stream, &format!("{head}5\r\nfirst\r\n"));
        wait_until("the request to arrive", || server.requests().len() > index);
        for _ in 0..10 {
            flood_client
                .get("/flood")
                .assert_refused("route_not_allowed");
        }
        raw_io::send(&mut stream, "not a chunk\r\n");
        raw_io::read_to_close(&mut stream);
    }
    engine.stop();
    let events = engine.audit().events();
    assert_logged_once(&events, list_received_paths(&server));
    assert_eq!(sum_event_counts(&events), 220);
}

#[test]
fn open_stream_is_visible_and_is_logged_once_after_kill() {
    let env = TestEnv::new();
    let server = start_stream_server(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let _stream = open_stream(&sandbox);

    let read_logs = |engine: &Engine, options: &[&str]| {
        let mut command = engine.cli(&["logs", "--decision", "injected"]);
        command.args(options).assert_success().stdout
    };
    let shown = read_logs(&engine, &[]);
    assert!(
        shown.contains("/stream") && shown.contains("(in progress)"),
        "{shown}"
    );
    assert!(read_logs(&engine, &["--in-progress", "--json"]).contains("/stream"));
    assert_eq!(read_logs(&engine, &["--json"]), "");
    assert!(engine.audit().events().is_empty());

    engine.kill();
    let while_down = read_logs(&engine, &[]);
    assert!(while_down.contains("(outcome unknown)"), "{while_down}");
    for _ in 0..2 {
        engine.restart();
        let events = engine.audit().events();
        assert_logged_once(&events, ["/stream".into()]);
        let fields = ["sandbox", "decision", "status", "incomplete"].map(|name| &events[0][name]);
        assert_eq!(json!(fields), json!([sandbox.id(), "injected", null, true]));
        assert_eq!(read_logs(&engine, &[]), while_down);
    }
    engine.stop();
    assert!(!engine.state_dir().join("journal").exists());
}

#[test]
fn logs_follow_shows_a_stream_that_opens_later() {
    let env = TestEnv::new();
    let server = start_stream_server(&env);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let mut follower = engine.cli(&["logs", "--follow"]).spawn_captured();
    assert_eq!(
        sandbox.resolve("denied.example.com."),
        Some(REFUSED_ADDRESS)
    );
    follower.wait_for_output("denied.example.com");
    let stream = open_stream(&sandbox);
    follower.wait_for_output("(in progress)");
    drop(stream);
    follower.wait_for_output("/stream 200");
    assert_eq!(follower.stdout().matches("(in progress)").count(), 1);
}

#[test]
fn requests_are_logged_once_across_100_kills_under_load() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let bearer = api::bearer_header(&sandbox);
    let next_index = AtomicUsize::new(0);
    for round in 0..100 {
        let client = sandbox.http2(HOST);
        let (reply_count, is_killed) = (AtomicUsize::new(0), AtomicBool::new(false));
        thread::scope(|scope| {
            for _ in 0..4 {
                let mut client = client.share();
                let (bearer, next_index, reply_count, is_killed) =
                    (&bearer, &next_index, &reply_count, &is_killed);
                scope.spawn(move || {
                    for _ in (0..1000).take_while(|_| !is_killed.load(SeqCst)) {
                        let path = format!("/{}", next_index.fetch_add(1, SeqCst));
                        if client
                            .try_send(build_request(bearer, "POST", &path))
                            .is_ok()
                        {
                            reply_count.fetch_add(1, SeqCst);
                        }
                    }
                });
            }
            wait_until("replies", || reply_count.load(SeqCst) > round);
            engine.kill();
            is_killed.store(true, SeqCst);
        });
        engine.restart();
    }
    engine.stop();
    let (events, paths) = (engine.audit().events(), list_received_paths(&server));
    assert!(paths.len() >= 5000, "{}", paths.len());
    assert_logged_once(&events, paths);
    assert!(events.iter().any(|event| event["incomplete"] == true));
}

#[test]
fn run_logs_the_open_stream_of_a_killed_run() {
    let env = TestEnv::new();
    let server = start_stream_server(&env);
    let policy = api::write_policy(&env, "", &[&server]);
    let script = format!(r#"curl -sSN -H "Authorization: Bearer $API_KEY" https://{HOST}/stream"#);
    let mut run = env
        .run_command(&policy, &[])
        .args(["sh", "-c", &script])
        .spawn_captured();
    run.wait_for_output("data: first");
    run.kill_engine();

    let log = env.run_audit_log();
    let read_logs = || {
        let mut command = env.interceptor(&["logs", "--json", "--audit-log"]);
        command.arg(log.path()).assert_success().stdout
    };
    assert_eq!(read_logs().matches("/stream").count(), 1);
    // A run with another log must leave the entry alone.
    let mut other_run = env.interceptor(&["run", "--audit-log", "../other.jsonl", "--policy"]);
    other_run
        .arg(&policy)
        .args(["--", "true"])
        .current_dir(env.path("work"))
        .assert_success();
    env.run_command(&policy, &[]).arg("true").assert_success();
    assert_logged_once(&log.events(), ["/stream".into()]);
    assert_eq!(read_logs(), log.text());
    assert_eq!(fs::read_dir("/run").unwrap().count(), 0);
}

#[derive(Clone, Copy, Debug)]
enum Interruption {
    Sigterm,
    Update,
    Detach,
}

/// Calls `open` in a new sandbox, interrupts that sandbox, and returns its only event.
fn interrupt_request(
    env: &TestEnv,
    server: &MockServer,
    interruption: Interruption,
    open: impl Fn(&Sandbox) -> TlsStream,
) -> Value {
    let mut engine = Engine::start_with(env, |serve| {
        serve.args(["--drain-timeout", "100ms"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(env, "", &[server]));
    let mut stream = open(&sandbox);
    match interruption {
        Interruption::Sigterm => drop(engine.stop()),
        Interruption::Detach => engine.detach(&sandbox, &[]),
        Interruption::Update => {
            let policy = api::write_policy(env, "routes.deny = ['GET /**']", &[server]);
            engine.update_policy(&sandbox, &policy);
        }
    }
    raw_io::read_to_close(&mut stream);
    engine.audit().wait_for(|_| true);
    engine.stop();
    engine.restart();
    let mut events = engine.audit().events();
    assert_logged_once(&events, ["/stream".into()]);
    events.remove(0)
}

const INTERRUPTIONS: [Interruption; 3] = [
    Interruption::Sigterm,
    Interruption::Update,
    Interruption::Detach,
];

#[test]
fn interrupted_stream_is_logged_once_with_its_byte_count() {
    let env = TestEnv::new();
    let server = start_stream_server(&env);
    for interruption in INTERRUPTIONS {
        let event = interrupt_request(&env, &server, interruption, open_stream);
        assert_eq!(event["response_bytes"], 13, "{interruption:?}");
    }
}

#[test]
fn interrupted_websocket_is_logged_with_its_byte_counts() {
    const UPGRADE: &str = "Upgrade: websocket\r\nConnection: Upgrade\r\n";
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST])
        .alpn(&["http/1.1"])
        .serve_raw(|mut stream| async move {
            let Some(head) = raw_io::receive_until(&mut stream, HEAD_END).await else {
                return;
            };
            assert!(head.contains(TOKEN));
            let response = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n");
            stream.write_all(response.as_bytes()).await.unwrap();
            raw_io::receive_until(&mut stream, "ping").await.unwrap();
            stream.write_all(b"\x81\x05pong!").await.unwrap();
            raw_io::receive_until(&mut stream, "never sent").await;
        });
    for interruption in INTERRUPTIONS {
        let event = interrupt_request(&env, &server, interruption, |sandbox| {
            let mut stream = sandbox.tls(HOST, &[]).unwrap();
            raw_io::send(&mut stream, &format_head(sandbox, "GET /stream", UPGRADE));
            raw_io::read_until(&mut stream, HEAD_END);
            stream.write_all(b"\x81\x84\0\0\0\0ping").unwrap();
            stream.read_exact(&mut [0; 7]).unwrap();
            stream
        });
        let byte_counts = json!([event["request_bytes"], event["response_bytes"]]);
        assert_eq!(byte_counts, json!([10, 7]), "{interruption:?}");
    }
}

#[test]
fn timed_out_uploads_each_get_a_line() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(|request| async {
        let _request = request;
        std::future::pending().await
    });
    let mut engine = Engine::start(&env);
    let limits = "[limits]\nlogged_refusals_per_second = 1\nbody_timeout = '1s'";
    let sandbox = engine.create_sandbox(&api::write_policy(&env, limits, &[&server]));
    let start_upload = |index| {
        let mut stream = sandbox.tls(HOST, &[]).unwrap();
        let head = format_head(
            &sandbox,
            &format!("PUT /{index}"),
            "Transfer-Encoding: chunked\r\n",
        );
        raw_io::send(&mut stream, &format!("{head}5\r\nfirst\r\n"));
        stream
    };
    let mut streams: Vec<_> = (0..10).map(start_upload).collect();
    streams
        .iter_mut()
        .for_each(|stream| drop(raw_io::read_to_close(stream)));
    engine.stop();
    assert!(!server.requests().is_empty());
    assert_logged_once(&engine.audit().events(), list_received_paths(&server));
}

#[test]
fn sandbox_that_fills_the_log_is_refused_alone() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    engine.stop();
    // The state directory shares the small file system, as it does by default.
    let log = engine.audit();
    let directory = log.path().parent().unwrap();
    mount(
        Some("tmpfs"),
        directory,
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=2m,mode=755"),
    )
    .unwrap();
    engine.restart();
    let policy = api::write_policy(&env, "", &[&server]);
    let (flooder, neighbor) = (
        engine.create_sandbox(&policy),
        engine.create_sandbox(&policy),
    );

    let (mut client, bearer) = (flooder.http2(HOST), api::bearer_header(&flooder));
    let padding = "x".repeat(1000);
    let mut send_get = |index| {
        client.send(build_request(
            &bearer,
            "GET",
            &format!("/{index}/{padding}"),
        ))
    };
    let last_reply = (0..3000).map(&mut send_get).last().unwrap();
    last_reply.assert_refused("limit_exceeded");
    assert!(last_reply.text().contains("audit log"), "{last_reply:?}");
    assert_eq!(api::get(&neighbor, "/neighbor").status, 200);
    assert_eq!(
        api::get(&engine.create_sandbox(&policy), "/new").status,
        200
    );
    assert_eq!(engine.call_api("GET", "/health", None).status, 200);
    log.wait_for(|event| event["path"] == "/new");
    assert_logged_once(&log.events(), list_received_paths(&server));

    let rotated_path = directory.join("audit.1");
    fs::rename(log.path(), &rotated_path).unwrap();
    engine.process().signal(Signal::SIGHUP);
    let mut sent_count = 3002;
    wait_until("rotation to reset the quota", || {
        sent_count += 1;
        send_get(sent_count).status == 200
    });
    engine.stop();
    let events = [AuditLog::new(rotated_path).events(), log.events()].concat();
    assert_eq!(sum_event_counts(&events), sent_count);
}
