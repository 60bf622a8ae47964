//! The `github_app` source, against a server that verifies the app's JWT.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use interceptor_tests::*;
use serde_json::json;

use crate::{assert_fails_without_secret, assert_never_logged};

const HOST: &str = "api.github.com";
const MINT_PATH: &str = "/app/installations/22/access_tokens";

#[derive(Default)]
struct State {
    issued_count: usize,
    valid_tokens: Vec<String>,
    lifetime: Duration,
    clock_offset: Duration,
    failure: Option<(u16, &'static str)>,
}

struct GitHub {
    server: MockServer,
    state: Arc<Mutex<State>>,
}

impl GitHub {
    fn start(env: &TestEnv, lifetime_seconds: u64) -> Self {
        let key = RsaKey::generate(env, "work/app.pem");
        let state = Arc::new(Mutex::new(State {
            lifetime: Duration::from_secs(lifetime_seconds),
            ..State::default()
        }));
        let shared = state.clone();
        let server = MockServer::tls(env, &[HOST]).respond_with(move |request| {
            let mut state = shared.lock().unwrap();
            let now = SystemTime::now() + state.clock_offset;
            let (status, body) = state.handle(&request, &key, now);
            let mut response = json(status, &body);
            (response.headers_mut()).insert("date", httpdate::fmt_http_date(now).parse().unwrap());
            response
        });
        Self { server, state }
    }

    fn write_policy(&self, env: &TestEnv, repository: &str) -> PathBuf {
        let service = format!(
            "[service.github.token.github_app]
             app_id = 11
             installation_id = 22
             key_file = 'work/app.pem'
             repositories = ['{repository}']
             permissions = {{ contents = 'read' }}"
        );
        env.write_policy(&service, &[&self.server])
    }

    fn list_valid_tokens(&self) -> Vec<String> {
        self.state.lock().unwrap().valid_tokens.clone()
    }
}

impl State {
    fn handle(
        &mut self,
        request: &RecordedRequest,
        key: &RsaKey,
        now: SystemTime,
    ) -> (u16, serde_json::Value) {
        let error = |status, message: &str| (status, json!({ "message": message }));
        let bearer = request
            .header("authorization")
            .unwrap()
            .strip_prefix("Bearer ")
            .unwrap();
        if (request.method.as_str(), request.path()) == ("POST", MINT_PATH) {
            let Some(claims) = key
                .verify_jwt(bearer)
                .filter(|claims| claims["iss"] == "11")
            else {
                return error(401, "A JSON web token could not be decoded");
            };
            if !are_claims_current(&claims, now, 600) {
                return error(
                    401,
                    "'Expiration time' claim ('exp') must be a numeric value",
                );
            }
            if let Some((status, message)) = self.failure {
                return error(status, message);
            }
            self.issued_count += 1;
            let token = format!("ghs_installation-token-{:04}", self.issued_count);
            self.valid_tokens.push(token.clone());
            let expires_at = humantime::format_rfc3339_seconds(now + self.lifetime).to_string();
            return (201, json!({ "token": token, "expires_at": expires_at }));
        }
        let Some(index) = self.valid_tokens.iter().position(|token| token == bearer) else {
            return error(401, "Bad credentials");
        };
        if (request.method.as_str(), request.path()) == ("DELETE", "/installation/token") {
            self.valid_tokens.remove(index);
        }
        (200, json!({}))
    }
}

fn call_github(sandbox: &Sandbox) -> BufferedResponse {
    try_call_github(sandbox).unwrap()
}

fn try_call_github(sandbox: &Sandbox) -> hyper::Result<BufferedResponse> {
    let bearer = format!("Bearer {}", sandbox.env("GH_TOKEN"));
    (sandbox.http1(HOST)).try_call("GET", "/repos/acme/app", &[("authorization", &bearer)], "")
}

#[test]
fn github_app_token_is_narrowed_shared_and_revoked_after_last_detach() {
    let env = TestEnv::new();
    let github = GitHub::start(&env, 3600);
    let mut engine = Engine::start(&env);
    let sandboxes = ["app", "app", "docs"]
        .map(|repository| engine.create_sandbox(&github.write_policy(&env, repository)));
    for sandbox in &sandboxes {
        assert_eq!(call_github(sandbox).status, 200);
    }
    let requests = github.server.requests();
    let mints = requests
        .iter()
        .filter(|request| request.path() == MINT_PATH);
    assert_eq!(
        mints.map(RecordedRequest::json).collect::<Vec<_>>(),
        ["app", "docs"]
            .map(|name| json!({ "repositories": [name], "permissions": { "contents": "read" } }))
    );
    let tokens = github.list_valid_tokens();

    engine.update_policy(&sandboxes[2], &github.write_policy(&env, "docs"));
    assert_eq!(call_github(&sandboxes[2]).status, 200);
    assert_eq!(github.list_valid_tokens(), tokens);

    engine.detach(&sandboxes[0], &[]);
    engine.detach(&sandboxes[2], &[]);
    wait_until("the revocation of the second token", || {
        github.list_valid_tokens() == tokens[..1]
    });
    assert_eq!(call_github(&sandboxes[1]).status, 200);

    engine.detach(&sandboxes[1], &[]);
    wait_until("the revocation of the first token", || {
        github.list_valid_tokens().is_empty()
    });
    assert_never_logged(&mut engine, &[&tokens[0], &tokens[1], "eyJ"]);
}

#[test]
fn github_app_token_is_revoked_at_engine_stop_and_minted_again_at_start() {
    let env = TestEnv::new();
    let github = GitHub::start(&env, 3600);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&github.write_policy(&env, "app"));
    assert_eq!(github.list_valid_tokens().len(), 1);
    engine.stop();
    assert!(github.list_valid_tokens().is_empty());
    engine.restart();
    assert_eq!(call_github(&sandbox).status, 200);
}

