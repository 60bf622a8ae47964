//! boto3, the AWS CLI and the JavaScript SDK.

use std::fs;
use std::sync::Mutex;

use http_body_util::BodyExt;

use super::mock::{self, BEDROCK_HOST, KEYS, SESSION_SECRET, SESSION_TOKEN};
use super::*;

const KEY_FILE: &str = "{ file = 'aws.json' }";

fn create_sandbox(env: &TestEnv, engine: &Engine, server: &MockServer) -> Sandbox {
    write_keys(env, KEYS);
    engine.create_sandbox(&env.write_policy(&format_service(KEY_FILE), &[server]))
}

#[test]
fn clients_transfer_objects_with_s3_server() {
    let env = TestEnv::new();
    let (s3, engine) = (S3::start(&env), Engine::start(&env));
    write_keys(&env, S3::KEYS);
    let routes = S3::AWS_HOSTS.map(|host| (host, S3::ROUTE.1));
    let sandbox =
        engine.create_sandbox(&env.write_policy_with_routes(&format_service(KEY_FILE), &routes));

    let result = create_boto3_command(&env, &sandbox, "transfer_objects")
        .assert_success()
        .json();
    assert_eq!(
        [&result["count"], &result["upload"], &result["download"]],
        [&json!(6), &json!("200 "), &json!("200 hi")]
    );
    assert_contains(&result["tampered"], "signature doesn't match");
    assert_contains(&result["copy"], "doesn't allow the AWS bucket theirs");
    engine
        .audit()
        .wait_for(|event| event["injected_at"] == "query:X-Amz-Signature");

    // The presigned URL is worthless at the server itself.
    let (host, port) = (S3::AWS_HOSTS[1], S3::ROUTE.1);
    let mut curl = env.command("curl");
    curl.args([
        "-sS",
        "--cacert",
        "test-ca.pem",
        "--connect-to",
        &format!("{host}:443:127.0.0.1:{port}"),
    ]);
    let outside = curl
        .arg(result["url"].as_str().unwrap())
        .assert_success()
        .stdout;
    assert!(outside.contains("InvalidAccessKeyId"), "{outside}");

    let result = create_boto3_command(&env, &sandbox, "transfer_signed_chunks")
        .assert_success()
        .json();
    assert_eq!([&result[0], &result[1]], ["200 "; 2]);
    assert_contains(&result[2], "placeholder_misuse");
    assert_eq!(s3.count_objects("chunks/"), 2);

    let result = run_javascript(&env, &sandbox, "transferObjects");
    assert_eq!(result, json!([[true, true], "hi", "a b", "AccessDenied"]));

    let mut cli = sandbox.shell(
        r#"set -e; head -c 9000000 /dev/urandom > data
           "$AWS" s3 cp --quiet data "s3://$BUCKET/cli/a b"
           curl -sSf -o copy "$("$AWS" s3 presign "s3://$BUCKET/cli/a b")"
           cmp data copy"#,
    );
    cli.env("AWS", programs::bin("aws-cli", "aws"))
        .env("BUCKET", S3::BUCKET)
        .assert_success();
    assert_eq!(s3.count_objects("cli/"), 1);

    for entry in fs::read_dir(sandbox.kit()).unwrap() {
        let content = fs::read(entry.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains(S3::KEYS.1));
    }
    assert!(!engine.audit().text().contains(S3::KEYS.1));
}

#[test]
fn unusual_object_keys_are_sent_unchanged() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine, &server);
    let result = create_boto3_command(&env, &sandbox, "upload_unusual_keys")
        .assert_success()
        .json();
    assert_contains(&result, "leaves its bucket");
    let keys = [
        "/a//b",
        "//a/../b/./c",
        "/%E6%97%A5%E6%9C%AC%20%E8%AA%9E%3B%252F%3F%23",
    ];
    let expected = ["", "/sfc-stage"].map(|prefix| keys.map(|key| format!("{prefix}{key}")));
    let paths = Vec::from_iter(server.requests().iter().map(|it| it.path().to_owned()));
    assert_eq!(paths, expected.concat());
}

