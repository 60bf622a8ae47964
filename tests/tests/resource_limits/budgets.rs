//! Each of the policy's `[limits]` is enforced. The Snowflake tests cover sessions and result URLs.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use interceptor_tests::api::HOST;
use interceptor_tests::snowflake::{self, Snowflake, gzip};
use interceptor_tests::*;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    LOGIN, MIB, build_download_request, build_statement, format_statement_head, post_statement,
    start_endless_download_server,
};

/// Starts an engine and a sandbox. Applies `limits` by `update`, which is the harder case.
fn start_with_limits<'e>(
    env: &'e TestEnv,
    server: &MockServer,
    limits: &str,
) -> (Engine<'e>, Sandbox) {
    let engine = Engine::start(env);
    let extra_toml = format!("[allow]\nhosts = ['*.example.org']\n[limits]\n{limits}");
    let sandbox = engine.create_sandbox(&api::write_policy(env, "", &[server]));
    engine.update_policy(&sandbox, &api::write_policy(env, &extra_toml, &[server]));
    (engine, sandbox)
}

fn start_snowflake_with_limits<'e>(
    env: &'e TestEnv,
    limits: &str,
) -> (Snowflake, Engine<'e>, Sandbox) {
    let (mock, engine) = (Snowflake::start(env), Engine::start(env));
    let sandbox = engine.create_sandbox(&mock.write_policy(env, &format!("[limits]\n{limits}")));
    (mock, engine, sandbox)
}

#[test]
fn header_limit_rejects_oversized_head() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (_engine, sandbox) = start_with_limits(&env, &server, "header_bytes = 8192");
    let send = |mut client: Client, size| client.call("GET", "/", &[("x", &"a".repeat(size))], "");
    for size in [9_000, 200_000] {
        send(sandbox.http1(HOST), size).assert_refused("request_too_large");
    }
    send(sandbox.http2(HOST), 9_000).assert_refused("request_too_large");
    assert!(server.requests().is_empty());
    assert_eq!(send(sandbox.http1(HOST), 7_000).text(), "hello");
}

#[test]
fn http1_rejects_more_than_2000_headers() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).alpn(&["http/1.1"]);
    let server = server.serve_raw(|mut stream| async move {
        raw_io::receive_until(&mut stream, "\r\n\r\n").await;
        let response = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello";
        (tokio::io::AsyncWriteExt::write_all(&mut stream, response).await).ok();
    });
    let (_engine, sandbox) = start_with_limits(&env, &server, "");
    let send = |count| {
        sandbox
            .http1(HOST)
            .call("GET", "/", &vec![("x", "a"); count], "")
    };
    let refused = send(2001);
    refused.assert_refused("request_too_large");
    assert!(refused.text().contains("more than 2000 headers"));
    assert_eq!(send(1998).text(), "hello");
}

#[test]
fn body_limit_applies_before_and_after_decompression() {
    let env = TestEnv::new();
    let limits = "parsed_body_bytes = 2000\nsnowflake_body_bytes = 50000";
    let (mock, _engine, sandbox) = start_snowflake_with_limits(&env, limits);
    let client = || sandbox.http1(snowflake::HOST);
    let log_in = |padding: usize| {
        let body = json!({ "data": {
            "ACCOUNT_NAME": snowflake::ACCOUNT, "AUTHENTICATOR": "OAUTH",
            "TOKEN": sandbox.env("SNOWFLAKE_TOKEN"), "CLIENT_APP_ID": "a".repeat(padding),
        }});
        client().call(
            "POST",
            LOGIN,
            &[("content-type", "application/json")],
            body.to_string(),
        )
    };

    log_in(2000).assert_refused("request_too_large");
    let large = build_statement(50_000);
    post_statement(&mut client(), &sandbox, "gzip", gzip(large.as_bytes()))
        .assert_refused("request_too_large");
    post_statement(&mut client(), &sandbox, "identity", large).assert_refused("request_too_large");
    assert!(mock.requests().is_empty());
    assert_eq!(log_in(1000).json()["success"], true);
    assert_eq!(
        post_statement(&mut client(), &sandbox, "identity", build_statement(49_000)).status,
        200
    );
}

