//! The token goes only to the policy's account.

use super::*;

#[test]
fn engine_connects_only_to_policy_account() {
    let env = TestEnv::new();
    let (policy_account, other_account) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "other"),
    );
    let other_host = "other.snowflakecomputing.com";
    let service = format_service_table(&env, ACCOUNT, "");
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(
        &env.write_policy(&service, &[&policy_account.server, &other_account.server]),
    );
    let bearer = format!("Authorization: Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
    let statement = |host: &str, options: &[&str]| {
        let url = format!("https://{host}{STATEMENTS}");
        let common = [
            "-H",
            &bearer,
            "--json",
            r#"{"statement": "SELECT 1"}"#,
            &url,
        ];
        sandbox.try_curl(&[&common, options].concat())
    };

    assert_eq!(sandbox.resolve(other_host), Some(REFUSED_ADDRESS));
    let resolve_entry = format!("{other_host}:443:{}", sandbox.resolve(HOST).unwrap());
    if let Ok(reply) = statement(other_host, &["--resolve", &resolve_entry]) {
        assert!(reply.header("proxy-status").is_some(), "{reply:?}");
    }
    statement(HOST, &["-H", &format!("Host: {other_host}")])
        .unwrap()
        .assert_refused("host_mismatch");
    assert!(policy_account.requests().is_empty());

    // The connection's original destination doesn't select the upstream.
    let reply = statement(HOST, &["--resolve", &format!("{HOST}:443:192.0.2.7")]).unwrap();
    assert_eq!(
        (
            reply.status,
            policy_account.requests().len(),
            other_account.server.connection_count()
        ),
        (200, 1, 0)
    );
}

#[test]
fn token_is_not_sent_to_untrusted_server_or_redirect_target() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let service = format_service_table(&env, ACCOUNT, "");
    let select_through = |servers: &[&MockServer]| {
        let sandbox = engine.create_sandbox(&env.write_policy(&service, servers));
        RawDriver::connect(&sandbox).statement(&json!({"statement": "SELECT 1"}))
    };

    for certificate in [
        Ca::generate().tls_server(&[HOST]),
        env.ca().tls_server(&["example.com"]),
    ] {
        let untrusted_server = MockServer::tls(&env, &[HOST])
            .tls_config(certificate)
            .respond_with(|_| text(200, ""));
        select_through(&[&untrusted_server]).assert_refused("upstream_unreachable");
        assert!(untrusted_server.connection_count() > 0 && untrusted_server.requests().is_empty());
    }

    let target = MockServer::tls(&env, &["elsewhere.example.com"]).respond_with(|_| text(200, ""));
    let location = "https://elsewhere.example.com/";
    let redirector = MockServer::tls(&env, &[HOST]).respond_with(move |_| {
        let redirect = http::Response::builder()
            .status(307)
            .header("location", location);
        redirect.body(full("")).unwrap()
    });
    let reply = select_through(&[&redirector, &target]);
    assert_eq!(
        (reply.status, reply.header("location")),
        (307, Some(location))
    );
    assert_eq!(target.connection_count(), 0);
}
