//! Replacing an attached sandbox's policy and credential.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use interceptor_tests::sockets::{AddressFamily, SocketType};
use interceptor_tests::*;

use crate::fixture::*;

const NEW_TOKEN: &str = "new-token-0123456789";

fn build_update_command(engine: &Engine, sandbox: &Sandbox, policy: &Path) -> Command {
    let mut command = engine.update_command(sandbox, policy);
    command.env("NEW_KEY", NEW_TOKEN);
    command
}

#[test]
fn update_replaces_credential_and_keeps_placeholder() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    let attached = engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let ca = sandbox.ca_pem();
    fixture.assert_served(&sandbox, TOKEN);

    let policy = fixture.write_policy_with(r#"token = { env = "NEW_KEY" }"#);
    assert_eq!(
        build_update_command(&engine, &sandbox, &policy)
            .assert_success()
            .json(),
        attached
    );
    assert_eq!(sandbox.ca_pem(), ca);
    fixture.assert_served(&sandbox, NEW_TOKEN);
    engine.restart();
    fixture.assert_served(&sandbox, NEW_TOKEN);
}

#[test]
fn update_ends_denied_streams_and_keeps_allowed_streams() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let forbidden = StreamingRequest::open_stream(&sandbox, "/stream/private");
    let allowed = StreamingRequest::open_stream(&sandbox, "/stream/public");
    let mut idle = sandbox.http2(HOST);
    assert_eq!(idle.get("/private").status, 200);

    let policy = fixture
        .write_policy_with("token = { file = \"token\" }\nroutes.allow = [\"GET /stream/public\"]");
    build_update_command(&engine, &sandbox, &policy).assert_success();
    assert!(!forbidden.read_to_end().contains("last"));
    idle.get("/private").assert_refused("route_not_allowed");
    fixture.finish_streams();
    assert!(allowed.read_to_end().contains("last"));

    let allowed = StreamingRequest::open_stream(&sandbox, "/stream/public");
    build_update_command(&engine, &sandbox, &env.write("empty.toml", "")).assert_success();
    assert!(!allowed.read_to_end().contains("last"));
    assert_eq!(sandbox.resolve(HOST), Some(REFUSED_ADDRESS));
}

#[test]
fn added_service_keeps_placeholder_across_restart() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &env.write("empty.toml", ""), &[]);

    let setup = build_update_command(&engine, &sandbox, &fixture.write_policy())
        .assert_success()
        .json();
    sandbox.set_env(&setup["env"]);
    fixture.assert_served(&sandbox, TOKEN);
    engine.restart();
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn update_opens_and_closes_inbound_ports() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let [closed, open] = ["", "[allow]\ninbound = [3000]"].map(|toml| env.write_policy(toml, &[]));
    let mut sandbox = Sandbox::on_host_network(&env);
    engine.attach(&mut sandbox, &closed, &[]);
    let address = SocketAddr::from(([127, 0, 0, 1], 3000));
    let server = sandbox
        .socket(AddressFamily::INET, SocketType::STREAM, None)
        .unwrap();
    rustix::net::bind(&server, &address).unwrap();
    rustix::net::listen(&server, 8).unwrap();
    let can_connect_inbound = |timeout| TcpStream::connect_timeout(&address, timeout).is_ok();

    for _ in 0..2 {
        assert!(!can_connect_inbound(Duration::from_millis(200)));
        build_update_command(&engine, &sandbox, &open).assert_success();
        assert!(can_connect_inbound(TEST_TIMEOUT));
        build_update_command(&engine, &sandbox, &closed).assert_success();
    }
}

#[test]
fn failed_update_changes_no_state() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let record = fs::read(get_record_path(&engine, &sandbox)).unwrap();

    for invalid_toml in [
        r#"tokn = { file = "token" }"#,
        r#"token = { file = "absent" }"#,
    ] {
        build_update_command(&engine, &sandbox, &fixture.write_policy_with(invalid_toml))
            .assert_failure();
    }
    // A valid policy that can't be saved: a directory occupies the record's temporary path.
    let temp_path = get_record_path(&engine, &sandbox).with_extension("new");
    fs::create_dir(&temp_path).unwrap();
    let failed_update =
        build_update_command(&engine, &sandbox, &env.write("empty.toml", "")).assert_failure();
    assert!(
        failed_update.stderr.contains("cannot save"),
        "{failed_update:?}"
    );
    fs::remove_dir(temp_path).unwrap();

    assert_eq!(
        fs::read(get_record_path(&engine, &sandbox)).unwrap(),
        record
    );
    fixture.finish_streams();
    assert!(stream.read_to_end().contains("last"));
    fixture.assert_served(&sandbox, TOKEN);
    engine.restart();
    fixture.assert_served(&sandbox, TOKEN);
}