#[test]
fn sts_keys_are_sealed_and_usable() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine, &server);
    let result = create_boto3_command(&env, &sandbox, "assume_role")
        .assert_success()
        .json();
    assert_eq!(result["identity"], "ASIAinside");
    assert_contains(&result["keys"], "handle_");
    assert_contains(&result["expired"], "(ExpiredToken)");
    assert_contains(&result["denied"], "iam:CreateAccessKey is denied");
    for secret in [SESSION_SECRET, SESSION_TOKEN] {
        assert!(!result.to_string().contains(secret));
    }
    assert!(
        server
            .requests()
            .iter()
            .all(|it| !it.text().contains("CreateAccessKey"))
    );
}

#[test]
fn sdks_read_bedrock_stream() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine, &server);
    let result = create_boto3_command(&env, &sandbox, "stream_model")
        .assert_success()
        .json();
    assert_eq!(result, json!(["Hel", "lo"]));
    // This SDK uses HTTP/2, and signs `:authority`.
    assert_eq!(run_javascript(&env, &sandbox, "callServices"), result);
    assert_eq!(
        server.requests().pop().unwrap().version,
        http::Version::HTTP_2
    );
}

#[test]
fn stream_event_is_delivered_before_next_one_exists() {
    let env = TestEnv::new();
    let (mut sender, body) = channel();
    let body = Mutex::new(Some(body));
    let server = MockServer::tls(&env, &[BEDROCK_HOST])
        .respond_with(move |_| mock::create_event_response(body.lock().unwrap().take().unwrap()));
    let engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine, &server);
    // Its checksum ends in a byte that could start a secret.
    let mut events = (0..).map(|index| mock::encode_event(&index.to_string()));
    let event = events
        .find(|it| it.last().unwrap().is_ascii_alphanumeric())
        .unwrap();
    env.block_on(sender.send_data(event.clone().into()))
        .unwrap();
    let _curl = sandbox
        .shell(&format!("curl -sSN -o events https://{BEDROCK_HOST}/"))
        .spawn_captured();
    wait_until("the whole event", || {
        fs::read(sandbox.home().join("events")).is_ok_and(|it| it == event)
    });
}

#[test]
fn large_upload_uses_bounded_memory() {
    const MIB: u64 = 1 << 20;
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &S3::AWS_HOSTS).serve_streaming(|request| async move {
        let (mut body, mut length) = (request.into_body(), 0);
        while let Some(frame) = body.frame().await {
            length += frame
                .unwrap()
                .into_data()
                .map_or(0, |data| data.len() as u64);
        }
        http::Response::builder()
            .header("etag", length / MIB)
            .body(full(""))
            .unwrap()
    });
    let mut engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine, &server);
    let upload_mebibytes = |count: &str| {
        let mut command = create_boto3_command(&env, &sandbox, "upload_large_object");
        assert_eq!(command.arg(count).assert_success().json(), count);
    };
    upload_mebibytes("2");
    engine.process().reset_peak_memory();
    let initial_bytes = engine.process().read_memory_bytes("VmHWM");
    upload_mebibytes("200");
    let growth = engine.process().read_peak_growth(initial_bytes);
    assert!(growth < 40 * MIB, "the peak grew by {growth} bytes");
    let payload_form = server.requests()[1]
        .header("x-amz-content-sha256")
        .map(str::to_owned);
    assert_eq!(payload_form.unwrap(), "STREAMING-UNSIGNED-PAYLOAD-TRAILER");
}

#[test]
fn boto3_displays_refusal_in_each_protocol() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine, &server);
    let mut command = create_boto3_command(&env, &sandbox, "call_unlisted_endpoints");
    let errors = command.assert_success().json();
    let causes = [
        "bucket theirs",
        "region eu-west-1",
        "service sqs",
        "service shield",
    ];
    for (index, cause) in causes.into_iter().enumerate() {
        assert_contains(&errors[index], &format!("doesn't allow the AWS {cause}"));
    }
}