#[test]
fn buffer_limit_rejects_oversized_body() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_snowflake_with_limits(&env, "buffered_bytes = 1048576");
    let send = |size| {
        post_statement(
            &mut sandbox.http1(snowflake::HOST),
            &sandbox,
            "identity",
            build_statement(size),
        )
    };
    send(2 * MIB).assert_refused("limit_exceeded");
    assert!(mock.requests().is_empty());
    for _ in 0..8 {
        assert_eq!(send(MIB / 4).status, 200);
    }
}

#[test]
fn buffer_limit_counts_copy_of_rewritten_body() {
    let env = TestEnv::new();
    let extra_toml = "role = 'ANALYST'\n[limits]\nbuffered_bytes = 500000";
    let (mock, _engine, sandbox) = snowflake::start_fixture(&env, extra_toml);
    let send = |size| {
        let body = gzip(build_statement(size).as_bytes());
        post_statement(&mut sandbox.http1(snowflake::HOST), &sandbox, "gzip", body)
    };
    send(300_000).assert_refused("limit_exceeded");
    assert!(mock.requests().is_empty());
    assert_eq!(send(200_000).status, 200);
}

#[test]
fn global_buffer_limit_exempts_small_requests() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--max-buffered-bytes", "1048576"]);
    });
    let policy = mock.write_policy(&env, "");
    let (flooder, neighbor) = (
        engine.create_sandbox(&policy),
        engine.create_sandbox(&policy),
    );
    let send = |size| {
        let mut client = neighbor.http1(snowflake::HOST);
        post_statement(&mut client, &neighbor, "identity", build_statement(size))
    };
    assert_eq!(send(MIB / 2).status, 200);

    // Each attempt sends a new body, since the neighbor's request may have caused the last to be
    // refused.
    let partial_request = format_statement_head(&flooder, MIB) + &" ".repeat(MIB * 3 / 4);
    let _stalled_stream = wait_for("the engine's buffer limit to be reached", || {
        let mut stream = flooder.tls(snowflake::HOST, &[]).unwrap();
        stream.write_all(partial_request.as_bytes()).ok()?;
        stream.flush().ok()?;
        std::thread::sleep(Duration::from_millis(200));
        (send(MIB / 2).status == 429).then_some(stream)
    });
    assert_eq!(send(1000).status, 200);
}

#[test]
fn connection_limit_resets_excess() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (engine, sandbox) = start_with_limits(&env, &server, "connections = 3");
    let connect = || env.block_on(sandbox.tls_async(HOST, &[]));
    let mut open_connections: Vec<_> = (0..3).map(|_| connect().unwrap()).collect();
    connect().unwrap_err();
    engine
        .audit()
        .wait_for(|event| event["reason"] == "limit_exceeded");
    open_connections.pop();
    wait_until("a free connection slot", || connect().is_ok());
}

