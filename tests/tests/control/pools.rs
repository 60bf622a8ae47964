//! Unbound sandboxes, renewals of a time to live, and the filters of `list`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use interceptor_tests::snowflake::{self, Snowflake};
use interceptor_tests::*;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::fixture::*;

const BROKER_HOST: &str = "broker.example.com";
const BROKER_SOURCE: &str = "token.broker = 'https://broker.example.com/token'";

pub fn format_token(subject: &str) -> String {
    format!("token-of-{subject}-0123456789")
}

/// Starts a broker that has a token for each subject except `unknown`. Each response takes one of
/// the `permits`.
fn start_gated_broker(env: &TestEnv, permits: Arc<Semaphore>) -> MockServer {
    MockServer::tls(env, &[BROKER_HOST]).respond_with_async(move |request| {
        let (permits, body) = (permits.clone(), request.json());
        async move {
            permits.acquire().await.unwrap().forget();
            match body["subject"].as_str().unwrap() {
                "unknown" => json(403, &json!({})),
                subject => json(200, &json!({ "token": format_token(subject) })),
            }
        }
    })
}

pub fn start_broker(env: &TestEnv) -> MockServer {
    start_gated_broker(env, Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)))
}

/// Writes a policy whose service gets its token from `broker`.
pub fn write_broker_policy(
    env: &TestEnv,
    fixture: &ControlFixture,
    broker: &MockServer,
) -> PathBuf {
    let service = format!("hosts = '{HOST}'\ninject = 'bearer'\nenv = 'API_KEY'\n{BROKER_SOURCE}");
    let toml = format!("[service.api]\n{service}");
    env.write_policy(&toml, &[&fixture.api, broker])
}

#[track_caller]
pub fn assert_unbound(sandbox: &Sandbox) {
    let response = get(sandbox, "/");
    response.assert_refused("credential_unavailable");
    assert!(response.text().contains("is bound"), "{response:?}");
}

fn call_bind(engine: &Engine, sandbox: &Sandbox, body: Value) -> BufferedResponse {
    let url = format_sandbox_url(sandbox) + "/subject";
    engine.call_api("PUT", &url, Some(&body))
}

fn get_status(engine: &Engine, sandbox: &Sandbox) -> Value {
    (engine.call_api("GET", &format_sandbox_url(sandbox), None)).json()
}

#[test]
fn unbound_sandbox_has_no_credential_until_bound() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let policy = fixture.write_policy();
    let attached = engine.attach(&mut sandbox, &policy, &["--unbound", "--label=pool=a"]);
    assert_unbound(&sandbox);
    engine.update_policy(&sandbox, &policy);
    assert_unbound(&sandbox);
    engine.attach(&mut sandbox, &policy, &["--unbound", "--label=pool=a"]);
    assert_unbound(&sandbox);
    engine.restart();
    assert_unbound(&sandbox);
    engine.replace();
    assert_unbound(&sandbox);
    assert_eq!(fixture.api.requests().len(), 0);
    // An engine that reads only version 1 must not restore it, because it would open the source.
    let read_version = |engine: &Engine| {
        let record = fs::read(get_record_path(engine, &sandbox)).unwrap();
        serde_json::from_slice::<Value>(&record).unwrap()["version"].clone()
    };
    assert_eq!(read_version(&engine), 2);

    let mut connection = sandbox.http2(HOST);
    let bind = ["bind", sandbox.id(), "--subject=alice", "--label=job=42"];
    assert_eq!(engine.cli(&bind).assert_success().json(), attached);
    let bearer = api::bearer_header(&sandbox);
    let response = connection.call("GET", "/first", &[("authorization", &bearer)], "");
    assert_eq!(response.text(), "hello");
    let event = engine.audit().wait_for(|event| event["path"] == "/first");
    assert_eq!(event["subject"], "alice");
    assert_eq!(event["labels"], json!({ "job": "42", "pool": "a" }));
    wait_until("the lifecycle event", || {
        let mut events = engine.audit().lifecycle_events().into_iter();
        events.any(|event| event["event"] == "bound" && event["subject"] == "alice")
    });
    assert_eq!(read_version(&engine), 1);

    engine.replace();
    fixture.assert_served(&sandbox, TOKEN);
    engine.restart();
    fixture.assert_served(&sandbox, TOKEN);
    engine.cli(&["detach", "--subject=alice"]).assert_success();
    fixture.assert_blocked(&sandbox);
}

