//! A Snowflake session belongs to one sandbox, and ends with it.

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;

#[test]
fn long_lived_tokens_are_withheld_from_sandbox() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    let mut driver = RawDriver::logged_in(&sandbox);
    assert!(!driver.session.to_string().contains(LONG_LIVED_TOKEN));
    driver.renew("ISSUE").assert_refused("route_not_allowed");
    assert!(mock.requests_to("/session/token-request").is_empty());

    let (url, body) = (
        format!("https://{HOST}/session/v1/login-request"),
        login_body(&driver.placeholder),
    );
    let compressed = sandbox.curl(&["--compressed", "--json", &body.to_string(), &url]);
    assert_eq!(compressed.json()["success"], true);
    assert!(!compressed.text().contains(LONG_LIVED_TOKEN));

    assert!(
        log_in_directly(&env, &mock)
            .text()
            .contains(LONG_LIVED_TOKEN)
    );
}

/// Logs in to `mock` from an unattached sandbox, bypassing the engine.
fn log_in_directly(env: &TestEnv, mock: &Snowflake) -> BufferedResponse {
    let (ca, body) = (env.path("test-ca.pem"), login_body(TOKEN).to_string());
    let route = format!("{HOST}:443:{}", mock.server.address());
    let url = format!("https://{HOST}/session/v1/login-request");
    let options = [
        "--cacert",
        ca.to_str().unwrap(),
        "--connect-to",
        &route,
        "--json",
        &body,
        &url,
    ];
    Sandbox::on_host_network(env).curl(&options)
}

#[test]
fn foreign_session_token_is_refused() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    let neighbor = engine.create_sandbox(&mock.write_policy(&env, ""));
    let mut owner = RawDriver::logged_in(&neighbor);
    let mut attacker = RawDriver::logged_in(&sandbox);

    for session in [
        owner.session.clone(),
        log_in_directly(&env, &mock).json()["data"].clone(),
    ] {
        let before = mock.requests().len();
        attacker.session = session;
        attacker
            .query("SELECT 1")
            .assert_refused("foreign_credential");
        attacker.renew("RENEW").assert_refused("foreign_credential");
        assert_eq!(mock.requests().len(), before);
    }
    assert_eq!(owner.select("SELECT 1"), "1");
}

#[test]
fn session_survives_token_expiry_renewal_and_restart() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    let mut before = RawDriver::logged_in(&sandbox);
    mock.expire_token(TOKEN);
    before.query("CALL EXPIRE_SESSION_TOKEN()");
    assert_eq!(before.query("SELECT 1").json()["code"], "390112");
    assert_eq!(before.renew("RENEW").json()["success"], true);
    assert_eq!(before.select("SELECT 1"), "1");

    let mut session = before.session;
    for stop in [Engine::kill, |engine: &mut Engine| drop(engine.stop())] {
        stop(&mut engine);
        engine.restart();
        let mut after = RawDriver {
            session,
            ..RawDriver::connect(&sandbox)
        };
        assert_eq!(after.select("SELECT 2"), "2");
        assert_eq!(after.renew("RENEW").json()["success"], true);
        session = after.session;
    }

    engine.detach(&sandbox, &[]);
    wait_until("the session to close", || mock.open_session_count() == 0);
}

#[test]
fn detach_closes_own_sessions_including_expired() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    let neighbor = engine.create_sandbox(&mock.write_policy(&env, ""));
    let mut neighbor_driver = RawDriver::logged_in(&neighbor);
    RawDriver::logged_in(&sandbox);
    RawDriver::logged_in(&sandbox).query("CALL EXPIRE_SESSION_TOKEN()");
    assert_eq!(mock.open_session_count(), 3);

    engine.detach(&sandbox, &[]);
    wait_until("two sessions to close", || mock.open_session_count() == 1);
    assert_eq!(neighbor_driver.select("SELECT 1"), "1");
}

#[test]
fn cgroup_removal_closes_sessions() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    assert_eq!(mock.open_session_count(), 1);
    sandbox.cgroup().remove();
    wait_until("the session to close", || mock.open_session_count() == 0);
}