#[test]
fn stream_limit_applies_across_connections() {
    let env = TestEnv::new();
    let gate = Arc::new(Semaphore::new(0));
    let shared = gate.clone();
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(move |_| {
        let gate = shared.clone();
        async move {
            gate.acquire().await.ok();
            text(200, "hello")
        }
    });
    let (_engine, sandbox) = start_with_limits(&env, &server, "streams = 2");
    let mut pending_streams = [(); 2].map(|()| sandbox.tls(HOST, &[]).unwrap());
    for stream in &mut pending_streams {
        raw_io::send(stream, &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"));
    }
    wait_until("two requests in flight", || server.requests().len() == 2);
    sandbox
        .http2(HOST)
        .get("/")
        .assert_refused("limit_exceeded");

    gate.close();
    for stream in &mut pending_streams {
        raw_io::read_until(stream, "hello");
    }
    wait_until("a free stream slot", || {
        sandbox.http2(HOST).get("/").status == 200
    });
}

#[test]
fn certificate_cache_evicts_at_limit() {
    let env = TestEnv::new();
    let (_engine, sandbox) = start_with_limits(&env, &api::start_server(&env), "leaves = 2");
    let get_certificate = |label: &str| {
        let tls = env.block_on(sandbox.tls_async(&format!("{label}.example.org"), &[]));
        tls.unwrap().get_ref().1.peer_certificates().unwrap()[0].clone()
    };
    let first = get_certificate("a");
    get_certificate("b");
    assert_eq!(get_certificate("a"), first);
    get_certificate("c");
    assert_ne!(get_certificate("a"), first);
}

/// Repeats `action` in a sandbox whose rate limit `key` is 2, and concurrently in a control sandbox
/// until that one is far above the rate. Load only lowers the count, so it can't fail the test.
fn assert_rate_limited(key: &str, action: impl Fn(&Sandbox) + Sync) {
    const RATE: usize = 2;
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (engine, sandbox) = start_with_limits(&env, &server, &format!("{key} = {RATE}"));
    let control = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    // The listener applies a pending update before it accepts a connection.
    drop(sandbox.http1(HOST));

    let start = Instant::now();
    // The bucket holds one second's tokens, and the resolver takes one before a query arrives.
    let max_count = || RATE * (start.elapsed().as_secs() as usize + 2) + 1;
    let control_count = AtomicUsize::new(0);
    let is_control_far_ahead = || control_count.load(Ordering::Relaxed) > 4 * max_count();
    std::thread::scope(|scope| {
        let limited_thread = scope.spawn(|| {
            let mut count = 0;
            // Exceed the burst size, to show that the excess is delayed and not refused.
            while count <= RATE || !is_control_far_ahead() {
                action(&sandbox);
                count += 1;
                assert!(count <= max_count(), "{count} in {:?}", start.elapsed());
                assert!(start.elapsed() < TEST_TIMEOUT, "the control is too slow");
            }
        });
        wait_until("the limited sandbox's last action", || {
            action(&control);
            control_count.fetch_add(1, Ordering::Relaxed);
            limited_thread.is_finished()
        });
    });
}

#[test]
fn handshake_rate_limit_delays_excess() {
    assert_rate_limited("handshakes_per_second", |sandbox| drop(sandbox.http1(HOST)));
}

#[test]
fn lookup_rate_limit_delays_excess() {
    assert_rate_limited("lookups_per_second", |sandbox| {
        assert!(sandbox.resolve(HOST).is_some());
    });
}

#[test]
fn refusal_log_limit_aggregates_excess() {
    let env = TestEnv::new();
    let (mut engine, sandbox) = start_with_limits(
        &env,
        &api::start_server(&env),
        "logged_refusals_per_second = 1",
    );
    let mut client = sandbox.http2(HOST);
    let start = Instant::now();
    for _ in 0..90 {
        let reply = client.call("GET", "/", &[("authorization", "Bearer other")], "");
        reply.assert_refused("foreign_credential");
    }
    client
        .get(&format!("/{}", sandbox.env("API_KEY")))
        .assert_refused("placeholder_misuse");
    // One for each started second, the initial burst, and the first with the other reason.
    let max_unfolded_count = start.elapsed().as_secs() as usize + 3;
    engine.stop();
    let events = engine.audit().events();
    assert_eq!(sum_event_counts(&events), 91);
    let unfolded_events = events.iter().filter(|event| event["count"].is_null());
    assert!(unfolded_events.count() <= max_unfolded_count, "{events:?}");
    let misuse = events
        .iter()
        .find(|event| event["reason"] == "placeholder_misuse");
    assert!(misuse.unwrap()["count"].is_null());
}

#[test]
fn header_timeout_closes_silent_and_slow_clients() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let create_sandbox = |header_timeout| {
        let limits = format!("header_timeout = '{header_timeout}'\nidle_timeout = '1h'");
        start_with_limits(&env, &server, &limits)
    };
    // The control's connections are older, so any other timeout would close them first.
    let (_control_engine, control) = create_sandbox("1h");
    let control_silent = control.tls(HOST, &[]).unwrap();
    let mut control_partial = control.tls(HOST, &[]).unwrap();
    raw_io::send(&mut control_partial, "GET / HTTP/1.1\r\n");

    let (_engine, sandbox) = create_sandbox("1s");
    let mut silent = sandbox.tcp(HOST, 443).unwrap();
    let mut slow_stream = sandbox.tls(HOST, &[]).unwrap();
    let mut next_chunk = "GET / HTTP/1.1\r\nX: ";
    wait_until("the engine to close the connection", || {
        std::thread::sleep(Duration::from_millis(50));
        let chunk = std::mem::replace(&mut next_chunk, "a");
        slow_stream
            .write_all(chunk.as_bytes())
            .and_then(|()| slow_stream.flush())
            .is_err()
    });
    assert_eq!(raw_io::read_to_close(&mut silent), "");
    assert!(server.requests().is_empty());

    for (mut stream, prefix) in [
        (control_silent, "GET / HTTP/1.1\r\n"),
        (control_partial, ""),
    ] {
        raw_io::send(&mut stream, &format!("{prefix}Host: {HOST}\r\n\r\n"));
        raw_io::read_until(&mut stream, "hello");
    }
}

