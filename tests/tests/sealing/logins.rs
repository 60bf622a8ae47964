//! "Log in, then use what came back", with unmodified clients.

use super::*;

#[test]
fn authlib_fetches_uses_and_refreshes_token() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let authorization = request.header("authorization").unwrap_or_default();
        if request.path() != "/oauth/token" {
            let generation = authorization.strip_prefix(&format!("Bearer {ISSUED}-access-"));
            return generation.map_or(text(401, ""), |it| text(200, it.to_owned()));
        }
        let generation = match request.form("refresh_token") {
            _ if authorization != format_basic("app", TOKEN) => return text(401, ""),
            None => 1,
            Some(token) if token == format!("{ISSUED}-refresh-1") => 2,
            Some(_) => return text(400, ""),
        };
        let token = json!({
            "token_type": "Bearer",
            "access_token": format!("{ISSUED}-access-{generation}"),
            "refresh_token": format!("{ISSUED}-refresh-{generation}"),
        });
        json(200, &token)
    });
    let policy = format_policy("inject = ['bearer', { basic = 'password' }]");
    let sandbox = attach_sandbox(&env, &engine, &policy, &server);
    let source = "
import os, sys
from authlib.integrations.requests_client import OAuth2Session
url = 'https://api.example.com/oauth/token'
client = OAuth2Session('app', os.environ['API_TOKEN'])
print(client.fetch_token(url, grant_type='client_credentials'), file=sys.stderr)
print(client.get('https://api.example.com/me').text)
print(client.refresh_token(url), file=sys.stderr)
print(client.get('https://api.example.com/me').text)";
    let output = run_python(&sandbox, source);
    assert_eq!(output.stdout, "1\n2\n");
    assert!(output.stderr.contains("refresh_token") && !output.stderr.contains(ISSUED));
    let audit = engine.audit();
    audit.wait_for_count(4, |event| event["decision"] == "injected");
    assert!(!audit.text().contains(ISSUED));
}

#[test]
fn curl_cookie_jar_holds_only_handles() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let cookie = request.header("cookie").unwrap_or_default();
        let previous = match request.form("password") {
            Some(password) => (password == TOKEN).then_some(0),
            None => (cookie.strip_prefix(&format!("sid=s%3A{ISSUED}/=")))
                .and_then(|count| count.parse().ok()),
        };
        let Some(count) = previous.map(|count: u32| count + 1) else {
            return text(401, "");
        };
        let header = format!("sid=s%3A{ISSUED}/={count}; Path=/; Secure; HttpOnly");
        with_header(text(200, count.to_string()), "set-cookie", &header)
    });
    let policy = format_policy("inject = { form = 'password', route = 'POST /login' }");
    let sandbox = attach_sandbox(&env, &engine, &policy, &server);
    let script = "set -e
        curl -fsS -c jar -d user=alice -d password=$API_TOKEN https://api.example.com/login
        curl -fsS -b jar -c jar --http1.1 https://api.example.com/me
        curl -fsS -b jar -c jar -d note=1 https://api.example.com/notes
        cat jar >&2";
    let output = sandbox.shell(script).assert_success();
    assert_eq!(output.stdout, "123");
    assert!(output.stderr.contains("sid\thandle_") && !output.stderr.contains(ISSUED));
}

#[test]
fn handle_works_only_in_its_field_host_and_sandbox() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &[HOST, "other.example.com"]).respond_with(|request| {
        match request.path() {
            "/login" => json(200, &json!({ "session": { "id": ISSUED } })),
            "/echo" => text(200, request.header("x-key").unwrap().to_owned()),
            _ => text(200, ""),
        }
    });
    let policy = format_policy(
        "inject = { header = 'X-Key' }
         seal = { route = 'POST /login', json = 'session.id' }
         [allow]
         hosts = 'other.example.com'",
    );
    let sandbox = attach_sandbox(&env, &engine, &policy, &server);
    let call = |host, path, name, value: &str, body: &str| {
        (sandbox.http2(host)).call("POST", path, &[(name, value)], body.to_owned())
    };
    let login = call(HOST, "/login", "x-key", sandbox.env("API_TOKEN"), "").json();
    let handle = login["session"]["id"].as_str().unwrap();
    assert_eq!(call(HOST, "/me", "x-key", handle, "").status, 200);
    assert_eq!(server.requests()[1].header("x-key"), Some(ISSUED));

    call(HOST, "/me", "x-note", handle, "").assert_refused("placeholder_misuse");
    call(HOST, "/me", "x-key", handle, handle).assert_refused("placeholder_misuse");
    call("other.example.com", "/", "x-key", handle, "").assert_refused("placeholder_misuse");
    let neighbor = attach_sandbox(&env, &engine, &policy, &server);
    let reply = neighbor
        .http2(HOST)
        .call("GET", "/me", &[("x-key", handle)], "");
    reply.assert_refused("foreign_credential");
    assert_eq!(server.requests().len(), 2);
    call(HOST, "/echo", "x-key", handle, "").assert_refused("secret_reflected");
}
