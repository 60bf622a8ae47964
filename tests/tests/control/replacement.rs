//! `serve --replace`: a new engine takes over with no failed call, or the old one continues.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use http::Request;
use interceptor_tests::snowflake::{self, RawDriver, Snowflake};
use interceptor_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::fixture::*;

const REPLACEMENT_COUNT: usize = 20;

fn create_request(sandbox: &Sandbox, path: &str) -> Request<Body> {
    let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
    let request = Request::post(path).header("authorization", bearer);
    request.body(full("{}")).unwrap()
}

fn connect_control(env: &TestEnv, engine: &Engine) -> Client {
    let stream = env.block_on(tokio::net::UnixStream::connect(engine.socket()));
    Client::handshake(env.runtime(), stream.unwrap(), "http://localhost", false)
}

fn get_counters(engine: &Engine, sandbox: &Sandbox) -> Value {
    let status = engine.call_api("GET", &format_sandbox_url(sandbox), None);
    status.json()["counters"].clone()
}

#[test]
fn twenty_replacements_under_load_fail_no_call() {
    let env = TestEnv::new();
    let (fixture, account) = (ControlFixture::new(&env), Snowflake::start(&env));
    let metrics_url = "127.0.0.1:9464";
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args(["--metrics-listen", metrics_url]);
    });
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let analyst = engine.create_sandbox(&account.write_policy(&env, ""));
    let first_session = RawDriver::logged_in(&analyst).session;
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let mut proxy_ids = vec![engine.process().get_proxy_id()];

    let call_count = AtomicUsize::new(0);
    let next_request = || {
        let path = format!("/call/{}", call_count.fetch_add(1, SeqCst));
        create_request(&sandbox, &path)
    };
    let call_on_new_connection = || {
        assert_eq!(sandbox.http1(HOST).send(next_request()).text(), "hello");
    };
    let http1 = Mutex::new(sandbox.http1(HOST));
    let call_on_reused_http1 = || {
        let mut client = http1.lock().unwrap();
        let response = client.send(next_request());
        assert_eq!(response.text(), "hello");
        if response.header("connection") == Some("close") {
            *client = sandbox.http1(HOST);
        }
    };
    let http2 = Mutex::new(sandbox.http2(HOST));
    let call_on_reused_http2 = || {
        let (mut client, path) = (http2.lock().unwrap(), next_request().uri().to_string());
        // After a GOAWAY, a client sends its next request on a new connection. The audit log shows
        // that none was sent twice.
        let response = client.try_send(create_request(&sandbox, &path));
        let response = response.unwrap_or_else(|_| {
            *client = sandbox.http2(HOST);
            client.send(create_request(&sandbox, &path))
        });
        assert_eq!(response.text(), "hello");
    };
    let use_new_session = || {
        let session = RawDriver::logged_in(&analyst).session;
        let connect = |session: &Value| RawDriver {
            session: session.clone(),
            ..RawDriver::connect(&analyst)
        };
        for session in [&session, &first_session] {
            assert_eq!(connect(session).select("SELECT CURRENT_USER()"), "ALICE");
        }
        let logout = connect(&session).post_with("token", "/session?delete=true", &json!({}));
        assert_eq!(logout.json()["success"], true);
    };
    let control = Mutex::new(connect_control(&env, &engine));
    let prepare_and_detach = || {
        let (mut client, url) = (control.lock().unwrap(), "/v1/sandboxes/transient");
        let body = json!({ "policy": fixture.build_policy_json(TOKEN) }).to_string();
        let created = client.call("PUT", url, &[], body);
        assert_eq!(created.status, 200, "{created:?}");
        let detached = client.call("DELETE", url, &[], "");
        assert_eq!(detached.json()["detached"], json!(["transient"]));
    };
    let check_health = || {
        let stream = env.block_on(tokio::net::TcpStream::connect(metrics_url));
        let mut client = Client::handshake(env.runtime(), stream.unwrap(), "http://engine", false);
        assert_eq!(client.get("/health").status, 200);
    };
    let loads: [&(dyn Fn() + Sync); _] = [
        &call_on_new_connection,
        &call_on_reused_http1,
        &call_on_reused_http2,
        &use_new_session,
        &prepare_and_detach,
        &check_health,
    ];

    let (is_done, round_counts) = (AtomicBool::new(false), loads.map(|_| AtomicUsize::new(0)));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_done);
        for (load, round_count) in loads.iter().zip(&round_counts) {
            scope.spawn(|| {
                let _stop = StopOnDrop(&is_done);
                while !is_done.load(SeqCst) {
                    load();
                    round_count.fetch_add(1, SeqCst);
                }
            });
        }
        for _ in 0..REPLACEMENT_COUNT {
            engine.replace();
            proxy_ids.push(engine.process().get_proxy_id());
            round_counts.iter().for_each(|count| count.store(0, SeqCst));
            wait_until("each load to run on the new engine", || {
                assert!(!is_done.load(SeqCst), "a call failed");
                round_counts.iter().all(|count| count.load(SeqCst) >= 2)
            });
        }
    });
    drop((http1, http2));

    assert!(is_process_running(proxy_ids[0]));
    fixture.finish_streams();
    assert!(stream.read_to_end().contains("last"));
    wait_until("the old proxies to exit", || {
        !(proxy_ids[..REPLACEMENT_COUNT].iter()).any(|id| is_process_running(*id))
    });
    assert_eq!(account.open_session_count(), 1);
    let expected_count = call_count.into_inner() + 1;
    assert_eq!(fixture.api.requests().len(), expected_count);
    // The supervisor may not have read the last report of a proxy that has exited.
    let count_injected = || {
        get_counters(&engine, &sandbox)["injected"]
            .as_u64()
            .unwrap() as usize
    };
    wait_until("the counters", || count_injected() >= expected_count);
    assert_eq!(count_injected(), expected_count);
    assert!(engine.stop().status.success());
    let mut events = engine.audit().events();
    events.retain(|event| event["host"] == HOST);
    let paths = BTreeSet::from_iter(events.iter().map(|event| event["path"].to_string()));
    assert_eq!(
        (events.len(), paths.len()),
        (expected_count, expected_count)
    );
    assert!(events.iter().all(|event| event["status"] == 200));
}

