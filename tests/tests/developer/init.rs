//! `interceptor init`.

use super::*;

fn run_check(workstation: &Workstation, request: &str) -> Option<i32> {
    let mut check = workstation.shell(&format!("interceptor check interceptor.toml {request}"));
    check.run_to_exit().status.code()
}

#[test]
fn init_detects_project_and_copies_no_secret() {
    let workstation = Workstation::new();
    let dotenv = format!(
        "\u{feff}export ANTHROPIC_API_KEY=\"{TOKEN}\"\r\nGH_TOKEN={TOKEN}\r\nOPENAI_API_KEY=\r\n\
         BILLING_KEY={TOKEN}\r\nPORT=3000\r\nc2VjcmV0_KEY==\r\n"
    );
    workstation.write("app/.env", &dotenv);
    workstation.write("app/package.json", "{}");
    workstation.write(".local/bin/claude", "#!/bin/sh");
    let script = format!(
        "git remote add origin https://alice:{TOKEN}@github.com/acme/app.git
         STRIPE_API_KEY={TOKEN} interceptor init crates"
    );
    let stdout = workstation.shell(&script).assert_success().stdout;
    let policy = workstation.read("app/interceptor.toml");

    for unexpected in [TOKEN, "c2VjcmV0", "PORT", "openai", "stripe"] {
        assert!(!policy.contains(unexpected), "{policy}");
        assert!(!stdout.contains(unexpected), "{stdout}");
    }
    assert_contains(&policy, r#"token = { dotenv = ".env", key = "GH_TOKEN" }"#);
    assert_contains(&policy, r#"mount = ["~/.local/bin:ro"]"#);
    assert_contains(&policy, "# [service.billing_key]");
    assert_contains(&stdout, "unprotected  BILLING_KEY");
    assert_contains(&stdout, "\n  sudo interceptor run -- claude");
    for (request, expected_status) in [
        ("POST https://api.anthropic.com/v1/messages", 0),
        ("POST https://github.com/acme/app.git/git-receive-pack", 0),
        ("POST https://github.com/acme/app/git-upload-pack", 0),
        ("GET https://api.github.com/repos/acme/app", 0),
        ("GET https://api.github.com/repos/acme/secrets", 3),
        ("GET https://registry.npmjs.org/react", 0),
        ("GET https://index.crates.io/config.json", 0),
        ("GET https://pypi.org/simple/requests/", 3),
    ] {
        let status = run_check(&workstation, request);
        assert_eq!(status, Some(expected_status), "{request}");
    }
}

#[test]
fn init_uses_subscription_token_only_without_api_key() {
    for (variable, expected_table) in [
        ("PORT", "[service.anthropic-subscription]"),
        ("ANTHROPIC_API_KEY", "[service.anthropic]"),
    ] {
        let workstation = Workstation::new();
        let dotenv = format!("CLAUDE_CODE_OAUTH_TOKEN={TOKEN}\n{variable}={TOKEN}\n");
        workstation.write("app/.env", &dotenv);
        workstation.write(".local/bin/claude", "#!/bin/sh");
        let output = workstation.shell("interceptor init").assert_success();
        assert_contains(&output.stdout, " with the token from");
        let policy = workstation.read("app/interceptor.toml");
        assert_contains(&policy, expected_table);
        assert_contains(&policy, "inert_placeholders = true");
        let request = "POST https://api.anthropic.com/v1/messages";
        assert_eq!(run_check(&workstation, request), Some(0));
    }
}

#[test]
fn init_keeps_existing_file_and_dangling_link() {
    let workstation = Workstation::new();
    workstation.write("app/interceptor.toml", "# mine");
    let output = workstation.shell("interceptor init").assert_failure();
    assert_contains(&output.stderr, "interceptor.toml already exists");
    assert_eq!(workstation.read("app/interceptor.toml"), "# mine");

    let script = "ln -sf ../target interceptor.toml && interceptor init";
    workstation.shell(script).assert_failure();
    assert!(!workstation.path("target").exists());
}

#[test]
fn init_writes_valid_policy_for_every_preset() {
    let workstation = Workstation::new();
    let script = "git remote add origin git@gitlab.com:acme/team/app.git
        interceptor init claude Codex $(interceptor presets | grep -o '^[a-z-]*')";
    let stdout = workstation.shell(script).assert_success().stdout;
    assert_contains(&stdout, "export ANTHROPIC_API_KEY=");
    assert_contains(&stdout, "sudo --preserve-env=ANTHROPIC_API_KEY,");
    let request = "https://gitlab.com/api/v4/projects/acme%2Fteam%2Fapp/issues";
    assert_eq!(run_check(&workstation, request), Some(0));
    let request = request.replace("app", "secrets");
    assert_eq!(run_check(&workstation, &request), Some(3));
}

#[test]
fn commented_examples_are_valid_when_uncommented() {
    let workstation = Workstation::new();
    workstation.write("app/.env", "BILLING_KEY=value");
    let script = r"git remote add origin git@github.com:acme/app.git && interceptor init >&2
        sed -i -E 's/^# (\[|\]|#|    |[a-z.]+ = )/\1/' interceptor.toml
        interceptor check interceptor.toml";
    let stdout = workstation.shell(script).assert_success().stdout;
    for expected in ["billing_key: api.example.com", "github: ", "localhost:5432"] {
        assert_contains(&stdout, expected);
    }
}

#[test]
fn run_finds_policy_of_init_from_subdirectory() {
    let workstation = Workstation::new();
    workstation.write("interceptor.toml", "");
    let output = workstation
        .shell("sudo interceptor run -- true")
        .assert_failure();
    assert_contains(&output.stderr, "write one with `interceptor init`");

    workstation.write("app/.env", &format!("STRIPE_API_KEY={TOKEN}"));
    let script = "interceptor init >&2; mkdir src; cd src; sudo interceptor run -- cat ../.env";
    let stdout = workstation.shell(script).assert_success().stdout;
    assert!(stdout.starts_with("STRIPE_API_KEY=sk_test_"), "{stdout}");
}

#[test]
fn allow_extends_policy_of_init_and_keeps_its_approval() {
    let workstation = Workstation::new();
    let _server = workstation.start_server(&["example.com"], |_| text(200, "hello"));
    workstation
        .shell("interceptor init claude pypi")
        .assert_success();
    workstation.write("app/src/main.py", "");
    let original = workstation.read("app/interceptor.toml");
    let script = "cd src; interceptor allow --preset npm 10.0.0.5
        sudo interceptor allow example.com
        ANTHROPIC_API_KEY=real-token-1 sudo --preserve-env=ANTHROPIC_API_KEY \
            interceptor run -- curl -s https://example.com/";
    let stdout = workstation.shell(script).assert_success().stdout;
    assert_contains(&stdout, "10.0.0.5 has no effect");
    assert!(stdout.ends_with("hello"), "{stdout}");
    let edited = workstation.read("app/interceptor.toml");
    for line in original.lines().filter(|line| !line.starts_with("presets")) {
        assert_contains(&edited, &format!("{line}\n"));
    }
    assert_contains(&edited, r#"presets = ["pypi", "npm"]"#);
}

#[test]
fn default_policy_from_sandbox_needs_approval() {
    let workstation = Workstation::new();
    workstation.write("policy.toml", "");
    let script = r#"echo 'allow.hosts = "example.com"' > interceptor.toml"#;
    workstation.sandboxed_shell("", script).assert_success();
    let mut run = workstation.shell("sudo interceptor run -- true");
    assert_contains(&run.assert_failure().stderr, "is not approved");
    let mut approve = workstation.shell("interceptor approve --policy interceptor.toml");
    approve.assert_success();
    run.assert_success();
}

#[test]
fn init_does_not_approve_linked_dotenv_file() {
    let workstation = Workstation::new();
    workstation.write("other/.env", &format!("STRIPE_API_KEY={TOKEN}"));
    let script = "ln -s ../other/.env; interceptor init; sudo interceptor run -- true";
    assert_contains(
        &workstation.shell(script).assert_failure().stderr,
        "is not approved",
    );
}
