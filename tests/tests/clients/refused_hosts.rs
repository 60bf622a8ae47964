//! What real clients show for a host that the policy doesn't allow.

use std::net::SocketAddr;

use super::*;

fn format_message(host: &str) -> String {
    format!("(host_not_allowed): the policy doesn't allow {host}")
}

fn create_sandbox(env: &TestEnv, engine: &Engine) -> Sandbox {
    engine.create_sandbox(&env.write("policy.toml", ""))
}

/// Returns the number of refused requests to `host`. Retries would increase it.
fn count_requests(engine: &mut Engine, host: &str) -> usize {
    engine.stop();
    let events = engine.audit().events().into_iter();
    (events.filter(|it| it["kind"] == "request" && it["host"] == host)).count()
}

#[test]
fn curl_gets_refusal_over_http_and_https_on_any_port() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine);
    for (scheme, address) in [
        ("https", "a.example.com"),
        ("http", "b.example.com"),
        ("https", "c.example.com:8443"),
        ("http", "d.example.com:8080"),
    ] {
        // A stalled client gets a reset, because it may be waiting for the server.
        let url = format!("{scheme}://{address}/");
        let response = wait_for("a response", || sandbox.try_curl(&[&url]).ok());
        response.assert_refused("host_not_allowed");
        assert!(response.text().contains(&format_message(address)));
    }
}

#[test]
fn npm_prints_refusal_without_retry() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine);
    let install = "npm install --no-update-notifier --registry https://registry.npmjs.org demo";
    let output = sandbox.shell(install).assert_failure();
    assert!(
        output
            .stderr
            .contains(&format_message("registry.npmjs.org")),
        "{output:?}"
    );
    assert_eq!(count_requests(&mut engine, "registry.npmjs.org"), 1);
}

#[test]
fn pip_prints_refusal_without_retry() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine);
    let output = build_pip_install_command(&sandbox).assert_failure();
    assert!(
        output.stderr.contains(&format_message("pypi.org")),
        "{output:?}"
    );
    assert_eq!(count_requests(&mut engine, "pypi.org"), 1);
}

#[test]
fn refused_address_never_selects_tunnel() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::plain(&env, &["db.example.com"]).respond_with(|_| text(200, ""));
    let sandbox = create_sandbox(&env, &engine);
    let address = SocketAddr::new(sandbox.resolve("db.example.com").unwrap(), 5432);
    assert_eq!(address.ip(), REFUSED_ADDRESS);
    let routes = [("db.example.com:5432", server.address().port())];
    let policy = env.write_policy_with_routes("allow.tcp = 'db.example.com:5432'", &routes);
    engine.update_policy(&sandbox, &policy);

    let _stream = sandbox.connect(address).unwrap();
    let event = engine.audit().wait_for(|it| it["kind"] == "connection");
    assert_eq!(event["reason"], "host_not_allowed");
    assert_eq!(event["remedy"], r#"[allow] tcp = ["db.example.com:5432"]"#);
    assert_eq!(server.connection_count(), 0);
    assert_eq!(sandbox.curl(&["http://db.example.com:5432/"]).status, 200);
}
