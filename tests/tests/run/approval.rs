//! The `[run]` table, and the approval of a policy in the project.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use super::files::assert_blocked_only_in_sandbox;
use super::repository::run_git;
use super::terminal::Shell;
use super::*;

const MOUNT_POLICY: &str = "[run]\nmount = ['~/data:ro']\nenv = ['GREETING=hi']\n";

fn approve_policy(env: &TestEnv, policy: &Path) -> Output {
    let mut command = env.interceptor(&["approve", "--policy"]);
    command.arg(policy).assert_success()
}

fn write_mount_policy(env: &TestEnv) -> PathBuf {
    env.write("data/file", "facts\n");
    write_unprivileged_file(env, "work/policy.toml", MOUNT_POLICY)
}

#[track_caller]
fn assert_approval_required(env: &TestEnv, policy: &Path, message: &str) {
    let output = sandboxed_command(env, policy, &[], "true").assert_failure();
    assert_contains(&output.stderr, message);
    assert_contains(&output.stderr, "interceptor approve");
}

#[test]
fn approval_is_bound_to_content_path_and_link_targets() {
    let env = TestEnv::new();
    let policy = write_mount_policy(&env);
    let request = format!("mount {}, read-only", env.path("data").display());
    assert_approval_required(&env, &policy, &request);
    assert_contains(&approve_policy(&env, &policy).stdout, &request);
    let script = "touch new && echo $GREETING && cat ../data/file";
    let output = sandboxed_command(&env, &policy, &[], script).assert_success();
    assert_eq!(output.stdout, "hi\nfacts\n");

    let copy = env.write("work/copy.toml", MOUNT_POLICY);
    assert_approval_required(&env, &copy, "is not approved");
    fs::write(&policy, MOUNT_POLICY.replace(":ro", "")).unwrap();
    assert_approval_required(&env, &policy, "has changed");
    approve_policy(&env, &policy);
    fs::rename(env.path("data"), env.path("private")).unwrap();
    symlink("private", env.path("data")).unwrap();
    assert_approval_required(&env, &policy, "has changed");
}

