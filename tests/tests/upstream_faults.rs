//! An upstream fault loses no request that a direct connection keeps, and delivers none twice.

use std::collections::HashSet;
use std::future::pending;
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use interceptor_tests::api::{self, HOST};
use interceptor_tests::*;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Barrier, Notify};
use tokio::time::timeout;

const BODY: &str = "payment";
const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

fn build_post(sandbox: &Sandbox, path: &str, body: Body) -> Request<Body> {
    let request = Request::post(path).header("authorization", api::bearer_header(sandbox));
    request.body(body).unwrap()
}

fn build_http1_server(env: &TestEnv) -> MockServerBuilder {
    MockServer::tls(env, &[HOST]).alpn(&["http/1.1"])
}

/// Starts a server that answers the first request of each connection with `response`, and closes
/// the connection at the second. Returns it with the number of requests that it read.
fn start_single_request_server(
    env: &TestEnv,
    response: &'static [u8],
) -> (MockServer, Arc<AtomicUsize>) {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let server = build_http1_server(env).serve_raw(move |mut stream| {
        let counter = counter.clone();
        async move {
            if raw_io::receive_until(&mut stream, BODY).await.is_some() {
                counter.fetch_add(1, SeqCst);
                stream.write_all(response).await.unwrap();
            }
            if raw_io::receive_until(&mut stream, BODY).await.is_some() {
                counter.fetch_add(1, SeqCst);
            }
        }
    });
    (server, request_count)
}

#[test]
fn nginx_goaway_fails_no_post_and_repeats_none() {
    const PORT: u16 = 8443;
    const CONCURRENCY: usize = 60;
    const ROUNDS: usize = 100;
    let env = TestEnv::new();
    let (certificate, key) = env.ca().issue(&[HOST]);
    env.write("leaf.pem", certificate + &key);
    // `keepalive_requests` keeps its default, so nginx sends GOAWAY after 1,000 requests.
    let configuration = format!(
        "daemon off; master_process off; user nobody nogroup; pid nginx.pid; events {{}}
        http {{
            log_format path $uri; access_log access.log path;
            client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
            scgi_temp_path scgi; uwsgi_temp_path uwsgi;
            server {{
                listen 127.0.0.1:{PORT} ssl; http2 on;
                ssl_certificate leaf.pem; ssl_certificate_key leaf.pem;
                return 200 ok;
            }}
        }}"
    );
    let configuration = env.write("nginx.conf", configuration);
    let mut nginx = env.command(programs::bin("nginx", "nginx"));
    nginx.args(["-e", "stderr", "-p"]).arg(env.path(""));
    let mut nginx = nginx.arg("-c").arg(configuration).spawn_captured();
    nginx.wait_until("nginx to listen", |_| {
        TcpStream::connect(("127.0.0.1", PORT)).is_ok()
    });
    let engine = Engine::start(&env);
    let policy = format!("allow.hosts = ['{HOST}']");
    let sandbox = engine.create_sandbox(&env.write_policy_with_routes(&policy, &[(HOST, PORT)]));

    let client = sandbox.http2(HOST);
    let workers = (0..CONCURRENCY).map(|worker| {
        let mut client = client.share();
        env.runtime().spawn(async move {
            for round in 0..ROUNDS {
                let request = Request::post(format!("/{worker}/{round}"));
                let response = client
                    .send_streaming(request.body(full(BODY)).unwrap())
                    .await;
                let response = response.unwrap();
                assert_eq!(response.status(), 200);
                response.collect().await.unwrap();
            }
        })
    });
    for worker in workers.collect::<Vec<_>>() {
        env.runtime().block_on(worker).unwrap();
    }
    let read_log = || std::fs::read_to_string(env.path("access.log")).unwrap();
    wait_until("every path to be logged", || {
        read_log().lines().collect::<HashSet<_>>().len() == CONCURRENCY * ROUNDS
    });
    assert_eq!(read_log().lines().count(), CONCURRENCY * ROUNDS);
}

#[test]
fn post_on_new_connection_survives_unannounced_idle_close() {
    let env = TestEnv::new();
    let (server, request_count) = start_single_request_server(&env, NO_CONTENT);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    for sent_count in 1..=20 {
        let reply = sandbox
            .http1(HOST)
            .send(build_post(&sandbox, "/", full(BODY)));
        assert_eq!(
            (reply.status, request_count.load(SeqCst)),
            (204, sent_count)
        );
    }
    let open_count = env.count_connections_to(&server);
    assert!(open_count < 10, "{open_count} idle connections remain");
}

#[test]
fn connection_is_not_reused_near_keep_alive_timeout() {
    let env = TestEnv::new();
    let response = b"HTTP/1.1 204 No Content\r\nKeep-Alive: timeout=1\r\n\r\n";
    let (server, request_count) = start_single_request_server(&env, response);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let mut client = sandbox.http1(HOST);
    for sent_count in 1..=3 {
        let reply = client.send(build_post(&sandbox, "/", full(BODY)));
        assert_eq!(
            (reply.status, request_count.load(SeqCst)),
            (204, sent_count)
        );
        std::thread::sleep(Duration::from_millis(900));
    }
}

