//! `.env` files, `--hide` and known credential files in the shared directories.

use std::fs;
use std::os::unix::fs::symlink;

use super::files::assert_blocked_only_in_sandbox;
use super::repository::run_git;
use super::*;

const DOTENV_SOURCE: &str = r#"{ dotenv = "work/.env", key = "API_KEY" }"#;

/// Writes `work/.env`, and returns a policy whose token is in it.
fn write_dotenv_policy(env: &TestEnv, servers: &[&MockServer]) -> PathBuf {
    write_unprivileged_file(env, "work/.env", &format!("PORT=3000\nAPI_KEY={TOKEN}\n"));
    env.write_policy(&format_service_table(DOTENV_SOURCE), servers)
}

/// Runs `script` on the host, in the project.
fn run_on_host(env: &TestEnv, script: &str) {
    unsandboxed_command(env, script).assert_success();
}

#[test]
fn dotenv_shows_placeholder_and_project_stays_writable() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let policy = write_dotenv_policy(&env, &[&api]);
    env.create_unprivileged_dir("work/app");
    let other_text = format!("# was {TOKEN}\nURL=https://u:{TOKEN}@h\nSTRIPE_KEY=other-value\n");
    write_unprivileged_file(&env, "work/app/.env.local", &other_text);
    let utf16 = format!("\u{feff}COPY={TOKEN}\r\n");
    let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    env.write("work/windows.env", utf16);
    let script = format!(
        r#"set -e; unset API_KEY; . ./.env; {CALL_API}; echo "$PORT"
           echo new >new; mv new renamed; mkdir directory; touch app/new; grep -c "$API_KEY" windows.env"#
    );
    let output = sandboxed_command(&env, &policy, &[], &script).assert_success();
    assert_eq!(output.stdout, "hello\n3000\n1\n");
    let expected_header = format!("Bearer {TOKEN}");
    assert_eq!(
        api.requests()[0].header("authorization"),
        Some(&*expected_header)
    );
    assert_contains(&output.stderr, "the command can read STRIPE_KEY in ");
    assert!(!output.stderr.contains("other-value"), "{output:?}");

    let attempts = [
        &format!("grep -r {TOKEN} .")[..],
        "echo >>.env",
        "ln .env link",
        "mv renamed .env",
        "rm .env",
        "mv app moved",
        "unshare -rm --propagation unchanged true",
    ];
    assert_blocked_only_in_sandbox(&env, &policy, &[], &attempts);
}

