//! The control API and its CLI clients, with valid and invalid input.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread;

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::*;

const OPENAPI: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json");

#[test]
fn api_calls_match_openapi_schema() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let (sandbox, container) = (Sandbox::new(&env), Sandbox::new(&env));
    let policy = json!({ "policy": fixture.build_policy_json(TOKEN) });
    let mut attach = build_attach_body(&sandbox, fixture.build_policy_json(TOKEN));
    attach["subject"] = json!("alice");
    attach["labels"] = json!({ "team": "data" });
    attach["ttl_seconds"] = json!(3600);

    let mut exchanges = Vec::new();
    let mut call = |method: &str, template: &str, id: &str, body: Option<&Value>, status: u16| {
        let response = engine.call_api(
            method,
            &template.replace("{id}", id).replace("{name}", id),
            body,
        );
        assert_eq!(response.status, status, "{method} {template}: {response:?}");
        let media_type = response.header("content-type").unwrap().split(';').next();
        exchanges.push(json!({
            "method": method.to_lowercase(),
            "path": template.split('?').next(),
            "request": body,
            "status": status,
            "media_type": media_type,
            "response": serde_json::from_slice(&response.body).unwrap_or(json!(response.text())),
        }));
    };
    let sandbox_path = "/v1/sandboxes/{id}";
    call("PUT", sandbox_path, "a", Some(&attach), 200);
    call("PUT", sandbox_path, "b", Some(&policy), 200);
    call("PUT", sandbox_path, "a", Some(&policy), 409);
    let placement_path = "/v1/sandboxes/{id}/placement";
    call(
        "PUT",
        placement_path,
        "b",
        Some(&build_placement(&container)),
        200,
    );
    call("PUT", "/v1/sandboxes/{id}/policy", "a", Some(&policy), 200);
    call("GET", "/v1/sandboxes/{id}/policy", "a", None, 200);
    call("GET", "/v1/sandboxes/{id}/kit", "a", None, 200);
    call(
        "GET",
        "/v1/sandboxes/{id}/kit?format=cloud-init",
        "a",
        None,
        200,
    );
    let (binding, renewal) = (
        json!({ "subject": "alice" }),
        json!({ "ttl_seconds": 7200 }),
    );
    call(
        "PUT",
        "/v1/sandboxes/{id}/subject",
        "a",
        Some(&binding),
        200,
    );
    call("PUT", "/v1/sandboxes/{id}/ttl", "a", Some(&renewal), 200);
    let source = json!({ "sandbox": "a" });
    call("PUT", "/v1/templates/{name}", "base", Some(&source), 200);
    call("GET", "/v1/templates", "", None, 200);
    call("DELETE", "/v1/templates/{name}", "base", None, 200);
    call("GET", sandbox_path, "a", None, 200);
    call("GET", sandbox_path, "c", None, 404);
    call("DELETE", "/v1/sandboxes?subject=alice", "", None, 200);
    call("GET", "/v1/sandboxes", "", None, 200);
    call("DELETE", "/v1/sandboxes/{id}?release=true", "b", None, 200);
    for path in ["/health", "/metrics", "/openapi.json"] {
        call("GET", path, "", None, 200);
    }

    let mut check = env.command(programs::bin("openapi", "python"));
    check.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/control/test_openapi.py"
    ));
    let exchanges = env.write("exchanges.json", json!(exchanges).to_string());
    check.arg(OPENAPI).arg(exchanges).assert_success();
}

#[test]
fn control_api_rejects_non_root_client() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let unprivileged = Sandbox::on_host_network(&env);
    let socket = engine.socket();
    let list = [
        "--unix-socket",
        socket.to_str().unwrap(),
        "http://localhost/v1/sandboxes",
    ];

    assert!(unprivileged.try_curl(&list).is_err());
    fs::set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
    assert_error(&unprivileged.curl(&list), 403, "forbidden");
    assert_eq!(engine.call_api("GET", "/v1/sandboxes", None).status, 200);
}

