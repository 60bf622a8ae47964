//! Apps that were written for Snowflake itself, unchanged. They are in `tests/apps`. dbt runs from
//! the manual, in `doc_examples`.

mod accounts;
mod stage_advice;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;
use tokio::sync::Notify;

const LOGIN: &str = "/session/v1/login-request";

/// Copies `tests/NAME` to the working directory of `run`, and returns the copy's path.
fn copy_script(env: &TestEnv, name: &str) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    env.write(format!("work/{name}"), std::fs::read(source).unwrap())
}

/// Returns the command that runs the Python app `name` from the environment `program`.
fn create_app_command(env: &TestEnv, policy: &Path, program: &str, name: &str) -> Command {
    let mut command = env.run_command(policy, &[programs::MOUNT]);
    command.arg(programs::bin(program, "python"));
    command.arg(copy_script(env, &format!("apps/{name}")));
    command
}

#[test]
fn sqlalchemy_url_logs_in_with_each_token_kind() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let key = RsaKey::generate(&env, "alice.pem");
    mock.accept_key(&key, "ALICE");
    env.write("oauth", TOKEN);
    env.write("pat", PAT);
    for source in [
        "token.file = 'oauth'",
        "token.file = 'pat'\ntoken_type = 'pat'",
        "token.key_pair = 'alice.pem'",
    ] {
        let policy = mock.write_policy_with_service(&env, &format!("{APP_SETTINGS}{source}"));
        let mut app = create_app_command(&env, &policy, "sqlalchemy", "sqlalchemy_report.py");
        assert_eq!(app.assert_success().stdout, "ALICE as ANALYST\n");
        let login = mock.requests_to(LOGIN).pop().unwrap();
        assert_eq!(login.json()["data"].get("PASSWORD"), None);
        assert_eq!(login.query("warehouse").unwrap(), "APP_WH");
    }
}

#[test]
fn node_server_queries_with_password() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let modules = programs::node_modules("node-snowflake");
    std::os::unix::fs::symlink(modules, env.path("work/node_modules")).unwrap();
    let policy = mock.write_policy(&env, APP_SETTINGS);
    let mut command = env.run_command(&policy, &[programs::MOUNT, "-p", "3000"]);
    let app = copy_script(&env, "apps/node_server.mjs");
    let mut server = command.arg("node").arg(app).spawn_captured();
    server.wait_for_output("listening on port 3000");
    let page = env.command("curl").arg("localhost:3000").assert_success();
    assert_eq!(page.stdout, r#"[{"C1":"ALICE"}]"#);
}

/// `st.connection` reads results as Arrow, which fakesnow returns and the mock doesn't.
#[test]
fn streamlit_dashboard_renders_through_published_port() {
    let env = TestEnv::new();
    let _fakesnow = start_fakesnow(&env);
    let service = format_service_table(&env, ACCOUNT, APP_SETTINGS);
    let policy = env.write_policy_with_routes(&service, &[FAKESNOW_ROUTE]);
    let mut setup = env.run_command(&policy, &[programs::MOUNT]);
    setup.args(Driver::Python4.argv(&env)).args([
        "CREATE TABLE SALES (ITEM TEXT, AMOUNT INT)",
        "INSERT INTO SALES VALUES ('tea', 3), ('jam', 5), ('tea', 4)",
    ]);
    assert_eq!(setup.assert_success().json()[1], 3);

    let mut command = env.run_command(&policy, &[programs::MOUNT, "-p", "8501"]);
    command.arg(programs::bin("snowflake-apps", "streamlit"));
    command.args([
        "run",
        "--server.address=localhost",
        "--server.headless=true",
    ]);
    let mut server =
        (command.arg(copy_script(&env, "apps/streamlit_dashboard.py"))).spawn_captured();
    server.wait_for_output("localhost:8501");
    let mut client = env.command(programs::bin("snowflake-apps", "python"));
    client.arg(copy_script(&env, "drivers/streamlit_client.py"));
    let page = client.arg("8501").assert_success();
    assert!(page.stdout.contains("tea (7)"), "{page:?}");
}

#[test]
fn openai_sdk_receives_each_cortex_event_before_the_next_is_sent() {
    let env = TestEnv::new();
    let words = ["Tea ", "sells ", "best."];
    let word_received = Arc::new(Notify::new());
    let notification = word_received.clone();
    let cortex = MockServer::tls(&env, &[HOST]).respond_with(move |_| {
        let ((mut sender, body), notification) = (channel(), notification.clone());
        tokio::spawn(async move {
            for word in words {
                let chunk = json!({"choices": [{"index": 0, "delta": {"content": word}}]});
                let event = format!("data: {chunk}\n\n");
                sender.send_data(event.into()).await.unwrap();
                notification.notified().await;
            }
            _ = sender.send_data("data: [DONE]\n\n".into()).await;
        });
        let response = http::Response::builder().header("content-type", "text/event-stream");
        response.body(body).unwrap()
    });
    let policy = env.write_policy(
        &format_service_table(&env, ACCOUNT, APP_SETTINGS),
        &[&cortex],
    );
    let mut app =
        create_app_command(&env, &policy, "service-sdks", "cortex_chat.py").spawn_captured();
    for word in words {
        app.wait_for_output(word);
        word_received.notify_one();
    }
    let output = app.wait();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout, "Tea sells best.");
    let [request] = &cortex.requests()[..] else {
        panic!("expected one request");
    };
    assert_eq!(request.path(), "/api/v2/cortex/v1/chat/completions");
    assert_eq!(
        request.header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
}

#[test]
fn rest_api_keeps_pinned_role_when_connection_header_names_it() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, APP_SETTINGS);
    let bearer = format!("Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
    let headers = [
        ("authorization", &*bearer),
        ("connection", "x-snowflake-role"),
    ];
    let call = |method| {
        sandbox
            .http1(HOST)
            .call(method, "/api/v2/users", &headers, "")
    };
    assert_eq!(
        call("GET").json(),
        json!({"user": "ALICE", "role": "ANALYST"})
    );
    call("POST").assert_refused("placeholder_misuse");
    assert_eq!(mock.requests().len(), 1);
}
