//! Prepared sandboxes in real Podman and runc containers.

mod podman;
mod trust_stores;

use std::path::Path;

use interceptor_tests::snowflake::{Snowflake, TokenKind};
use interceptor_tests::*;
use podman::{ParentCgroup, Podman, SYSTEM_DIRECTORY, create_rootfs};
use serde_json::{Value, json};

const TOKEN: &str = "real-token-8d2e61b0";
const CALL_API: &str = r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.com/"#;
const DEVICE: &str = "--device=interceptor.local/sandbox=app";
const SANDBOX_OPTIONS: [&str; 3] = ["--network=none", "--cap-drop=NET_RAW", DEVICE];

/// Prepares the sandbox `app`. Returns its mock server and the JSON output of `prepare`.
fn prepare_sandbox(env: &TestEnv, engine: &Engine, extra_toml: &str) -> (MockServer, Value) {
    let api = MockServer::tls(env, &["api.example.com"]).respond_with(|request| {
        let is_authorized = request.header("authorization") == Some(&format!("Bearer {TOKEN}"));
        text(200, if is_authorized { "hello\n" } else { "who?\n" })
    });
    env.write("token", TOKEN);
    let service = r#"[service.api]
        hosts = ["api.example.com"]
        inject = "bearer"
        env = "API_KEY"
        token = { file = "token" }"#;
    let policy = env.write_policy(&format!("{service}\n{extra_toml}"), &[&api]);
    let prepared = engine
        .cli(&["prepare", "--id", "app"])
        .arg("--policy")
        .arg(policy)
        .assert_success();
    (api, prepared.json())
}

fn run_shell(env: &TestEnv, script: &str) -> Output {
    env.command("sh").args(["-ec", script]).run_to_exit()
}

#[test]
fn loopback_only_container_is_served_and_keeps_identity_across_restarts() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let podman = Podman::new(&env);
    let (_api, prepared) = prepare_sandbox(&env, &engine, "");
    let placeholder = prepared["env"]["API_KEY"].as_str().unwrap();
    let script = format!(
        "{CALL_API}; echo $API_KEY; cat /run/interceptor-kit/ca.pem; ! touch $SSL_CERT_FILE"
    );
    let first_output = podman
        .run(&[&SANDBOX_OPTIONS[..], &["--name=app"]].concat(), &script)
        .assert_success()
        .stdout;
    assert!(
        first_output.starts_with(&format!("hello\n{placeholder}\n-----BEGIN")),
        "{first_output}"
    );

    let restart_container = || {
        podman
            .command(&["start", "--attach", "app"])
            .assert_success()
            .stdout
    };
    assert_eq!(restart_container(), first_output);
    engine.restart();
    assert_eq!(restart_container(), first_output);
    engine
        .audit()
        .wait_for(|event| event["sandbox"] == "app" && event["decision"] == "injected");
}

#[test]
fn veth_container_blocks_egress_and_allows_only_inbound_port() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let podman = Podman::new(&env);
    let _service = prepare_sandbox(&env, &engine, "[allow]\ninbound = [3000]");
    let veth_setup = "ip netns add box
        ip link add outer type veth peer name inner netns box
        ip addr add 198.51.100.1/24 dev outer; ip link set outer up
        ip -n box addr add 198.51.100.2/24 dev inner; ip -n box link set inner up";
    assert!(run_shell(&env, veth_setup).status.success());
    let external_server = MockServer::plain(&env, &[])
        .bind_to("198.51.100.1:8080".parse().unwrap())
        .respond_with(|_| text(200, "direct\n"));
    let network = "--network=ns:/run/netns/box";
    let egress_command = "curl -sf http://198.51.100.1:8080/";

    let servers = "for port in 3000 3001; do python3 -um http.server -d /etc $port & done; wait";
    let script = format!("{egress_command}; {CALL_API}; {servers}");
    let mut container = podman
        .run(&[network, "--cap-drop=NET_RAW", DEVICE], &script)
        .spawn_captured();
    container.wait_until("both servers", |process| {
        process.stdout().matches("Serving HTTP").count() == 2
    });
    assert!(container.stdout().starts_with("hello\n"));
    assert_eq!(external_server.connection_count(), 0);
    let connect_inbound = |port| {
        run_shell(
            &env,
            &format!("curl -sf --connect-timeout 2 198.51.100.2:{port}/hostname"),
        )
    };
    assert!(!connect_inbound(3001).status.success());
    wait_until("the inbound port to answer", || {
        connect_inbound(3000).status.success()
    });

    assert_eq!(
        podman
            .run(&[network], egress_command)
            .assert_success()
            .stdout,
        "direct\n"
    );
}

