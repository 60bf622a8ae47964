//! What a policy update does to handles and to requests in flight, and what `check` reports.

use std::fs;
use std::sync::Mutex;

use super::mock::{self, KEYS, STS_URL};
use super::*;

#[test]
fn handle_survives_restart_and_ends_with_its_role() {
    let env = TestEnv::new();
    let (server, mut engine) = (mock::start_aws(&env), Engine::start(&env));
    write_keys(&env, KEYS);
    let service = format_service("{ file = 'aws.json' }");
    let sandbox = engine.create_sandbox(&env.write_policy(&service, &[&server]));
    let form = "Action=AssumeRole&RoleArn=app&RoleSessionName=inside";
    let response = send_signed(&sandbox, "sts", &["-d", form, STS_URL]).text();
    let handle = response
        .split(['<', '>'])
        .find(|it| it.starts_with("handle_"))
        .unwrap();
    let script = "import boto3; print(boto3.client('sts').get_caller_identity()['UserId'])";
    let get_identity = || {
        let mut python = sandbox.command(programs::bin("boto3", "python"));
        python
            .env("AWS_ACCESS_KEY_ID", handle)
            .env("AWS_SECRET_ACCESS_KEY", handle);
        python.args(["-c", script]).run_to_exit()
    };
    engine.restart();
    assert_eq!(get_identity().stdout, "ASIAinside\n");

    let service = service + "role_arn = 'arn:aws:iam::111122223333:role/narrow'";
    engine.update_policy(&sandbox, &env.write_policy(&service, &[&server]));
    let stderr = get_identity().stderr;
    assert!(stderr.contains("a policy update ended it"), "{stderr}");
}

#[test]
fn download_continues_until_update_removes_its_bucket() {
    let env = TestEnv::new();
    let (mut sender, body) = channel();
    let body = Mutex::new(Some(body));
    let server = MockServer::tls(&env, &S3::AWS_HOSTS)
        .respond_with(move |_| http::Response::new(body.lock().unwrap().take().unwrap()));
    let engine = Engine::start(&env);
    write_keys(&env, KEYS);
    let service = format_service("{ file = 'aws.json' }");
    let write_policy =
        |buckets: &str| env.write_policy(&service.replace(S3::BUCKET, buckets), &[&server]);
    let sandbox = engine.create_sandbox(&write_policy(S3::BUCKET));
    let mut curl = sandbox.shell(
        r#"curl -sSN -o object --aws-sigv4 aws:amz:us-east-1:s3 "$URL" \
           --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY""#,
    );
    let mut curl = curl
        .env("URL", "https://s3.us-east-1.amazonaws.com/sfc-stage/a")
        .spawn_captured();
    for (line, buckets) in [("first\n", "sfc-stage', 'other"), ("second\n", "other")] {
        env.block_on(sender.send_data(line.into())).unwrap();
        wait_until("the line", || {
            fs::read_to_string(sandbox.home().join("object")).is_ok_and(|it| it.ends_with(line))
        });
        engine.update_policy(&sandbox, &write_policy(buckets));
    }
    assert!(!curl.wait().status.success());
}

#[test]
fn check_names_rule_or_missing_entry() {
    let env = TestEnv::new();
    let policy = env.write("policy.toml", format_service("{ file = 'aws.json' }"));
    for (request, expected) in [
        (
            &[][..],
            "aws: AWS s3 (sfc-stage), sts, iam, bedrock-runtime in us-east-1",
        ),
        (
            &["PUT", "s3.amazonaws.com/sfc-stage/a"],
            r#"services = "s3", buckets = "sfc-stage""#,
        ),
        (
            &["theirs.s3.amazonaws.com/a"],
            r#"[service.aws] buckets = ["theirs"]"#,
        ),
        (
            &["sqs.us-east-1.amazonaws.com/"],
            r#"[service.aws] services = ["sqs"]"#,
        ),
        (
            &["iam.amazonaws.com/?Action=CreateAccessKey"],
            "iam:CreateAccessKey is denied",
        ),
    ] {
        let stdout = env
            .interceptor(&["check"])
            .arg(&policy)
            .args(request)
            .run_to_exit()
            .stdout;
        assert!(stdout.contains(expected), "{stdout}");
    }
}
