//! Which updates keep a Snowflake session.

use interceptor_tests::snowflake::*;
use interceptor_tests::*;

use crate::restart_with_edited_record;

#[test]
fn update_closes_sessions_when_user_or_token_source_changes() {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    env.write("alice.token", TOKEN);
    env.write("bob.token", "the-real-token-of-bob");
    mock.accept_token("the-real-token-of-bob", TokenKind::OAuth, "BOB");
    let initial = "token = { file = 'alice.token' }\nuser = 'alice'";
    for changed in [
        "token = { file = 'alice.token' }\nuser = 'bob'",
        "token = { file = 'bob.token' }\nuser = 'alice'",
        "token = { command = ['echo', 'the-real-token-of-bob'] }\nuser = 'alice'",
    ] {
        let sandbox = engine.create_sandbox(&mock.write_policy_with_service(&env, initial));
        let session = RawDriver::logged_in(&sandbox).session;
        engine.update_policy(&sandbox, &mock.write_policy_with_service(&env, changed));
        let mut driver = RawDriver::connect(&sandbox);
        driver.session = session;
        driver
            .query("SELECT 1")
            .assert_refused("foreign_credential");
        wait_until("the logout", || mock.open_session_count() == 0);
        assert_eq!(RawDriver::logged_in(&sandbox).select("SELECT 1"), "1");
        engine.detach(&sandbox, &[]);
    }
}

#[test]
fn update_keeps_sessions_for_new_value_of_same_user() {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    let write_policy = |user| {
        mock.write_policy_with_service(&env, &format!("token.env = 'SECRET'\nuser = '{user}'"))
    };
    let mut sandbox = Sandbox::new(&env);
    let mut attach = engine.attach_command(&sandbox, &write_policy("alice"));
    sandbox.set_env(&attach.env("SECRET", TOKEN).assert_success().json()["env"]);
    let mut driver = RawDriver::logged_in(&sandbox);

    let mut update = engine.update_command(&sandbox, &write_policy("ALICE"));
    update
        .env("SECRET", "a-newer-token-of-alice")
        .assert_success();
    assert_eq!(driver.select("SELECT CURRENT_USER()"), "ALICE");
    assert!(mock.requests_to("/session").is_empty());
}

#[test]
fn restart_closes_sessions_when_update_was_interrupted() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "user = 'alice'");
    let session = RawDriver::logged_in(&sandbox).session;
    // An update stores the new policy first, beside the sessions of the previous one.
    restart_with_edited_record(&mut engine, &sandbox, |record| {
        record["terms"]["policy"]["service"]["snowflake"]["user"] = "bob".into();
    });
    let mut driver = RawDriver::connect(&sandbox);
    driver.session = session;
    driver
        .query("SELECT 1")
        .assert_refused("foreign_credential");
    wait_until("the logout", || mock.open_session_count() == 0);
}