#[test]
fn disconnection_reaches_client_and_request_is_not_repeated() {
    let env = TestEnv::new();
    let (server, request_count) = start_single_request_server(&env, NO_CONTENT);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let mut client = sandbox.http1(HOST);
    assert_eq!(
        client.send(build_post(&sandbox, "/", full(BODY))).status,
        204
    );
    let result = client.try_send(build_post(&sandbox, "/dropped", full(BODY)));
    assert!(result.is_err(), "{result:?}");
    assert_eq!(request_count.load(SeqCst), 2);
    let event = engine.audit().wait_for(|event| event["path"] == "/dropped");
    assert_eq!(event["reason"], "upstream_unreachable");
}

#[test]
fn truncated_response_reaches_client_with_its_status() {
    let env = TestEnv::new();
    let server = build_http1_server(&env).serve_raw(|mut stream| async move {
        if raw_io::receive_until(&mut stream, BODY).await.is_some() {
            let response = b"HTTP/1.1 201 Created\r\nContent-Length: 1000\r\n\r\npartial";
            stream.write_all(response).await.unwrap();
            stream.shutdown().await.unwrap();
        }
    });
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let (mut client, request) = (sandbox.http1(HOST), build_post(&sandbox, "/", full(BODY)));
    env.block_on(async {
        let response = client.send_streaming(request).await.unwrap();
        assert_eq!(response.status(), 201);
        assert!(response.collect().await.is_err());
    });
}

#[test]
fn snowflake_fault_is_retryable_status_and_policy_refusal_is_final() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[snowflake::HOST]).serve_raw(|mut stream| async move {
        raw_io::receive_until(&mut stream, "\r\n\r\n").await;
    });
    env.write("token", api::TOKEN);
    let policy = format!(
        "[service.snowflake]\naccount = '{}'\ntoken.file = 'token'\nrole = 'ANALYST'",
        snowflake::ACCOUNT
    );
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&policy, &[&server]));
    let log_in = |token: &str| {
        let body = serde_json::json!({ "data": { "AUTHENTICATOR": "OAUTH", "TOKEN": token } });
        let headers = [("content-type", "application/json")];
        let mut client = sandbox.http1(snowflake::HOST);
        client.call(
            "POST",
            "/session/v1/login-request",
            &headers,
            body.to_string(),
        )
    };
    let fault = log_in(sandbox.env("SNOWFLAKE_TOKEN"));
    fault.assert_refused("upstream_unreachable");
    assert_eq!(fault.status, 502);
    let refusal = log_in("another-token");
    refusal.assert_refused("foreign_credential");
    assert_eq!(refusal.status, 200);
}

/// Starts a TCP relay to `server`. Returns its port, and a function that makes the connections
/// which are open at that time discard everything.
fn start_blackhole_relay(env: &TestEnv, server: &MockServer) -> (u16, impl Fn() + use<>) {
    let (address, trigger) = (server.address(), Arc::new(Notify::new()));
    let notifier = trigger.clone();
    let relay = MockServer::plain(env, &[]).serve_raw(move |mut client| {
        let trigger = trigger.clone();
        async move {
            let mut server = tokio::net::TcpStream::connect(address).await.unwrap();
            tokio::select! {
                // Nothing that is sent after the notification is relayed.
                biased;
                () = trigger.notified() => {}
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
            }
            tokio::io::copy(&mut client, &mut tokio::io::sink())
                .await
                .ok();
        }
    });
    (relay.address().port(), move || {
        let _keep_open = &relay;
        notifier.notify_waiters();
        std::thread::sleep(Duration::from_millis(200));
    })
}

#[test]
fn silent_http2_connection_is_replaced_closed_and_logged() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (port, blackhole_connections) = start_blackhole_relay(&env, &server);
    let engine = Engine::start(&env);
    let policy = format!("allow.hosts = ['{HOST}']");
    let sandbox = engine.create_sandbox(&env.write_policy_with_routes(&policy, &[(HOST, port)]));
    let mut client = sandbox.http2(HOST);
    assert_eq!(client.get("/").status, 200);
    blackhole_connections();

    let send_post = |path: &str, time_limit| {
        let (mut client, request) = (client.share(), Request::post(path).body(full(BODY)));
        let response =
            async move { timeout(time_limit, client.send_streaming(request.unwrap())).await };
        env.runtime().spawn(response)
    };
    let waiting = send_post("/waiting", TEST_TIMEOUT);
    let cancelled = send_post("/cancelled", Duration::from_secs(5));
    assert!(env.block_on(cancelled).unwrap().is_err());
    let later = env.block_on(send_post("/later", TEST_TIMEOUT)).unwrap();
    assert_eq!(later.unwrap().unwrap().status(), 200);
    let waiting = env.block_on(waiting).unwrap();
    assert_eq!(waiting.unwrap().unwrap().status(), 502);
    for path in ["/waiting", "/cancelled"] {
        let event = engine.audit().wait_for(|event| event["path"] == path);
        assert_eq!(event["reason"], "upstream_unreachable");
    }
}

