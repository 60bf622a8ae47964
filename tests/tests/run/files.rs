//! The host files that are visible to the sandboxed command.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use interceptor_tests::snowflake::{ACCOUNT, CLIENT_ID, CLIENT_SECRET, Snowflake};

use super::*;

/// Asserts that each of `attempts` fails under `run` and succeeds outside the sandbox.
#[track_caller]
pub fn assert_blocked_only_in_sandbox(
    env: &TestEnv,
    policy: &Path,
    options: &[&str],
    attempts: &[&str],
) {
    let script = String::from_iter(attempts.iter().map(|attempt| {
        format!("if ({attempt}) >/dev/null; then echo passed; else echo blocked; fi\n")
    }));
    let inside = sandboxed_command(env, policy, options, &script).assert_success();
    assert_eq!(
        inside.stdout,
        "blocked\n".repeat(attempts.len()),
        "{inside:?}"
    );
    let outside = unsandboxed_command(env, &script).assert_success();
    assert_eq!(
        outside.stdout,
        "passed\n".repeat(attempts.len()),
        "{outside:?}"
    );
}

/// Bind-mounts the test's `directory` at `mount_point`, in the test's mount namespace only.
fn bind_mount(env: &TestEnv, directory: &str, mount_point: &Path) {
    env.command("mount")
        .arg("--bind")
        .arg(env.create_unprivileged_dir(directory))
        .arg(mount_point)
        .assert_success();
}

#[test]
fn working_directory_is_shared_and_temp_directories_are_private() {
    let env = TestEnv::new();
    let name = env
        .path("")
        .file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .to_owned()
        + "-private";
    let script = format!(
        "set -e; mkdir sub; echo made >sub/out; ln sub/out out
         for dir in ~ /tmp /var/tmp /run /dev/shm; do touch $dir/{name}; done"
    );
    sandboxed_command(&env, &write_empty_policy(&env), &[], &script).assert_success();
    assert_eq!(fs::read_to_string(env.path("work/out")).unwrap(), "made\n");
    for directory in ["/home/nobody", "/tmp", "/var/tmp", "/run", "/dev/shm"] {
        assert!(!Path::new(directory).join(&name).exists(), "{directory}");
    }
}

#[test]
fn system_directories_are_read_only_and_other_paths_are_absent() {
    let env = TestEnv::new();
    bind_mount(&env, "local", Path::new("/usr/local"));
    env.write("beside", "");
    env.write("/run/hosts-own", "");
    let attempts = [
        "touch /usr/local/new",
        "cat ../beside",
        "cat /run/hosts-own",
        "ls /var/lib",
    ];
    assert_blocked_only_in_sandbox(&env, &write_empty_policy(&env), &[], &attempts);
}

#[test]
fn mount_option_shares_additional_paths() {
    let env = TestEnv::new();
    env.create_unprivileged_dir("with space");
    write_unprivileged_file(&env, "reference", "facts\n");
    symlink("with space", env.path("link")).unwrap();
    let policy = write_empty_policy(&env);
    let options = ["--mount", "../link", "--mount", "../reference:ro"];
    sandboxed_command(&env, &policy, &options, "cp ../reference ../link/copy").assert_success();
    assert_eq!(
        fs::read_to_string(env.path("with space/copy")).unwrap(),
        "facts\n"
    );
    assert_blocked_only_in_sandbox(&env, &policy, &options, &["echo more >>../reference"]);
}

#[test]
fn mount_option_refuses_paths_that_allow_escape() {
    let env = TestEnv::new();
    let _socket = std::os::unix::net::UnixListener::bind(env.path("socket")).unwrap();
    let cgroup = env.create_cgroup("other");
    let cgroup_mount_point = env.create_unprivileged_dir("holder/cgroup");
    env.command("mount")
        .arg("--bind")
        .arg(cgroup.path())
        .arg(cgroup_mount_point)
        .assert_success();
    for (path, message) in [
        ("/", "the sandbox has its own"),
        ("/proc", "the sandbox has its own"),
        ("../socket", "a way around the engine"),
        ("../holder", "leave the sandbox"),
        ("../missing", "No such file"),
    ] {
        let output = sandboxed_command(&env, &write_empty_policy(&env), &["--mount", path], "true")
            .assert_failure();
        assert_contains(&output.stderr, message);
    }
}

