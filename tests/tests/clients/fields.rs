//! Clients that send a token in a form, a cookie or a path, or that send two tokens.

use serde_json::json;

use super::model::{build_anthropic_text, stream_events};
use super::*;

fn run_python(sandbox: &Sandbox, source: &str) -> String {
    let mut command = sandbox.command(programs::bin("field-sdks", "python"));
    command.args(["-c", source]).assert_success().stdout
}

#[test]
fn slack_clients_send_token_in_header_and_form() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &["slack.com"])
        .respond_with(|_| json(200, &json!({ "ok": true, "user_id": "U1", "ts": "1.2" })));
    let sandbox = attach_sandbox(
        &env,
        &engine,
        "[service.slack]\ntoken.file = 'token'",
        &server,
    );
    let bearer = format!("Bearer {TOKEN}");

    let source = r#"const { App } = require("@slack/bolt");
        const token = process.env.SLACK_BOT_TOKEN;
        const app = new App({ token, signingSecret: "unused" });
        app.client.chat.postMessage({ token, channel: "C1", text: "a&token=b" })
          .then(({ ts }) => console.log(ts));"#;
    let mut node = sandbox.command("node");
    node.env("NODE_PATH", programs::node_modules("slack-bolt"));
    assert_eq!(node.args(["-e", source]).assert_success().stdout, "1.2\n");
    let requests = server.requests();
    assert_eq!(requests.len(), 2, "auth.test and chat.postMessage");
    for request in &requests {
        assert_eq!(request.header("authorization"), Some(&*bearer));
        assert_eq!(request.form("token").as_deref(), Some(TOKEN));
    }
    engine
        .audit()
        .wait_for(|it| it["injected_at"] == "header:authorization,form:token");

    let source = r#"
import os, slack_sdk
client = slack_sdk.WebClient(os.environ["SLACK_BOT_TOKEN"])
print(client.chat_postMessage(channel="C1", text="hello")["ts"])
"#;
    assert_eq!(run_python(&sandbox, source), "1.2\n");

    let own = format!("token={}", sandbox.env("SLACK_BOT_TOKEN"));
    let url = "https://slack.com/api/auth.test";
    assert_eq!(sandbox.curl(&["-d", &own, url]).status, 200);
    assert_eq!(server.requests()[3].text(), format!("token={TOKEN}"));
    for arguments in [
        &["-d", "token=xoxb-theirs"][..],
        &["-F", "token=xoxb-theirs"],
        &["-G", "-d", "token=xoxb-theirs"],
        &["-d", &own, "-b", "d=xoxd-theirs"],
    ] {
        sandbox
            .curl(&[arguments, &[url]].concat())
            .assert_refused("foreign_credential");
    }
    sandbox
        .curl(&["-d", &own, "https://slack.com/api/api.test"])
        .assert_refused("route_not_allowed");
    assert_eq!(server.requests().len(), 4);
}

#[test]
fn telegram_client_sends_token_in_path_and_log_has_none() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let reply = json!({ "ok": true, "result": true });
    let server =
        MockServer::tls(&env, &["api.telegram.org"]).respond_with(move |_| json(200, &reply));
    env.write("bot-token", "123456:AAF-real_secret");
    let policy = "[service.telegram]\nhosts = 'api.telegram.org'\ntoken.file = 'bot-token'\n\
                  inject = { path = '/bot{token}/**' }\n\
                  error_body = { ok = false, error_code = 403, description = '{message}' }";
    let sandbox = attach_sandbox(&env, &engine, policy, &server);

    let source = r#"
import os, telebot
print(telebot.TeleBot(os.environ["TELEGRAM_TOKEN"], validate_token=False).log_out())
try:
    telebot.TeleBot("654321:AAF-their_secret").log_out()
except telebot.apihelper.ApiException as error:
    print(error.result.status_code)
"#;
    assert_eq!(run_python(&sandbox, source), "True\n403\n");
    for url in [
        "http://api.telegram.org/bot654321:AAF-their_secret/logOut",
        "https://api.telegram.org//bot654321:AAF-their_secret/logOut",
    ] {
        assert!(sandbox.curl(&[url]).status >= 400);
    }
    let requests = server.requests();
    let paths = Vec::from_iter(requests.iter().map(RecordedRequest::path));
    assert_eq!(paths, ["/bot123456:AAF-real_secret/logOut"]);
    let events = engine
        .audit()
        .wait_for_count(4, |it| it["kind"] == "request");
    let injected = events.iter().find(|it| it["decision"] == "injected");
    assert_eq!(injected.unwrap()["path"], "/bot{token}/logOut");
    assert!(!engine.audit().text().contains("_secret"));
}

