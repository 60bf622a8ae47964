//! `interceptor check` and `presets`, and the policies in the documentation.

use std::fs;
use std::path::{Path, PathBuf};

use interceptor_tests::*;

const POLICY: &str = r#"[service.github]
token = { file = "absent.token" }
routes.allow = ["GET /**", "POST api.github.com/repos/acme/app/**"]

[service.snowflake]
account = "acme-analytics"
token = { env = "UNSET" }

[allow]
hosts = [{ host = "*.example.com", routes.allow = ["GET /**"] }]
tcp = ["github.com:22"]
"#;

fn run_check(env: &TestEnv, policy: &str, request: &str) -> Output {
    env.write("policy.toml", policy);
    let mut command = env.interceptor(&["check", "--policy", "policy.toml"]);
    command.args(request.split_whitespace()).run_to_exit()
}

#[test]
fn check_summarizes_valid_policy_without_tokens() {
    let env = TestEnv::new();
    let output = run_check(&env, POLICY, "");
    assert!(output.status.success(), "{output:?}");
    assert!(
        output
            .stdout
            .contains("placeholder in GITHUB_TOKEN, GH_TOKEN")
    );
    assert!(output.stdout.contains("github.com:22"));
    assert!(
        output
            .stderr
            .contains("service.github: a file that `token` names doesn't exist")
    );
    assert!(output.stderr.contains("UNSET is not set"));
    let positional = env.interceptor(&["check", "policy.toml"]).assert_success();
    assert_eq!(positional.stdout, output.stdout);
}

#[test]
fn check_reports_error_location_and_fix_in_one_line() {
    let output = run_check(&TestEnv::new(), &POLICY.replace("account", "acount"), "");
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        output.stderr,
        "interceptor: policy.toml:6: service.snowflake.acount: unknown key; did you mean `account`?\n"
    );
}

#[test]
fn check_explains_decision_with_matching_rule() {
    let env = TestEnv::new();
    for (request, status, expected) in [
        (
            "post https://api.github.com/repos/acme/app/pulls",
            0,
            "/repos/acme/app/**",
        ),
        ("api.github.com/user", 0, "header:authorization"),
        (
            "POST https://api.github.com/repos/acme/app/keys",
            3,
            "POST /**/keys",
        ),
        ("POST https://api.github.com/repos/acme/app/../x", 3, "`..`"),
        ("GET http://api.github.com/user", 3, "host_not_allowed"),
        ("GET http://a.example.com/x", 0, "none is added"),
        ("PUT https://a.example.com/x", 3, "route_not_allowed"),
        (
            "POST acme-analytics.snowflakecomputing.com/session/v1/login-request",
            0,
            "data.TOKEN",
        ),
        (
            "POST other.snowflakecomputing.com/api/v2/statements",
            3,
            "host_not_allowed",
        ),
    ] {
        let output = run_check(&env, POLICY, request);
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(output.stdout.contains(expected), "{output:?}");
    }
}

#[test]
fn suggestion_allows_refused_request() {
    let env = TestEnv::new();
    let github = "[service.github]\ntoken.env = 'T'\n";
    let index = "[allow]\nhosts = { host = 'a.test', routes.allow = 'GET /**' }";
    for (policy, request) in [
        ("", "GET https://a.test/x"),
        ("", "GET https://a.test:8443/x"),
        ("", "GET http://a.test/x"),
        (index, "PUT https://a.test/x"),
        (
            &format!("{github}routes.allow = 'GET /**'"),
            "PUT api.github.com/x",
        ),
    ] {
        let refused = run_check(&env, policy, request).stdout;
        let remedy = refused
            .lines()
            .find_map(|line| line.strip_prefix("to allow"));
        let (table, line) = remedy.expect(&refused).trim().split_once(' ').unwrap();
        let policy_prefix = if github.starts_with(table) {
            github
        } else {
            table
        };
        let output = run_check(&env, &format!("{policy_prefix}\n{line}"), request);
        assert!(output.status.success(), "{refused}{output:?}");
    }
}

#[test]
fn check_assumes_broker_returns_requested_account() {
    let env = TestEnv::new();
    let policy = "[service.snowflake]\ntoken.broker = 'https://broker.example.com/token'";
    let call = |host| run_check(&env, policy, &format!("POST {host}/api/v2/statements"));
    let output = call("acme-analytics.snowflakecomputing.com");
    assert!(output.status.success(), "{output:?}");
    assert!(
        output
            .stdout
            .contains("the broker names the account acme-analytics")
    );
    assert_eq!(call("example.com").status.code(), Some(3));
}

#[test]
fn presets_are_listed_and_printed() {
    let env = TestEnv::new();
    let list = env.interceptor(&["presets"]).assert_success().stdout;
    for name in ["anthropic", "stripe", "apt", "rubygems"] {
        assert!(list.contains(&format!("\n{name} ")), "{list}");
    }
    let npm = env.interceptor(&["presets", "npm"]).assert_success().stdout;
    assert!(npm.contains("registry.npmjs.org"), "{npm}");
    let github = env
        .interceptor(&["presets", "GitHub"])
        .assert_success()
        .stdout;
    let output = run_check(&env, &github.replace("# token", "token"), "");
    assert!(output.stdout.contains("uploads.github.com"), "{output:?}");
    let typo = env.interceptor(&["presets", "githb"]).assert_failure();
    assert!(typo.stderr.contains("'github'"), "{typo:?}");
}

fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn published_policy_schema_is_current() {
    let env = TestEnv::new();
    let generated = env
        .interceptor(&["generate", "policy-schema"])
        .assert_success();
    let published =
        fs::read_to_string(get_repository_root().join("docs/policy.schema.json")).unwrap();
    assert!(
        generated.stdout == published,
        "run: interceptor generate policy-schema > docs/policy.schema.json"
    );
}

fn list_files_recursive(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries
            .flat_map(|entry| list_files_recursive(entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path],
    }
}

/// Returns the fenced TOML blocks in `markdown`, and the here-documents written to a `.toml` file.
fn extract_policies(markdown: &str) -> impl Iterator<Item = &str> {
    let blocks = |opening, closing| {
        markdown.split(opening).skip(1).map(move |rest: &str| {
            let (_, body) = rest.split_once('\n').unwrap();
            body.split_once(closing).unwrap().0
        })
    };
    blocks("```toml", "```").chain(blocks(".toml <<", "EOF\n"))
}

#[test]
fn documented_and_example_policies_are_valid() {
    let env = TestEnv::new();
    let paths = ["README.md", "docs", "examples"].map(|name| get_repository_root().join(name));
    let mut policy_count = 0;
    for path in paths.into_iter().flat_map(list_files_recursive) {
        let text = fs::read_to_string(&path).unwrap_or_default();
        let policies = match path.extension().and_then(|extension| extension.to_str()) {
            Some("toml") => vec![text.as_str()],
            Some("md") => extract_policies(&text).collect(),
            _ => continue,
        };
        for policy in policies {
            let output = run_check(&env, policy, "");
            assert!(
                output.status.success(),
                "{}:\n{policy}{}",
                path.display(),
                output.stderr
            );
            policy_count += 1;
        }
    }
    assert!(policy_count >= 8, "found only {policy_count} policies");
}

#[test]
fn offline_commands_accept_state_dir_option() {
    let env = TestEnv::new();
    env.write("policy.toml", POLICY);
    for arguments in [&["check", "policy.toml"][..], &["presets"]] {
        let mut command = env.interceptor(arguments);
        let output = command.args(["--state-dir", "absent"]).assert_success();
        assert_eq!(
            output.stdout,
            env.interceptor(arguments).assert_success().stdout
        );
    }
}

/// Returns the policy line that `check` suggests for `request`, which `policy` must refuse.
#[track_caller]
fn get_suggestion(env: &TestEnv, policy: &str, request: &str) -> Option<String> {
    let output = run_check(env, policy, request);
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    let mut lines = output.stdout.lines();
    lines.find_map(|line| Some(line.strip_prefix("to allow")?.trim().to_owned()))
}

#[test]
fn suggestion_allows_only_the_refused_request() {
    let env = TestEnv::new();
    let github = "[service.github]\ntoken.env = 'T'\n";
    let narrow_policy = format!("{github}routes.allow = 'GET /user'");
    for (policy, request, other_request) in [
        (
            &*narrow_policy,
            "PUT api.github.com/**",
            "PUT api.github.com/x",
        ),
        (
            &narrow_policy,
            "PUT api.github.com/a*",
            "PUT api.github.com/ab",
        ),
        (
            &narrow_policy,
            "PUT api.github.com/:id/{x}",
            "PUT api.github.com/x",
        ),
        (&narrow_policy, "PUT api.github.com/x", "PUT github.com/x"),
        ("", "GET https://a.test/x", "PUT https://a.test/x"),
        ("", "GET https://a.test/x", "GET https://a.test/y"),
        ("", "GET http://a.test:443/x", "GET http://a.test/x"),
        (
            "",
            "GET https://[2001:db8::1]:8443/x",
            "GET https://[2001:db8::1]/x",
        ),
    ] {
        let suggestion = get_suggestion(&env, policy, request).unwrap();
        let (table, line) = suggestion.split_once(' ').unwrap();
        let policy_prefix = if policy.is_empty() { table } else { github };
        let edited = format!("{policy_prefix}\n{line}");
        assert!(
            run_check(&env, &edited, request).status.success(),
            "{edited}"
        );
        assert_eq!(
            run_check(&env, &edited, other_request).status.code(),
            Some(3),
            "{edited}"
        );
    }
    for request in ["* api.github.com/**", "PUT|DELETE api.github.com/x"] {
        assert_eq!(
            get_suggestion(&env, &narrow_policy, request),
            None,
            "{request}"
        );
    }
}

#[test]
fn storage_refusal_suggests_no_host_or_bucket() {
    let env = TestEnv::new();
    let policy = "[service.snowflake]\naccount = 'acme-analytics'\ntoken.env = 'T'\n\
                  stages = 'https://ours.s3.amazonaws.com/a/'";
    for host in [
        "ours.s3.amazonaws.com",
        "sfc-results.s3.us-west-2.amazonaws.com",
        "storage.googleapis.com",
        "acme.blob.core.windows.net",
    ] {
        let request = format!("GET https://{host}/object");
        assert_eq!(get_suggestion(&env, policy, &request), None, "{host}");
        assert!(
            run_check(&env, policy, &request)
                .stdout
                .contains("run the query again")
        );
    }
}

#[test]
fn service_env_rejects_reserved_variable() {
    let env = TestEnv::new();
    let check_variable = |name: &str| {
        let policy = format!("[service.github]\ntoken.env = 'T'\nenv = '{name}'");
        run_check(&env, &policy, "GET api.github.com/user")
    };
    assert!(check_variable("GIT_TOKEN").status.success());
    for name in [
        "GIT_SSL_CAINFO",
        "JAVA_TOOL_OPTIONS",
        "SNOWFLAKE_HOME",
        "USER",
    ] {
        let output = check_variable(name);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(output.stderr.contains(name), "{output:?}");
    }
}
