//! Each change of a sandbox's access has one audit event.

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::{Value, json};

use crate::broker::Broker;

/// Stops `engine`, and returns the `event` and `service` of each lifecycle event of `sandbox_id`.
fn read_lifecycle(engine: &mut Engine, sandbox_id: &str) -> Value {
    engine.stop();
    let events = engine.audit().lifecycle_events().into_iter();
    events
        .inspect(|event| assert_eq!(event["sandbox"], sandbox_id))
        .map(|event| json!([event["event"], event["service"]]))
        .collect()
}

#[test]
fn attach_update_revocation_and_detach_log_one_event_each() {
    let env = TestEnv::new();
    let (mock, broker) = (Snowflake::start(&env), Broker::start(&env));
    let mut engine = Engine::start(&env);
    let sandbox = broker.attach_sandbox(&env, &engine, &mock);
    engine.update_policy(&sandbox, &broker.write_policy(&env, &mock));
    broker.set_status(403);
    broker.wait_for_polls();
    engine.stop();
    engine.restart();
    broker.wait_for_polls();
    engine.detach(&sandbox, &[]);
    engine.detach(&sandbox, &[]);

    let expected = json!([
        ["attached", null],
        ["updated", null],
        ["revoked", "snowflake"],
        ["detached", null]
    ]);
    assert_eq!(read_lifecycle(&mut engine, sandbox.id()), expected);
}

#[test]
fn expiry_logs_detached_event() {
    let env = TestEnv::new();
    let (mock, mut engine) = (Snowflake::start(&env), Engine::start(&env));
    let mut sandbox = Sandbox::new(&env);
    engine.attach(&mut sandbox, &mock.write_policy(&env, ""), &["--ttl", "1s"]);
    let path = format!("/v1/sandboxes/{}", sandbox.id());
    wait_until("the expiry", || {
        engine.call_api("GET", &path, None).json()["state"] == "expired"
    });
    let expected = json!([["attached", null], ["detached", null]]);
    assert_eq!(read_lifecycle(&mut engine, sandbox.id()), expected);
}