#[test]
fn body_timeout_ends_stalled_upload() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_snowflake_with_limits(&env, "body_timeout = '1s'");
    let mut stream = sandbox.tls(snowflake::HOST, &[]).unwrap();
    raw_io::send(&mut stream, &(format_statement_head(&sandbox, 100) + "{"));
    assert!(raw_io::read_until(&mut stream, "for 1s").contains("limit_exceeded"));
    assert!(mock.requests().is_empty());
}

#[test]
fn idle_timeout_ends_unread_download() {
    let env = TestEnv::new();
    let (server, abandoned) = start_endless_download_server(&env, &[HOST]);

    let (_engine, sandbox) = start_with_limits(&env, &server, "idle_timeout = '1s'");
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    raw_io::send(
        &mut stream,
        &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"),
    );
    env.block_on(abandoned.notified());

    // An HTTP/2 client keeps reading its socket, so only flow control blocks the response.
    let (_engine, sandbox) = start_with_limits(&env, &server, "idle_timeout = '1s'");
    let mut client = sandbox.http2(HOST);
    let _unread = env.block_on(client.send_streaming(build_download_request()));
    env.block_on(abandoned.notified());
}

/// The server allows 200 concurrent streams on a connection.
#[test]
fn unread_streams_do_not_block_other_requests_to_host() {
    let env = TestEnv::new();
    let (server, _) = start_endless_download_server(&env, &[HOST]);
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--workers", "1"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let start_download = |client: &mut Client| {
        env.block_on(client.send_streaming(build_download_request()))
            .unwrap()
    };
    let mut stalled_client = sandbox.http2(HOST);
    let _unread: Vec<_> = (0..220)
        .map(|_| start_download(&mut stalled_client))
        .collect();

    let mut body = start_download(&mut sandbox.http2(HOST)).into_body();
    let mut read_bytes = 0;
    while read_bytes < 4 * MIB {
        read_bytes += env
            .block_on(body.frame())
            .unwrap()
            .unwrap()
            .into_data()
            .unwrap()
            .len();
    }
}

#[test]
fn idle_timeout_closes_idle_connection_but_not_slow_request() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(|_| async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        text(200, "hello")
    });
    let (_engine, sandbox) =
        start_with_limits(&env, &server, "idle_timeout = '1s'\nheader_timeout = '1h'");
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    raw_io::send(
        &mut stream,
        &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"),
    );
    raw_io::read_until(&mut stream, "hello");
    assert_eq!(raw_io::read_to_close(&mut stream), "");
}
