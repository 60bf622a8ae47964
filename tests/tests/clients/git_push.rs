//! `git_push`, with git and the real `git http-backend`.

use super::git::{CLONE_AND_COMMIT, POLICY, start_git_server};
use super::*;

const RULE: &str = "git_push = ['refs/heads/agent/*']\n";

/// Returns the names of the refs in the server's repository.
fn list_refs(env: &TestEnv) -> String {
    let mut git = env.command("git");
    git.args([
        "-C",
        "git/acme/app.git",
        "for-each-ref",
        "--format=%(refname)",
    ]);
    git.assert_success().stdout
}

#[test]
fn git_push_updates_only_listed_refs() {
    for version in ["HTTP/2", "HTTP/1.1"] {
        let env = TestEnv::new();
        let (engine, server) = (Engine::start(&env), start_git_server(&env));
        let sandbox = attach_sandbox(&env, &engine, &format!("{POLICY}{RULE}"), &server);
        let script = format!("git config --global http.version {version}\n{CLONE_AND_COMMIT}");
        sandbox.shell(&script).assert_success();
        let push =
            |arguments: &str| sandbox.shell(&format!("git -C first push origin {arguments}"));

        // The pack is larger than git's buffer, so these two are streamed.
        let stderr = push("HEAD:refs/heads/agent/a HEAD:refs/heads/main")
            .assert_failure()
            .stderr;
        for expected in [
            "remote: interceptor refused the push: refs/heads/main isn't in [service.github] git_push",
            "! [remote rejected] HEAD -> main (not allowed by the sandbox's git_push)",
            "! [remote rejected] HEAD -> agent/a (the sandbox's git_push refused the whole push)",
        ] {
            assert!(stderr.contains(expected), "{stderr}");
        }
        assert!(!stderr.contains("fatal"), "{stderr}");
        assert!(server.requests().iter().all(|it| it.body.len() < 1000));
        push("HEAD:refs/heads/agent/a").assert_success();

        push("HEAD:refs/heads/agent/b/c").assert_success();
        for arguments in [
            "HEAD:refs/heads/main",
            "HEAD:refs/tags/v1",
            "--delete agent/a",
        ] {
            let stderr = push(arguments).assert_failure().stderr;
            assert!(stderr.contains("! [remote rejected]"), "{stderr}");
        }
        assert_eq!(
            list_refs(&env),
            "refs/heads/agent/a\nrefs/heads/agent/b/c\n"
        );
        let script = "git clone -b agent/a https://github.com/acme/app.git second && cmp first/data second/data";
        sandbox.shell(script).assert_success();
        let event = engine
            .audit()
            .wait_for(|it| it["reason"] == "route_not_allowed");
        assert_eq!(event["decision"], "rejected");
        assert!(
            event["message"]
                .as_str()
                .unwrap()
                .contains("refs/heads/main")
        );
    }
}

#[test]
fn git_push_refuses_options_and_deletions_that_server_accepts() {
    let env = TestEnv::new();
    let (engine, server) = (Engine::start(&env), start_git_server(&env));
    let mut configure = env.command("git");
    configure.args([
        "-C",
        "git/acme/app.git",
        "config",
        "receive.advertisePushOptions",
        "true",
    ]);
    configure.assert_success();
    let restricted = attach_sandbox(&env, &engine, &format!("{POLICY}{RULE}"), &server);
    let control = attach_sandbox(&env, &engine, POLICY, &server);
    let script = "git clone https://github.com/acme/app.git first && cd first
        git -c user.name=Alice -c user.email=alice@example.com commit --allow-empty -m empty";
    restricted.shell(script).assert_success();
    control.shell(script).assert_success();

    for (arguments, expected_message, expected_refs) in [
        (
            "-o merge_request.create origin HEAD:refs/heads/agent/a",
            "push options",
            "refs/heads/agent/a\n",
        ),
        (
            "origin :refs/heads/agent/a",
            "deleting refs/heads/agent/a",
            "",
        ),
    ] {
        let (script, earlier_refs) = (format!("git -C first push {arguments}"), list_refs(&env));
        let stderr = restricted.shell(&script).assert_failure().stderr;
        assert!(
            stderr.contains(expected_message) && stderr.contains("[remote rejected]"),
            "{stderr}"
        );
        assert_eq!(list_refs(&env), earlier_refs);
        control.shell(&script).assert_success();
        assert_eq!(list_refs(&env), expected_refs);
    }
}

#[test]
fn git_push_lets_gh_open_pull_request_but_not_merge() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server =
        MockServer::tls(&env, &["api.github.com"]).respond_with(require_token(|_| text(200, "{}")));
    let sandbox = attach_sandbox(&env, &engine, &format!("{POLICY}{RULE}"), &server);
    sandbox
        .shell("gh api repos/acme/app/pulls -f head=agent/a -f base=main")
        .assert_success();
    for arguments in [
        "-X PUT repos/acme/app/pulls/1/merge",
        "graphql -f query=mutation",
    ] {
        let stderr = sandbox
            .shell(&format!("gh api {arguments}"))
            .assert_failure()
            .stderr;
        assert!(stderr.contains("could move a ref"), "{stderr}");
    }
    assert_eq!(server.requests().len(), 1);
}
