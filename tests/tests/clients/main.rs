//! Unmodified clients, configured only by the kit, against servers that validate the token.

mod agent;
mod dns;
mod fields;
mod git;
mod git_push;
mod model;
mod packages;
mod protocols;
mod refused_hosts;
mod sdks;

use std::process::Command;

use http::Response;
use interceptor_tests::*;

const TOKEN: &str = "real-token-4be1c07d";

/// Returns a sandbox with the policy `toml`. The file `token` contains [`TOKEN`].
fn attach_sandbox(env: &TestEnv, engine: &Engine, toml: &str, server: &MockServer) -> Sandbox {
    env.write("token", TOKEN);
    engine.create_sandbox(&env.write_policy(toml, &[server]))
}

/// Returns a command that runs `source` in `sandbox`, in Python with the service SDKs.
fn build_python_command(sandbox: &Sandbox, source: &str) -> Command {
    let mut command = sandbox.command(programs::bin("service-sdks", "python"));
    command.args(["-c", source]);
    command
}

/// Returns a command that installs the package `demo` into the directory `site` of `sandbox`.
fn build_pip_install_command(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.command(programs::bin("service-sdks", "pip"));
    // The host's pip configuration may name a mirror.
    command.env("PIP_CONFIG_FILE", "/dev/null");
    command.args(["install", "--disable-pip-version-check"]);
    command.args(["--target", "site", "demo"]);
    command
}

/// Wraps `handler` to return 401 unless the request has [`TOKEN`], after any scheme.
fn require_token(
    handler: impl Fn(RecordedRequest) -> Response<Body>,
) -> impl Fn(RecordedRequest) -> Response<Body> {
    move |request| {
        let credential = request
            .header("authorization")
            .or(request.header("x-api-key"));
        match credential.and_then(|value| value.rsplit(' ').next()) {
            Some(TOKEN) => handler(request),
            _ => text(401, "wrong token"),
        }
    }
}
