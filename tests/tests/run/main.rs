//! `interceptor run`. As a control, each script that must be blocked also runs outside the sandbox
//! as the same user.

mod allow;
mod approval;
mod dotenv;
mod files;
mod lifetime;
mod network;
mod process;
mod repository;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::Command;

use interceptor_tests::*;

const TOKEN: &str = "real-token-5f1c9a7e";
const AS_NOBODY: [&str; 3] = ["--reuid=65534", "--regid=65534", "--clear-groups"];
const CALL_API: &str = r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.com/"#;

/// Returns the TOML table of one service whose `token` is `source`.
fn format_service_table(source: &str) -> String {
    format!(
        r#"[service.api]
           hosts = ["api.example.com"]
           inject = "bearer"
           env = "API_KEY"
           token = {source}"#
    )
}

fn start_api_server(env: &TestEnv) -> MockServer {
    MockServer::tls(env, &["api.example.com"]).respond_with(|_| text(200, "hello\n"))
}

fn write_empty_policy(env: &TestEnv) -> PathBuf {
    env.write("empty.toml", "")
}

fn sandboxed_command(env: &TestEnv, policy: &Path, options: &[&str], script: &str) -> Command {
    let mut command = env.run_command(policy, options);
    command.args(["sh", "-c", script]);
    command
}

fn unsandboxed_command(env: &TestEnv, script: &str) -> Command {
    let mut command = env.command("setpriv");
    command
        .args(AS_NOBODY)
        .args(["sh", "-c", script])
        .current_dir(env.path("work"));
    command
}

/// Writes a file that the sandboxed command's user owns.
fn write_unprivileged_file(env: &TestEnv, name: &str, contents: &str) -> PathBuf {
    let path = env.write(name, contents);
    std::os::unix::fs::chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
    path
}

/// Spawns `command` and waits until it reaches [`PAUSE`], so that the test can act while it runs.
fn start_paused(mut command: Command) -> Process {
    let mut process = command.stdin(std::process::Stdio::piped()).spawn_captured();
    process.wait_for_output("paused");
    process
}

const PAUSE: &str = "echo paused; read -r line;";

fn resume(mut process: Process) -> Output {
    drop(process.child().stdin.take());
    process.wait()
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}

/// Returns the cgroups that `run` created under the cgroup in which it was started.
fn list_run_cgroups(env: &TestEnv) -> Vec<PathBuf> {
    let host_cgroup = env
        .create_cgroup(&env.unique_name("probe"))
        .path()
        .with_file_name("host");
    let entries = std::fs::read_dir(host_cgroup)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries.filter(|path| path.is_dir()).collect()
}
