//! PostgreSQL services, with real clients and a real server.

mod access;
mod drivers;
mod kit;
mod logins;
mod servers;

use std::path::PathBuf;
use std::process::Command;

use interceptor_tests::postgres::{self, HOST, PASSWORD, PORT, Postgres};
use interceptor_tests::*;

const URL_SERVICE: &str = "[service.postgres]\ntoken = { file = 'database.url' }";
const SLEEP: &str = "SELECT pg_sleep(600)";

/// Writes a policy whose token is `url`, and whose server listens on `port`.
fn write_policy(env: &TestEnv, url: &str, port: u16) -> PathBuf {
    env.write("database.url", url);
    env.write_policy_with_routes(URL_SERVICE, &[(HOST, port)])
}

/// Returns a sandbox that logs in to the server as `app`.
fn create_sandbox(env: &TestEnv, engine: &Engine) -> Sandbox {
    engine.create_sandbox(&write_policy(env, &postgres::format_url("app"), PORT))
}

/// Returns the psql command that runs `sql`. `settings` is a connection string, which overrides
/// the kit's variables.
fn psql(sandbox: &Sandbox, settings: &str, sql: &str) -> Command {
    let mut command = sandbox.command(postgres::find_program("psql"));
    command.args([
        "-qAtw",
        "-v",
        "VERBOSITY=verbose",
        "-d",
        settings,
        "-c",
        sql,
    ]);
    command
}

#[track_caller]
fn query(sandbox: &Sandbox, settings: &str, sql: &str) -> String {
    let output = psql(sandbox, settings, sql).assert_success();
    output.stdout.trim_end().to_owned()
}

/// Asserts that `command` fails with `expected` in its error, and without the password.
#[track_caller]
fn assert_refused(command: &mut Command, expected: &str) {
    let output = command.assert_failure();
    assert!(output.stderr.contains(expected), "{output:?}");
    assert!(!output.stderr.contains(PASSWORD), "{output:?}");
}

/// Starts [`SLEEP`] in `sandbox`, and waits until `server` runs it.
fn start_sleep(sandbox: &Sandbox, server: &Postgres) -> Process {
    let mut process = psql(sandbox, "", &format_sleep(sandbox)).spawn_captured();
    process.wait_until("the statement", |_| is_sleeping(sandbox, server));
    process
}

fn format_sleep(sandbox: &Sandbox) -> String {
    format!("{SLEEP} AS \"{}\"", sandbox.id())
}

/// Returns whether `server` runs a statement that [`start_sleep`] has started in `sandbox`.
fn is_sleeping(sandbox: &Sandbox, server: &Postgres) -> bool {
    let sql = format_sleep(sandbox);
    let activity =
        format!("SELECT 1 FROM pg_stat_activity WHERE query = '{sql}' AND wait_event = 'PgSleep'");
    !server.query(&activity).is_empty()
}

#[track_caller]
fn wait_for_cancellation(sandbox: &Sandbox, server: &Postgres) {
    wait_until("the cancellation", || !is_sleeping(sandbox, server));
}
