//! Credential sources, and the engine's connections to upstream servers.

mod broker;
mod client_credentials;
mod earlier_tokens;
mod egress;
mod github_app;
mod google;
mod key_pair;
mod links;
mod oauth;
mod revocation;
mod sources;

use std::path::PathBuf;
use std::process::Command;

use interceptor_tests::snowflake::{ACCOUNT, HOST, Snowflake};
use interceptor_tests::*;
use serde_json::json;

const API: &str = "api.example.com";

fn format_api_service(token: &str) -> String {
    format!(
        "[service.api]\nhosts = ['{API}']\ninject = 'bearer'\nenv = 'API_KEY'\ntoken = {token}\n"
    )
}

fn call_api(sandbox: &Sandbox) -> BufferedResponse {
    try_call_api(sandbox).unwrap()
}

fn try_call_api(sandbox: &Sandbox) -> hyper::Result<BufferedResponse> {
    let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
    (sandbox.http1(API)).try_call("GET", "/", &[("authorization", &bearer)], "")
}

fn call_sql_api(sandbox: &Sandbox, host: &str) -> BufferedResponse {
    try_call_sql_api(sandbox, host).unwrap()
}

fn try_call_sql_api(sandbox: &Sandbox, host: &str) -> hyper::Result<BufferedResponse> {
    let bearer = format!("Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
    let headers = [
        ("authorization", &*bearer),
        ("content-type", "application/json"),
    ];
    let body = json!({ "statement": "SELECT CURRENT_USER()" }).to_string();
    sandbox
        .http1(host)
        .try_call("POST", "/api/v2/statements", &headers, body)
}

/// Logs in to Snowflake, and returns the session's `Authorization` value.
fn log_in(sandbox: &Sandbox) -> String {
    let data = json!({
        "ACCOUNT_NAME": sandbox.env("SNOWFLAKE_ACCOUNT"),
        "AUTHENTICATOR": "OAUTH",
        "TOKEN": sandbox.env("SNOWFLAKE_TOKEN"),
    });
    let (headers, body) = (
        [("content-type", "application/json")],
        json!({ "data": data }),
    );
    let path = "/session/v1/login-request";
    let reply = sandbox
        .http1(HOST)
        .call("POST", path, &headers, body.to_string());
    format!("Snowflake Token={}", reply.json()["data"]["token"])
}

fn send_heartbeat(sandbox: &Sandbox, session: &str) -> BufferedResponse {
    (sandbox.http1(HOST)).call(
        "POST",
        "/session/heartbeat",
        &[("authorization", session)],
        "",
    )
}

fn is_unavailable(reply: &BufferedResponse) -> bool {
    let status = reply.header("proxy-status").unwrap_or_default();
    status.contains("credential_unavailable")
}

/// Returns the last bearer token that `server` received. OAuth refresh requests have none.
fn get_last_bearer(server: &MockServer) -> Option<String> {
    let requests = server.requests();
    let mut bearers = requests
        .iter()
        .filter_map(|request| request.header("authorization")?.strip_prefix("Bearer "));
    bearers.next_back().map(str::to_owned)
}

/// Mocks of Snowflake and of a bearer-token API, which share one token source.
struct Services {
    snowflake: Snowflake,
    api: MockServer,
}

impl Services {
    fn start(env: &TestEnv) -> Self {
        Self {
            snowflake: Snowflake::start(env),
            api: MockServer::tls(env, &[API]).respond_with(|_| text(200, "hello")),
        }
    }

    fn write_policy(&self, env: &TestEnv, token: &str, other_servers: &[&MockServer]) -> PathBuf {
        let snowflake = format!("[service.snowflake]\naccount = '{ACCOUNT}'\ntoken = {token}\n");
        let servers = [&[&self.snowflake.server, &self.api], other_servers].concat();
        env.write_policy(&(snowflake + &format_api_service(token)), &servers)
    }

    /// Calls each service, and returns true if both requests arrive with `token`.
    fn both_receive_token(&self, sandbox: &Sandbox, token: &str) -> bool {
        let calls = [
            (call_sql_api(sandbox, HOST), &self.snowflake.server),
            (call_api(sandbox), &self.api),
        ];
        calls.iter().all(|(reply, server)| {
            !is_unavailable(reply) && get_last_bearer(server).as_deref() == Some(token)
        })
    }

    #[track_caller]
    fn wait_for_token(&self, sandbox: &Sandbox, token: &str) {
        wait_until("both services to get the token", || {
            self.both_receive_token(sandbox, token)
        });
    }

    /// Waits until requests to both services are refused, and asserts that none is then forwarded.
    #[track_caller]
    fn wait_for_refusal(&self, sandbox: &Sandbox) {
        wait_for_revocation(|| try_call_sql_api(sandbox, HOST));
        wait_for_revocation(|| try_call_api(sandbox));
        let count_forwarded = || {
            let statements = self.snowflake.requests_to("/api/v2/statements");
            statements.len() + self.api.requests().len()
        };
        let initial_count = count_forwarded();
        for reply in [call_sql_api(sandbox, HOST), call_api(sandbox)] {
            reply.assert_refused("credential_unavailable");
            assert!(
                !reply.text().contains("/tmp/"),
                "the refusal contains a host path: {reply:?}"
            );
        }
        assert_eq!(count_forwarded(), initial_count);
    }
}

/// Stops `engine`, and asserts that none of `secrets` is in its output or its audit log.
#[track_caller]
fn assert_never_logged(engine: &mut Engine, secrets: &[&str]) {
    let output = engine.stop();
    let logs = [output.stdout, output.stderr, engine.audit().text()].concat();
    for secret in secrets {
        assert!(!logs.contains(secret), "{secret} is in:\n{logs}");
    }
}

/// Asserts that `command` fails with `cause`, and quotes no password, JWT or private key.
#[track_caller]
fn assert_fails_without_secret(mut command: Command, cause: &str) {
    let stderr = command.assert_failure().stderr;
    assert!(stderr.contains(cause), "{stderr}");
    for secret in ["hunter2", "eyJ", "MII"] {
        assert!(!stderr.contains(secret), "{stderr}");
    }
}
