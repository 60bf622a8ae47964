//! The scans read each content encoding, as its own encoder writes it.

use http::Response;
use interceptor_tests::api::{self, HOST, TOKEN};
use interceptor_tests::*;

const PUBLIC_HOST: &str = "files.example.com";
/// Each encoding, and the commands that apply it.
const ENCODERS: [(&str, &str); 4] = [
    ("br", "brotli"),
    ("zstd", "zstd"),
    ("gzip, gzip", "gzip | gzip"),
    ("br, zstd", "brotli | zstd"),
];

/// Returns `word` between other text, encoded by `command`.
fn encode_text(env: &TestEnv, command: &str, word: &str) -> Vec<u8> {
    let script = format!("(seq 999; echo '{word}'; seq 999) | {command} >encoded");
    env.command("sh").args(["-c", &script]).assert_success();
    std::fs::read(env.path("encoded")).unwrap()
}

#[test]
fn placeholder_is_refused_in_each_encoding() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST, PUBLIC_HOST]).respond_with(|_| text(200, "stored"));
    let engine = Engine::start(&env);
    let allow = format!("[allow]\nhosts = ['{PUBLIC_HOST}']");
    let sandbox = engine.create_sandbox(&api::write_policy(&env, &allow, &[&server]));
    let post = |host, encoding, body: Vec<u8>| {
        (sandbox.http1(host)).call("POST", "/", &[("content-encoding", encoding)], body)
    };
    let placeholder = sandbox.env("API_KEY");
    for (encoding, command) in ENCODERS {
        for host in [HOST, PUBLIC_HOST] {
            let body = encode_text(&env, command, placeholder);
            post(host, encoding, body).assert_refused("placeholder_misuse");
            let body = encode_text(&env, command, "harmless");
            assert_eq!(post(host, encoding, body).text(), "stored");
        }
    }
    // A body that can't be decoded is still scanned as it is.
    for encoding in ["snappy", "gzip"] {
        let body = encode_text(&env, "cat", placeholder);
        post(PUBLIC_HOST, encoding, body).assert_refused("placeholder_misuse");
    }
    let headers = [
        ("content-encoding", "gzip"),
        ("content-range", "bytes 1-9/99"),
    ];
    let body = encode_text(&env, "gzip", placeholder);
    (sandbox.http1(PUBLIC_HOST).call("POST", "/", &headers, body))
        .assert_refused("placeholder_misuse");
    assert_eq!(server.requests().len(), 2 * ENCODERS.len());
}

#[test]
fn reflected_token_is_withheld_in_each_encoding() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    for (encoding, command) in ENCODERS {
        let [reflected, harmless] = [TOKEN, "harmless"].map(|it| encode_text(&env, command, it));
        let expected = harmless.clone();
        let server = MockServer::tls(&env, &[HOST]).respond_with(move |request| {
            let body = if request.path() == "/token" {
                &reflected
            } else {
                &harmless
            };
            let response = Response::builder().header("content-encoding", encoding);
            response.body(full(body.clone())).unwrap()
        });
        let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
        api::get(&sandbox, "/token").assert_refused("secret_reflected");
        assert_eq!(api::get(&sandbox, "/").body, expected);
    }
}

#[test]
fn body_with_injected_field_is_sent_decoded() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    env.write("token", TOKEN);
    let policy = format!(
        "[service.api]\nhosts = ['{HOST}']\nenv = 'API_KEY'\ntoken.file = 'token'\n\
         inject = [{{ json = 'key', route = 'POST /' }}]"
    );
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&policy, &[&server]));
    let script = format!(
        r#"echo "{{\"key\":\"$API_KEY\"}}" | zstd | curl -sS --data-binary @- \
           -H Content-Encoding:zstd -H Content-Type:application/json https://{HOST}/"#
    );
    assert_eq!(sandbox.shell(&script).assert_success().stdout, "hello");
    let request = &server.requests()[0];
    assert_eq!(request.header("content-encoding"), None);
    assert_eq!(request.json()["key"], TOKEN);
}