#[test]
fn bind_succeeds_for_only_one_subject() {
    let env = TestEnv::new();
    let (fixture, broker) = (ControlFixture::new(&env), start_broker(&env));
    let mut engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let policy = write_broker_policy(&env, &fixture, &broker);
    engine.attach(&mut sandbox, &policy, &["--unbound"]);
    assert_unbound(&sandbox);
    assert_eq!(broker.requests().len(), 0);

    for (subject, status, code) in [
        ("unknown", 422, "credential_unavailable"),
        ("", 400, "invalid_request"),
        ("a\nb", 400, "invalid_request"),
    ] {
        let response = call_bind(&engine, &sandbox, json!({ "subject": subject }));
        assert_error(&response, status, code);
        assert_unbound(&sandbox);
    }
    for _ in 0..2 {
        let response = call_bind(&engine, &sandbox, json!({ "subject": "alice" }));
        assert_eq!(response.status, 200, "{response:?}");
    }
    engine.restart();
    for body in [
        json!({ "subject": "bob" }),
        json!({ "subject": "alice", "labels": { "new": "label" } }),
        json!({ "subject": "alice", "policy": {} }),
    ] {
        assert_error(&call_bind(&engine, &sandbox, body), 409, "conflict");
    }
    let mut attach_again = engine.attach_command(&sandbox, &policy);
    assert!(!attach_again.arg("--unbound").run_to_exit().status.success());
    fixture.assert_served(&sandbox, &format_token("alice"));

    let anonymous = engine.create_sandbox(&fixture.write_policy());
    let response = call_bind(&engine, &anonymous, json!({ "subject": "alice" }));
    assert_error(&response, 409, "conflict");
    let contradiction = json!({ "policy": {}, "unbound": true, "subject": "alice" });
    let response = engine.call_api("PUT", "/v1/sandboxes/other", Some(&contradiction));
    assert_error(&response, 400, "invalid_request");
}

#[test]
fn concurrent_binds_select_one_subject_and_keep_concurrent_update() {
    let env = TestEnv::new();
    let permits = Arc::new(Semaphore::new(0));
    let fixture = ControlFixture::new(&env);
    let broker = start_gated_broker(&env, permits.clone());
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let policy = write_broker_policy(&env, &fixture, &broker);
    engine.attach(&mut sandbox, &policy, &["--unbound"]);

    let subjects = ["alice", "bob"];
    let binds = subjects.map(|subject| {
        (engine.cli(&["bind", sandbox.id(), "--subject", subject])).spawn_captured()
    });
    wait_until("both fetches", || broker.requests().len() >= 2);
    let url = format_sandbox_url(&sandbox) + "/policy";
    let mut update = engine.call_api("GET", &url, None).json();
    update["policy"]["service"]["api"]["routes"] = json!({ "deny": ["* /private"] });
    put(&engine, &url, &update);
    permits.add_permits(1000);

    let results = binds.map(|mut bind| bind.wait().status.success());
    assert_ne!(results[0], results[1]);
    let subject = subjects[usize::from(results[1])];
    assert_eq!(get_status(&engine, &sandbox)["subject"], subject);
    fixture.assert_served(&sandbox, &format_token(subject));
    get(&sandbox, "/private").assert_refused("route_not_allowed");
}

#[test]
fn bind_with_policy_passes_token_by_value() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    // The source of an unbound sandbox need not exist.
    let policy = fixture.write_policy_with("token.file = 'missing'");
    engine.attach(&mut sandbox, &policy, &["--unbound"]);
    let body =
        json!({ "subject": "alice", "policy": fixture.build_policy_json("value-0123456789") });
    assert_eq!(call_bind(&engine, &sandbox, body).status, 200);
    fixture.assert_served(&sandbox, "value-0123456789");
    engine.restart();
    fixture.assert_served(&sandbox, "value-0123456789");
}

#[test]
fn bind_adds_snowflake_account_from_broker() {
    let env = TestEnv::new();
    let account = Snowflake::start(&env);
    let account_url = format!("https://{}", snowflake::HOST);
    let grant = json!({ "token": snowflake::TOKEN, "account_url": account_url });
    let broker = MockServer::tls(&env, &[BROKER_HOST]).respond_with(move |_| json(200, &grant));
    let toml = format!("[service.snowflake]\n{BROKER_SOURCE}");
    let policy = env.write_policy(&toml, &[&account.server, &broker]);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let attached = engine.attach(&mut sandbox, &policy, &["--unbound"]);
    assert_eq!(attached["env"].get("SNOWFLAKE_ACCOUNT"), None);

    let bound = call_bind(&engine, &sandbox, json!({ "subject": "alice" })).json();
    assert_eq!(bound["env"]["SNOWFLAKE_ACCOUNT"], snowflake::ACCOUNT);
    let connections = fs::read_to_string(sandbox.kit().join("connections.toml")).unwrap();
    assert!(connections.contains(snowflake::HOST), "{connections}");
    log_in(&sandbox, &account);
}