#[test]
fn attach_is_idempotent_and_rejects_conflicting_request() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    let (url, body) = (
        format_sandbox_url(&sandbox),
        build_attach_body(&sandbox, fixture.build_policy_json(TOKEN)),
    );

    let responses = thread::scope(|scope| {
        let calls = [(); 4].map(|()| scope.spawn(|| put(&engine, &url, &body)));
        calls.map(|call| call.join().unwrap())
    });
    assert!(responses.iter().all(|response| *response == responses[0]));
    sandbox.set_env(&responses[0]["env"]);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    assert_eq!(put(&engine, &url, &body), responses[0]);

    let other = Sandbox::new(&env);
    for (key, value) in [
        ("subject", json!("bob")),
        ("labels", json!({ "a": "b" })),
        ("ttl_seconds", json!(5)),
        ("kit", json!({})),
        ("policy", json!({})),
        ("placement", build_placement(&other)),
        ("placement", Value::Null),
    ] {
        let mut changed = body.clone();
        changed[key] = value;
        assert_error(
            &engine.call_api("PUT", &url, Some(&changed)),
            409,
            "conflict",
        );
    }
    let same_kit = json!({ "policy": {}, "kit": body["kit"] });
    let same_cgroup = json!({ "policy": {}, "placement": body["placement"] });
    let create = |body| engine.call_api("PUT", &format_sandbox_url(&other), Some(body));
    assert_error(&create(&same_kit), 409, "conflict");
    assert_error(&create(&same_cgroup), 422, "cannot_enforce");

    fixture.assert_served(&sandbox, TOKEN);
    fixture.finish_streams();
    assert!(stream.read_to_end().contains("last"));
}

#[test]
fn attach_without_id_is_idempotent() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let sandbox = fixture.create_unattached_sandbox();
    let mut attach = engine.cli(&["attach", "--host-network"]);
    attach.arg("--cgroup");
    attach
        .arg(sandbox.cgroup().path())
        .arg("--policy")
        .arg(fixture.write_policy());

    let first = attach.assert_success().json();
    assert_eq!(attach.assert_success().json(), first);
    let ca = format!("{}/ca.pem", first["kit"].as_str().unwrap());
    sandbox.command("cat").arg(ca).assert_success();
}

#[test]
fn invalid_attach_returns_error_code_and_leaves_no_state() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let sandbox = fixture.create_unattached_sandbox();
    let before = list_state_files(&engine);
    let valid_body = build_attach_body(&sandbox, fixture.build_policy_json(TOKEN));
    let occupied = env.write("occupied/notes.txt", "mine");

    let token = "/policy/service/api/token";
    for (pointer, value, status, code) in [
        ("", json!(TOKEN), 400, "invalid_request"),
        (
            "",
            json!({ "policy": {}, "ttl": 5 }),
            400,
            "invalid_request",
        ),
        (
            "",
            json!({ "policy": {}, "ttl_seconds": 0 }),
            400,
            "invalid_request",
        ),
        (
            "",
            json!({ "policy": {}, "subject": "a\nb" }),
            400,
            "invalid_request",
        ),
        (
            "",
            json!({ "policy": {}, "labels": { "": "x" } }),
            400,
            "invalid_request",
        ),
        ("/kit/dir", json!("kit"), 400, "invalid_request"),
        (
            "/placement/host_network",
            json!(false),
            400,
            "invalid_request",
        ),
        ("/policy", json!({ "alow": {} }), 400, "invalid_policy"),
        (token, json!(TOKEN), 400, "invalid_policy"),
        (token, json!({ "file": "token" }), 400, "invalid_policy"),
        (
            token,
            json!({ "file": env.path("none") }),
            422,
            "credential_unavailable",
        ),
        (
            "/placement/cgroup",
            json!(env.path("work")),
            422,
            "cannot_enforce",
        ),
        ("/kit/dir", json!(occupied.parent()), 422, "kit_unwritable"),
    ] {
        let mut body = valid_body.clone();
        *body.pointer_mut(pointer).unwrap() = value;
        let response = engine.call_api("PUT", &format_sandbox_url(&sandbox), Some(&body));
        assert_error(&response, status, code);
        assert!(!response.text().contains(TOKEN), "{response:?}");
        assert_eq!(get_state(&engine, &sandbox), None);
        assert!(fixture.can_connect_directly(&sandbox), "{response:?}");
    }
    assert_error(
        &engine.call_api("PUT", "/v1/sandboxes/..", Some(&valid_body)),
        400,
        "invalid_request",
    );
    wait_until("the state files to be removed", || {
        list_state_files(&engine) == before
    });
    assert!(occupied.exists() && !sandbox.kit().exists());
    put(&engine, &format_sandbox_url(&sandbox), &valid_body);
}

