//! Detach, release, expiry and cgroup removal, and the state that each leaves.

use interceptor_tests::snowflake::Snowflake;
use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;

#[test]
fn detach_ends_streams_and_blocks_until_release() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let before = list_state_files(&engine);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");

    engine.detach(&sandbox, &[]);
    assert!(!stream.read_to_end().contains("last"));
    fixture.assert_blocked(&sandbox);
    assert!(!sandbox.kit().exists());

    engine.detach(&sandbox, &[]);
    engine.restart();
    assert_eq!(get_state(&engine, &sandbox).unwrap(), "detached");
    fixture.assert_blocked(&sandbox);
    let update = json!({ "policy": {} });
    let updated = engine.call_api(
        "PUT",
        &(format_sandbox_url(&sandbox) + "/policy"),
        Some(&update),
    );
    assert_error(&updated, 409, "sandbox_blocked");

    engine.detach(&sandbox, &["--release"]);
    engine.detach(&sandbox, &["--release"]);
    assert!(fixture.can_connect_directly(&sandbox));
    assert_eq!(list_state_files(&engine), before);
}

#[test]
fn detached_cgroup_can_be_reattached_and_stays_blocked_on_failure() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    let first = engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    engine.detach(&sandbox, &[]);

    let other = Sandbox::new(&env);
    let other_cgroup_body = build_attach_body(&other, json!({}));
    assert_error(
        &engine.call_api(
            "PUT",
            &format_sandbox_url(&sandbox),
            Some(&other_cgroup_body),
        ),
        409,
        "conflict",
    );
    let mut body = build_attach_body(&sandbox, fixture.build_policy_json("bobs-token-0123456789"));
    body["kit"]["dir"] = json!(env.path("token"));
    let failed = engine.call_api("PUT", "/v1/sandboxes/next", Some(&body));
    assert_error(&failed, 422, "kit_unwritable");
    fixture.assert_blocked(&sandbox);

    body["kit"]["dir"] = json!(sandbox.kit());
    let second = put(&engine, "/v1/sandboxes/next", &body);
    assert_ne!(second["env"]["API_KEY"], first["env"]["API_KEY"]);
    sandbox.set_env(&second["env"]);
    // The previous id no longer refers to the cgroup.
    engine.detach(&sandbox, &["--release"]);
    fixture.assert_served(&sandbox, "bobs-token-0123456789");
}

#[test]
fn detach_by_subject_closes_only_matching_sessions() {
    let env = TestEnv::new();
    let account = Snowflake::start(&env);
    let policy = account.write_policy(&env, "");
    let engine = Engine::start(&env);
    let alice = "alice+x@example.com";
    let sandboxes = [alice, alice, "bob"].map(|subject| {
        let mut sandbox = Sandbox::new(&env);
        engine.attach(&mut sandbox, &policy, &["--subject", subject]);
        log_in(&sandbox, &account);
        sandbox
    });

    let response = engine
        .cli(&["detach", "--subject", alice])
        .assert_success()
        .json();
    assert_eq!(response["detached"].as_array().unwrap().len(), 2);
    let open = account
        .sessions()
        .into_iter()
        .map(|session| session.is_open);
    assert_eq!(Vec::from_iter(open), [false, false, true]);
    let states = sandboxes
        .each_ref()
        .map(|sandbox| get_state(&engine, sandbox).unwrap());
    assert_eq!(states, ["detached", "detached", "attached"]);
    log_in(&sandboxes[2], &account);
}

#[test]
fn cgroup_removal_closes_sessions_and_removes_state() {
    let env = TestEnv::new();
    let account = Snowflake::start(&env);
    let policy = account.write_policy(&env, "");
    let mut engine = Engine::start(&env);
    let before = list_state_files(&engine);
    let [live, detached, offline] = [(); 3].map(|()| engine.create_sandbox(&policy));
    log_in(&live, &account);
    log_in(&offline, &account);
    engine.detach(&detached, &[]);

    live.cgroup().remove();
    detached.cgroup().remove();
    wait_until("one session to close", || account.open_session_count() == 1);
    wait_until("both sandboxes to be removed", || {
        get_state(&engine, &live)
            .or(get_state(&engine, &detached))
            .is_none()
    });

    engine.kill();
    offline.cgroup().remove();
    engine.restart();
    wait_until("the other session to close", || {
        account.open_session_count() == 0
    });
    wait_until("the state files to be removed", || {
        list_state_files(&engine) == before
    });
    assert!(!live.kit().exists() && !offline.kit().exists());
}

