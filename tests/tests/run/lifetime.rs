//! Signal forwarding, and cleanup after the command exits.

use std::fs;

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use interceptor_tests::snowflake::Snowflake;

use super::*;

/// Starts a command that has a background child. Returns the `run` process and the `/proc`
/// directories of the command and the child.
fn start_with_child(env: &TestEnv) -> (Process, Vec<PathBuf>) {
    let script = format!("sleep 600 & {PAUSE} true");
    let process = start_paused(sandboxed_command(
        env,
        &write_empty_policy(env),
        &[],
        &script,
    ));
    let members = fs::read_to_string(list_run_cgroups(env)[0].join("cgroup.procs")).unwrap();
    let members = Vec::from_iter(members.lines().map(|pid| Path::new("/proc").join(pid)));
    assert_eq!(members.len(), 2);
    (process, members)
}

#[test]
fn signals_are_forwarded_to_command() {
    let env = TestEnv::new();
    let signals: [Signal; 5] = [SIGHUP, SIGINT, SIGUSR1, SIGWINCH, SIGTERM];
    let program = "import signal
caught = {signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGWINCH, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, caught)
print('ready', flush=True)
for _ in caught: print(signal.sigwait(caught).name, flush=True)
exit(7)";
    let mut process = env
        .run_command(&write_empty_policy(&env), &[])
        .args(["python3", "-c", program])
        .spawn_captured();
    process.wait_for_output("ready");
    for signal in signals {
        process.signal(signal);
        process.wait_for_output(signal.as_str());
    }
    assert_eq!(process.wait().status.code(), Some(7));
}

#[test]
fn command_exit_removes_processes_cgroup_and_mounts() {
    let env = TestEnv::new();
    let mounts = || fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let before = mounts();
    let (process, members) = start_with_child(&env);
    assert!(resume(process).status.success());
    assert!(members.iter().all(|member| !member.exists()));
    assert!(list_run_cgroups(&env).is_empty());
    assert_eq!(mounts(), before);
    assert_eq!(fs::read_dir("/run").unwrap().count(), 0);
    assert_eq!(fs::read_dir(env.path("work")).unwrap().count(), 0);
}

#[test]
fn killing_run_removes_processes_and_cgroup() {
    let env = TestEnv::new();
    let (mut process, members) = start_with_child(&env);
    process.signal(SIGKILL);
    wait_until("the cgroup's removal", || list_run_cgroups(&env).is_empty());
    assert!(members.iter().all(|member| !member.exists()));
}

#[test]
fn killing_init_process_removes_cgroup() {
    let env = TestEnv::new();
    let (mut process, members) = start_with_child(&env);
    let parents = members.iter().map(|member| {
        let status = fs::read_to_string(member.join("status")).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:\t"))
            .unwrap()
            .to_owned()
    });
    let is_init =
        |pid: &String| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sandbox-init\n";
    let init_pid = parents.into_iter().find(is_init).unwrap();
    kill(Pid::from_raw(init_pid.parse().unwrap()), SIGKILL).unwrap();
    assert_contains(&process.wait().stderr, "first process was killed");
    assert!(list_run_cgroups(&env).is_empty());
}

#[test]
fn missing_token_prevents_command_start() {
    let env = TestEnv::new();
    let policy = env.write(
        "policy.toml",
        format_service_table(r#"{ file = "absent.token" }"#),
    );
    let output = sandboxed_command(&env, &policy, &[], "echo started").assert_failure();
    assert_eq!(output.stdout, "");
    assert_contains(&output.stderr, "absent.token");
    assert!(list_run_cgroups(&env).is_empty());
}

#[test]
fn open_sessions_are_closed_on_exit() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    let python = programs::dir("python5");
    let options = ["--mount", &format!("{}:ro", python.display())];
    let program = "import os, snowflake.connector
connection = snowflake.connector.connect()
print('paused', flush=True)
os.read(0, 1)
os._exit(0)";
    let mut command = env.run_command(&snowflake.write_policy(&env, ""), &options);
    command.arg(python.join("bin/python")).args(["-c", program]);
    let process = start_paused(command);
    assert_eq!(snowflake.open_session_count(), 1);
    assert!(resume(process).status.success());
    assert_eq!(snowflake.open_session_count(), 0);
}
