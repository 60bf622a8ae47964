//! Published ports, ports of the host, and the warnings of `check`.

use std::net::SocketAddr;
use std::process::Command;

use super::*;

fn create_run_command(env: &TestEnv, toml: &str, options: &[&str], script: &str) -> Command {
    let mut command = env.run_command(&env.write("policy.toml", toml), options);
    command.args(["sh", "-c", script]);
    command
}

fn start_host_server(env: &TestEnv, address: &str) -> MockServer {
    let server = MockServer::plain(env, &[]).bind_to(address.parse::<SocketAddr>().unwrap());
    server.respond_with(|_| text(200, "host\n"))
}

#[test]
fn publish_flag_and_key_forward_ports() {
    let env = TestEnv::new();
    env.write("work/page", "sandbox");
    let policy = "allow.inbound = [3001]\nrun.publish = [3000, '9002:3002']";
    let script = "for port in 3000 3001 3002; do python3 -um http.server $port & done; wait";
    let options = ["-p", "9001:3001", "-p", "3000"];
    let mut process = create_run_command(&env, policy, &options, script).spawn_captured();
    process.wait_until("three servers", |process| {
        process.stdout().matches("Serving HTTP").count() == 3
    });
    for (port, expected) in [
        (3000, "sandbox"),
        (9001, "sandbox"),
        (9002, "sandbox"),
        (3001, ""),
        (3002, ""),
    ] {
        let mut curl = env.command("curl");
        let output = curl.arg(format!("localhost:{port}/page")).run_to_exit();
        assert_eq!(output.stdout, expected, "{port}");
    }
}

#[test]
fn invalid_or_conflicting_port_is_refused() {
    let env = TestEnv::new();
    for (policy, options, expected) in [
        ("", &["-p", "0"][..], "from 1 to 65535"),
        (
            "",
            &["-p", "0.0.0.0:80:80"],
            "expected PORT or HOST_PORT:PORT",
        ),
        ("run.publish = [80, '70000']", &[], "run.publish[1]"),
        (
            "allow.tcp = 'localhost:80'",
            &["-p", "80:81"],
            "port 80 is published",
        ),
    ] {
        let output = create_run_command(&env, policy, options, "true").assert_failure();
        assert_contains(&output.stderr, expected);
    }
}

#[test]
fn loopback_tcp_entry_reaches_only_that_host_port() {
    let env = TestEnv::new();
    let _listed = ["127.0.0.1:5432", "[::1]:6379"].map(|it| start_host_server(&env, it));
    let unlisted = ["127.0.0.1:5433", "127.0.0.2:5432"].map(|it| start_host_server(&env, it));
    let script =
        "for address in localhost:5432 [::1]:5432 127.0.0.1:6379 localhost:5433 127.0.0.2:5432
        do curl -sg http://$address/ || echo failed; done";
    let policy = "allow.tcp = ['localhost:5432', '127.0.0.1:5432', 'localhost:6379']";
    let output = create_run_command(&env, policy, &[], script).assert_success();
    assert_eq!(output.stdout, "host\nhost\nhost\nfailed\nfailed\n");
    env.run_audit_log()
        .wait_for(|event| event["host"] == "localhost:6379" && event["decision"] == "forwarded");
    assert!(unlisted.iter().all(|it| it.connection_count() == 0));
    let mut control = env.command("curl");
    control.args(["localhost:5433", "127.0.0.2:5432"]);
    assert_eq!(control.assert_success().stdout, "host\nhost\n");
}

#[test]
fn loopback_tcp_entry_has_no_effect_under_serve() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = start_host_server(&env, "127.0.0.1:5432");
    let sandbox = engine.create_sandbox(&env.write("policy.toml", "allow.tcp = 'localhost:5432'"));
    sandbox.shell("curl -s localhost:5432").assert_failure();
    assert_eq!(server.connection_count(), 0);
    env.command("curl").arg("localhost:5432").assert_success();
}

#[test]
fn check_warns_of_ineffective_entries() {
    let env = TestEnv::new();
    let read_warnings = |toml: &str| {
        let mut check = env.interceptor(&["check"]);
        check
            .arg(env.write("policy.toml", toml))
            .assert_success()
            .stderr
    };
    for (policy, expected) in [
        (
            "allow.hosts = 'localhost:3000'",
            "allow.hosts: localhost has no effect",
        ),
        (
            "allow.tcp = 'localhost:5432'",
            "under `interceptor run` only",
        ),
        (
            "allow.tcp = '10.0.0.7:5432'",
            "add it to [upstream] private",
        ),
        (
            "allow = { presets = 'pypi', tcp = 'pypi.org:443' }",
            "`pypi` has no effect on pypi.org",
        ),
    ] {
        assert_contains(&read_warnings(policy), expected);
    }
    let effective =
        "allow = { presets = 'npm', tcp = '10.0.0.7:5432' }\nupstream.private = '10.0.0.7'";
    assert_eq!(read_warnings(effective), "");
}