#[test]
fn sandbox_is_blocked_after_ttl_expires() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let [mut long_ttl, mut short_ttl, mut offline] =
        [(); 3].map(|()| fixture.create_unattached_sandbox());
    engine.attach(&mut long_ttl, &fixture.write_policy(), &["--ttl", "1h"]);
    engine.attach(&mut short_ttl, &fixture.write_policy(), &["--ttl", "1s"]);
    let assert_expires = |engine: &Engine, sandbox: &Sandbox| {
        wait_until("the sandbox to expire", || {
            get_state(engine, sandbox).unwrap() == "expired"
        });
        fixture.assert_blocked(sandbox);
    };
    assert_expires(&engine, &short_ttl);

    // A restart neither discards nor resets a TTL.
    let get_expiry = |engine: &Engine| {
        engine
            .call_api("GET", &format_sandbox_url(&long_ttl), None)
            .json()["expires_at"]
            .take()
    };
    let expiry_before = get_expiry(&engine);
    engine.attach(&mut offline, &fixture.write_policy(), &["--ttl", "1s"]);
    engine.restart();
    assert_expires(&engine, &offline);
    assert_expires(&engine, &short_ttl);
    assert!(expiry_before.is_string() && get_expiry(&engine) == expiry_before);
    fixture.assert_served(&long_ttl, TOKEN);
}

#[test]
fn slow_credential_source_blocks_no_other_api_call() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let script = format!(
        "#!/bin/sh\ncd {}\ntouch asked\nuntil [ -e go ]; do sleep 0.05; done\necho {TOKEN}\n",
        env.path("work").display()
    );
    let source = env.write_script("slow-token", &script);
    let slow_policy = fixture.write_policy_with(&format!(
        "token = {{ command = [{source:?}], timeout = \"3m\" }}"
    ));
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);

    let mut update = engine
        .update_command(&sandbox, &slow_policy)
        .spawn_captured();
    wait_until("the token command to start", || {
        env.path("work/asked").exists()
    });
    fixture.assert_served(&engine.create_sandbox(&fixture.write_policy()), TOKEN);
    engine.detach(&sandbox, &[]);
    fixture.assert_blocked(&sandbox);

    // The update that was in progress doesn't reattach the sandbox.
    env.write("work/go", "");
    assert!(update.wait().stderr.contains("is detached"));
    fixture.assert_blocked(&sandbox);
}

#[test]
fn prepared_sandbox_is_reused_across_container_starts() {
    let env = TestEnv::new();
    let account = Snowflake::start(&env);
    let mut engine = Engine::start(&env);
    let before = list_state_files(&engine);
    let mut prepare = engine.cli(&["prepare", "--id", "app"]);
    prepare.arg("--policy");
    let setup = prepare
        .arg(account.write_policy(&env, ""))
        .assert_success()
        .json();
    assert_eq!(setup["device"], "interceptor.local/sandbox=app");
    let put_placement = |engine: &Engine, container: &Sandbox| {
        engine.call_api(
            "PUT",
            "/v1/sandboxes/app/placement",
            Some(&build_placement(container)),
        )
    };

    for _ in 0..2 {
        let mut container = Sandbox::new(&env);
        container.set_env(&setup["env"]);
        std::os::unix::fs::symlink(setup["kit"].as_str().unwrap(), container.kit()).unwrap();
        for _ in 0..2 {
            assert_eq!(
                put_placement(&engine, &container).json()["state"],
                "attached"
            );
        }
        log_in(&container, &account);
        assert_error(
            &put_placement(&engine, &Sandbox::new(&env)),
            409,
            "conflict",
        );

        container.cgroup().remove();
        wait_until("the session to close", || account.open_session_count() == 0);
        engine.restart();
        let status = engine.call_api("GET", "/v1/sandboxes/app", None).json();
        assert_eq!(status["state"], "prepared");
    }

    engine.cli(&["detach", "app"]).assert_success();
    assert_error(
        &put_placement(&engine, &Sandbox::new(&env)),
        404,
        "not_found",
    );
    assert_eq!(list_state_files(&engine), before);
}
