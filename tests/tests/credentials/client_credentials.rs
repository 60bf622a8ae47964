//! The `client_credentials` source.

use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use interceptor_tests::*;
use serde_json::json;

use crate::{API, assert_never_logged, call_api, format_api_service, get_last_bearer};

const SECRET: &str = "client+secret/1=";

/// Starts a server that issues tokens to the client `app`. It does not form-decode HTTP Basic.
fn start_token_server(env: &TestEnv, expires_in: u64) -> MockServer {
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("app:{SECRET}")));
    let issued_count = AtomicUsize::new(0);
    MockServer::tls(env, &["login.example.com"]).respond_with(move |request| {
        let form_client = (request.form("client_id"), request.form("client_secret"));
        let is_authenticated = match request.header("authorization") {
            Some(header) => header == basic && form_client.1.is_none(),
            None => form_client == (Some("app".into()), Some(SECRET.into())),
        };
        if !is_authenticated {
            return json(
                401,
                &json!({ "error": "invalid_client", "error_description": request.text() }),
            );
        }
        assert_eq!(request.form("grant_type").unwrap(), "client_credentials");
        let token = format!(
            "client-access-token-{}",
            issued_count.fetch_add(1, Ordering::Relaxed)
        );
        json(
            200,
            &json!({ "access_token": token, "expires_in": expires_in }),
        )
    })
}

fn format_service(extra_keys: &str) -> String {
    format_api_service(&format!(
        "{{ client_credentials = {{ token_url = 'https://login.example.com/token', \
         client_id = 'app', client_secret_file = 'client.secret', {extra_keys} }} }}"
    ))
}

#[test]
fn client_credentials_token_is_shared_only_with_equal_settings() {
    let env = TestEnv::new();
    let token_server = start_token_server(&env, 3600);
    let api = MockServer::tls(&env, &[API]).respond_with(|_| text(200, "hello"));
    env.write("client.secret", format!("{SECRET}\r\n"));
    let mut engine = Engine::start(&env);
    let mut sandboxes = Vec::new();
    for (keys, expected_token) in [
        ("scope = 'read write'", "client-access-token-0"),
        ("scope = 'read write'", "client-access-token-0"),
        (
            "audience = 'billing', auth_method = 'client_secret_post'",
            "client-access-token-1",
        ),
    ] {
        let policy = env.write_policy(&format_service(keys), &[&token_server, &api]);
        sandboxes.push(engine.create_sandbox(&policy));
        assert_eq!(call_api(sandboxes.last().unwrap()).status, 200);
        assert_eq!(get_last_bearer(&api).unwrap(), expected_token);
    }
    let requests = token_server.requests();
    assert_eq!(requests[0].form("scope").unwrap(), "read write");
    assert_eq!(
        requests.last().unwrap().form("audience").unwrap(),
        "billing"
    );
    assert_never_logged(&mut engine, &[SECRET, "client-access-token"]);
}

#[test]
fn client_credentials_reports_wrong_secret_and_renews_token() {
    let env = TestEnv::new();
    let token_server = start_token_server(&env, 2);
    let api = MockServer::tls(&env, &[API]).respond_with(|_| text(200, "hello"));
    let service = format_service("auth_method = 'client_secret_post'");
    let policy = env.write_policy(&service, &[&token_server, &api]);
    let (engine, mut sandbox) = (Engine::start(&env), Sandbox::new(&env));

    env.write("client.secret", "hunter2");
    let stderr = engine
        .attach_command(&sandbox, &policy)
        .assert_failure()
        .stderr;
    assert!(
        stderr.contains("(invalid_client)") && !stderr.contains("hunter2"),
        "{stderr}"
    );

    env.write("client.secret", SECRET);
    engine.attach(&mut sandbox, &policy, &[]);
    wait_until("a renewed token", || {
        call_api(&sandbox).status == 200
            && get_last_bearer(&api).unwrap() != "client-access-token-0"
    });
}