#[test]
fn slow_http2_response_outlasts_ping_timeout_on_one_connection() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(|_| async {
        tokio::time::sleep(Duration::from_secs(13)).await;
        text(200, "slow")
    });
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let reply = sandbox
        .http2(HOST)
        .send(build_post(&sandbox, "/", full(BODY)));
    assert_eq!(
        (reply.text().as_str(), server.requests().len()),
        ("slow", 1)
    );
}

/// Starts an upload that sends for as long as its stream accepts data.
fn start_endless_upload(env: &TestEnv, sandbox: &Sandbox, client: &Client) -> impl Sized + use<> {
    let (mut client, (mut sender, body)) = (client.share(), channel());
    let request = build_post(sandbox, "/upload", body);
    env.runtime().spawn(async move {
        let block = Bytes::from(vec![b' '; 65536]);
        while sender.send_data(block.clone()).await.is_ok() {}
    });
    env.block_on(client.send_streaming(request)).unwrap()
}

#[test]
fn unread_http1_upload_is_freed_and_logged_after_client_exits() {
    let env = TestEnv::new();
    let head_received = Arc::new(Notify::new());
    let notifier = head_received.clone();
    let server = build_http1_server(&env).serve_raw(move |mut stream| {
        let notifier = notifier.clone();
        async move {
            if raw_io::receive_until(&mut stream, "\r\n\r\n")
                .await
                .is_some()
            {
                notifier.notify_one();
            }
            pending().await
        }
    });
    let mut engine = Engine::start(&env);
    let policy = api::write_policy(&env, "[limits]\nbody_timeout = '2s'", &[&server]);
    let sandbox = engine.create_sandbox(&policy);
    let upload = format!(
        "exec curl --http1.1 -H Expect: -H 'Authorization: {}' -T - https://{HOST}/upload </dev/zero",
        api::bearer_header(&sandbox)
    );
    let baseline = engine.process().count_open_descriptors();
    let curl = sandbox.shell(&upload).spawn_captured();
    env.block_on(head_received.notified());
    // Lets the upload fill the socket buffers, so that the client's FIN queues behind it.
    std::thread::sleep(Duration::from_secs(1));
    drop(curl);
    let event = engine.audit().wait_for(|event| event["path"] == "/upload");
    assert_eq!(event["injected_at"], "header:authorization");
    wait_until("the descriptors to return to the baseline", || {
        engine.process().count_open_descriptors() <= baseline
    });
}

#[test]
fn unread_http2_upload_is_freed_after_early_response() {
    let env = TestEnv::new();
    let unread_bodies = Mutex::new(Vec::new());
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(move |request| {
        unread_bodies.lock().unwrap().push(request);
        async { text(202, "") }
    });
    let engine = Engine::start(&env);
    let limits = "[limits]\nbody_timeout = '1s'\nidle_timeout = '1h'";
    let sandbox = engine.create_sandbox(&api::write_policy(&env, limits, &[&server]));
    let mut client = sandbox.http2(HOST);
    let _upload = start_endless_upload(&env, &sandbox, &client);
    wait_until("the upload to be logged", || {
        // Keeps the upstream connection from idling out.
        client.send(build_post(&sandbox, "/", full("")));
        let events = engine.audit().events();
        events.iter().any(|event| event["path"] == "/upload")
    });
}

#[test]
fn early_413_over_http2_is_logged_with_its_status() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(|request| async {
        tokio::spawn(request.collect());
        Response::builder()
            .status(413)
            .body(full("too large"))
            .unwrap()
    });
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let (mut client, (mut sender, body)) = (sandbox.http2(HOST), channel());
    let request = build_post(&sandbox, "/upload", body);
    env.block_on(async {
        sender.send_data(BODY.into()).await.unwrap();
        assert_eq!(client.send_streaming(request).await.unwrap().status(), 413);
        sender.abort(std::io::Error::other("the upload was rejected"));
    });
    let event = engine.audit().wait_for(|event| event["path"] == "/upload");
    assert_eq!(event["status"], 413);
    assert_eq!(event["decision"], "injected", "{event}");
}

#[test]
fn burst_of_http2_streams_opens_only_needed_connections() {
    const STREAM_COUNT: usize = 500;
    let env = TestEnv::new();
    let barrier = Arc::new(Barrier::new(STREAM_COUNT));
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(move |_| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            text(200, "")
        }
    });
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let client = sandbox.http2(HOST);
    let responses = (0..STREAM_COUNT).map(|_| {
        let (mut client, request) = (client.share(), build_post(&sandbox, "/", full(BODY)));
        async move { client.send_streaming(request).await.unwrap().status() }
    });
    let statuses = env.block_on(join_all(responses));
    assert!(statuses.iter().all(|status| *status == 200));
    // 100 streams on each, one more for the second window size, and one dialed at the DNS lookup.
    assert!(
        server.connection_count() <= 7,
        "{}",
        server.connection_count()
    );
}
