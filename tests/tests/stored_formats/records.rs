//! Sandboxes that the release left attached or blocked: their records together with their pins.

use std::fs;
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use interceptor_tests::sockets::{AddressFamily, SocketType};
use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;
use crate::pins::{PIN_DIRECTORY, install_pins};

#[track_caller]
fn assert_status(env: &TestEnv, id: &str, expected_state: &str, sandbox: &Sandbox) {
    let status = get_status(env, id);
    assert_eq!(status["state"], expected_state, "{status}");
    assert_eq!(status["subject"], "alice");
    assert_eq!(status["labels"], json!({ "team": "data" }));
    assert_eq!(status["cgroup"], json!(sandbox.cgroup().path()));
}

#[track_caller]
fn assert_no_cgroup_pins() {
    let entries = fs::read_dir(format!("{PIN_DIRECTORY}/cgroups")).unwrap();
    assert_eq!(entries.count(), 0);
}

#[test]
fn attached_sandbox_is_adopted_and_keeps_its_connections() {
    let env = TestEnv::new();
    let server = start_api_server(&env);
    let mut sandbox = Sandbox::new(&env);
    install_record("attached", &mut sandbox);
    install_pins(&env, "attached", &sandbox);

    // This connection survives only if the engine reads the tag in the pinned map value.
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 5000));
    let socket = sandbox
        .socket(AddressFamily::INET, SocketType::STREAM, None)
        .unwrap();
    rustix::net::bind(&socket, &address).unwrap();
    rustix::net::listen(&socket, 1).unwrap();
    let mut client = sandbox.connect(address).unwrap();
    let (mut accepted, _) = TcpListener::from(socket).accept().unwrap();
    accepted.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();

    let _engine = start_engine(&env);
    assert_status(&env, "attached", "attached", &sandbox);
    assert_eq!(api::get(&sandbox, "/").text(), "hello");
    assert_last_bearer(&server, api::TOKEN);
    let headers = [("authorization", &*api::bearer_header(&sandbox))];
    let reply = sandbox.http1(api::HOST).call("DELETE", "/", &headers, "");
    reply.assert_refused("route_not_allowed");
    client.write_all(b"still open").unwrap();
    raw_io::read_until(&mut accepted, "still open");

    env.interceptor(&["detach", "attached", "--release"])
        .assert_success();
    assert_no_cgroup_pins();
    // With no program left to redirect it, this namespace has no route.
    let error = sandbox
        .connect(([198, 51, 100, 1], 443).into())
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn detached_sandbox_stays_blocked_until_released() {
    assert_blocked_until_released("detached");
}

#[test]
fn expired_sandbox_stays_blocked_until_released() {
    assert_blocked_until_released("expired");
}

/// `state` is also the id of the stored sandbox.
fn assert_blocked_until_released(state: &str) {
    let env = TestEnv::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sandbox = Sandbox::on_host_network(&env);
    install_record(state, &mut sandbox);
    let connect = || {
        let result = sandbox.connect(listener.local_addr().unwrap());
        result.map(drop).map_err(|error| error.kind())
    };
    assert_eq!(connect(), Ok(()));
    install_pins(&env, state, &sandbox);
    assert_eq!(connect(), Err(ErrorKind::PermissionDenied));

    let _engine = start_engine(&env);
    assert_status(&env, state, state, &sandbox);
    assert_eq!(connect(), Err(ErrorKind::PermissionDenied));

    env.interceptor(&["detach", state, "--release"])
        .assert_success();
    assert_eq!(connect(), Ok(()));
    assert!(get_status(&env, state).is_null());
    assert_no_cgroup_pins();
}
