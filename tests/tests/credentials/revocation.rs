//! A removed token file or an invalid OAuth grant ends sessions and streams. A rotation doesn't.

use std::fs;
use std::sync::Mutex;

use http::{Request, Response};
use http_body_util::BodyExt;
use interceptor_tests::snowflake::{PAT, Snowflake, TOKEN, TokenKind};
use interceptor_tests::*;

use crate::{API, Services, call_api, format_api_service, log_in, oauth, send_heartbeat};

fn wait_for_logout(snowflake: &Snowflake) {
    wait_until("the logout", || snowflake.open_session_count() == 0);
}

#[test]
fn token_file_removal_closes_idle_session_but_rotation_does_not() {
    const ROTATED: &str = "rotated-oauth-token-0123456789";
    let env = TestEnv::new();
    let services = Services::start(&env);
    services
        .snowflake
        .accept_token(ROTATED, TokenKind::OAuth, "ALICE");
    let file = env.write("token", TOKEN);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&services.write_policy(&env, "{ file = 'token' }", &[]));

    for restarts in [false, true] {
        fs::write(&file, TOKEN).unwrap();
        services.wait_for_token(&sandbox, TOKEN);
        let session = log_in(&sandbox);
        fs::rename(env.write("next", PAT), &file).unwrap();
        services.wait_for_token(&sandbox, PAT);
        fs::write(&file, "").unwrap();
        services.wait_for_refusal(&sandbox);
        fs::write(&file, ROTATED).unwrap();
        services.wait_for_token(&sandbox, ROTATED);
        assert_eq!(send_heartbeat(&sandbox, &session).json()["success"], true);

        if restarts {
            engine.restart();
        }
        fs::remove_file(&file).unwrap();
        wait_for_logout(&services.snowflake);
        services.wait_for_refusal(&sandbox);
    }
}

#[test]
fn token_file_removal_ends_open_stream() {
    let env = TestEnv::new();
    let senders = Mutex::new(Vec::new());
    let api = MockServer::tls(&env, &[API]).respond_with(move |_| {
        let (mut sender, body) = channel();
        let event = http_body::Frame::data("data: 1\n\n".into());
        sender.try_send(event).unwrap();
        senders.lock().unwrap().push(sender);
        Response::new(body)
    });
    let file = env.write("token", TOKEN);
    let engine = Engine::start(&env);
    let sandbox = engine
        .create_sandbox(&env.write_policy(&format_api_service("{ file = 'token' }"), &[&api]));

    let mut client = sandbox.http1(API);
    let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
    let request = Request::get("/events").header("authorization", bearer);
    let response = env.block_on(client.send_streaming(request.body(full("")).unwrap()));
    let mut stream = response.unwrap().into_body();
    assert!(env.block_on(stream.frame()).unwrap().is_ok());
    fs::remove_file(file).unwrap();
    assert!(env.block_on(stream.collect()).is_err());
}

#[test]
fn oauth_invalid_grant_or_file_removal_closes_idle_session() {
    for removes_file in [false, true] {
        let env = TestEnv::new();
        let snowflake = Snowflake::start(&env);
        let lifetime_seconds = if removes_file { 3600 } else { 4 };
        let file = env.write(
            "grant/refresh",
            snowflake.create_oauth_grant(lifetime_seconds),
        );
        let token = format!("token = {}", oauth::write_source(&env, ""));
        let engine = Engine::start(&env);
        let sandbox = engine.create_sandbox(&snowflake.write_policy_with_service(&env, &token));
        // A refresh ends the previous access token, so a login that races with one fails.
        wait_until("a session", || {
            log_in(&sandbox);
            snowflake.open_session_count() > 0
        });
        if removes_file {
            fs::remove_file(file).unwrap();
        } else {
            snowflake.create_oauth_grant(lifetime_seconds);
        }
        wait_for_logout(&snowflake);
    }
}

/// Suspends every `open` of the file in `argv[1]` until it exits, by a fanotify permission event.
const SUSPEND_OPEN: &str = r#"
import ctypes, os, signal, sys
libc = ctypes.CDLL(None)
FAN_CLASS_CONTENT, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD = 4, 1, 0x10000, -100
group = libc.fanotify_init(FAN_CLASS_CONTENT, os.O_RDONLY)
with open(sys.argv[1], "ab", buffering=0) as file:
    mask = ctypes.c_uint64(FAN_OPEN_PERM)
    assert libc.fanotify_mark(group, FAN_MARK_ADD, mask, AT_FDCWD, sys.argv[1].encode()) == 0
    file.write(b"\n")
print("marked", file=sys.stderr, flush=True)
os.read(group, 4096)
print("suspended", file=sys.stderr, flush=True)
signal.pause()
"#;

#[test]
fn blocked_token_file_open_does_not_delay_other_sandbox() {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[API]).respond_with(|_| text(200, "hello"));
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--workers", "1"]);
    });
    let [blocked, neighbor] = ["blocked", "neighbor"].map(|name| {
        env.write(name, TOKEN);
        engine.create_sandbox(&env.write_policy(
            &format_api_service(&format!("{{ file = '{name}' }}")),
            &[&api],
        ))
    });
    let mut python = env.command("python3");
    python.args(["-c", SUSPEND_OPEN]).arg(env.path("blocked"));
    std::thread::scope(|scope| {
        let mut suspender = python.spawn_captured();
        suspender.wait_until("the mark", |process| process.stderr().contains("marked"));
        scope.spawn(|| call_api(&blocked));
        suspender.wait_until("an open", |process| process.stderr().contains("suspended"));
        assert_eq!(call_api(&neighbor).status, 200);
        engine.cli(&["list"]).assert_success();
    });
}
