//! A logout that fails is retried.

use std::fs;

use interceptor_tests::snowflake::*;
use interceptor_tests::*;

use crate::broker::Broker;
use crate::{count_pending_logouts, restart_with_edited_record};

/// Ends the outage of `mock`, and waits until only `open_count` sessions are open.
fn assert_logouts_complete(engine: &Engine, mock: &Snowflake, open_count: usize) {
    assert!(mock.open_session_count() > open_count);
    mock.set_logout_unavailable(false);
    wait_until("the logouts", || mock.open_session_count() == open_count);
    wait_until("an empty queue", || count_pending_logouts(engine) == 0);
}

fn read_closing_records(engine: &Engine) -> Vec<String> {
    let entries = fs::read_dir(engine.state_dir().join("closing")).unwrap();
    entries
        .filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok())
        .collect()
}

#[test]
fn detach_lists_and_retries_failed_logout() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    mock.set_logout_unavailable(true);

    let output = engine
        .cli(&["detach", sandbox.id(), "--release"])
        .assert_success();
    assert_eq!(output.json()["pending_logouts"][0]["session_count"], 1);
    for text in [output.stderr, engine.cli(&["list"]).assert_success().stdout] {
        let expected = format!("{}: the logout of 1 Snowflake session", sandbox.id());
        assert!(text.contains(&expected), "{text}");
        assert!(text.contains("status 503"), "{text}");
    }
    assert_logouts_complete(&engine, &mock, 0);
    wait_until("the record's removal", || {
        read_closing_records(&engine).is_empty()
    });
}

#[test]
fn detach_retries_logout_of_expired_session_across_restarts() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox).query("CALL EXPIRE_SESSION_TOKEN()");
    mock.require_renewal_for_logout();
    mock.set_logout_unavailable(true);
    engine.detach(&sandbox, &[]);
    let records = read_closing_records(&engine);
    assert_eq!(records.len(), 1);
    assert!(!records[0].contains("PRIVATE KEY"));

    engine.restart();
    assert_eq!(count_pending_logouts(&engine), 1);
    assert!(engine.stop().status.success());
    engine.restart();
    assert_logouts_complete(&engine, &mock, 0);
    assert_eq!(mock.sessions()[0].renewals, 1);
}

#[test]
fn cgroup_removal_retries_failed_logout() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    mock.set_logout_unavailable(true);
    sandbox.cgroup().remove();
    wait_until("a logout", || !mock.requests_to("/session").is_empty());
    assert_eq!(count_pending_logouts(&engine), 1);
    assert_logouts_complete(&engine, &mock, 0);
}

#[test]
fn eviction_retries_failed_logout_across_restart() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "[limits]\nsessions = 1");
    mock.set_logout_unavailable(true);
    RawDriver::logged_in(&sandbox);
    let session = RawDriver::logged_in(&sandbox).session;
    engine.restart();
    assert_eq!(count_pending_logouts(&engine), 1);
    assert_logouts_complete(&engine, &mock, 1);
    let mut driver = RawDriver::connect(&sandbox);
    driver.session = session;
    assert_eq!(driver.select("SELECT 1"), "1");
}

#[test]
fn update_retries_logout_at_previous_account_across_restart() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    let other = Snowflake::for_account(&env, "globex-lab");
    RawDriver::logged_in(&sandbox);
    mock.set_logout_unavailable(true);
    engine.update_policy(&sandbox, &other.write_policy(&env, ""));
    engine.restart();
    assert_eq!(count_pending_logouts(&engine), 1);
    assert_logouts_complete(&engine, &mock, 0);
    assert!(other.requests().is_empty());
}

#[test]
fn revocation_retries_failed_logout() {
    let env = TestEnv::new();
    let (mock, broker) = (Snowflake::start(&env), Broker::start(&env));
    let engine = Engine::start(&env);
    let sandbox = broker.attach_sandbox(&env, &engine, &mock);
    RawDriver::logged_in(&sandbox);
    mock.set_logout_unavailable(true);
    broker.set_status(403);
    wait_until("a logout", || !mock.requests_to("/session").is_empty());
    assert_eq!(count_pending_logouts(&engine), 1);
    assert_logouts_complete(&engine, &mock, 0);
}

#[test]
fn logout_is_not_retried_when_session_is_gone() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    mock.close_all_sessions();
    engine.detach(&sandbox, &[]);
    assert_eq!(mock.requests_to("/session").len(), 1);
    assert_eq!(count_pending_logouts(&engine), 0);
    assert!(read_closing_records(&engine).is_empty());
}

#[test]
fn login_is_refused_while_logout_queue_is_full() {
    const MAX_PENDING_LOGOUTS: usize = 1024;
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "[limits]\nsessions = 1");
    mock.set_logout_unavailable(true);
    RawDriver::logged_in(&sandbox);
    RawDriver::logged_in(&sandbox);
    // Faster than a thousand logins.
    restart_with_edited_record(&mut engine, &sandbox, |record| {
        let logouts = &mut record["sandbox"]["pending_logouts"];
        *logouts = vec![logouts[0].clone(); MAX_PENDING_LOGOUTS - 1].into();
    });
    let mut driver = RawDriver::logged_in(&sandbox);
    let refusal = driver.log_in("", &login_body(&driver.placeholder));
    let proxy_status = refusal.header("proxy-status").unwrap_or_default();
    assert!(proxy_status.contains("limit_exceeded"), "{refusal:?}");
    assert_eq!(mock.sessions().len(), 3);

    mock.set_logout_unavailable(false);
    wait_until("a login to succeed", || {
        driver.log_in("", &login_body(&driver.placeholder)).json()["success"] == true
    });
}

fn start_run_with_login(env: &TestEnv, mock: &Snowflake) -> Process {
    let script = r#"curl -sS --json "$(echo "$0" | sed "s/PLACEHOLDER/$SNOWFLAKE_TOKEN/")" \
        "https://$SNOWFLAKE_HOST/session/v1/login-request""#;
    mock.set_logout_unavailable(true);
    let mut run = env.run_command(&mock.write_policy(env, ""), &[]);
    run.args(["sh", "-c", script, &login_body("PLACEHOLDER").to_string()])
        .spawn_captured()
}

#[test]
fn run_retries_failed_logout_before_exit() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let mut run = start_run_with_login(&env, &mock);
    wait_until("a logout", || !mock.requests_to("/session").is_empty());
    mock.set_logout_unavailable(false);
    assert!(run.wait().status.success());
    assert_eq!((mock.sessions().len(), mock.open_session_count()), (1, 0));
}

#[test]
fn run_reports_sessions_that_stay_open() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let output = start_run_with_login(&env, &mock).wait();
    assert!(output.status.success());
    let expected = "1 Snowflake session(s) could not be closed";
    assert!(output.stderr.contains(expected), "{output:?}");
}