#[test]
fn detach_update_and_revocation_reach_draining_proxy() {
    let env = TestEnv::new();
    let (fixture, mut engine) = (ControlFixture::new(&env), Engine::start(&env));
    env.write("revoked-token", TOKEN);
    let revoked_policy = fixture.write_policy_with(r#"token = { file = "revoked-token" }"#);
    let revoked = engine.create_sandbox(&revoked_policy);
    let [detached, updated, kept] =
        [(); 3].map(|()| engine.create_sandbox(&fixture.write_policy()));
    let [revoked_stream, detached_stream, updated_stream, kept_stream] =
        [&revoked, &detached, &updated, &kept]
            .map(|it| StreamingRequest::open_stream(it, "/stream"));
    engine.replace();
    engine.replace();

    engine.detach(&detached, &[]);
    assert!(!detached_stream.read_to_end().contains("last"));
    let url = format_sandbox_url(&updated) + "/policy";
    put(
        &engine,
        &url,
        &json!({ "policy": { "allow": { "hosts": ["example.org"] } } }),
    );
    assert!(!updated_stream.read_to_end().contains("last"));
    fs::remove_file(env.path("revoked-token")).unwrap();
    assert!(!revoked_stream.read_to_end().contains("last"));
    fixture.finish_streams();
    assert!(kept_stream.read_to_end().contains("last"));
}

#[test]
fn idle_connections_serve_one_more_request_and_sessions_are_shared() {
    let env = TestEnv::new();
    let (account, mut engine, sandbox) = snowflake::start_fixture(&env, "");
    let [mut old_login, mut old_query] = [(); 2].map(|()| RawDriver::logged_in(&sandbox));
    engine.replace();

    let response = old_login.log_in("", &snowflake::login_body(&old_login.placeholder));
    assert_eq!(response.header("connection"), Some("close"));
    let mut new_driver = RawDriver::logged_in(&sandbox);
    old_query.session = std::mem::replace(&mut new_driver.session, response.json()["data"].clone());
    for driver in [&mut old_query, &mut new_driver] {
        assert_eq!(driver.select("SELECT CURRENT_USER()"), "ALICE");
    }
    assert_eq!(account.open_session_count(), 4);
    engine.detach(&sandbox, &[]);
    assert_eq!(account.open_session_count(), 0);
}

#[test]
fn drain_timeout_ends_streams_of_replaced_engine() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start_with(&env, |serve| _ = serve.args(["--drain-timeout", "100ms"]));
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    engine.replace();

    assert!(!stream.read_to_end().contains("last"));
    engine.audit().wait_for(|event| event["path"] == "/stream");
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn old_engine_continues_if_new_engine_fails() {
    let env = TestEnv::new();
    let (fixture, account) = (ControlFixture::new(&env), Snowflake::start(&env));
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let analyst = engine.create_sandbox(&account.write_policy(&env, ""));
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let mut control = connect_control(&env, &engine);
    let mut assert_fails = |options: &[&str], expected: &str| {
        let output = engine.replace_command().args(options).assert_failure();
        assert!(output.stderr.contains(expected), "{output:?}");
        fixture.assert_served(&sandbox, TOKEN);
        RawDriver::logged_in(&analyst);
        assert_eq!(control.get("/health").status, 200);
    };

    assert_fails(&["--audit-log", "/missing/audit.jsonl"], "audit log");
    assert_fails(&["--pin-dir", "/sys/fs/bpf/other"], "--pin-dir");
    assert_fails(&["--metrics-listen", "127.0.0.1:8099"], "--metrics-listen");
    let (ca_file, moved_file) = (env.path("test-ca.pem"), env.path("moved.pem"));
    fs::rename(&ca_file, &moved_file).unwrap();
    assert_fails(&[], "cannot take over the sandbox");
    fs::rename(&moved_file, &ca_file).unwrap();

    engine.replace();
    fixture.finish_streams();
    assert!(stream.read_to_end().contains("last"));
    engine.detach(&analyst, &[]);
    assert_eq!(account.open_session_count(), 0);
}

#[test]
fn replacement_keeps_tokens_that_it_cannot_read_or_fetch() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut engine = Engine::start_with(&env, |serve| {
        // The default state directory is in memory, where a record has its token.
        let state_dir = serve
            .get_args()
            .find(|it| it.to_string_lossy().ends_with("/state"));
        std::os::unix::fs::symlink(disk.path(), state_dir.unwrap()).unwrap();
    });
    let mut by_value = Sandbox::new(&env);
    let body = build_attach_body(&by_value, fixture.build_policy_json(TOKEN));
    by_value.set_env(&put(&engine, &format_sandbox_url(&by_value), &body)["env"]);
    let command = format!("token = {{ command = ['cat', {:?}] }}", env.path("token"));
    let by_command = engine.create_sandbox(&fixture.write_policy_with(&command));
    fs::remove_file(env.path("token")).unwrap();

    for _ in 0..2 {
        engine.replace();
        fixture.assert_served(&by_value, TOKEN);
        fixture.assert_served(&by_command, TOKEN);
    }
    let record = fs::read_to_string(get_record_path(&engine, &by_value)).unwrap();
    assert!(!record.contains(TOKEN));
}

