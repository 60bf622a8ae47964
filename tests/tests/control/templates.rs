//! Sandboxes that get their CA and placeholders from a stored template.

use std::fs;
use std::os::unix::fs::MetadataExt;

use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;
use crate::pools::{assert_unbound, format_token, start_broker, write_broker_policy};

fn save_template(engine: &Engine, name: &str, sandbox: &Sandbox) -> BufferedResponse {
    let body = json!({ "sandbox": sandbox.id() });
    engine.call_api("PUT", &format!("/v1/templates/{name}"), Some(&body))
}

#[test]
fn clones_share_ca_and_placeholders_but_not_credentials() {
    let env = TestEnv::new();
    let (fixture, broker) = (ControlFixture::new(&env), start_broker(&env));
    let mut engine = Engine::start(&env);
    let policy = write_broker_policy(&env, &fixture, &broker);
    let mut source = Sandbox::new(&env);
    engine.attach(&mut source, &policy, &["--unbound"]);
    let save = ["template", "save", "base", source.id()];
    let template = engine.cli(&save).assert_success().json();
    let expected =
        json!({ "name": "base", "sandbox": source.id(), "unbound": true, "subject": null });
    assert_eq!(template, expected);
    let directory = fs::metadata(engine.state_dir().join("templates")).unwrap();
    assert_eq!(directory.mode() & 0o777, 0o700);
    engine.restart();
    engine.replace();
    let list = engine.cli(&["template", "list"]).assert_success().json();
    assert_eq!(list, json!({ "templates": [expected] }));

    let [alice, bob, carol] = ["--subject=alice", "--subject=bob", "--unbound"].map(|option| {
        let mut clone = match option {
            "--subject=alice" => Sandbox::new(&env),
            _ => Sandbox::behind_veth(&env),
        };
        engine.attach(&mut clone, &policy, &["--template=base", option]);
        assert_eq!(clone.ca_pem(), source.ca_pem());
        assert_eq!(clone.env("API_KEY"), source.env("API_KEY"));
        clone
    });
    assert_unbound(&carol);
    let bind = ["bind", carol.id(), "--subject=carol"];
    engine.cli(&bind).assert_success();
    let deleted = engine.cli(&["template", "delete", "base"]).assert_success();
    assert_eq!(deleted.json(), json!({ "deleted": ["base"] }));
    let assert_separate = || {
        for (clone, subject) in [(&alice, "alice"), (&bob, "bob"), (&carol, "carol")] {
            fixture.assert_served(clone, &format_token(subject));
        }
        assert_unbound(&source);
    };
    assert_separate();
    engine.restart();
    assert_separate();
    engine.replace();
    assert_separate();

    engine.detach(&source, &[]);
    engine.detach(&alice, &[]);
    fixture.assert_blocked(&alice);
    fixture.assert_served(&bob, &format_token("bob"));
    let mut attach_again = engine.attach_command(&bob, &policy);
    (attach_again.args(["--template=base", "--subject=bob"])).assert_success();
    let body = json!({ "policy": {}, "template": "base" });
    let response = engine.call_api("PUT", "/v1/sandboxes/late", Some(&body));
    assert_error(&response, 404, "not_found");
}

#[test]
fn template_of_bound_sandbox_is_refused_for_other_subjects() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut source = Sandbox::new(&env);
    engine.attach(&mut source, &fixture.write_policy(), &["--unbound"]);
    for _ in 0..2 {
        assert_eq!(save_template(&engine, "before", &source).status, 200);
    }
    let bind = ["bind", source.id(), "--subject=alice"];
    engine.cli(&bind).assert_success();
    assert_error(&save_template(&engine, "before", &source), 409, "conflict");
    assert_eq!(save_template(&engine, "alice", &source).status, 200);
    let anonymous = engine.create_sandbox(&fixture.write_policy());
    assert_error(
        &save_template(&engine, "alice", &anonymous),
        409,
        "conflict",
    );
    assert_eq!(save_template(&engine, "anonymous", &anonymous).status, 200);

    for (template, subject, is_unbound, expected_status) in [
        ("alice", Some("alice"), false, 200),
        ("alice", Some("bob"), false, 409),
        ("alice", None, false, 409),
        ("alice", None, true, 409),
        ("anonymous", None, false, 200),
        ("anonymous", Some("bob"), false, 409),
        ("anonymous", None, true, 409),
        ("before", Some("bob"), false, 200),
    ] {
        let body = json!({ "policy": {}, "template": template, "subject": subject, "unbound": is_unbound });
        let url = format!("/v1/sandboxes/{}", env.unique_name("clone"));
        let response = engine.call_api("PUT", &url, Some(&body));
        assert_eq!(response.status, expected_status, "{body}: {response:?}");
    }

    let mut policy = fixture.build_policy_json(TOKEN);
    policy["service"]["api"]["placeholder"] = json!("x".repeat(72));
    let body = json!({ "policy": policy, "template": "before" });
    let response = engine.call_api("PUT", "/v1/sandboxes/other", Some(&body));
    assert_error(&response, 409, "conflict");
}

#[test]
fn clone_does_not_inherit_handles() {
    const ISSUED: &str = "issued-7Hq2xK9mP4vT0123";
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| match request.path() {
        "/login" => json(200, &json!({ "id": ISSUED })),
        _ => text(200, "hello"),
    });
    let seal = "seal = { route = 'POST /login', json = 'id' }";
    let policy = api::write_policy(&env, seal, &[&server]);
    let mut engine = Engine::start(&env);
    let source = engine.create_sandbox(&policy);
    assert_eq!(save_template(&engine, "base", &source).status, 200);
    let [first, second] = [(); 2].map(|()| {
        let mut clone = Sandbox::new(&env);
        engine.attach(&mut clone, &policy, &["--template=base"]);
        clone
    });
    let sandboxes = [&source, &first, &second];
    let handles = sandboxes.map(|sandbox| {
        let headers = [("authorization", &*api::bearer_header(sandbox))];
        let reply = sandbox.http1(HOST).call("POST", "/login", &headers, "");
        format!("Bearer {}", reply.json()["id"].as_str().unwrap())
    });
    engine.restart();

    for (owner_index, handle) in handles.iter().enumerate() {
        for (index, sandbox) in sandboxes.iter().enumerate() {
            let path = env.unique_name("/probe");
            let headers = [("authorization", handle.as_str())];
            sandbox.http1(HOST).call("GET", &path, &headers, "");
            let has_secret = server.requests().iter().any(|request| {
                let authorization = request.header("authorization").unwrap_or_default();
                request.path() == path && authorization.contains(ISSUED)
            });
            assert_eq!(has_secret, index == owner_index, "{owner_index} {index}");
        }
    }
}

#[test]
fn damaged_template_is_reported_without_its_content() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let source = engine.create_sandbox(&env.write("empty.toml", ""));
    for name in ["damaged", "intact"] {
        assert_eq!(save_template(&engine, name, &source).status, 200);
    }
    let path = engine.state_dir().join("templates/damaged.json");
    fs::write(&path, r#"{"version":"PRIVATE KEY"}"#).unwrap();

    let body = json!({ "policy": {}, "template": "damaged" });
    let response = engine.call_api("PUT", "/v1/sandboxes/clone", Some(&body));
    assert_error(&response, 500, "internal");
    let message = response.text();
    assert!(message.contains("damaged near") && !message.contains("PRIVATE"));
    let list = engine.call_api("GET", "/v1/templates", None).json();
    assert_eq!(list["templates"][0]["name"], "intact");
    engine.call_api("DELETE", "/v1/templates/damaged", None);
    assert!(!path.exists());
}