#[test]
fn working_directory_is_not_shared_when_it_overlaps_private_directory() {
    let env = TestEnv::new();
    let output = sandboxed_command(&env, &write_empty_policy(&env), &[], "pwd; ls /tmp")
        .current_dir("/tmp")
        .assert_success();
    assert_eq!(output.stdout, "/home/nobody\n");
    assert_contains(&output.stderr, "/tmp is not shared");
}

#[test]
fn token_file_in_working_directory_stays_hidden_across_rotation() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    env.create_unprivileged_dir("work/out");
    write_unprivileged_file(&env, "work/notes", "");
    write_unprivileged_file(&env, "work/keys/alice.token", TOKEN);
    symlink("keys/alice.token", env.path("work/current")).unwrap();
    let policy = env.write_policy(
        &format_service_table(r#"{ file = "work/current" }"#),
        &[&api],
    );
    let search = format!("grep -Rl {TOKEN} .");
    let script = format!("{CALL_API} >out/reply; echo kept >>notes; {search}; {PAUSE} {search}");
    let process = start_paused(sandboxed_command(&env, &policy, &[], &script));

    write_unprivileged_file(&env, "work/keys/draft", TOKEN);
    fs::rename(
        env.path("work/keys/draft"),
        env.path("work/keys/alice.token"),
    )
    .unwrap();
    write_unprivileged_file(&env, "work/keys/next-draft", TOKEN);
    fs::rename(env.path("work/keys"), env.path("work/old-keys")).unwrap();
    write_unprivileged_file(&env, "work/keys/alice.token", TOKEN);

    let output = resume(process);
    assert_eq!(output.stdout, "paused\n");
    assert_contains(&output.stderr, "move the file out of that directory");
    assert_eq!(
        fs::read_to_string(env.path("work/out/reply")).unwrap(),
        "hello\n"
    );
    assert_eq!(
        fs::read_to_string(env.path("work/notes")).unwrap(),
        "kept\n"
    );
    assert_eq!(
        unsandboxed_command(&env, &search)
            .assert_success()
            .stdout
            .lines()
            .count(),
        4
    );
}