#[test]
fn token_from_another_source_is_masked_in_dotenv() {
    let env = TestEnv::new();
    let token_file = env.write("token", TOKEN);
    let command_source = format!(r#"{{ command = ["cat", {token_file:?}] }}"#);
    for (source, name) in [
        (r#"{ file = "token" }"#, "OTHER"),
        (&command_source, "COPY"),
    ] {
        write_unprivileged_file(&env, "work/.env", &format!("{name}={TOKEN}\n"));
        let policy = env.write_policy(&format_service_table(source), &[]);
        let script = format!(r#"test "$(cat .env)" = "{name}=$API_KEY""#);
        sandboxed_command(&env, &policy, &[], &script).assert_success();
    }
}

/// Opens every file in the project until `stop` exists, keeps the descriptors, and prints each
/// token that it reads.
const READ_CONTINUOUSLY: &str = r#"
import os, re, threading
found, descriptors = set(), {}
def read_files(list_names):
    while not os.path.exists("stop"):
        for name in list_names():
            try:
                descriptor = os.open(name, os.O_RDONLY)
            except OSError:
                continue
            if descriptors.setdefault(os.fstat(descriptor).st_ino, descriptor) != descriptor:
                os.close(descriptor)
        for descriptor in list(descriptors.values()):
            found.update(re.findall(rb"real-token-\w+", os.pread(descriptor, 999, 0)))
threads = [threading.Thread(target=read_files, args=[it]) for it in (os.listdir, lambda: [".env"])]
for thread in threads: thread.start()
print("paused", flush=True)
for thread in threads: thread.join()
print(len(found), "tokens")
"#;

/// The ways in which editors and scripts save a file.
const ROTATE_REPEATEDLY: &str = r#"set -e; for n in $(seq 30); do
    sed -i "s/^API_KEY=.*/API_KEY=real-token-sed$n/" .env
    echo API_KEY=real-token-temp$n >.env.tmp; mv .env.tmp .env
    mv .env .env~; echo API_KEY=real-token-vim$n >.env; rm .env~
    echo API_KEY=real-token-inplace$n >.env
    echo API_KEY=real-token-last$n >../outside/new; mv ../outside/new .env
done"#;

#[test]
fn dotenv_rotation_never_uncovers_token() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let policy = write_dotenv_policy(&env, &[&api]);
    env.create_unprivileged_dir("outside");
    let rotate_during = |mut command: Command| {
        command.arg(READ_CONTINUOUSLY);
        let process = start_paused(command);
        run_on_host(&env, &format!("{ROTATE_REPEATEDLY}; touch stop"));
        let output = resume(process);
        fs::remove_file(env.path("work/stop")).unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    let read = r#"/usr/bin/python3 -c "$0""#;
    let script = format!("set -e; {read}; . ./.env; {CALL_API}; ! echo >>.env");
    let inside = rotate_during(sandboxed_command(&env, &policy, &[], &script));
    assert_eq!(inside, "paused\n0 tokens\nhello\n");
    let outside = rotate_during(unsandboxed_command(&env, read));
    assert_ne!(outside, "paused\n0 tokens\n");
}

#[test]
fn host_copy_of_dotenv_is_unreadable_and_other_new_files_are_readable() {
    let env = TestEnv::new();
    let policy = write_dotenv_policy(&env, &[]);
    write_unprivileged_file(&env, "work/README", "API_KEY=old\n");
    let script = format!("{PAUSE} cat backup .env.swp README notes; mv backup moved; cat moved");
    let process = start_paused(sandboxed_command(&env, &policy, &[], &script));
    let save =
        "cp .env backup; cut -d= -f2 .env >.env.swp; sed -i s/old/example/ README; echo a >notes";
    run_on_host(&env, save);
    assert_eq!(resume(process).stdout, "paused\nAPI_KEY=example\na\n");
    assert_contains(&fs::read_to_string(env.path("work/moved")).unwrap(), TOKEN);
}

#[test]
fn run_ends_when_dotenv_protection_is_lost() {
    for (setup, host_script, script, message) in [
        (
            "",
            "rm app/.env",
            "echo API_KEY=own >app/.env;",
            "the command changed it",
        ),
        ("touch app/new;", "mv app/new app/.env", "", "had access to"),
        (
            "",
            "cp app/.env ../outside/a; ln ../outside/a app/b; mv app/b app/.env",
            "",
            "hard links",
        ),
        (
            "",
            "ln -s other app/link; mv app/link app/.env",
            "",
            "symbolic link",
        ),
        (
            "",
            "cp -r app ../outside/; mv app old; mv ../outside/app .",
            "",
            "this directory",
        ),
    ] {
        let env = TestEnv::new();
        env.create_unprivileged_dir("outside");
        env.create_unprivileged_dir("work/app");
        write_unprivileged_file(&env, "work/app/.env", &format!("API_KEY={TOKEN}"));
        let source = DOTENV_SOURCE.replace("work/", "work/app/");
        let policy = env.write_policy(&format_service_table(&source), &[]);
        let script = format!("{setup} {PAUSE} {script} cat app/.env; echo survived");
        let process = start_paused(sandboxed_command(&env, &policy, &[], &script));
        run_on_host(&env, host_script);
        let output = resume(process);
        assert_eq!(output.stdout, "paused\n");
        assert_eq!(output.status.code(), Some(1));
        assert_contains(&output.stderr, message);
    }
}

#[test]
fn run_reports_swap_file_that_command_renamed_or_linked() {
    for script in [
        "mv .env.swp out/a",
        "ln .env.swp out/a",
        "ln .env.swp out/a; rm .env.swp",
    ] {
        let env = TestEnv::new();
        let policy = write_dotenv_policy(&env, &[]);
        let script = format!("mkdir out; {PAUSE} cat .env.swp; {script}; cat out/a");
        let process = start_paused(sandboxed_command(&env, &policy, &[], &script));
        run_on_host(&env, "cp .env .env.swp");
        let output = resume(process);
        assert_eq!(output.stdout, "paused\n");
        assert_contains(&output.stderr, "moved or linked a copy");
    }
}

#[test]
fn linked_dotenv_is_masked_in_frozen_directory() {
    let env = TestEnv::new();
    let policy = write_dotenv_policy(&env, &[]);
    fs::rename(env.path("work/.env"), env.path("work/settings")).unwrap();
    symlink("settings", env.path("work/.env")).unwrap();
    let script = format!("{PAUSE} grep -c \"$API_KEY\" .env; grep -R {TOKEN} .");
    let process = start_paused(sandboxed_command(&env, &policy, &[], &script));
    run_on_host(
        &env,
        "cp settings new; sed -i s/3000/1/ settings; ln -sf new .env",
    );
    let output = resume(process);
    assert_eq!(output.stdout, "paused\n1\n");
    assert_contains(&output.stderr, "can't add, rename or remove entries");
}

#[test]
fn run_refuses_dotenv_with_hard_link() {
    let env = TestEnv::new();
    let policy = write_dotenv_policy(&env, &[]);
    run_on_host(&env, "ln .env copy");
    let output = sandboxed_command(&env, &policy, &[], "true").assert_failure();
    assert_contains(&output.stderr, "hard links");
}

#[test]
fn masked_dotenv_reveals_nothing_to_user_without_permission() {
    let env = TestEnv::new();
    let policy = write_dotenv_policy(&env, &[]);
    let script = "chown root work/.env; chmod 600 work/.env";
    env.command("sh").args(["-c", script]).assert_success();
    let output = sandboxed_command(&env, &policy, &[], "cat .env").assert_success();
    assert_eq!(output.stdout, "");
}

#[test]
fn run_refuses_dotenv_that_git_tracks() {
    for (init_options, index_options) in [
        ("", "--index-version 2"),
        ("", "--index-version 4"),
        ("", "--split-index"),
        ("--object-format=sha256", "--skip-worktree .a"),
    ] {
        let env = TestEnv::new();
        let policy = write_dotenv_policy(&env, &[]);
        let setup = format!("git init {init_options}; touch .a .ab .en z; git add .a .ab .en z");
        run_git(&env, &format!("{setup}; git update-index {index_options}"));
        sandboxed_command(&env, &policy, &[], "true").assert_success();
        run_git(
            &env,
            &format!("git add .env; git update-index {index_options}"),
        );
        let output = sandboxed_command(&env, &policy, &[], "true").assert_failure();
        assert_contains(&output.stderr, "git tracks this file");
    }
}

#[test]
fn hide_option_and_run_table_hide_files_and_directories() {
    let env = TestEnv::new();
    write_unprivileged_file(&env, "work/key.pem", TOKEN);
    write_unprivileged_file(&env, "work/private/key", TOKEN);
    let policy = env.write("policy.toml", "run.hide = ['work/private', 'work/absent']");
    let options = ["--hide", "key.pem"];
    let script = format!("touch new; {PAUSE} grep -r {TOKEN} .; ls");
    let process = start_paused(sandboxed_command(&env, &policy, &options, &script));
    run_on_host(&env, "sed -i s/$/x/ key.pem");
    assert_eq!(resume(process).stdout, "paused\nkey.pem\nnew\nprivate\n");
    let attempts = ["test -s key.pem", "cat private/key", "mv private moved"];
    assert_blocked_only_in_sandbox(&env, &policy, &options, &attempts);
    let output = sandboxed_command(&env, &policy, &["--hide", "typo"], "true").assert_failure();
    assert_contains(&output.stderr, "cannot hide typo");
}

#[test]
fn known_credential_file_is_hidden_unless_mounted_itself() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    env.create_unprivileged_dir("home/.codex");
    write_unprivileged_file(&env, "home/.codex/auth.json", TOKEN);
    let script = "touch ../home/.codex/history && cat ../home/.codex/auth.json";
    let options = ["--mount=../home/.codex", "--mount=../home/.codex/auth.json"];
    let output = sandboxed_command(&env, &policy, &options[..1], script).assert_success();
    assert_eq!(output.stdout, "{}\n");
    assert_contains(&output.stderr, "auth.json is hidden");
    let output = sandboxed_command(&env, &policy, &options, script).assert_success();
    assert_eq!(output.stdout, TOKEN);
}
