//! Where the keys come from, and the role session of each sandbox.

use std::fs;

use super::mock::{self, KEYS, SESSION_SECRET, SESSION_TOKEN, STS_URL};
use super::*;

const ROLE: &str = "role_arn = 'arn:aws:iam::111122223333:role/sandbox'";

/// Returns the response of STS, which names the access key ID that it received.
fn get_identity(sandbox: &Sandbox) -> BufferedResponse {
    send_signed(sandbox, "sts", &["-d", "Action=GetCallerIdentity", STS_URL])
}

#[test]
fn keys_are_read_from_each_source() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let variables = [
        ("AWS_ACCESS_KEY_ID", "ASIAsource"),
        ("AWS_SECRET_ACCESS_KEY", SESSION_SECRET),
        ("AWS_SESSION_TOKEN", SESSION_TOKEN),
    ];
    let lines = variables.map(|(name, value)| format!("export {name}=\"{value}\"\r\n"));
    let dotenv = env.write("keys.env", format!("\u{feff}# AWS\r\n{}", lines.concat()));
    let lines = variables.map(|(name, value)| format!("{} = {value}\n", name.to_lowercase()));
    env.write("credentials", format!("[default]\n{}", lines.concat()));
    let keys = json!({ "Version": 1, "AccessKeyId": "ASIAsource", "SecretAccessKey": SESSION_SECRET,
                       "SessionToken": SESSION_TOKEN, "Expiration": "2100-01-01T00:00:00+00:00" });
    let process_output = env.write("keys.json", format!("{keys:#}"));
    env.write("role.json", json!({ "Credentials": keys }).to_string());
    let broker =
        MockServer::tls(&env, &["broker.example.com"]).respond_with(move |_| json(200, &keys));
    for source in [
        "{ broker = 'https://broker.example.com/' }",
        "{ file = 'keys.json' }",
        "{ file = 'role.json' }",
        "{ file = 'credentials' }",
        "{ dotenv = 'keys.env', key = 'AWS_SECRET_ACCESS_KEY' }",
        "{ env = 'AWS_SECRET_ACCESS_KEY' }",
        &format!("{{ command = ['cat', {process_output:?}] }}"),
        &format!("{{ command = ['cat', {dotenv:?}] }}"),
    ] {
        let (policy, mut sandbox) = (
            env.write_policy(&format_service(source), &[&server, &broker]),
            Sandbox::new(&env),
        );
        let output = engine
            .attach_command(&sandbox, &policy)
            .args(["--subject", "alice"])
            .envs(variables)
            .assert_success();
        sandbox.set_env(&output.json()["env"]);
        let identity = get_identity(&sandbox).text();
        assert!(identity.contains("ASIAsource"), "{source}: {identity}");
    }
}

#[test]
fn invalid_keys_fail_with_cause_and_no_secret() {
    let env = TestEnv::new();
    let (server, engine, sandbox) = (
        mock::start_aws(&env),
        Engine::start(&env),
        Sandbox::new(&env),
    );
    let format_keys = |id: &str, secret: &str| {
        format!("AWS_ACCESS_KEY_ID={id}\nAWS_SECRET_ACCESS_KEY={secret}\n")
    };
    let (valid, forbidden) = (
        format_keys(KEYS.0, KEYS.1),
        ROLE.replace("sandbox", "forbidden"),
    );
    for (text, role, cause) in [
        ("hunter2".to_owned(), "", "expected JSON with AccessKeyId"),
        (
            format_keys("ASIA1", "hunter2"),
            "",
            "session token is missing",
        ),
        (format!("[a]\n{valid}[b]\n{valid}"), "", "several profiles"),
        (
            format!("{valid}AWS_CREDENTIAL_EXPIRATION=2020-01-01T00:00:00Z"),
            "",
            "expired at 2020",
        ),
        (
            format_keys(KEYS.0, "hunter2"),
            ROLE,
            "the secret access key is wrong",
        ),
        (valid.clone(), &forbidden, "check the role's trust policy"),
    ] {
        env.write("keys", text);
        let policy = env.write_policy(&(format_service("{ file = 'keys' }") + role), &[&server]);
        let stderr = engine
            .attach_command(&sandbox, &policy)
            .assert_failure()
            .stderr;
        assert!(stderr.contains(cause), "{stderr}");
        assert!(
            !stderr.contains("hunter2") && !stderr.contains(KEYS.1),
            "{stderr}"
        );
    }
}