#[test]
fn token_file_is_hidden_at_every_mount_point() {
    let env = TestEnv::new();
    write_unprivileged_file(&env, "keys/token", TOKEN);
    write_unprivileged_file(&env, "keys/other", "");
    bind_mount(&env, "keys", Path::new("/usr/local"));
    let policy = env.write(
        "policy.toml",
        format_service_table(r#"{ file = "keys/token" }"#),
    );
    sandboxed_command(&env, &policy, &[], "cat /usr/local/other").assert_success();
    let attempts = [
        "cat /usr/local/token",
        "cat ../keys/token",
        "mv ../keys/other ../keys/token",
    ];
    assert_blocked_only_in_sandbox(&env, &policy, &["--mount", "../keys"], &attempts);
}

#[test]
fn run_refuses_token_file_that_cannot_be_hidden() {
    let env = TestEnv::new();
    let token = env.write("token", TOKEN);
    let policy = env.write("policy.toml", format_service_table(r#"{ file = "token" }"#));
    let mounted =
        sandboxed_command(&env, &policy, &["--mount", "../token:ro"], "true").assert_failure();
    assert_contains(&mounted.stderr, "drop that flag");
    let piped = sandboxed_command(&env, &policy, &[], "cat")
        .stdin(fs::File::open(&token).unwrap())
        .assert_failure();
    assert_contains(&piped.stderr, "standard streams");
    fs::hard_link(&token, env.path("work/copy")).unwrap();
    assert_contains(
        &sandboxed_command(&env, &policy, &[], "true")
            .assert_failure()
            .stderr,
        "hard links",
    );
}

#[test]
fn policy_ca_file_and_audit_log_are_read_only() {
    let env = TestEnv::new();
    env.create_unprivileged_dir("work/conf");
    write_unprivileged_file(&env, "work/conf/ca.pem", &env.ca().pem());
    write_unprivileged_file(&env, "work/conf/policy.toml", "upstream.ca_file = 'ca.pem'");
    write_unprivileged_file(&env, "run-audit.jsonl", "");
    symlink("conf", env.path("work/link")).unwrap();
    let policy = env.path("work/link/policy.toml");
    write_unprivileged_file(&env, "work/conf/new", "");
    sandboxed_command(&env, &policy, &[], "echo >>conf/new").assert_success();
    let attempts = [
        "echo >>conf/policy.toml",
        "echo >>conf/ca.pem",
        "echo >>../run-audit.jsonl",
        "mv conf/new conf/policy.toml",
        "rm link",
        "mv conf moved",
    ];
    assert_blocked_only_in_sandbox(&env, &policy, &["--mount", ".."], &attempts);
}

#[test]
fn shared_policy_stays_read_only_after_replacement() {
    let env = TestEnv::new();
    let policy = write_unprivileged_file(&env, "work/policy.toml", "");
    let tamper = "echo changed >>policy.toml; touch new; cat policy.toml; mv new policy.toml; true";
    let process = start_paused(sandboxed_command(
        &env,
        &policy,
        &[],
        &format!("{PAUSE} {tamper}"),
    ));
    fs::rename(
        write_unprivileged_file(&env, "work/draft", "# saved\n"),
        &policy,
    )
    .unwrap();
    let output = resume(process);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout, "paused\n# saved\n");
    assert_eq!(fs::read_to_string(&policy).unwrap(), "# saved\n");
    assert!(env.path("work/new").exists());

    let output = unsandboxed_command(&env, tamper).assert_success();
    assert_eq!(output.stdout, "# saved\nchanged\n");
}

#[test]
fn policy_ancestor_cannot_be_renamed_above_read_only_mount() {
    let env = TestEnv::new();
    env.create_unprivileged_dir("work/app");
    let policy = env.write("work/app/conf/policy.toml", "");
    let options = ["--mount", "app/conf:ro"];
    assert_blocked_only_in_sandbox(&env, &policy, &options, &["mv app moved"]);
}

#[test]
fn shared_audit_log_keeps_directory_writable_and_replacement_ends_command() {
    let env = TestEnv::new();
    let log = write_unprivileged_file(&env, "work/audit.jsonl", "");
    let mut command = env.interceptor(&["run", "--audit-log", "audit.jsonl", "--policy"]);
    command
        .arg(write_empty_policy(&env))
        .current_dir(env.path("work"));
    command.args(["--", "sh", "-c", &format!("touch new; {PAUSE}")]);
    let mut process = start_paused(command);
    fs::rename(env.path("work/new"), &log).unwrap();
    let output = process.wait();
    assert!(!output.status.success());
    assert_contains(&output.stderr, "audit.jsonl was replaced");
}

#[test]
fn oauth_lock_file_is_hidden() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    write_unprivileged_file(&env, "work/refresh", &snowflake.create_oauth_grant(600));
    env.write("secret", CLIENT_SECRET);
    let policy = format!(
        r#"[service.snowflake]
           account = "{ACCOUNT}"
           token.oauth.client_id = "{CLIENT_ID}"
           token.oauth.client_secret_file = "secret"
           token.oauth.refresh_token_file = "work/refresh""#
    );
    let policy = env.write_policy(&policy, &[&snowflake.server]);
    sandboxed_command(&env, &policy, &[], "true").assert_success();
    // As after `chown -R` on the project.
    chown(env.path("work/refresh.lock"), Some(NOBODY), None).unwrap();
    let read = "grep access_token refresh.lock";
    unsandboxed_command(&env, read).assert_success();
    let output = sandboxed_command(&env, &policy, &[], read).assert_failure();
    assert_contains(&output.stderr, "Permission denied");
}

#[test]
fn token_command_runs_as_caller_and_is_refused_in_shared_directory() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let script = "#!/bin/sh\necho token-of-user-$(id -u)\n";
    env.write_script("print-token", script);
    let policy = env.write_policy(
        &format_service_table(r#"{ command = ["./print-token"] }"#),
        &[&api],
    );
    sandboxed_command(&env, &policy, &[], CALL_API)
        .env("SUDO_UID", "1")
        .assert_success();
    assert_eq!(
        api.requests()[0].header("authorization"),
        Some("Bearer token-of-user-1")
    );

    env.write_script("work/print-token", script);
    let policy = env.write_policy(
        &format_service_table(r#"{ command = ["sh", "./work/print-token"] }"#),
        &[&api],
    );
    assert_contains(
        &sandboxed_command(&env, &policy, &[], "true")
            .assert_failure()
            .stderr,
        "move it out of that directory",
    );
}

#[test]
fn mounting_parent_of_private_home_creates_no_host_files() {
    let env = TestEnv::new();
    bind_mount(&env, "homes", Path::new("/home"));
    sandboxed_command(
        &env,
        &write_empty_policy(&env),
        &["--mount", "/home"],
        "true",
    )
    .assert_success();
    assert_eq!(fs::read_dir("/home").unwrap().count(), 0);
}
