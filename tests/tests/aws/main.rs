//! AWS's real clients work with the kit alone, and the keys stay outside the sandbox.

mod clients;
mod mock;
mod sources;
mod updates;

use std::path::PathBuf;
use std::process::Command;

use interceptor_tests::*;
use serde_json::{Value, json};

/// Returns the table of a service whose keys come from `source`.
fn format_service(source: &str) -> String {
    format!(
        "[service.aws]\ntoken = {source}\nregions = ['us-east-1']\n\
         services = ['s3', 'sts', 'iam', 'bedrock-runtime']\nbuckets = ['{}']\n",
        S3::BUCKET
    )
}

/// Writes `keys` to `aws.json`, as a `credential_process` prints them.
fn write_keys(env: &TestEnv, (id, secret): (&str, &str)) -> PathBuf {
    let keys = json!({ "Version": 1, "AccessKeyId": id, "SecretAccessKey": secret });
    env.write("aws.json", format!("{keys:#}"))
}

/// Returns a command that runs the function `step` of `with_boto3.py`.
fn create_boto3_command(env: &TestEnv, sandbox: &Sandbox, step: &str) -> Command {
    let script = env.write(
        "work/with_boto3.py",
        include_str!("../../drivers/with_boto3.py"),
    );
    let mut command = sandbox.command(programs::bin("boto3", "python"));
    command.arg(script).args([step, S3::BUCKET]);
    command
}

/// Returns the result of the function `step` of `with_aws_sdk.cjs`.
fn run_javascript(env: &TestEnv, sandbox: &Sandbox, step: &str) -> Value {
    let script = env.write(
        "work/sdk.cjs",
        include_str!("../../drivers/with_aws_sdk.cjs"),
    );
    let mut command = sandbox.command("node");
    command.env("NODE_PATH", programs::node_modules("aws-node"));
    command
        .arg(script)
        .args([step, S3::BUCKET])
        .assert_success()
        .json()
}

/// Sends a request that curl signs with the sandbox's keys.
fn send_signed(sandbox: &Sandbox, service: &str, arguments: &[&str]) -> BufferedResponse {
    let user = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| sandbox.env(name));
    let (scope, user) = (format!("aws:amz:us-east-1:{service}"), user.join(":"));
    sandbox.curl(&[&["--aws-sigv4", &scope, "--user", &user], arguments].concat())
}

#[track_caller]
fn assert_contains(value: &Value, expected: &str) {
    assert!(
        value.as_str().unwrap().contains(expected),
        "{value} lacks {expected}"
    );
}
