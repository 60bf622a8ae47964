//! Sealing under compression, at any size, and of echoes.

use http::{HeaderMap, Request};
use interceptor_tests::snowflake::gzip;

use super::*;

const POLICY_KEYS: &str = "inject = 'bearer'\nseal = { route = 'POST /login', json = 'id' }";

fn format_bearer(sandbox: &Sandbox) -> String {
    format!("Bearer {}", sandbox.env("API_TOKEN"))
}

#[test]
fn large_compressed_response_is_sealed_in_bounded_memory() {
    const PADDING_BYTES: usize = 48 << 20;
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let padding = "some text ".repeat(PADDING_BYTES / 10);
    let body = gzip(format!(r#"{{"padding":"{padding}","id":"{ISSUED}"}}"#).as_bytes());
    let server = MockServer::tls(&env, &[HOST])
        .respond_with(move |_| with_header(text(200, body.clone()), "content-encoding", "gzip"));
    let sandbox = attach_sandbox(&env, &engine, &format_policy(POLICY_KEYS), &server);
    let mut client = sandbox.http1(HOST);
    client.get("/");
    let initial_bytes = engine.process().read_memory_bytes("VmHWM");
    let reply = client.call(
        "POST",
        "/login",
        &[("authorization", &format_bearer(&sandbox))],
        "",
    );
    let growth_bytes = engine.process().read_peak_growth(initial_bytes);
    let document = reply.json();
    assert!(document["padding"] == padding);
    assert!(document["id"].as_str().unwrap().starts_with("handle_"));
    assert!(growth_bytes < PADDING_BYTES as u64 / 3, "{growth_bytes}");
}

#[test]
fn unreadable_response_is_stopped() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let document = json!({ "id": ISSUED }).to_string();
        match request.query("as").unwrap().as_str() {
            "xml" => text(200, format!("<id>{ISSUED}</id>")),
            "range" => text(206, document[6..].to_owned()),
            "brotli" => with_header(text(200, document), "content-encoding", "br"),
            _ => json(200, &json!({ "id": ISSUED, "copy": ISSUED })),
        }
    });
    let sandbox = attach_sandbox(&env, &engine, &format_policy(POLICY_KEYS), &server);
    let bearer = format_bearer(&sandbox);
    let call =
        |path: &str| (sandbox.http1(HOST)).call("POST", path, &[("authorization", &bearer)], "");
    assert!(call("/other?as=xml").text().contains(ISSUED));
    for format in ["xml", "range", "brotli", "repeated"] {
        let reply = call(&format!("/login?as={format}"));
        assert!(reply.header("proxy-status").is_some(), "{reply:?}");
        assert!(!format!("{reply:?}").contains(ISSUED));
    }
}

#[test]
fn echoed_token_is_never_injected() {
    const FOREIGN_TOKEN: &str = "foreign-token-90c1e57b";
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server =
        MockServer::tls(&env, &[HOST]).respond_with(|_| json(200, &json!({ "id": FOREIGN_TOKEN })));
    let sandbox = attach_sandbox(&env, &engine, &format_policy(POLICY_KEYS), &server);
    let log_in_and_call = |encoding: &str, body: Body| {
        let request = Request::post("/login")
            .header("authorization", format_bearer(&sandbox))
            .header("content-encoding", encoding);
        let login = sandbox.http2(HOST).send(request.body(body).unwrap()).json();
        let bearer = format!("Bearer {}", login["id"].as_str().unwrap());
        (sandbox.http2(HOST)).call("GET", "/", &[("authorization", &bearer)], "")
    };
    let compressed = full(gzip(FOREIGN_TOKEN.as_bytes()));
    log_in_and_call("gzip", compressed).assert_refused("foreign_credential");
    let (mut sender, with_trailers) = channel();
    let trailers =
        HeaderMap::from_iter([("x-id".parse().unwrap(), FOREIGN_TOKEN.parse().unwrap())]);
    env.block_on(sender.send_trailers(trailers)).unwrap();
    drop(sender);
    log_in_and_call("identity", with_trailers).assert_refused("foreign_credential");
    let large = full(" ".repeat(3 << 20) + FOREIGN_TOKEN);
    log_in_and_call("identity", large).assert_refused("placeholder_misuse");
    assert!(server.requests().iter().all(|it| it.path() == "/login"));

    log_in_and_call("identity", full(""));
    let expected = format!("Bearer {FOREIGN_TOKEN}");
    assert_eq!(
        server.requests().pop().unwrap().header("authorization"),
        Some(&*expected)
    );
}

#[test]
fn body_that_repeats_sealed_header_is_stopped() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let name = request.query("in").unwrap();
        let secret = format!("{ISSUED}-{name}");
        let response = json(200, &json!({ "token": secret }));
        match name.as_str() {
            "cookie" => with_header(response, "set-cookie", &format!("sid={secret}")),
            "header" => with_header(response, "x-session", &secret),
            _ => response,
        }
    });
    let keys =
        "inject = 'bearer'\nseal = { route = 'POST /login', cookie = 'sid', header = 'X-Session' }";
    let sandbox = attach_sandbox(&env, &engine, &format_policy(keys), &server);
    let bearer = format_bearer(&sandbox);
    let call = |path| (sandbox.http1(HOST)).call("POST", path, &[("authorization", &bearer)], "");
    assert!(call("/login?in=body").text().contains(ISSUED));
    call("/login?in=cookie").assert_refused("secret_reflected");
    call("/login?in=header").assert_refused("secret_reflected");
}
