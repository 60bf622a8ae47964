//! Services other than Snowflake, and `[allow]`, through the real kernel programs.

mod allow;
mod injection;
mod routes;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use interceptor_tests::*;
use serde_json::json;

const HOST: &str = "api.example.com";
const TOKEN: &str = "real+token/7Hq2=";

/// Returns a sandbox with the service `api`. `extra_toml` has its other keys, then any other
/// tables.
fn attach_sandbox(
    env: &TestEnv,
    engine: &Engine,
    extra_toml: &str,
    servers: &[&MockServer],
) -> Sandbox {
    env.write("token", TOKEN);
    let policy_prefix = format!("[service.api]\nhosts = ['{HOST}']\ntoken.file = 'token'\n");
    engine.create_sandbox(&env.write_policy(&(policy_prefix + extra_toml), servers))
}

fn start_server(env: &TestEnv, hosts: &[&str]) -> MockServer {
    MockServer::tls(env, hosts).respond_with(|_| text(200, "hello"))
}

fn format_basic(pair: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

#[track_caller]
fn get_last_request(server: &MockServer) -> RecordedRequest {
    server.requests().pop().unwrap()
}