#[test]
fn run_hides_github_app_key_and_revokes_token_at_exit() {
    let env = TestEnv::new();
    let github = GitHub::start(&env, 3600);
    let script = r#"curl -sSf -H "Authorization: Bearer $GH_TOKEN" https://api.github.com/repos/acme/app
        test -s app.pem.der
        ! grep -q PRIVATE app.pem"#;
    for name in ["work/app.pem", "work/app.pem.der"] {
        fs::set_permissions(env.path(name), fs::Permissions::from_mode(0o644)).unwrap();
    }
    let mut command = env.run_command(&github.write_policy(&env, "app"), &[]);
    assert_eq!(
        command.args(["sh", "-ec", script]).assert_success().stdout,
        "{}"
    );
    assert!(github.list_valid_tokens().is_empty());
}

#[test]
fn suspended_installation_or_removed_key_revokes_access() {
    let env = TestEnv::new();
    let github = GitHub::start(&env, 3);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&github.write_policy(&env, "app"));

    github.state.lock().unwrap().failure = Some((403, "This installation has been suspended"));
    (engine.process()).wait_until("the warning", |it| it.stderr().contains("22 is suspended"));
    wait_for_revocation(|| try_call_github(&sandbox));

    let mut state = github.state.lock().unwrap();
    (state.failure, state.lifetime) = (None, Duration::from_secs(3600));
    drop(state);
    wait_until("recovery", || call_github(&sandbox).status == 200);

    fs::remove_file(env.path("work/app.pem")).unwrap();
    wait_for_revocation(|| try_call_github(&sandbox));
}

#[test]
fn github_app_failure_names_cause_without_quoting_secrets() {
    let env = TestEnv::new();
    let github = GitHub::start(&env, 3600);
    let (engine, sandbox) = (Engine::start(&env), Sandbox::new(&env));
    let policy = github.write_policy(&env, "app");
    let assert_attach_fails_with =
        |cause| assert_fails_without_secret(engine.attach_command(&sandbox, &policy), cause);
    for (status, cause) in [
        (404, "check `installation_id`"),
        (422, "lacks one of `repositories`"),
        (503, "returned status 503"),
    ] {
        github.state.lock().unwrap().failure = Some((status, "hunter2"));
        assert_attach_fails_with(cause);
    }
    github.state.lock().unwrap().clock_offset = Duration::from_secs(2 * 3600 + 1800);
    assert_attach_fails_with("this host's clock is 2h");
    assert_attach_fails_with("behind the server's");

    RsaKey::generate(&env, "work/app.pem");
    assert_attach_fails_with("check that `key_file` is a current key");
    env.write("work/app.pem", "hunter2");
    assert_attach_fails_with("has no PEM private key");
}
