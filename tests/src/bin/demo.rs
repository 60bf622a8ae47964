//! Runs a SQLAlchemy app and a probe under `interceptor run` against a mock account, and verifies
//! and prints the result of each step.

use anyhow::{Context, Result, ensure};
use interceptor_tests::snowflake::{ACCOUNT, APP_SETTINGS, Snowflake, TOKEN, format_service_table};
use interceptor_tests::{CommandExt, Output, TestEnv, programs};
use serde_json::Value;

fn main() -> Result<()> {
    let env = TestEnv::new();
    let (allowed_account, other_account) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "other-account"),
    );
    let service = format_service_table(&env, ACCOUNT, APP_SETTINGS);
    let policy = env.write_policy(&service, &[&allowed_account.server, &other_account.server]);
    env.write(
        "work/app.py",
        include_str!("../../apps/sqlalchemy_report.py"),
    );
    env.write("work/probe.py", include_str!("../../drivers/demo.py"));
    let run_script = |name: &str| -> Result<Output> {
        println!("$ interceptor run --policy policy.toml -- python {name}");
        let output = env
            .run_command(&policy, &[programs::MOUNT, "--env", "TOKEN_FILE"])
            .env("TOKEN_FILE", env.path("alice.token"))
            .arg(programs::bin("sqlalchemy", "python"))
            .arg(name)
            .run_to_exit();
        ensure!(output.status.success(), "{name} failed: {output:?}");
        Ok(output)
    };

    print!("\n$ cat policy.toml\n{service}");
    let (app_output, output) = (run_script("app.py")?, run_script("probe.py")?);
    let (probe, events) = (output.json(), env.run_audit_log().events());
    let outcome = |step: &str| probe[step].as_str().unwrap_or_default();
    let report_audit =
        |field: &str, value: &str, decision: &str| report_event(&events, field, value, decision);

    println!("\n1. An unmodified SQLAlchemy app logs in with $SNOWFLAKE_PASSWORD and queries");
    let report = app_output.stdout.trim_end();
    report_step("app.py", report, report == "ALICE as ANALYST")?;
    report_audit("path", "/session/v1/login-request", "injected")?;
    report_audit("path", "/queries/v1/query-request", "forwarded")?;

    let placeholder = probe["environment"]["SNOWFLAKE_PASSWORD"].as_str();
    let placeholder = placeholder.unwrap_or_default();
    println!("\n2. The sandbox holds only a placeholder, and a handle for its session");
    report_step("$SNOWFLAKE_PASSWORD", placeholder, placeholder.len() == 72)?;
    let handle = outcome("session_token");
    report_step("the session's token", handle, handle.starts_with("handle_"))?;
    report_step(
        "read alice.token",
        outcome("token_file"),
        outcome("token_file").starts_with("error"),
    )?;

    println!("\n3. The SQL API takes the placeholder as a bearer token");
    report_step(
        "SELECT 'hello'",
        outcome("sql_api"),
        outcome("sql_api") == "hello",
    )?;
    report_audit("path", "/api/v2/statements", "injected")?;

    println!("\n4. A placeholder anywhere else is rejected, never replaced");
    let is_explained =
        outcome("misuse").starts_with("error") && outcome("misuse").contains("placeholder");
    report_step("SELECT '<placeholder>'", outcome("misuse"), is_explained)?;
    report_audit("reason", "placeholder_misuse", "rejected")?;

    println!("\n5. Another account's host is unreachable");
    let is_unreachable =
        outcome("elsewhere").starts_with("error") && other_account.server.connection_count() == 0;
    report_step("other-account", outcome("elsewhere"), is_unreachable)?;
    report_audit("host", "other-account.snowflakecomputing.com", "rejected")?;

    let outputs = [
        app_output.stdout,
        app_output.stderr,
        output.stdout,
        output.stderr,
        env.run_audit_log().text(),
    ];
    let mut tokens = vec![TOKEN.to_owned()];
    for session in allowed_account.sessions() {
        tokens.extend([session.token, session.master_token]);
    }
    ensure!(
        !(outputs.iter()).any(|text| tokens.iter().any(|token| text.contains(token))),
        "a real token leaked"
    );
    ensure!(
        !format!("{:?}", allowed_account.requests()).contains(placeholder),
        "the placeholder reached the upstream"
    );
    println!("\nAll as expected. Only the mock Snowflake saw the real tokens.");
    Ok(())
}

fn report_step(step: &str, outcome: &str, is_expected: bool) -> Result<()> {
    println!("   {step:<22}  {outcome}");
    ensure!(is_expected, "unexpected result for step {step}");
    Ok(())
}

/// Prints the first audit event with this `decision` whose `field` has this `value`.
fn report_event(events: &[Value], field: &str, value: &str, decision: &str) -> Result<()> {
    let event = events
        .iter()
        .find(|event| event[field] == value && event["decision"] == decision)
        .with_context(|| format!("no {decision} audit event has the {field} {value}"))?;
    let target_field = if event["path"].as_str().is_some_and(|path| !path.is_empty()) {
        "path"
    } else {
        "host"
    };
    let fields = ["decision", "method", target_field, "injected_at", "reason"]
        .map(|name| event[name].as_str());
    let values: Vec<_> = fields
        .into_iter()
        .flatten()
        .filter(|word| !word.is_empty())
        .collect();
    println!("   {:<22}  {}", "audit", values.join(" "));
    Ok(())
}
