//! `run` in a subdirectory, a linked worktree or a submodule of a git repository.

use super::files::assert_blocked_only_in_sandbox;
use super::*;

const COMMIT: &str = "git -c user.name=Test -c user.email=test@example.com commit -q";

/// Runs `script` in `work` outside the sandbox, and returns its output.
pub fn run_git(env: &TestEnv, script: &str) -> String {
    let mut command = unsandboxed_command(env, &format!("set -e; {script}"));
    command.env("HOME", "/nonexistent").assert_success().stdout
}

fn create_repository(env: &TestEnv) {
    let files = "mkdir app; echo a >app/code; echo b >top";
    run_git(
        env,
        &format!("git init -q -b main; {files}; git add .; {COMMIT} -m first"),
    );
}

/// Commits a change under `run` in `directory`, and returns the latest commit's subject.
fn commit_in_sandbox(env: &TestEnv, directory: &str) -> String {
    let script = format!(
        r#"set -e; test -z "$(git status --porcelain)"; touch new; git add new; {COMMIT} -m second
           git worktree prune || true"#
    );
    sandboxed_command(env, &write_empty_policy(env), &[], &script)
        .current_dir(env.path(directory))
        .assert_success();
    run_git(env, &format!("git -C ../{directory} log -1 --format=%s"))
}

#[test]
fn subdirectory_can_commit_and_rest_of_work_tree_is_read_only() {
    let env = TestEnv::new();
    create_repository(&env);
    assert_eq!(commit_in_sandbox(&env, "work/app"), "second\n");
    let write_top = |options| {
        let mut command =
            sandboxed_command(&env, &write_empty_policy(&env), options, "echo >../top");
        command.current_dir(env.path("work/app"));
        command
    };
    assert_contains(&write_top(&[]).assert_failure().stderr, "Read-only");
    write_top(&["--mount", ".."]).assert_success();
}

#[test]
fn linked_worktree_can_commit_and_cannot_prune_other_worktrees() {
    let env = TestEnv::new();
    create_repository(&env);
    env.create_unprivileged_dir("trees");
    run_git(
        &env,
        "git worktree add ../trees/one; git worktree add ../trees/two",
    );
    assert_eq!(commit_in_sandbox(&env, "trees/one"), "second\n");
    assert_eq!(commit_in_sandbox(&env, "trees/two/app"), "second\n");
    assert_eq!(run_git(&env, "git -C ../trees/one status --porcelain"), "");
}

#[test]
fn submodule_can_commit() {
    let env = TestEnv::new();
    create_repository(&env);
    run_git(
        &env,
        "git -c protocol.file.allow=always submodule add \"$PWD\" library",
    );
    assert_eq!(commit_in_sandbox(&env, "work/library"), "second\n");
}

#[test]
fn forged_git_file_shares_no_other_repository() {
    let env = TestEnv::new();
    env.create_unprivileged_dir("other");
    run_git(
        &env,
        &format!("cd ../other; git init; {COMMIT} --allow-empty -m a; git worktree add tree"),
    );
    for target in ["../other/.git", "../other/.git/worktrees/tree"] {
        write_unprivileged_file(&env, "work/.git", &format!("gitdir: {target}\n"));
        let attempts = ["cat ../other/.git/config"];
        assert_blocked_only_in_sandbox(&env, &write_empty_policy(&env), &[], &attempts);
    }
}

#[test]
fn repository_at_home_directory_is_not_shared() {
    let env = TestEnv::new();
    create_repository(&env);
    sandboxed_command(
        &env,
        &write_empty_policy(&env),
        &[],
        "test -e code -a ! -e ../top",
    )
    .current_dir(env.path("work/app"))
    .env("HOME", env.path("work"))
    .assert_success();
}
