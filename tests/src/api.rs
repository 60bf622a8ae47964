//! A minimal service with one host and a bearer token, for tests of other features.

use std::path::PathBuf;

use crate::{BufferedResponse, MockServer, Sandbox, TestEnv, text};

pub const HOST: &str = "api.example.com";
pub const TOKEN: &str = "real-token-7f3a9c1e5b2d48e6";

/// Starts a server that responds to every request with `hello`.
pub fn start_server(env: &TestEnv) -> MockServer {
    MockServer::tls(env, &[HOST]).respond_with(|_| text(200, "hello"))
}

/// Writes a policy that contains the service, followed by `extra_toml`.
pub fn write_policy(env: &TestEnv, extra_toml: &str, upstreams: &[&MockServer]) -> PathBuf {
    let token = env.write(env.unique_name("token"), TOKEN);
    let service = format!(
        "[service.api]\nhosts = ['{HOST}']\ninject = 'bearer'\nenv = 'API_KEY'\ntoken.file = {token:?}"
    );
    env.write_policy(&format!("{service}\n{extra_toml}"), upstreams)
}

/// Returns the `Authorization` value that carries the placeholder of `sandbox`.
pub fn bearer_header(sandbox: &Sandbox) -> String {
    format!("Bearer {}", sandbox.env("API_KEY"))
}

/// Sends one authorized GET request for `path` on a new connection.
#[track_caller]
pub fn get(sandbox: &Sandbox, path: &str) -> BufferedResponse {
    let headers = [("authorization", &*bearer_header(sandbox))];
    sandbox.http1(HOST).call("GET", path, &headers, "")
}
