//! Snowflake's real drivers, configured only by the kit.

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;

const QUERY: &str = "/queries/v1/query-request";

/// Runs every step that `driver` supports in one session, and then a query that is refused.
fn assert_features_work(driver: Driver) {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    let mut steps = vec![
        ("SELECT CURRENT_USER()", json!("ALICE")),
        ("binds", json!("bound")),
        (
            "CALL EXPIRE_SESSION_TOKEN()",
            json!("Statement executed successfully."),
        ),
        ("SELECT 'renewed'", json!("renewed")),
        ("chunks", json!(301)),
    ];
    if driver == Driver::Go {
        steps.push(("cancel", json!(true)));
    } else {
        steps.push(("async", json!("later")));
        steps.push(("cancel", json!(["RUNNING", "FAILED_WITH_ERROR"])));
        steps.push(("heartbeat", json!(true)));
    }
    let misuse = format!("SELECT '{}'", sandbox.env("SNOWFLAKE_TOKEN"));
    let (mut names, expected): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
    names.extend([&misuse, "SELECT 'next'"]);

    let output = driver
        .command(&env, &sandbox, &names)
        .assert_success()
        .json();
    let (results, [refused, next]) = output.as_array().unwrap().split_last_chunk().unwrap();
    assert_eq!(results, expected);
    assert_eq!(next, "next");
    assert_refusal_reported_once(
        refused["error"].as_str().unwrap(),
        "placeholder_misuse",
        &engine,
    );

    let [session] = &mock.sessions()[..] else {
        panic!("expected one session: {:?}", mock.sessions());
    };
    assert_eq!((session.renewals, session.is_open), (1, false));
    let was_requested = |path_suffix| {
        mock.requests()
            .iter()
            .any(|request| request.path().ends_with(path_suffix))
    };
    assert!(was_requested("/abort-request"));
    assert!(was_requested("/heartbeat") || driver == Driver::Go);
    assert_eq!(mock.storage.requests().len(), 3);
}

/// Asserts that `driver_error` has the engine's message, and that the query wasn't retried.
#[track_caller]
fn assert_refusal_reported_once(driver_error: &str, reason: &str, engine: &Engine) {
    // The logout is the last request, so the log is complete once it has that event.
    engine.audit().wait_for(|event| event["path"] == "/session");
    let refusals = engine.audit().wait_for_count(1, |event| {
        event["reason"] == reason && event["path"] == QUERY
    });
    assert_eq!(refusals.len(), 1, "{refusals:?}");
    assert!(refusals[0]["count"].as_u64().is_none_or(|count| count == 1));
    assert!(
        driver_error.contains(refusals[0]["message"].as_str().unwrap()),
        "{driver_error}"
    );
}

/// Asserts that a programmatic access token works, and that a refused login reports its reason.
fn assert_login_results(driver: Driver) {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    env.write("pat", PAT);
    let service = "token = { file = \"pat\" }\ntoken_type = \"pat\"\nrole = \"ANALYST\"";
    let sandbox = engine.create_sandbox(&mock.write_policy_with_service(&env, service));
    let output = driver
        .command(&env, &sandbox, &["SELECT CURRENT_ROLE()"])
        .assert_success();
    assert_eq!(output.json(), json!(["ANALYST"]));

    let untrusted_server =
        MockServer::tls(&env, &["other.example.com"]).respond_with(|_| text(200, ""));
    let unreachable_policy = env.write_policy_with_routes(
        &format!("[service.snowflake]\naccount = \"{ACCOUNT}\"\n{service}"),
        &[(HOST, untrusted_server.address().port())],
    );
    let output = driver
        .command(
            &env,
            &engine.create_sandbox(&unreachable_policy),
            &["SELECT 1"],
        )
        .assert_failure();
    let refusals = engine
        .audit()
        .wait_for_count(1, |event| event["reason"] == "upstream_unreachable");
    assert_eq!(refusals.len(), 1, "{refusals:?}");
    assert!(output.stderr.contains("upstream_unreachable"), "{output:?}");
}

macro_rules! for_each_driver {
    ($($name:ident: $driver:expr),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn driver_features_work_in_one_session() {
                assert_features_work($driver);
            }

            #[test]
            fn login_accepts_pat_and_reports_refusal() {
                assert_login_results($driver);
            }
        }
    )*};
}

for_each_driver!(python3: Driver::Python3, python4: Driver::Python4, python5: Driver::Python5, node: Driver::Node, go: Driver::Go);

