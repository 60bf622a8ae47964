//! An audit log with every kind of event and decision, and with aggregated lines.

use interceptor_tests::*;
use serde_json::Value;

use crate::fixture::*;

#[test]
fn logs_command_shows_every_stored_event() {
    let env = TestEnv::new();
    let stored = read_fixture("audit.jsonl");
    let path = env.write("audit.jsonl", &stored);
    let run_logs = |options: &[&str]| {
        let mut logs = env.interceptor(&["logs", "--audit-log"]);
        let output = logs.arg(&path).args(options).assert_success();
        assert_eq!(output.stderr, "");
        output.stdout
    };
    assert_eq!(run_logs(&["--json"]), stored);
    assert_eq!(run_logs(&["--json", "--subject", "alice"]), stored);

    let (shown, events) = (run_logs(&[]), AuditLog::new(path.clone()).events());
    assert_eq!(shown.lines().count(), events.len());
    for (line, event) in shown.lines().zip(&events) {
        let keys = "sandbox decision method host path reason message remedy injected_at";
        for value in keys.split(' ').filter_map(|key| event[key].as_str()) {
            assert!(line.contains(value), "no {value:?} in {line:?}");
        }
    }
    assert!(shown.contains("(10 times)"), "{shown}");

    let matching = run_logs(&["--json", "--reason", "route_not_allowed"]);
    let matching: Value = serde_json::from_str(&matching).unwrap();
    assert_eq!(matching["method"], "DELETE");
}

#[test]
fn engine_appends_to_stored_log_with_the_same_fields() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let stored = read_fixture("audit.jsonl");
    let log = AuditLog::new(env.write("audit.jsonl", &stored));
    let policy = api::write_policy(&env, "", &[&server]);
    let mut engine = Engine::start(&env);
    engine.stop();
    std::fs::copy(log.path(), engine.audit().path()).unwrap();
    engine.restart();

    let mut sandbox = Sandbox::new(&env);
    engine.attach(
        &mut sandbox,
        &policy,
        &["--subject=alice", "--label=team=data"],
    );
    assert_eq!(api::get(&sandbox, "/v1/items").text(), "hello");
    let new_event = engine
        .audit()
        .wait_for(|event| event["sandbox"] == sandbox.id());
    assert!(engine.audit().text().starts_with(&stored));
    for (key, stored_value) in log.events()[0].as_object().unwrap() {
        let value = new_event
            .get(key)
            .unwrap_or_else(|| panic!("no {key} in {new_event}"));
        if !["time", "sandbox", "duration_ms"].contains(&key.as_str()) {
            assert_eq!(value, stored_value, "{key}");
        }
    }
}