#[test]
fn renew_moves_expiry_across_restarts_and_cannot_revive() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let (mut sandbox, policy) = (Sandbox::new(&env), fixture.write_policy());
    engine.attach(&mut sandbox, &policy, &["--ttl=1h"]);
    let get_expiry = |status: Value| status["expires_at"].as_str().unwrap().to_owned();
    let initial_expiry = get_expiry(get_status(&engine, &sandbox));
    let renew = |engine: &Engine, ttl| engine.cli(&["renew", sandbox.id(), "--ttl", ttl]);
    let renewed_expiry = get_expiry(renew(&engine, "8h").assert_success().json());
    assert!(renewed_expiry > initial_expiry);
    let mut attach_again = engine.attach_command(&sandbox, &policy);
    attach_again.arg("--ttl=1h").assert_success();
    engine.restart();
    engine.replace();
    assert_eq!(get_expiry(get_status(&engine, &sandbox)), renewed_expiry);
    fixture.assert_served(&sandbox, TOKEN);

    renew(&engine, "1s").assert_success();
    wait_until("the expiry", || {
        get_state(&engine, &sandbox).unwrap() == "expired"
    });
    let url = format_sandbox_url(&sandbox) + "/ttl";
    let response = engine.call_api("PUT", &url, Some(&json!({ "ttl_seconds": 3600 })));
    assert_error(&response, 409, "sandbox_blocked");
    fixture.assert_blocked(&sandbox);
}

#[test]
fn renewed_sandbox_outlives_its_original_expiry() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let create = |id: &str| {
        let body = json!({ "policy": {}, "ttl_seconds": 2 });
        put(&engine, &format!("/v1/sandboxes/{id}"), &body);
    };
    let get_status = |id: &str| engine.call_api("GET", &format!("/v1/sandboxes/{id}"), None);
    // On a loaded machine, the sandbox can expire before the renewal.
    wait_until("a renewal", || {
        create("renewed");
        let body = json!({ "ttl_seconds": 3600 });
        (engine.call_api("PUT", "/v1/sandboxes/renewed/ttl", Some(&body))).status == 200
    });
    create("control");
    wait_until("the control to expire", || {
        get_status("control").status == 404
    });
    let status = get_status("renewed").json();
    let expires_at = humantime::parse_rfc3339(status["expires_at"].as_str().unwrap());
    assert!(expires_at.unwrap() > SystemTime::now());
}

#[test]
fn list_returns_sandboxes_that_match_every_filter() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let policy = env.write("empty.toml", "");
    for options in [
        &["--id=a", "--subject=a+b@example.com", "--label=team=x=1"][..],
        &["--id=b", "--subject=bob", "--label=team=x=1", "--label=n="],
        &["--id=c", "--unbound", "--label=team=y"],
    ] {
        let mut prepare = engine.cli(&["prepare"]);
        prepare
            .args(options)
            .arg("--policy")
            .arg(&policy)
            .assert_success();
    }
    let mut detached = Sandbox::new(&env);
    engine.attach(&mut detached, &policy, &["--subject=bob"]);
    engine.detach(&detached, &[]);

    for (options, expected_ids) in [
        (&[][..], &["a", "b", "c", detached.id()][..]),
        (&["--subject=a+b@example.com"], &["a"]),
        (&["--subject=bob"], &["b", detached.id()]),
        (&["--subject=bob", "--state=detached"], &[detached.id()]),
        (&["--state=prepared"], &["a", "b", "c"]),
        (&["--label=team=x=1"], &["a", "b"]),
        (&["--label=team=x=1", "--label=n="], &["b"]),
        (&["--label=team=x"], &[]),
        (&["--unbound"], &["c"]),
    ] {
        let mut list = engine.cli(&["list", "--json"]);
        let list = list.args(options).assert_success().json();
        let sandboxes = list["sandboxes"].as_array().unwrap().iter();
        let ids = Vec::from_iter(sandboxes.map(|it| it["id"].as_str().unwrap()));
        assert_eq!(ids, expected_ids, "{options:?}");
    }
    let table = engine.cli(&["list", "--unbound"]).assert_success().stdout;
    assert!(table.contains("(unbound)"), "{table}");
}