#[test]
fn snow_cli_queries_renews_and_reads_chunks() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    let statements = [
        "CALL EXPIRE_SESSION_TOKEN()",
        "SELECT CURRENT_USER()",
        "SELECT * FROM CHUNKS(1, 3, 10)",
    ];
    let results = snow_sql(&sandbox, &statements).assert_success().json();
    assert_eq!(results[1], json!([{"C1": "ALICE"}]));
    assert_eq!(results[2].as_array().unwrap().len(), 31);
    assert_eq!(
        (mock.sessions()[0].renewals, mock.open_session_count()),
        (1, 0)
    );
}

#[test]
fn snow_cli_runs_and_cancels_async_queries() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    let (first, second) = (sql::query_id(1), sql::query_id(2));
    let script =
        format!("SELECT 'later';>\nSELECT SYSTEM$WAIT(600);>\n!result {first};\n!abort {second}");
    let output = snow_sql(&sandbox, &[&script]).assert_success();
    assert!(output.stdout.contains("later"), "{output:?}");
    let is_cancellation = |request: &RecordedRequest| {
        request.text().contains("SYSTEM$CANCEL_QUERY") && request.text().contains(&second)
    };
    assert!(
        mock.requests_to(QUERY).iter().any(is_cancellation),
        "{output:?}"
    );
}

#[test]
fn snow_cli_displays_refusal() {
    let env = TestEnv::new();
    let (_mock, engine, sandbox) = start_fixture(&env, "");
    let misuse = format!("SELECT '{}'", sandbox.env("SNOWFLAKE_TOKEN"));
    let output = snow_sql(&sandbox, &[&misuse])
        .env("COLUMNS", "1000")
        .assert_failure();
    assert_refusal_reported_once(&output.stderr, "placeholder_misuse", &engine);
}

#[test]
fn drivers_work_under_run() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let policy = mock.write_policy(&env, "");
    for driver in [Driver::Python4, Driver::Python5, Driver::Node] {
        let mut run = env.run_command(&policy, &[programs::MOUNT]);
        let output = run
            .args(driver.argv(&env))
            .args(["SELECT CURRENT_USER()", "chunks"])
            .assert_success();
        assert_eq!(output.json(), json!(["ALICE", 301]), "{driver:?}");
    }
}

#[test]
fn account_name_variants_are_normalized() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    // Each of these drivers derives the host and ACCOUNT_NAME differently.
    let drivers = [Driver::Python4, Driver::Python5, Driver::Node];
    for (configured_account, account) in [
        ("MyOrg-My_Account", "myorg-my-account"),
        ("XY12345.us-east-2.aws", "xy12345.us-east-2.aws"),
        (
            "https://myorg-prod.privatelink.snowflakecomputing.com/console",
            "myorg-prod.privatelink",
        ),
    ] {
        let mock = Snowflake::for_account(&env, account);
        let service = format_service_table(&env, configured_account, "");
        let sandbox = engine.create_sandbox(&env.write_policy(&service, &[&mock.server]));
        for driver in drivers {
            let output = driver
                .command(&env, &sandbox, &["SELECT CURRENT_USER()"])
                .assert_success();
            assert_eq!(
                output.json(),
                json!(["ALICE"]),
                "{driver:?} with {configured_account}"
            );
        }
    }
}

#[test]
fn drivers_run_sql_on_fakesnow() {
    let env = TestEnv::new();
    let _fakesnow = start_fakesnow(&env);
    let service = format_service_table(&env, ACCOUNT, "");
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy_with_routes(&service, &[FAKESNOW_ROUTE]));

    let setup_statements = [
        "CREATE DATABASE SHOP",
        "CREATE SCHEMA SHOP.S",
        "CREATE TABLE SHOP.S.SALES (ITEM TEXT, AMOUNT INT)",
        "INSERT INTO SHOP.S.SALES VALUES ('tea', 3), ('jam', 5), ('tea', 4)",
    ];
    let top_item_query = "SELECT ITEM || '=' || SUM(AMOUNT)::INT AS BEST FROM SHOP.S.SALES GROUP BY ITEM ORDER BY SUM(AMOUNT) DESC";
    let results = snow_sql(
        &sandbox,
        &[&setup_statements[..], &[top_item_query]].concat(),
    )
    .assert_success()
    .json();
    assert_eq!(results[4][0], json!({"BEST": "tea=7"}));
    for driver in [Driver::Python3, Driver::Python4, Driver::Go] {
        let output = driver
            .command(&env, &sandbox, &[top_item_query])
            .assert_success()
            .json();
        assert_eq!(output, json!(["tea=7"]), "{driver:?}");
    }
}