#[test]
fn client_decodes_jwt_placeholder_and_sends_it_as_cookie() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &["app.example.com"]).respond_with(|_| text(200, "hello"));
    let policy = "[service.app]\nhosts = 'app.example.com'\ntoken.file = 'token'\n\
                  inject = { cookie = 'sid' }\nplaceholder_format = 'jwt'";
    let sandbox = attach_sandbox(&env, &engine, policy, &server);
    let source = r#"
import os, jwt, requests
token = os.environ["APP_TOKEN"]
print(jwt.decode(token, options={"verify_signature": False, "verify_exp": True}))
print(requests.get("https://app.example.com/", cookies={"a": "1", "sid": token}).text)
print(requests.post("https://app.example.com/", json={"note": token}).json()["reason"])
"#;
    assert_eq!(
        run_python(&sandbox, source),
        "{'exp': 4102444800}\nhello\nplaceholder_misuse\n"
    );
    assert_eq!(
        server.requests()[0].header("cookie"),
        Some(&*format!("sid={TOKEN}; a=1"))
    );
}

#[test]
fn shared_host_scans_logs_and_revokes_for_every_service() {
    const GATEWAY_TOKEN: &str = "gateway-token-91c4e7ab";
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let open_streams = std::sync::Mutex::new(Vec::new());
    let server = MockServer::tls(&env, &["api.example.com"]).respond_with(move |request| {
        match request.path() {
            "/api-token" => text(200, TOKEN),
            "/gateway-token" => text(200, GATEWAY_TOKEN),
            "/stream" => {
                let (mut sender, body) = channel();
                sender
                    .try_send(http_body::Frame::data("started\n".into()))
                    .unwrap();
                open_streams.lock().unwrap().push(sender);
                Response::new(body)
            }
            _ => text(200, "hello"),
        }
    });
    let gateway_file = env.write("gateway-token", GATEWAY_TOKEN);
    let policy = "[service.api]\nhosts = 'api.example.com'\ntoken.file = 'token'\ninject = 'bearer'
        [service.gateway]\nhosts = 'api.example.com'\ntoken.file = 'gateway-token'
        inject = { header = 'X-Gateway-Key' }";
    let sandbox = attach_sandbox(&env, &engine, policy, &server);
    let api = format!("-HAuthorization: Bearer {}", sandbox.env("API_TOKEN"));
    let gateway = format!("-HX-Gateway-Key: {}", sandbox.env("GATEWAY_TOKEN"));
    let url = |path: &str| format!("https://api.example.com/{path}");

    assert_eq!(sandbox.curl(&[&api, &gateway, &url("")]).text(), "hello");
    let request = server.requests().remove(0);
    assert_eq!(
        request.header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
    assert_eq!(request.header("x-gateway-key"), Some(GATEWAY_TOKEN));
    let event = engine.audit().wait_for(|it| it["decision"] == "injected");
    assert_eq!(
        (&event["service"], &event["services"]),
        (&json!("api"), &json!(["api", "gateway"]))
    );
    assert_eq!(
        event["injected_at"],
        "header:authorization,header:x-gateway-key"
    );

    sandbox
        .curl(&[&api, &url("gateway-token")])
        .assert_refused("secret_reflected");
    sandbox
        .curl(&[&gateway, &url("api-token")])
        .assert_refused("secret_reflected");

    let mut curl = sandbox.command("curl");
    let mut stream = curl
        .args(["-sSN", &api, &gateway, &url("stream")])
        .spawn_captured();
    stream.wait_for_output("started");
    std::fs::remove_file(gateway_file).unwrap();
    assert!(!stream.wait().status.success());
    sandbox
        .curl(&[&api, &gateway, &url("")])
        .assert_refused("credential_unavailable");
    assert_eq!(sandbox.curl(&[&api, &url("")]).text(), "hello");
}

#[test]
fn claude_code_sends_subscription_token_as_bearer() {
    let env = TestEnv::new();
    let model = MockServer::tls(&env, &["api.anthropic.com"]).respond_with(require_token(|_| {
        stream_events(build_anthropic_text(&["Done."]), None)
    }));
    let policy = "[service.anthropic-subscription]\ntoken.env = 'CLAUDE_CODE_OAUTH_TOKEN'";
    let node_modules = programs::node_modules("agent");
    let mount = ["--mount", node_modules.to_str().unwrap()];
    let output = env
        .run_command(&env.write_policy(policy, &[&model]), &mount)
        .env("CLAUDE_CODE_OAUTH_TOKEN", TOKEN)
        .args(["env", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"])
        .arg(node_modules.join(".bin/claude"))
        .args(["--print", "Hello."])
        .run_to_exit();
    assert_eq!(output.stdout.trim(), "Done.", "{output:?}");
    let requests = model.requests();
    let request = requests
        .iter()
        .find(|it| it.path() == "/v1/messages")
        .unwrap();
    assert_eq!(
        request.header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
    assert_eq!(request.header("x-api-key"), None);
}
