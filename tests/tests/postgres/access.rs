//! What ends a session, and what a session outlives.

use std::fs;
use std::io::{Read, Write};

use nix::sys::signal::Signal;

use super::*;

#[test]
fn revocation_update_and_detach_end_sessions() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let [kept, updated, detached] = [(); 3].map(|()| create_sandbox(&env, &engine));
    let [mut kept_sleep, mut updated_sleep, mut detached_sleep] =
        [&kept, &updated, &detached].map(|sandbox| start_sleep(sandbox, &server));

    let routes = [(HOST, PORT)];
    let wider_policy = format!("{URL_SERVICE}\n[allow]\nhosts = ['example.com']");
    engine.update_policy(&kept, &env.write_policy_with_routes(&wider_policy, &routes));
    env.write("reader.url", postgres::format_url("reader"));
    let other_user = URL_SERVICE.replace("database.url", "reader.url");
    engine.update_policy(
        &updated,
        &env.write_policy_with_routes(&other_user, &routes),
    );
    assert!(!updated_sleep.wait().status.success());
    engine.detach(&detached, &[]);
    assert!(!detached_sleep.wait().status.success());
    wait_for_cancellation(&updated, &server);
    wait_for_cancellation(&detached, &server);
    assert!(kept_sleep.is_running() && is_sleeping(&kept, &server));

    fs::remove_file(env.path("database.url")).unwrap();
    assert!(!kept_sleep.wait().status.success());
    wait_for_cancellation(&kept, &server);
    assert_refused(&mut psql(&kept, "", "SELECT 1"), "was revoked");
    engine.audit().wait_for(|event| {
        event["message"] == "the credential was revoked" && event["injected_at"] == "password"
    });
}

#[test]
fn detach_cancels_statement_of_killed_client() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let mut sleep = start_sleep(&sandbox, &server);
    sleep.signal(Signal::SIGKILL);
    sleep.wait();
    assert_eq!(query(&sandbox, "", "SELECT 1"), "1");
    assert!(is_sleeping(&sandbox, &server));
    engine.detach(&sandbox, &[]);
    wait_for_cancellation(&sandbox, &server);
}

#[test]
fn update_ends_session_of_rotated_user_only_if_token_has_another_user() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let policy = write_policy(&env, &postgres::format_url("app"), PORT);
    let [kept, ended] = [(); 2].map(|()| engine.create_sandbox(&policy));
    let rotate_user = |user: &str, sandboxes: &[&Sandbox]| {
        let new_file = env.write("new.url", postgres::format_url(user));
        fs::rename(new_file, env.path("database.url")).unwrap();
        for sandbox in sandboxes {
            let query_user = || psql(sandbox, "", "SELECT user").run_to_exit().stdout;
            wait_until("the rotation", || query_user().trim_end() == user);
        }
    };
    rotate_user("reader", &[&kept, &ended]);
    let [mut kept_sleep, mut ended_sleep] = [&kept, &ended].map(|it| start_sleep(it, &server));
    engine.update_policy(&kept, &policy);
    rotate_user("app", &[&ended]);
    engine.update_policy(&ended, &policy);
    assert!(!ended_sleep.wait().status.success());
    assert!(kept_sleep.is_running() && is_sleeping(&kept, &server));
}

#[test]
fn rotated_url_can_change_user_but_not_server_or_database() {
    let env = TestEnv::new();
    let (_server, mut engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let wait_for_output = |expected: &str| {
        wait_until(expected, || {
            let output = psql(&sandbox, "", "SELECT user").run_to_exit();
            (output.stdout + &output.stderr).contains(expected)
        });
    };
    let url = postgres::format_url("reader");
    for other_url in [url.replace(HOST, "b.example.com"), url.replace("shop", "b")] {
        env.write("database.url", &url);
        wait_for_output("reader");
        env.write("database.url", other_url);
        wait_for_output("is now for another server or database");
    }
    engine.restart();
    wait_for_output("is now for another server or database");
    env.write("database.url", &url);
    wait_for_output("reader");
}

#[test]
fn session_is_audited_when_engine_is_killed() {
    let env = TestEnv::new();
    let (server, mut engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let _sleep = start_sleep(&sandbox, &server);
    engine.kill();
    engine.restart();
    let event = engine.audit().wait_for(|it| it["method"] == "SESSION");
    assert_eq!(event["decision"], "injected");
}

/// Logs in with psycopg, prints the cancel request that libpq would send, and runs a statement.
const PRINT_CANCEL_KEY: &str = r#"
import socket, sys, threading, psycopg

listener = socket.create_server(("127.0.0.1", 0))
def relay(source, target):
    while chunk := source.recv(65536):
        if (index := chunk.find(b"K\0\0\0\x0c")) >= 0:
            print("key", *chunk[index + 5 : index + 13], flush=True)
        target.sendall(chunk)
def accept():
    client, server = listener.accept()[0], socket.create_connection(("db.example.com", 5432))
    threading.Thread(target=relay, args=(client, server), daemon=True).start()
    relay(server, client)
threading.Thread(target=accept, daemon=True).start()
psycopg.connect(host="127.0.0.1", port=listener.getsockname()[1], sslmode="disable").execute(sys.argv[1])
"#;

#[test]
fn cancel_key_works_only_in_its_sandbox() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let [sandbox, other] = [(); 2].map(|()| create_sandbox(&env, &engine));
    let mut session = (sandbox.command(programs::bin("postgres-python", "python")))
        .args(["-c", PRINT_CANCEL_KEY, SLEEP])
        .spawn_captured();
    let is_sleeping =
        || server.query("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1";
    session.wait_until("the statement", |_| is_sleeping());
    let mut request = b"\0\0\0\x10\x04\xd2\x16\x2e".to_vec();
    request.extend((session.stdout().split_whitespace()).filter_map(|it| it.parse::<u8>().ok()));
    let send_cancel = |mut socket: std::net::TcpStream| {
        socket.write_all(&request).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    };

    send_cancel(std::net::TcpStream::connect(("127.0.0.1", PORT)).unwrap());
    send_cancel(other.tcp(HOST, 5432).unwrap());
    let audit = engine.audit();
    audit.wait_for(|it| it["method"] == "CANCEL" && it["reason"] == "foreign_credential");
    assert!(is_sleeping());

    send_cancel(sandbox.tcp(HOST, 5432).unwrap());
    assert!(session.wait().stderr.contains("QueryCanceled"));
    audit.wait_for(|it| it["method"] == "CANCEL" && it["decision"] == "forwarded");

    let mut sleep = start_sleep(&sandbox, &server);
    sleep.signal(Signal::SIGINT);
    assert!(sleep.wait().stderr.contains("canceling statement"));
}
