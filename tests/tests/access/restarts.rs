//! Revocations and result URLs are stored, and records are durable.

use std::fs;

use http::Uri;
use interceptor_tests::snowflake::sql::{CHUNK_KEY, CHUNK_KEY_HEADER};
use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use nix::mount::{MsFlags, mount};

use crate::broker::{Broker, STAGE_HOST};

#[test]
fn revocation_survives_restart_while_broker_is_down() {
    let env = TestEnv::new();
    let (mock, broker) = (Snowflake::start(&env), Broker::start(&env));
    let mut engine = Engine::start(&env);
    let sandbox = broker.attach_sandbox(&env, &engine, &mock);
    let upload = || (sandbox.http1(STAGE_HOST)).call("PUT", "/alice/part", &[], "rows");
    assert_eq!(upload().text(), "stored");

    broker.set_status(403);
    broker.wait_for_polls();
    broker.set_status(503);
    engine.restart();
    upload().assert_refused("credential_unavailable");
    broker.wait_for_polls();
    upload().assert_refused("credential_unavailable");
    assert_eq!(broker.stage.requests().len(), 1);

    broker.set_status(200);
    wait_until("the stage to reopen", || upload().status == 200);
    broker.wait_for_polls();
    broker.set_status(503);
    engine.restart();
    assert_eq!(upload().text(), "stored");
}

/// Returns the `fsync` calls of an attach and a detach, with the path of each descriptor.
fn trace_fsync_calls(env: &TestEnv, engine: &mut Engine) -> String {
    let pid = engine.process().id().to_string();
    let mut strace = env.command("strace");
    let mut strace = strace
        .args(["-fy", "-e", "trace=fsync", "-p", &pid])
        .spawn_captured();
    strace.wait_for_output("attached");
    let sandbox = engine.create_sandbox(&env.write_policy("", &[]));
    engine.detach(&sandbox, &["--release"]);
    engine.kill();
    strace.wait().stderr
}

#[test]
fn record_is_synced_only_on_disk() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let calls = trace_fsync_calls(&env, &mut engine);
    assert!(!calls.contains("/state/sandboxes"), "{calls}");

    // The engine treats an overlay as a disk.
    let [lower, upper, work] = ["lower", "upper", "overlay"].map(|name| {
        fs::create_dir(env.path(name)).unwrap();
        env.path(name).display().to_string()
    });
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work}");
    let (overlay, target) = (Some("overlay"), engine.state_dir());
    mount(overlay, &target, overlay, MsFlags::empty(), Some(&*options)).unwrap();
    engine.restart();
    let calls = trace_fsync_calls(&env, &mut engine);
    for path in [".new>", "/state/sandboxes>", "/state/closing>"] {
        assert!(calls.contains(path), "{path}: {calls}");
    }
}

#[test]
fn result_urls_survive_kill() {
    let env = TestEnv::new();
    let (_mock, mut engine, sandbox) = start_fixture(&env, "");
    // The engine buffers a small reply, and parses a large one as it streams.
    for inline_row_count in [1, 1024] {
        let sql = format!("SELECT * FROM CHUNKS({inline_row_count}, 2, 1)");
        let reply = RawDriver::logged_in(&sandbox).query(&sql);
        engine.restart();

        let mut storage = sandbox.http1(STORAGE_HOST);
        let headers = [(CHUNK_KEY_HEADER, CHUNK_KEY)];
        for index in 0..2 {
            let url = &reply.json()["data"]["chunks"][index]["url"];
            let url: Uri = url.as_str().unwrap().parse().unwrap();
            let target = url.path_and_query().unwrap().as_str();
            assert_eq!(storage.call("GET", target, &headers, "").status, 200);
        }
        storage
            .call("GET", "/other", &headers, "")
            .assert_refused("route_not_allowed");
    }
}
