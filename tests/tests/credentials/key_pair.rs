//! The `key_pair` source, against a Snowflake mock that verifies the JWT.

use std::fs;

use interceptor_tests::snowflake::{Driver, HOST, Snowflake};
use interceptor_tests::*;
use serde_json::json;

use crate::{assert_never_logged, call_sql_api, is_unavailable, log_in, send_heartbeat};

const ENCRYPTED_SOURCE: &str =
    "user = 'alice'\ntoken = { key_pair = 'alice.p8', passphrase_file = 'passphrase' }";

#[test]
fn drivers_and_sql_api_authenticate_with_encrypted_key_pair() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    let key = RsaKey::generate(&env, "key.pem");
    snowflake.accept_key(&key, "ALICE");
    key.write_pkcs8(&env, "alice.p8", "-v2 des3 -passout pass:hunter2");
    env.write("passphrase", "hunter2\n");
    let mut engine = Engine::start(&env);
    let sandbox =
        engine.create_sandbox(&snowflake.write_policy_with_service(&env, ENCRYPTED_SOURCE));

    for driver in [Driver::Python4, Driver::Python5, Driver::Node, Driver::Go] {
        let mut command = driver.command(&env, &sandbox, &["SELECT CURRENT_USER()"]);
        assert_eq!(
            command.assert_success().json(),
            json!(["ALICE"]),
            "{driver:?}"
        );
    }
    assert_eq!(call_sql_api(&sandbox, HOST).json()["data"][0][0], "ALICE");
    assert_never_logged(&mut engine, &["hunter2", "eyJ"]);
}

#[test]
fn key_pair_rotation_keeps_session_and_removal_closes_it() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    let [first, second] = ["first.pem", "second.pem"].map(|name| RsaKey::generate(&env, name));
    snowflake.accept_key(&first, "ALICE");
    let path = first.write_pkcs8(&env, "alice.p8", "-nocrypt");
    let service = "user = 'alice'\ntoken = { key_pair = 'alice.p8' }";
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&snowflake.write_policy_with_service(&env, service));
    let session = log_in(&sandbox);

    snowflake.accept_key(&second, "ALICE");
    assert_eq!(call_sql_api(&sandbox, HOST).status, 401);
    fs::rename(second.write_pkcs8(&env, "next.p8", "-nocrypt"), &path).unwrap();
    wait_until("the second key", || {
        call_sql_api(&sandbox, HOST).status == 200
    });
    assert_eq!(send_heartbeat(&sandbox, &session).json()["success"], true);

    fs::remove_file(path).unwrap();
    wait_until("the logout", || snowflake.open_session_count() == 0);
    engine.wait_for_proxy_updates();
    assert!(is_unavailable(&call_sql_api(&sandbox, HOST)));
}

#[test]
fn key_pair_error_names_missing_user_or_wrong_passphrase() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    RsaKey::generate(&env, "key.pem").write_pkcs8(&env, "alice.p8", "-passout pass:correct");
    env.write("passphrase", "hunter2");
    let (engine, sandbox) = (Engine::start(&env), Sandbox::new(&env));
    for (service, cause) in [
        (
            "token = { key_pair = 'alice.p8' }",
            "`key_pair` needs `user`",
        ),
        (
            "user = 'a'\ntoken_type = 'pat'\ntoken.key_pair = 'alice.p8'",
            "remove this key",
        ),
        (ENCRYPTED_SOURCE, "does not decrypt"),
    ] {
        let policy = snowflake.write_policy_with_service(&env, service);
        let stderr = engine
            .attach_command(&sandbox, &policy)
            .assert_failure()
            .stderr;
        assert!(
            stderr.contains(cause) && !stderr.contains("hunter2"),
            "{stderr}"
        );
    }
}
