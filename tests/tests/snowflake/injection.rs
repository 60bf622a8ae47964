//! What the account receives: the token, its type and the role.

use std::fs;

use super::*;

#[test]
fn curl_calls_sql_api_in_both_network_modes() {
    let env = TestEnv::new();
    let (mock, engine, isolated_sandbox) = start_fixture(&env, "");
    let mut host_network_sandbox = Sandbox::on_host_network(&env);
    engine.attach(&mut host_network_sandbox, &mock.write_policy(&env, ""), &[]);

    let body = "{ \"statement\" :\n\"SELECT CURRENT_USER()\" }";
    for sandbox in [&isolated_sandbox, &host_network_sandbox] {
        let bearer = format!("Authorization: Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
        let url = format!("https://{}{STATEMENTS}", sandbox.env("SNOWFLAKE_HOST"));
        for version in ["--http1.1", "--http2"] {
            let reply = sandbox.curl(&[version, "-H", &bearer, "--json", body, &url]);
            assert_eq!(reply.json()["data"], json!([["ALICE"]]), "{reply:?}");
        }
    }

    let requests = mock.requests();
    assert_eq!(requests.len(), 4);
    for request in &requests {
        assert_eq!(
            request.header("authorization"),
            Some(&*format!("Bearer {TOKEN}"))
        );
        assert_eq!(request.text(), body);
    }
    let events = engine
        .audit()
        .wait_for_count(4, |event| event["path"] == STATEMENTS);
    assert_eq!(events.len(), 4);
    for event in events {
        assert_eq!(
            (&event["decision"], &event["status"]),
            (&json!("injected"), &json!(200))
        );
        assert_eq!(
            (&event["service"], &event["host"]),
            (&json!("snowflake"), &json!(HOST))
        );
    }
}

#[test]
fn statement_is_polled_and_cancelled_over_one_upstream_connection() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    let mut driver = RawDriver::connect(&sandbox);
    let bearer = format!("Bearer {}", driver.placeholder);

    let started = driver.statement(&json!({"statement": "SELECT SYSTEM$WAIT(600)"}));
    let status = format!(
        "{STATEMENTS}/{}",
        started.json()["statementHandle"].as_str().unwrap()
    );
    let mut call = |method, path: &str| {
        driver
            .client
            .call(method, path, &[("authorization", &bearer)], "")
            .status
    };
    assert_eq!(call("GET", &format!("{status}?partition=0")), 202);
    assert_eq!(call("POST", &format!("{status}/cancel")), 200);
    assert_eq!(call("GET", &status), 422);
    assert!(
        mock.requests()
            .iter()
            .all(|request| request.connection == mock.requests()[0].connection)
    );
}

#[test]
fn login_injects_only_token_field_and_session_requests_get_no_token() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    let mut driver = RawDriver::logged_in(&sandbox);
    assert_eq!(driver.select("SELECT CURRENT_USER()"), "ALICE");

    assert_eq!(mock.requests_to(LOGIN)[0].json(), login_body(TOKEN));
    assert!(!format!("{:?}", mock.requests_to(QUERY)).contains(TOKEN));
    let query = engine.audit().wait_for(|event| event["path"] == QUERY);
    assert_eq!(query["decision"], "forwarded");

    let session = &mock.sessions()[0];
    let mut visible_texts = vec![engine.audit().text(), engine.process().stderr()];
    visible_texts.push(sandbox.command("env").assert_success().stdout);
    for file in fs::read_dir(sandbox.kit()).unwrap() {
        visible_texts
            .push(String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).into_owned());
    }
    for secret in [TOKEN, &session.token, &session.master_token, "PRIVATE KEY"] {
        assert!(
            !visible_texts.iter().any(|text| text.contains(secret)),
            "{secret} leaked"
        );
    }
}

#[test]
fn policy_role_overrides_login_and_sql_api_role() {
    let env = TestEnv::new();
    let (mock, engine, pinned) = start_fixture(&env, r#"role = "ANALYST""#);
    let unpinned = engine.create_sandbox(&mock.write_policy(&env, ""));
    for (sandbox, role) in [(&pinned, "ANALYST"), (&unpinned, "ACCOUNTADMIN")] {
        let mut driver = RawDriver::connect(sandbox);
        let login = driver.log_in("?roleName=ACCOUNTADMIN", &login_body(&driver.placeholder));
        driver.session = login.json()["data"].clone();
        assert_eq!(driver.select("SELECT CURRENT_ROLE()"), role);
        let statement = json!({"statement": "SELECT CURRENT_ROLE()", "role": "ACCOUNTADMIN"});
        assert_eq!(driver.statement(&statement).json()["data"], json!([[role]]));
    }
    let mut default_role_driver = RawDriver::logged_in(&pinned);
    assert_eq!(
        default_role_driver.select("SELECT CURRENT_ROLE()"),
        "ANALYST"
    );
    let statement = json!({"statement": "SELECT CURRENT_ROLE()"});
    assert_eq!(
        default_role_driver.statement(&statement).json()["data"],
        json!([["ANALYST"]])
    );
}

#[test]
fn sql_api_receives_actual_token_type() {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    env.write("pat", PAT);
    let sandbox = engine.create_sandbox(
        &mock.write_policy_with_service(&env, "token = { file = \"pat\" }\ntoken_type = \"pat\""),
    );
    let bearer = format!("Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
    let headers = [
        ("authorization", &*bearer),
        ("x-snowflake-authorization-token-type", "KEYPAIR_JWT"),
        JSON,
    ];
    let reply =
        sandbox
            .http1(HOST)
            .call("POST", STATEMENTS, &headers, r#"{"statement": "SELECT 1"}"#);
    assert_eq!(reply.json()["data"], json!([["1"]]));
}
