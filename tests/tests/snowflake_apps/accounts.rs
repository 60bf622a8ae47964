//! A policy with two Snowflake accounts.

use super::*;

#[test]
fn each_account_receives_only_its_own_token() {
    let env = TestEnv::new();
    let (analytics, finance) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "acme-finance"),
    );
    let finance_token = "real-token-of-the-finance-account";
    finance.accept_token(finance_token, TokenKind::Pat, "BOB");
    env.write("finance.token", finance_token);
    // Accounts in one region share a bucket.
    let [bucket, ..] = Cloud::HOSTS;
    let tables = format!(
        "stages = 'https://{bucket}/ab12-s/'\n\
         [service.finance]\npreset = 'snowflake'\naccount = 'acme-finance'\n\
         token.file = 'finance.token'\ntoken_type = 'pat'\nstages = 'https://{bucket}/cd34-s/'"
    );
    let store = start_object_store(&env, &[bucket]);
    let services = format_service_table(&env, ACCOUNT, &tables);
    let policy = env.write_policy(&services, &[&analytics.server, &finance.server, &store]);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);

    let script = "from snowflake.connector import connect
for connection in connect(), connect(connection_name='finance'):
    print(connection.cursor().execute('SELECT CURRENT_USER()').fetchone()[0])";
    let mut python = sandbox.command(programs::bin("python5", "python"));
    assert_eq!(
        python.args(["-c", script]).assert_success().stdout,
        "ALICE\nBOB\n"
    );
    let mut snow = snow_sql(&sandbox, &["SELECT CURRENT_USER()"]);
    let rows = snow.args(["-c", "finance"]).assert_success().json();
    assert_eq!(rows, json!([{"C1": "BOB"}]));
    for (path, expected) in [("/ab12-s/a", 200), ("/cd34-s/a", 200), ("/ef56-s/a", 403)] {
        assert_eq!(
            sandbox.http1(bucket).call("PUT", path, &[], "a").status,
            expected
        );
    }

    let mut driver = RawDriver::logged_in(&sandbox);
    let session = format!("Snowflake Token={}", driver.session["token"]);
    let bearer = format!("Bearer {}", driver.placeholder);
    let request_count = finance.requests().len();
    for authorization in [&bearer, &session] {
        let mut client = sandbox.http1("acme-finance.snowflakecomputing.com");
        let reply = client.call(
            "GET",
            "/api/v2/databases",
            &[("authorization", authorization)],
            "",
        );
        assert!(reply.header("proxy-status").is_some(), "{reply:?}");
    }
    assert_eq!(finance.requests().len(), request_count);
    let login = driver.log_in("", &login_body(sandbox.env("FINANCE_TOKEN")));
    login.assert_refused("placeholder_misuse");
    assert!(!format!("{:?}", analytics.requests()).contains(finance_token));
    assert!(!format!("{:?}", finance.requests()).contains(TOKEN));
}

#[test]
fn attach_and_update_refuse_broker_account_that_another_service_has() {
    let env = TestEnv::new();
    let broker = MockServer::tls(&env, &["broker.example.com"]).respond_with(|request| {
        let account_url = format!("https:/{}.snowflakecomputing.com", request.path());
        json(
            200,
            &json!({"token": PAT, "expires_in": 3600, "account_url": account_url}),
        )
    });
    let engine = Engine::start(&env);
    let write_policy = |account: &str| {
        let table = format!(
            "[service.finance]\npreset = 'snowflake'\n\
             token.broker = 'https://broker.example.com/{account}'"
        );
        env.write_policy(&format_service_table(&env, ACCOUNT, &table), &[&broker])
    };
    let conflicting_policy = write_policy("acme_analytics");
    let unattached = Sandbox::new(&env);
    let mut attach = engine.attach_command(&unattached, &conflicting_policy);
    let (mut sandbox, subject) = (Sandbox::new(&env), ["--subject", "alice"]);
    engine.attach(&mut sandbox, &write_policy("acme-finance"), &subject);
    let mut update = engine.update_command(&sandbox, &conflicting_policy);
    for command in [attach.args(subject), &mut update] {
        let error = command.assert_failure().stderr;
        assert!(
            error.contains("both resolve to the Snowflake account"),
            "{error}"
        );
    }
}
