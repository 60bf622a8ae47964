//! Credentials that an HTTP API issues become handles, through the real kernel programs.

mod logins;
mod presets;
mod responses;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::Response;
use interceptor_tests::*;
use serde_json::json;

const HOST: &str = "api.example.com";
const TOKEN: &str = "real-token-4be1c07d91aa";
/// The start of every credential that a mock issues.
const ISSUED: &str = "issued-7Hq2xK9mP4vT";

/// Returns a sandbox with the policy `toml`. The file `token` contains [`TOKEN`].
fn attach_sandbox(env: &TestEnv, engine: &Engine, toml: &str, server: &MockServer) -> Sandbox {
    env.write("token", TOKEN);
    engine.create_sandbox(&env.write_policy(toml, &[server]))
}

/// Returns the policy of the service `api`, with the other `keys`.
fn format_policy(keys: &str) -> String {
    format!("[service.api]\nhosts = '{HOST}'\ntoken.file = 'token'\n{keys}")
}

fn format_basic(user: &str, password: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}

fn with_header(mut response: Response<Body>, name: &'static str, value: &str) -> Response<Body> {
    response.headers_mut().append(name, value.parse().unwrap());
    response
}

fn run_python(sandbox: &Sandbox, source: &str) -> Output {
    let mut command = sandbox.command(programs::bin("login-clients", "python"));
    command.args(["-c", source]).assert_success()
}