#[test]
fn hook_refuses_container_able_to_bypass_enforcement() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let podman = Podman::new(&env);
    let _service = prepare_sandbox(&env, &engine, "");
    let state = format!("--volume={}:/state", engine.state_dir().display());
    env.command("mknod")
        .args(["tun", "c", "10", "200"])
        .assert_success();
    let tun = format!("--device={}:/dev/net/tun", env.path("tun").display());
    for (options, expected_remedy) in [
        (
            ["--network=none", "--cap-add=NET_RAW"],
            "--cap-drop NET_RAW",
        ),
        (
            ["--network=none", "--cap-add=SYS_ADMIN"],
            "--cap-drop SYS_ADMIN",
        ),
        (["--network=none", "--pid=host"], "drop --pid"),
        (["--network=none", &tun], "drop that --device"),
        (["--network=none", &state], "its mount at /state"),
        (
            ["--network=host", "--cap-drop=NET_RAW"],
            "drop --network host",
        ),
    ] {
        let refused = podman
            .run(&[&options[..], &[DEVICE]].concat(), "echo started")
            .assert_failure();
        assert!(
            refused.stderr.contains(expected_remedy) && refused.stdout.is_empty(),
            "{refused:?}"
        );
        assert_eq!(
            podman.run(&options, "echo started").assert_success().stdout,
            "started\n"
        );
    }
}

#[test]
fn container_fails_to_start_without_engine_or_sandbox() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let podman = Podman::new(&env);
    let _service = prepare_sandbox(&env, &engine, "");
    let run = || podman.run(&SANDBOX_OPTIONS, "echo started");
    engine.kill();
    assert_eq!(run().assert_failure().stdout, "");
    engine.restart();
    assert_eq!(run().assert_success().stdout, "started\n");
    engine.cli(&["detach", "app"]).assert_success();
    assert_eq!(run().assert_failure().stdout, "");
}

#[test]
fn prepare_edits_apply_to_custom_runc_bundle() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let parent_cgroup = ParentCgroup::new(&env);
    let (_api, prepared) = prepare_sandbox(&env, &engine, "");
    env.command("runc").arg("spec").assert_success();
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(env.path("config.json")).unwrap()).unwrap();
    config["root"] = json!({ "path": create_rootfs(&env) });
    config["linux"]["cgroupsPath"] = format!("{}/app", parent_cgroup.name).into();
    config["process"]["terminal"] = false.into();
    config["process"]["args"] = json!(["sh", "-c", CALL_API]);
    let system = json!({ "destination": SYSTEM_DIRECTORY, "source": SYSTEM_DIRECTORY, "options": ["rbind", "ro"] });
    config["mounts"].as_array_mut().unwrap().push(system);
    config["hooks"] = json!({ "createRuntime": [] });
    for pointer in ["/process/env", "/mounts", "/hooks/createRuntime"] {
        let additions = prepared["edits"]
            .pointer(pointer)
            .unwrap()
            .as_array()
            .unwrap();
        config
            .pointer_mut(pointer)
            .unwrap()
            .as_array_mut()
            .unwrap()
            .extend_from_slice(additions);
    }
    env.write("config.json", config.to_string());
    assert_eq!(
        env.command("runc")
            .args(["run", "app"])
            .assert_success()
            .stdout,
        "hello\n"
    );
}

#[test]
fn example_orchestrator_restricts_each_user_to_own_account() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let podman = Podman::new(&env);
    let users = [
        ("alice", "acme-analytics", "globex-sales"),
        ("bob", "globex-sales", "acme-analytics"),
    ];
    let accounts = users.map(|(user, account, _)| {
        let mock = Snowflake::for_account(&env, account);
        mock.accept_token(
            &format!("{user}s-access-token"),
            TokenKind::OAuth,
            &user.to_uppercase(),
        );
        mock
    });
    let policy = include_str!("../../../examples/broker/policy.toml");
    let policy = env.write_policy(policy, &[&accounts[0].server, &accounts[1].server]);
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples");
    let path = format!(
        "{}:/usr/sbin:/usr/bin",
        programs::interceptor().parent().unwrap().display()
    );

    let output = env
        .command(examples.join("orchestrator/orchestrator.py"))
        .envs(podman.environment())
        .env("PATH", path)
        .env("INTERCEPTOR_STATE_DIR", engine.state_dir())
        .arg("--policy")
        .arg(policy)
        .arg("--")
        .args(podman.image_arguments(&create_rootfs(&env)))
        .assert_success();

    assert!(!output.stdout.contains("access-token"), "{output:?}");
    for ((user, own_account, other_account), mock) in users.into_iter().zip(&accounts) {
        let find_line = |prefix: String| {
            let found = output.stdout.lines().find(|line| line.starts_with(&prefix));
            found.unwrap_or_else(|| panic!("no line starts with {prefix:?} in {output:?}"))
        };
        assert!(
            find_line(format!(
                "{user}: {own_account}.snowflakecomputing.com answers"
            ))
            .contains(&user.to_uppercase())
        );
        find_line(format!(
            "{user}: {other_account}.snowflakecomputing.com is out of reach"
        ));
        assert_eq!(mock.requests().len(), 1);
    }
}
