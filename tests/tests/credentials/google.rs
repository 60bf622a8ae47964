//! The `google_service_account` source and the `google` preset.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use interceptor_tests::*;
use serde_json::json;

use crate::{assert_fails_without_secret, assert_never_logged};

const EMAIL: &str = "app@acme.iam.gserviceaccount.com";
const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const ACCESS_TOKEN: &str = "ya29.service-account-access-token";

fn write_key_file(env: &TestEnv, key: &RsaKey) {
    let key_file = json!({
        "type": "service_account",
        "private_key_id": "1a2b",
        "private_key": fs::read_to_string(key.write_pkcs8(env, "key.p8", "-nocrypt")).unwrap(),
        "client_email": EMAIL,
        "token_uri": TOKEN_URL,
    });
    env.write("account.json", format!("{key_file:#}"));
}

/// Starts Google's token endpoint and APIs, with a clock that is `clock_offset` behind. Returns the
/// server and the policy's path.
fn start_google(env: &TestEnv, clock_offset: Duration) -> (MockServer, PathBuf) {
    let key = RsaKey::generate(env, "key.pem");
    write_key_file(env, &key);
    let hosts = [
        "oauth2.googleapis.com",
        "storage.googleapis.com",
        "bigquery.googleapis.com",
    ];
    let server = MockServer::tls(env, &hosts).respond_with(move |request| {
        if request.path() != "/token" {
            if request.header("authorization") != Some(&format!("Bearer {ACCESS_TOKEN}")) {
                return text(401, "");
            }
            let dataset =
                json!({ "datasetReference": { "projectId": "acme", "datasetId": "sales" } });
            return json(
                200,
                &json!({ "items": [{ "name": "reports" }], "datasets": [dataset] }),
            );
        }
        let now = SystemTime::now() - clock_offset;
        let description = match key.verify_jwt(&request.form("assertion").unwrap()) {
            None => "Invalid JWT Signature.",
            Some(claims) if !are_claims_current(&claims, now, 3600) => {
                "Invalid JWT: Check your iat and exp values in the JWT claim."
            }
            Some(claims) => {
                let grant_type = request.form("grant_type").unwrap();
                assert_eq!(grant_type, "urn:ietf:params:oauth:grant-type:jwt-bearer");
                assert_eq!([&claims["iss"], &claims["aud"]], [EMAIL, TOKEN_URL]);
                assert_eq!(
                    claims["scope"],
                    "https://www.googleapis.com/auth/cloud-platform"
                );
                return json(
                    200,
                    &json!({ "access_token": ACCESS_TOKEN, "expires_in": 3599 }),
                );
            }
        };
        let mut response = json(
            400,
            &json!({ "error": "invalid_grant", "error_description": description }),
        );
        (response.headers_mut()).insert("date", httpdate::fmt_http_date(now).parse().unwrap());
        response
    });
    let service = "[service.google]\ntoken.google_service_account.key_file = 'account.json'";
    let policy = env.write_policy(service, &[&server]);
    (server, policy)
}

#[test]
fn google_python_libraries_work_from_kit() {
    let env = TestEnv::new();
    let (server, policy) = start_google(&env, Duration::ZERO);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);
    let script = "
from google.cloud import bigquery, storage
print([bucket.name for bucket in storage.Client().list_buckets()])
print([dataset.dataset_id for dataset in bigquery.Client().list_datasets()])";
    let mut python = sandbox.command(programs::bin("google-sdks", "python"));
    python
        .env("GOOGLE_CLOUD_PROJECT", "acme")
        .args(["-c", script]);
    assert_eq!(python.assert_success().stdout, "['reports']\n['sales']\n");

    let request_count = server.requests().len();
    let bearer = format!("Bearer {}", sandbox.env("GOOGLE_OAUTH_ACCESS_TOKEN"));
    let path = "/storage/v1/projects/acme/hmacKeys";
    let reply = (sandbox.http1("storage.googleapis.com")).call(
        "POST",
        path,
        &[("authorization", &bearer)],
        "",
    );
    assert_eq!(
        (reply.status, server.requests().len()),
        (403, request_count)
    );
    assert_never_logged(&mut engine, &[ACCESS_TOKEN, "eyJ"]);
}

#[test]
fn google_failure_names_cause_without_quoting_secrets() {
    let env = TestEnv::new();
    let (_server, policy) = start_google(&env, Duration::from_secs(3600 + 1800));
    let (engine, sandbox) = (Engine::start(&env), Sandbox::new(&env));
    let assert_attach_fails_with =
        |cause| assert_fails_without_secret(engine.attach_command(&sandbox, &policy), cause);
    assert_attach_fails_with("ahead of the server's");
    write_key_file(&env, &RsaKey::generate(&env, "other.pem"));
    assert_attach_fails_with("disabled or deleted");
    env.write(
        "account.json",
        r#"{"type":"authorized_user","refresh_token":"hunter2"}"#,
    );
    assert_attach_fails_with("not a service account's JSON key");
}
