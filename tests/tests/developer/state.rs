//! What `run` keeps between runs, and git's identity.

use super::*;

const SERVICE: &str = "[service.api]
    hosts = ['api.example.com']
    inject = 'bearer'
    env = 'API_KEY'
    token.file = 'token'\n";

fn run_script(workstation: &Workstation, options: &str, script: &str) -> String {
    let mut command = workstation.sandboxed_shell(options, script);
    command.assert_success().stdout
}

#[test]
fn placeholder_persists_per_policy_and_user_until_reset() {
    let workstation = Workstation::new();
    let server = workstation.start_server(&["api.example.com"], |_| text(200, ""));
    workstation.write("token", TOKEN);
    workstation.write("policy.toml", SERVICE);
    let read_placeholder = |options| run_script(&workstation, options, "printf $API_KEY");
    let call_api = |placeholder: &str| {
        let script =
            format!("curl -s -H 'Authorization: Bearer {placeholder}' https://api.example.com");
        run_script(&workstation, "", &script);
    };

    let first = read_placeholder("");
    assert_eq!(read_placeholder(""), first);
    call_api(&first);
    let authorization = format!("Bearer {TOKEN}");
    assert_eq!(
        server.requests()[0].header("authorization"),
        Some(&*authorization)
    );

    let other_policy = "cp ~/policy.toml ~/other.toml
        sudo interceptor run --policy ~/other.toml -- printenv API_KEY";
    let output = workstation.shell(other_policy).assert_success();
    assert_ne!(output.stdout.trim(), first);
    let other_caller = "cd /home/alice/app; $(ls $HOME/bin/interceptor) run --user alice \
        --policy ../policy.toml -- printenv API_KEY";
    assert_ne!(workstation.run_as_root(other_caller).stdout.trim(), first);

    let second = read_placeholder("--reset placeholders");
    assert_ne!(second, first);
    assert_eq!(read_placeholder(""), second);
    call_api(&first);
    assert_eq!(server.requests().len(), 1);

    workstation.write(
        "policy.toml",
        &format!("{SERVICE}placeholder_prefix = 'sk-'"),
    );
    assert!(read_placeholder("").starts_with("sk-"));
}

#[test]
fn run_works_when_placeholder_store_is_read_only() {
    let workstation = Workstation::new();
    workstation.write("token", TOKEN);
    workstation.write("policy.toml", SERVICE);
    workstation.run_as_root("mount -t tmpfs -o ro tmpfs /var/lib/interceptor");
    let mut command = workstation.sandboxed_shell("", "printf $API_KEY");
    let output = command.assert_success();
    assert_eq!(output.stdout.len(), 72);
    assert_contains(&output.stderr, "the placeholders are for this run only");
}

#[test]
fn home_persists_privately_per_project_until_reset() {
    let workstation = Workstation::new();
    workstation.write("notes", "real home");
    workstation.write("data/file", "");
    workstation
        .shell("ln -s data ~/link; mkdir sub ~/other")
        .assert_success();
    let script = "test -e ~/link/file && echo run >> ~/notes; wc -l < ~/notes";
    let count_runs_in = |directory: &str, options: &str| {
        let mut command =
            workstation.sandboxed_shell(&format!("--mount ~/link:ro {options}"), script);
        command.current_dir(workstation.path(directory));
        command
            .assert_success()
            .stdout
            .trim()
            .parse::<u32>()
            .unwrap()
    };

    workstation.write("policy.toml", "");
    assert_eq!([count_runs_in("app", ""), count_runs_in("app", "")], [1, 1]);
    workstation.write("policy.toml", "run.persist_home = true");
    assert_eq!([count_runs_in("app", ""), count_runs_in("app", "")], [1, 2]);
    assert_eq!(count_runs_in("app/sub", ""), 3);
    assert_eq!(count_runs_in("other", ""), 1);
    assert_eq!(count_runs_in("app", "--reset home"), 1);
    assert_eq!(count_runs_in("other", ""), 2);
    assert_eq!(workstation.read("notes"), "real home");
    let list_state = "ls /var/lib/interceptor/run";
    workstation.run_as_root(list_state);
    workstation.shell(list_state).assert_failure();
}

#[test]
fn home_reset_is_refused_during_another_run() {
    let workstation = Workstation::new();
    workstation.write("policy.toml", "run.persist_home = true");
    let mut command = workstation.sandboxed_shell("", "echo kept > ~/file; echo ready; sleep 600");
    let mut first_run = command.spawn_captured();
    first_run.wait_for_output("ready");
    let output = workstation
        .sandboxed_shell("--reset home", "true")
        .assert_failure();
    assert_contains(&output.stderr, "another run uses it");
    assert_eq!(run_script(&workstation, "", "cat ~/file"), "kept\n");
}

#[test]
fn link_in_persistent_home_does_not_redirect_mount_point() {
    let workstation = Workstation::new();
    workstation.write("policy.toml", "run.persist_home = true");
    workstation.write("tools/bin/tool", "");
    run_script(&workstation, "", "ln -s /home/alice/app ~/tools");
    let mut command = workstation.sandboxed_shell("--mount ~/tools/bin", "true");
    assert_contains(
        &command.assert_failure().stderr,
        "cannot mount /home/alice/tools/bin",
    );
    assert!(!workstation.path("app/bin").exists());
    run_script(
        &workstation,
        "--mount ~/tools/bin --reset home",
        "ls ~/tools/bin/tool",
    );
}

#[test]
fn git_has_user_identity_and_no_other_setting() {
    let workstation = Workstation::new();
    workstation.write("policy.toml", "service.github.token.file = 'token'");
    workstation.write("token", TOKEN);
    workstation.write("work.gitconfig", "[user]\nemail = alice@work.example");
    workstation.write(
        ".gitconfig",
        r#"[user]
           name = "Zoë \"Z\" O'Neil"
           email = alice@home.example
           [includeIf "gitdir:~/app/"]
           path = work.gitconfig
           [http]
           extraHeader = private-setting"#,
    );
    let commit = "git commit -q --allow-empty -m test && git log -1 --format='%an <%ae>'";
    let output = run_script(&workstation, "", &format!("{commit} && git config --list"));
    assert_contains(&output, "Zoë \"Z\" O'Neil <alice@work.example>\n");
    assert_contains(&output, "password=ghp_");
    assert!(!output.contains("private-setting"), "{output}");

    let script = format!("git config user.email repository@example.com && {commit}");
    assert_contains(
        &run_script(&workstation, "", &script),
        "<repository@example.com>",
    );
}
