//! gVisor with its own network stack, on a veth. Only `cargo xtask test --vm` has runsc, and a
//! kernel that it supports.

use std::fs;
use std::process::{Command, Stdio};

use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;
use crate::guest_lifecycle::{list_sandboxes, wait_for_kit_removal};

/// Returns a command that runs the BusyBox `script` under runsc, in the namespace of `sandbox`.
fn build_runsc_command(env: &TestEnv, sandbox: &Sandbox, script: &str) -> Command {
    let bundle = env.unique_name("bundle");
    let resolv_conf = "nameserver 192.0.2.53\n";
    env.write(format!("{bundle}/root/etc/resolv.conf"), resolv_conf);
    fs::copy("/bin/busybox", env.path(&bundle).join("root/busybox")).unwrap();
    let config = json!({
        "ociVersion": "1.0.0",
        "root": { "path": "root", "readonly": true },
        "process": { "args": ["/busybox", "sh", "-c", script], "cwd": "/", "user": { "uid": 0, "gid": 0 } },
        "linux": { "namespaces": [{ "type": "network", "path": sandbox.netns() }] },
    });
    env.write(format!("{bundle}/config.json"), config.to_string());
    let mut runsc = sandbox.root_command("runsc");
    runsc.args(["--platform=ptrace", "--ignore-cgroups", "--root=/run/runsc"]);
    runsc.args(["run", &bundle]).current_dir(env.path(&bundle));
    runsc
}

/// Returns a script that prints what the echo server at `host` and `port` returns for `text`.
fn format_echo_script(text: &str, host: &str, port: u16) -> String {
    format!("echo {text} | /busybox nc {host} {port};")
}

#[test]
#[ignore = "needs runsc: run `cargo xtask test --vm gvisor`"]
fn gvisor_behind_interface_reaches_only_allowed_host() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let script = format_echo_script("external", &EXTERNAL_IP.to_string(), PORT);
    let (control, _) = fixture.create_guest();
    let output = build_runsc_command(&fixture.env, &control, &script).run_to_exit();
    assert_eq!(output.stdout, "external\n", "{output:?}");

    let (mut guest, _) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let script = script + &format_echo_script("allowed", DB, DB_PORT);
    fixture.assert_egress_blocked("gVisor's TCP", || {
        let output = build_runsc_command(&fixture.env, &guest, &script).run_to_exit();
        assert_eq!(output.stdout, "allowed\n", "{output:?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs runsc: run `cargo xtask test --vm gvisor`"]
fn gvisor_in_attached_cgroup_is_not_reported_attached() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    let mut runsc = build_runsc_command(&fixture.env, &sandbox, "echo started; read line");
    let runsc = runsc.stdin(Stdio::piped()).spawn_captured();
    wait_for_kit_removal(&sandbox);
    let status = &list_sandboxes(&engine)[0];
    assert_eq!(status["state"], "detached", "{}", runsc.stderr());
}