#[test]
fn duplicate_json_key_is_rejected() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let create = |body: &str| engine.call_api_with_text("PUT", "/v1/sandboxes/a", body.into());
    for body in [
        r#"{"policy":{"allow":{"hosts":["a.example"],"hosts":["b.example"]}}}"#,
        r#"{"policy":{},"subject":"alice","subject":"bob"}"#,
    ] {
        let response = create(body);
        assert_error(&response, 400, "invalid_request");
        assert!(
            response.text().contains("two keys are the same"),
            "{response:?}"
        );
    }
    let response = create(r#"{"policy":{},"labels":{"team":"a","Team":"b"}}"#);
    assert_eq!(response.status, 200, "{response:?}");
}

#[test]
fn cli_failure_prints_one_line_with_remedy() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let sandbox = fixture.create_unattached_sandbox();
    let assert_fails_with = |mut command: std::process::Command, expected: &str| {
        let output = command.assert_failure();
        assert!(output.stdout.is_empty(), "{output:?}");
        assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
        assert!(output.stderr.contains(expected), "{output:?}");
    };

    for (token, expected) in [
        (r#"tokn = { file = "token" }"#, ".toml:5"),
        (r#"token = { file = "absent.token" }"#, "absent.token"),
        (
            r#"token = { env = "UNSET_KEY" }"#,
            "--preserve-env=UNSET_KEY",
        ),
    ] {
        assert_fails_with(
            engine.attach_command(&sandbox, &fixture.write_policy_with(token)),
            expected,
        );
    }
    let binary = env.path("interceptor");
    env.command("cp")
        .arg(programs::interceptor())
        .arg(&binary)
        .assert_success();
    for command in ["serve", "list"] {
        let mut unprivileged = sandbox.command(&binary);
        unprivileged
            .args([command, "--state-dir"])
            .arg(engine.state_dir());
        assert_fails_with(unprivileged, "sudo");
    }
    engine.kill();
    assert_fails_with(
        engine.attach_command(&sandbox, &fixture.write_policy()),
        "interceptor serve",
    );
    assert!(fixture.can_connect_directly(&sandbox));
}

#[test]
fn list_and_audit_log_include_subject_labels_and_counters() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    let options = [
        "--subject",
        "alice",
        "--label",
        "team=data",
        "--label",
        "job=a=b",
    ];
    engine.attach(&mut sandbox, &fixture.write_policy(), &options);
    fixture.assert_served(&sandbox, TOKEN);

    let labels = json!({ "team": "data", "job": "a=b" });
    let event = engine
        .audit()
        .wait_for(|event| event["decision"] == "injected");
    assert_eq!(
        (&event["subject"], &event["labels"]),
        (&json!("alice"), &labels)
    );

    let listed = &engine.cli(&["list", "--json"]).assert_success().json()["sandboxes"][0];
    assert_eq!(listed["labels"], labels);
    assert_eq!(listed["counters"]["injected"], 1);
    let table = engine.cli(&["list"]).assert_success().stdout;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..4], [sandbox.id(), "attached", "alice", "1"]);
}