#[test]
fn run_closes_sessions_on_exit() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let script = r#"curl -sS --json "$(echo "$0" | sed "s/PLACEHOLDER/$SNOWFLAKE_TOKEN/")" \
        "https://$SNOWFLAKE_HOST/session/v1/login-request""#;
    let mut run = env.run_command(&mock.write_policy(&env, ""), &[]);
    let output = run
        .args(["sh", "-c", script, &login_body("PLACEHOLDER").to_string()])
        .assert_success();
    assert_eq!(output.json()["success"], true);
    assert_eq!((mock.sessions().len(), mock.open_session_count()), (1, 0));
}

#[test]
fn logout_frees_slot_under_session_limit() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "[limits]\nsessions = 2");
    // The least recently used session, which any eviction would close.
    let mut oldest = RawDriver::logged_in(&sandbox);
    for _ in 0..4 {
        let logout =
            RawDriver::logged_in(&sandbox).post_with("token", "/session?delete=true", &json!({}));
        assert_eq!(logout.json()["success"], true);
    }
    assert_eq!(oldest.select("SELECT 1"), "1");
    assert_eq!(mock.requests_to("/session").len(), 4);

    // The control: logins with no logout do evict it.
    for _ in 0..4 {
        RawDriver::logged_in(&sandbox);
    }
    oldest
        .query("SELECT 1")
        .assert_refused("foreign_credential");
    wait_until("no more than two open sessions", || {
        mock.open_session_count() == 2
    });
}

#[test]
fn session_continues_while_token_source_hangs() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let hang_marker = env.path("hang");
    let script = format!("[ -e {hang_marker:?} ] && exec sleep 600; echo {TOKEN}");
    let token = format!(
        "{{ command = ['sh', {:?}], interval = '1ms', timeout = '10m' }}",
        env.write("token.sh", script)
    );
    let service = format!("[service.snowflake]\naccount = '{ACCOUNT}'\ntoken = {token}");
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&service, &[&mock.server]));
    let mut driver = RawDriver::logged_in(&sandbox);
    env.write("hang", "");
    for _ in 0..3 {
        assert_eq!(driver.select("SELECT 1"), "1");
    }
    engine.detach(&sandbox, &[]);
}

#[test]
fn concurrent_logins_are_persisted_before_response() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    let sessions = std::thread::scope(|scope| {
        let logins = [(); 32].map(|()| scope.spawn(|| RawDriver::logged_in(&sandbox).session));
        logins.map(|login| login.join().unwrap())
    });
    engine.kill();
    engine.restart();
    let mut driver = RawDriver::connect(&sandbox);
    for session in sessions {
        driver.session = session;
        assert_eq!(driver.select("SELECT 1"), "1");
    }
    engine.detach(&sandbox, &[]);
    wait_until("the sessions to close", || mock.open_session_count() == 0);
}

#[test]
fn failed_logout_warnings_are_rate_limited() {
    const LOGIN_COUNT: usize = 300;
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let success = request.path() != "/session";
        json(
            200,
            &json!({ "success": success, "data": { "token": "t" } }),
        )
    });
    let service = format_service_table(&env, ACCOUNT, "[limits]\nsessions = 1");
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&service, &[&server]));
    let mut driver = RawDriver::connect(&sandbox);
    let started = std::time::Instant::now();
    for _ in 0..LOGIN_COUNT {
        driver.log_in("", &login_body(&driver.placeholder));
    }
    wait_until("half of the logouts", || {
        server.requests().len() >= LOGIN_COUNT + LOGIN_COUNT / 2
    });
    let warning_count = engine.stop().stderr.matches("open until").count() as u64;
    let expected_range = 1..=started.elapsed().as_secs() + 2;
    assert!(expected_range.contains(&warning_count), "{warning_count}");
}

#[test]
fn account_host_accepts_underscores_for_hyphens() {
    let env = TestEnv::new();
    let (_mock, _engine, sandbox) = start_fixture(&env, "");
    let url = format!(
        "https://{}/session/v1/login-request",
        HOST.replace('-', "_")
    );
    let body = login_body(sandbox.env("SNOWFLAKE_TOKEN")).to_string();
    assert_eq!(
        sandbox.curl(&["--json", &body, &url]).json()["success"],
        true
    );
}
