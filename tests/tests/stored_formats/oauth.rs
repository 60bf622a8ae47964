//! The lock file beside a refresh token, which holds the access token that processes share.

use std::time::SystemTime;

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::*;

const STORED_REFRESH_TOKEN: &str = "stored-refresh-token";
const TOKEN_SERVER_PORT: u16 = 8445;
const HOUR_SECONDS: u64 = 3600;

/// Makes one request with the lock file in place, as if it was written `age_seconds` ago, and
/// asserts which token is injected and how many refreshes there are.
#[track_caller]
fn assert_injected_token(
    refresh_token: &str,
    age_seconds: u64,
    expected_token: &str,
    expected_refresh_count: usize,
) {
    let env = TestEnv::new();
    let server = start_api_server(&env);
    let token_server = MockServer::tls(&env, &["auth.example.com"])
        .bind_to(([127, 0, 0, 1], TOKEN_SERVER_PORT).into())
        .respond_with(|_| json(200, &json!({ "access_token": "new-access-token" })));

    // The stored token lasted an hour. Shift both of its times by the same amount.
    let mut lock: Value = serde_json::from_str(&read_fixture("refresh-token.lock")).unwrap();
    let written_at = lock["term"]["expires_at"]["secs_since_epoch"]
        .as_u64()
        .unwrap()
        - HOUR_SECONDS;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for key in ["refresh_at", "expires_at"] {
        let seconds = &mut lock["term"][key]["secs_since_epoch"];
        *seconds = json!(seconds.as_u64().unwrap() - written_at + now - age_seconds);
    }
    write_private_file("/run/refresh-token.lock", &lock.to_string());
    write_private_file("/run/refresh-token", refresh_token);

    let engine = Engine::start(&env);
    let sandbox =
        engine.create_sandbox(&env.write("policy.toml", read_fixture("oauth-policy.toml")));
    assert_eq!(api::get(&sandbox, "/").text(), "hello");
    assert_last_bearer(&server, expected_token);
    assert_eq!(token_server.requests().len(), expected_refresh_count);
}

#[test]
fn lock_file_token_is_used_without_a_refresh() {
    assert_injected_token(STORED_REFRESH_TOKEN, 0, "stored-access-token", 0);
}

#[test]
fn lock_file_token_is_refreshed_when_expired() {
    assert_injected_token(STORED_REFRESH_TOKEN, HOUR_SECONDS, "new-access-token", 1);
}

#[test]
fn lock_file_token_is_ignored_for_another_grant() {
    assert_injected_token("another-refresh-token", 0, "new-access-token", 1);
}
