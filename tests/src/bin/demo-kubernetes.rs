//! Installs the chart on a real cluster, and runs one pod for each of two users against mock
//! Snowflake accounts. Verifies and prints the result of each step.

use anyhow::{Context, Result, ensure};
use interceptor_tests::snowflake::{Snowflake, TokenKind};
use interceptor_tests::{Cluster, TestEnv};
use serde_json::{Value, json};

/// Each user's name and Snowflake account.
const USERS: [(&str, &str); 2] = [("alice", "acme-analytics"), ("bob", "globex-research")];
const START_SAMPLE_COUNT: usize = 15;

fn main() -> Result<()> {
    let env = TestEnv::new();
    let accounts = USERS.map(|(_, account)| Snowflake::for_account(&env, account));
    println!("Starting a cluster\n$ helm install interceptor packaging/chart");
    let cluster = Cluster::start(&env);
    cluster.install_chart(json!({}), &accounts.each_ref().map(|it| &it.server));

    for ((user, account), mock) in USERS.into_iter().zip(&accounts) {
        let (secret, token) = (format!("interceptor-token-{user}"), format_token(user));
        mock.accept_token(&token, TokenKind::OAuth, &user.to_uppercase());
        let source = json!({ "secret": { "name": secret, "key": "token" } });
        let spec = json!({ "service": { "snowflake": { "account": account, "token": source } } });
        println!("SandboxPolicy {user}: {spec}");
        cluster.apply(&[Cluster::create_secret(&secret, &token)]);
        cluster.apply(&Cluster::create_account_and_policy(user, spec));
        cluster.apply(&[Cluster::create_pod(user, Some(user))]);
    }
    cluster.run_kubectl("wait --for=condition=Ready --timeout=3m pods --all");

    println!("\n1. Each pod queries its own account as its own user, and holds only a placeholder");
    for (user, _) in USERS {
        let name = query_current_user(&cluster, user, "$SNOWFLAKE_HOST");
        report_step(
            user,
            "SELECT CURRENT_USER()",
            &name,
            name == user.to_uppercase(),
        )?;
        let value = cluster
            .run_in_pod(user, "printf %s $SNOWFLAKE_TOKEN")
            .stdout;
        report_step(
            user,
            "$SNOWFLAKE_TOKEN",
            &value,
            value.starts_with("placeholder_"),
        )?;
    }

    println!("\n2. Neither reaches the other's account, or can mount a token's Secret");
    let request_count = accounts[1].requests().len();
    let result = query_current_user(&cluster, "alice", "globex-research.snowflakecomputing.com");
    let is_refused = accounts[1].requests().len() == request_count;
    report_step("alice", "query bob's account", &result, is_refused)?;
    let mut pod = Cluster::create_pod("reader", Some("alice"));
    let volume = json!({ "name": "token", "secret": { "secretName": "interceptor-token-alice" } });
    pod["spec"]["volumes"] = json!([volume]);
    let error = cluster.send_objects("create", &[pod]).stderr;
    let reason = error.rsplit(": ").next().unwrap_or_default();
    report_step(
        "alice",
        "mount her Secret",
        reason,
        reason.contains("can't mount"),
    )?;

    println!("\n3. Deleting bob's Secret ends his access, and no pod restarts");
    cluster.run_kubectl("delete secret interceptor-token-bob");
    cluster.wait_for_kubectl("get events", "SandboxBlocked");
    for (user, expected) in [("bob", false), ("alice", true)] {
        let result = query_current_user(&cluster, user, "$SNOWFLAKE_HOST");
        let has_access = result == user.to_uppercase();
        report_step(
            user,
            "SELECT CURRENT_USER()",
            &result,
            has_access == expected,
        )?;
    }

    println!("\n4. From a pod's creation to its first command, in {START_SAMPLE_COUNT} runs");
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..START_SAMPLE_COUNT {
        for (samples, policy) in samples.iter_mut().zip([None, Some("alice")]) {
            samples.push(measure_start_seconds(
                &cluster,
                &env.unique_name("start"),
                policy,
            )?);
        }
    }
    for (mut samples, name) in samples.into_iter().zip(["unprotected", "protected"]) {
        samples.sort_by(f64::total_cmp);
        let (minimum, median) = (samples[0], samples[START_SAMPLE_COUNT / 2]);
        println!("   {name:<11} minimum {minimum:.2} s, median {median:.2} s");
    }
    Ok(())
}

fn format_token(user: &str) -> String {
    format!("the-real-oauth-token-of-{user}")
}

/// Returns the user name that the SQL API at `host` reports to `pod`, or else the error.
fn query_current_user(cluster: &Cluster<'_>, pod: &str, host: &str) -> String {
    let script = format!(
        r#"curl -sS https://{host}/api/v2/statements -H "Authorization: Bearer $SNOWFLAKE_TOKEN" \
            --json '{{"statement": "SELECT CURRENT_USER()"}}' 2>&1"#
    );
    let output = cluster.run_in_pod(pod, &script).stdout;
    let reply: Value = serde_json::from_str(&output).unwrap_or_default();
    reply["data"][0][0].as_str().unwrap_or(&output).to_owned()
}

/// Returns the time from the API server's reply to the creation of a pod until its command runs.
fn measure_start_seconds(cluster: &Cluster<'_>, name: &str, policy: Option<&str>) -> Result<f64> {
    let parse_uptime = |text: &str| {
        let seconds = text.split(' ').next().and_then(|it| it.parse::<f64>().ok());
        seconds.with_context(|| format!("expected the content of /proc/uptime, not {text:?}"))
    };
    let mut pod = Cluster::create_pod(name, policy);
    let script = "cat /proc/uptime; trap exit TERM; sleep 600 & wait";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    cluster.apply(&[pod]);
    let created_at = parse_uptime(&std::fs::read_to_string("/proc/uptime")?)?;
    cluster.run_kubectl(&format!(
        "wait --for=condition=Ready --timeout=3m pod/{name}"
    ));
    let started_at = parse_uptime(&cluster.run_kubectl(&format!("logs {name}")))?;
    cluster.run_kubectl(&format!("delete pod {name}"));
    Ok(started_at - created_at)
}

fn report_step(user: &str, step: &str, result: &str, is_expected: bool) -> Result<()> {
    println!("   {user:<6} {step:<22} {:.100}", result.trim());
    ensure!(
        is_expected,
        "{user}: unexpected result of `{step}`: {result}"
    );
    Ok(())
}