#[test]
fn cached_address_of_wildcard_host_works_after_replacement() {
    let env = TestEnv::new();
    let host = "mirror.example.com";
    let server = MockServer::plain(&env, &[host]).respond_with(|_| text(200, "hello"));
    let mut engine = Engine::start(&env);
    let policy = env.write_policy("[allow]\nhosts = ['*.example.com']", &[&server]);
    let sandbox = engine.create_sandbox(&policy);
    let address = sandbox.resolve(host).unwrap();
    engine.replace();
    engine.replace();

    let cached_address = format!("{host}:80:{address}");
    let response = sandbox.curl(&["--resolve", &cached_address, &format!("http://{host}/")]);
    assert_eq!(response.text(), "hello");
}

#[test]
fn oauth_rotation_in_progress_is_stored_by_replaced_engine() {
    let env = TestEnv::new();
    let (fixture, issuer) = (ControlFixture::new(&env), "login.example.com");
    let permits = Arc::new(Semaphore::new(1));
    let server_permits = permits.clone();
    let server = MockServer::tls(&env, &[issuer]).respond_with_async(move |request| {
        let permits = server_permits.clone();
        async move {
            permits.acquire().await.unwrap().forget();
            let used_token = request.form("refresh_token").unwrap();
            let lifetime = if used_token == "refresh-token" { 1 } else { 3600 };
            let next_token = used_token + "+";
            let tokens =
                json!({ "access_token": TOKEN, "expires_in": lifetime, "refresh_token": next_token });
            json(200, &tokens)
        }
    });
    let refresh_file = env.write("refresh", "refresh-token");
    let policy = format!(
        "[service.api]\nhosts = ['{HOST}']\ninject = 'bearer'\nenv = 'API_KEY'\ntoken.oauth = {{ \
         token_url = 'https://{issuer}/token', client_id = 'app', refresh_token_file = 'refresh' }}"
    );
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&policy, &[&fixture.api, &server]));
    wait_until("the second refresh", || server.requests().len() == 2);

    let mut old_engine = engine.start_replacement();
    assert!(old_engine.is_running());
    permits.add_permits(1);
    assert!(old_engine.wait().status.success());
    fixture.assert_served(&sandbox, TOKEN);
    assert_eq!(fs::read_to_string(refresh_file).unwrap(), "refresh-token++");
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn replace_starts_if_no_engine_runs_and_restarts_engine_without_handover() {
    let env = TestEnv::new();
    let (fixture, mut engine) = (ControlFixture::new(&env), Engine::start(&env));
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    engine.kill();
    engine.start_replacement();
    fixture.assert_served(&sandbox, TOKEN);
    assert!(!engine.process().stderr().contains("stopped first"));

    // This one inherits its control socket, which must report its PID.
    engine.replace();
    // An engine of the first release has no such socket.
    fs::remove_file(engine.state_dir().join("replace.sock")).unwrap();
    let mut invalid = engine.replace_command();
    invalid.args(["--audit-log", "/missing/audit.jsonl"]);
    assert!(invalid.assert_failure().stderr.contains("audit log"));
    fixture.assert_served(&sandbox, TOKEN);
    engine.replace();
    assert!(engine.process().stderr().contains("too old to hand over"));
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn replace_stops_engine_with_other_protocol_version() {
    let env = TestEnv::new();
    let (fixture, mut engine) = (ControlFixture::new(&env), Engine::start(&env));
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let (socket, real_socket) = (
        engine.state_dir().join("replace.sock"),
        env.path("real.sock"),
    );
    fs::rename(&socket, &real_socket).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    // Answers the first call as another version would, and relays the second to the engine.
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let mut hello = [0; 20];
        stream.read_exact(&mut hello).unwrap();
        assert!(hello.ends_with(br#""Hello""#));
        let reply = [&[12, 0, 0, 0, 1], &hello[5..13], br#""protocol 0""#].concat();
        stream.write_all(&reply).unwrap();
        let mut engine = std::os::unix::net::UnixStream::connect(real_socket).unwrap();
        std::io::copy(&mut stream, &mut engine).ok();
    });

    engine.replace();
    assert!(engine.process().stderr().contains("has protocol 0"));
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn draining_proxy_ends_with_new_supervisor() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let old_proxy_id = engine.process().get_proxy_id();
    engine.replace();

    assert!(is_process_running(old_proxy_id));
    engine.process().signal(Signal::SIGKILL);
    assert!(!stream.read_to_end().contains("last"));
    wait_until("the old proxy to die", || !is_process_running(old_proxy_id));
    engine.restart();
    engine.audit().wait_for(|event| event["path"] == "/stream");
}
