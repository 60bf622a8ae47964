//! git against the real `git http-backend`, and gh.

use std::io::{Seek, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;

use super::*;

pub const POLICY: &str = "[service.github]\ntoken.file = 'token'\n";

/// Runs the CGI program for a client whose Basic password is the real token.
fn run_http_backend(root: &Path, request: &RecordedRequest) -> Response<Body> {
    let basic = request
        .header("authorization")
        .and_then(|value| value.strip_prefix("Basic "));
    let pair = basic.map(|encoded| BASE64_STANDARD.decode(encoded).unwrap());
    if !pair.is_some_and(|pair| pair.ends_with(format!(":{TOKEN}").as_bytes())) {
        let challenge = Response::builder()
            .status(401)
            .header("www-authenticate", "Basic realm=\"git\"");
        return challenge.body(full("")).unwrap();
    }
    let mut body = tempfile::tempfile().unwrap();
    body.write_all(&request.body).unwrap();
    body.rewind().unwrap();
    let header = |name| request.header(name).unwrap_or_default();
    let output = Command::new("/usr/bin/git")
        .arg("http-backend")
        .env_clear()
        .env("GIT_PROJECT_ROOT", root)
        .envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "alice"),
            ("REQUEST_METHOD", request.method.as_str()),
            ("PATH_INFO", request.path()),
            ("QUERY_STRING", request.uri.query().unwrap_or_default()),
            ("CONTENT_TYPE", header("content-type")),
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ("GIT_PROTOCOL", header("git-protocol")),
        ])
        .stdin(body)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let head_length = output
        .stdout
        .windows(4)
        .position(|window| window == b"\r\n\r\n")
        .unwrap();
    let head = str::from_utf8(&output.stdout[..head_length]).unwrap();
    let headers = head.lines().map(|line| line.split_once(": ").unwrap());
    let response = headers.fold(Response::builder(), |builder, (name, value)| {
        builder.header(name, value)
    });
    response
        .body(full(output.stdout[head_length + 4..].to_vec()))
        .unwrap()
}

pub fn start_git_server(env: &TestEnv) -> MockServer {
    let root = env.path("git");
    let mut init = env.command("git");
    init.args([
        "init",
        "--bare",
        "--initial-branch=main",
        "git/acme/app.git",
    ])
    .assert_success();
    MockServer::tls(env, &["github.com"])
        .respond_with(move |request| run_http_backend(&root, &request))
}

/// The file is larger than git's buffer, so the push has no length and is streamed.
pub const CLONE_AND_COMMIT: &str = "set -e
    git clone https://github.com/acme/app.git first && cd first
    head -c 3000000 /dev/urandom > data && git add data
    git -c user.name=Alice -c user.email=alice@example.com commit -m data";

#[test]
fn git_pushes_and_clones() {
    for version in ["HTTP/2", "HTTP/1.1"] {
        let env = TestEnv::new();
        let (engine, server) = (Engine::start(&env), start_git_server(&env));
        let sandbox = attach_sandbox(&env, &engine, POLICY, &server);
        let script = format!(
            "git config --global http.version {version}
             {CLONE_AND_COMMIT}
             git push origin HEAD:main
             git clone https://github.com/acme/app.git ../second
             cmp data ../second/data"
        );
        sandbox.shell(&script).assert_success();
        let requests = server.requests();
        let push = requests
            .iter()
            .find(|request| request.body.len() > 3_000_000)
            .unwrap();
        assert_eq!(push.header("content-length"), None);
    }
}

#[test]
fn git_clones_but_cannot_push_with_read_only_routes() {
    let env = TestEnv::new();
    let (engine, server) = (Engine::start(&env), start_git_server(&env));
    let routes =
        "routes.allow = ['GET /acme/app.git/info/refs', 'POST /acme/app.git/git-upload-pack']";
    let sandbox = attach_sandbox(&env, &engine, &format!("{POLICY}{routes}"), &server);
    sandbox.shell(CLONE_AND_COMMIT).assert_success();
    sandbox
        .shell("git -C first push origin HEAD:main")
        .assert_failure();
    let refused = engine
        .audit()
        .wait_for(|event| event["reason"] == "route_not_allowed");
    assert_eq!(refused["path"], "/acme/app.git/git-receive-pack");
    assert!(
        server
            .requests()
            .iter()
            .all(|request| !request.path().ends_with("receive-pack"))
    );
}

#[test]
fn gh_calls_api_and_displays_refusal() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let handler = require_token(|request| match request.path() {
        "/graphql" => json(200, &json!({ "data": { "repository": { "name": "app" } } })),
        _ => json(200, &json!({ "login": "alice" })),
    });
    let server = MockServer::tls(&env, &["api.github.com"]).respond_with(handler);
    let sandbox = attach_sandbox(&env, &engine, POLICY, &server);

    let script = "gh api user --jq .login && gh repo view acme/app --json name --jq .name";
    assert_eq!(
        sandbox.shell(script).assert_success().stdout,
        "alice\napp\n"
    );
    let refused = sandbox
        .shell("gh api user/keys -f key=mine")
        .assert_failure();
    assert!(refused.stderr.contains("the policy denies"), "{refused:?}");
}