#[test]
fn each_sandbox_has_own_role_session_until_keys_are_removed() {
    let env = TestEnv::new();
    let (server, engine) = (mock::start_aws(&env), Engine::start(&env));
    let key_file = write_keys(&env, KEYS);
    let policy = env.write_policy(
        &(format_service("{ file = 'aws.json' }") + ROLE),
        &[&server],
    );
    let subjects = [
        ("alice@example.com", "ASIAalice@example.com<"),
        ("Bob Ö", "ASIABob__-"),
    ];
    let sandboxes = subjects.map(|(subject, expected)| {
        let mut sandbox = Sandbox::new(&env);
        engine.attach(&mut sandbox, &policy, &["--subject", subject]);
        for _ in 0..2 {
            let identity = get_identity(&sandbox).text();
            assert!(identity.contains(expected), "{identity}");
        }
        sandbox
    });
    let requests = server.requests().into_iter();
    assert_eq!(
        requests.filter(|it| it.form("RoleArn").is_some()).count(),
        2
    );

    fs::remove_file(key_file).unwrap();
    let arguments = ["-d", "Action=GetCallerIdentity", STS_URL];
    let user = [sandboxes[0].env("AWS_ACCESS_KEY_ID"); 2].join(":");
    let arguments = [
        &["--aws-sigv4", "aws:amz:us-east-1:sts", "--user", &user],
        &arguments[..],
    ]
    .concat();
    wait_until("the revocation", || {
        sandboxes[0]
            .try_curl(&arguments)
            .is_ok_and(|it| it.text().contains("was revoked"))
    });
}

#[test]
fn run_masks_keys_in_dotenv_file() {
    let env = TestEnv::new();
    let server = mock::start_aws(&env);
    let (id, secret) = KEYS;
    env.write(
        "work/.env",
        format!("AWS_ACCESS_KEY_ID={id}\nAWS_SECRET_ACCESS_KEY={secret}\nCOPY={secret}\n"),
    );
    let service = format_service("{ dotenv = 'work/.env', key = 'AWS_SECRET_ACCESS_KEY' }") + ROLE;
    let script = format!(
        r#"cat .env; . ./.env; curl -sS --aws-sigv4 aws:amz:us-east-1:sts \
           --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" -d Action=GetCallerIdentity {STS_URL}"#
    );
    let mut command = env.run_command(&env.write_policy(&service, &[&server]), &[]);
    let stdout = command.args(["sh", "-c", &script]).assert_success().stdout;
    assert!(
        stdout.contains("<UserId>ASIA") && !stdout.contains(secret),
        "{stdout}"
    );
}

#[test]
fn run_refuses_to_pass_on_session_token() {
    let env = TestEnv::new();
    let policy = env.write_policy(&format_service("{ env = 'AWS_SECRET_ACCESS_KEY' }"), &[]);
    let mut command = env.run_command(&policy, &["--env", "AWS_SESSION_TOKEN"]);
    command
        .env("AWS_ACCESS_KEY_ID", "ASIA1")
        .env("AWS_SECRET_ACCESS_KEY", SESSION_SECRET);
    let output = command
        .env("AWS_SESSION_TOKEN", SESSION_TOKEN)
        .arg("true")
        .assert_failure();
    assert!(
        output.stderr.contains("drop --env AWS_SESSION_TOKEN"),
        "{}",
        output.stderr
    );
}