#[test]
fn each_host_request_needs_approval_only_in_project() {
    let env = TestEnv::new();
    let token = env.write("token", TOKEN);
    symlink(&token, env.path("work/link")).unwrap();
    let marker = env.path("marker");
    for (text, message) in [
        (
            format_service_table(&format!("{{ command = ['touch', {marker:?}] }}")),
            "touch",
        ),
        (
            format_service_table("{ file = '../token' }"),
            "read a secret",
        ),
        (format_service_table("{ file = 'link' }"), "read a secret"),
        (
            format_service_table("{ env = 'LANG' }"),
            "your variable LANG",
        ),
        ("allow.inbound = [8080]".into(), "the port 8080"),
        ("allow.tcp = 'localhost:5432'".into(), "localhost:5432"),
        ("run.env = 'LANG'".into(), "your variable LANG"),
        (
            format_service_table(r#"{ file = "/a\u001bb" }"#),
            "read a secret",
        ),
        ("allow.tcp = '127.0.0.1:5432'".into(), "127.0.0.1:5432"),
        (
            "upstream.private = 'db.example.com'".into(),
            "private address",
        ),
        (
            "upstream.connect_to.'a.example.com' = '127.0.0.1:1'".into(),
            "127.0.0.1:1",
        ),
        (
            "upstream.ca_file = '../test-ca.pem'".into(),
            "trust the certificates",
        ),
    ] {
        let policy = env.write("work/policy.toml", &text);
        let output = sandboxed_command(&env, &policy, &[], "true").assert_failure();
        assert!(!output.stderr.contains('\x1b'), "{output:?}");
        assert_approval_required(&env, &policy, message);
    }
    assert!(!marker.exists());
    let outside = env.write("policy.toml", "run.env = 'LANG'");
    sandboxed_command(&env, &outside, &[], "true").assert_success();
}

#[test]
fn cloned_policy_needs_approval_from_another_directory() {
    let env = TestEnv::new();
    env.create_unprivileged_dir("clone");
    run_git(&env, "git init ../clone");
    let policy = env.write("clone/policy.toml", "run.env = 'LANG'");
    assert_approval_required(&env, &policy, "is not approved");
}

#[test]
fn token_from_hidden_file_needs_approval() {
    let env = TestEnv::new();
    write_unprivileged_file(&env, "work/.env", &format!("API_KEY={TOKEN}"));
    let text = format_service_table("{ dotenv = '.env', key = 'API_KEY' }");
    let policy = write_unprivileged_file(&env, "work/policy.toml", &text);
    sandboxed_command(&env, &policy, &[], "true").assert_success();
    let output = sandboxed_command(&env, &policy, &["--hide", ".env"], "true").assert_failure();
    assert_contains(&output.stderr, "is not approved");
}

#[test]
fn self_contained_policy_needs_approval_only_after_approved_version_changes() {
    let env = TestEnv::new();
    write_unprivileged_file(&env, "work/.env", &format!("API_KEY={TOKEN}"));
    let text = format_service_table("{ dotenv = '.env', key = 'API_KEY' }");
    let policy = write_unprivileged_file(&env, "work/policy.toml", &text);
    sandboxed_command(&env, &policy, &[], "touch new").assert_success();
    approve_policy(&env, &policy);
    fs::write(&policy, text.replace("api.example", "other.example")).unwrap();
    assert_approval_required(&env, &policy, "to other.example.com");
}

#[test]
fn prompt_approves_only_on_yes() {
    let env = TestEnv::new();
    let policy = write_mount_policy(&env);
    let mut shell = Shell::new(&env);
    let program = programs::interceptor();
    let command = format!(
        "{} run --policy policy.toml -- cat ../data/file\n",
        program.display()
    );
    assert_contains(
        &shell.send_and_expect(&command, "[y/N] "),
        "data, read-only",
    );
    shell.send_and_expect("\n", "was not approved");
    shell.send_and_expect(&command, "[y/N] ");
    shell.send_and_expect("y\n", "facts");
    shell.send_and_expect("echo status $?\n", "status 0");
    sandboxed_command(&env, &policy, &[], "true").assert_success();
}

#[test]
fn sandbox_cannot_write_approvals_in_writable_mount() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    for directory in [".local", ".local/state/interceptor/approvals"] {
        env.create_unprivileged_dir(directory);
    }
    let attempts = [
        "touch ../.local/state/interceptor/approvals/a",
        "mv ../.local/state ../.local/b",
    ];
    assert_blocked_only_in_sandbox(&env, &policy, &["--mount", "../.local"], &attempts);
}

#[test]
fn sudo_uses_home_and_approvals_of_invoking_user() {
    let env = TestEnv::new();
    let home = env.create_unprivileged_dir("alice");
    let accounts = format!("nobody:x:{NOBODY}:{NOBODY}::{}:/bin/sh\n", home.display());
    env.replace_file("/etc/passwd", &accounts);
    env.write("alice/data/file", "facts\n");
    let policy = write_unprivileged_file(&env, "work/policy.toml", MOUNT_POLICY);
    let sudo_uid = NOBODY.to_string();
    env.interceptor(&["approve", "--policy", "work/policy.toml"])
        .env("SUDO_UID", &sudo_uid)
        .assert_success();
    let store = home.join(".local/state/interceptor/approvals");
    assert_eq!(store.metadata().unwrap().uid(), NOBODY);
    let output = sandboxed_command(&env, &policy, &[], "cat ../alice/data/file")
        .env("SUDO_UID", &sudo_uid)
        .assert_success();
    assert_eq!(output.stdout, "facts\n");
}

#[test]
fn policy_that_sandbox_replaced_needs_approval() {
    let env = TestEnv::new();
    let policy = write_unprivileged_file(&env, "work/policy.toml", "");
    let script = format!("echo \"allow.hosts = 'example.com'\" >own; {PAUSE} mv own policy.toml");
    let process = start_paused(sandboxed_command(&env, &policy, &[], &script));
    fs::remove_file(&policy).unwrap();
    assert_contains(&resume(process).stderr, "the run was terminated");
    assert_approval_required(&env, &policy, "reach example.com");
}
