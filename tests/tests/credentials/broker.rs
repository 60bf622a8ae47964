//! The `broker` source: the operator's endpoint supplies the token, the account and the stages.

use std::sync::{Arc, Mutex};

use http::{Request, Response};
use http_body_util::BodyExt;
use interceptor_tests::snowflake::{ACCOUNT, HOST, PAT, Snowflake, TOKEN, TokenKind};
use interceptor_tests::*;
use serde_json::{Value, json};

use crate::{
    API, Services, assert_never_logged, call_sql_api, format_api_service, is_unavailable, log_in,
    send_heartbeat,
};

const SOURCE: &str = "{ broker = 'https://broker.example.com/v1/token', interval = '200ms' }";

/// An HTTPS broker that returns the status and body last passed to `set_response`.
struct Broker {
    server: MockServer,
    response: Arc<Mutex<(u16, Value)>>,
}

impl Broker {
    fn start(env: &TestEnv, reply: Value) -> Self {
        let response = Arc::new(Mutex::new((200, reply)));
        let shared = response.clone();
        let server = MockServer::tls(env, &["broker.example.com"]).respond_with(move |_| {
            let (status, reply) = &*shared.lock().unwrap();
            interceptor_tests::json(*status, reply)
        });
        Self { server, response }
    }

    fn set_response(&self, status: u16, reply: Value) {
        *self.response.lock().unwrap() = (status, reply);
    }

    /// Waits for six more requests, so that the engine has processed the current response.
    fn wait_for_polls(&self) {
        let initial_count = self.server.requests().len();
        wait_until("more broker requests", || {
            self.server.requests().len() >= initial_count + 6
        });
    }
}

fn attach_with_subject(
    engine: &Engine,
    env: &TestEnv,
    policy: &std::path::Path,
    subject: &str,
) -> Sandbox {
    let mut sandbox = Sandbox::new(env);
    engine.attach(&mut sandbox, policy, &["--subject", subject]);
    sandbox
}

fn build_grant(token: &str) -> Value {
    json!({ "token": token, "expires_in": 3600 })
}

#[test]
fn example_broker_maps_each_subject_to_its_account() {
    let env = TestEnv::new();
    let (alice_account, bob_account) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "globex-lab"),
    );
    let bob_host = "globex-lab.snowflakecomputing.com";
    bob_account.accept_token("bob's-own-real-token", TokenKind::Pat, "BOB");
    let mut users: Value =
        serde_json::from_str(include_str!("../../../examples/broker/users.json")).unwrap();
    alice_account.accept_token(
        users["alice"]["token"].as_str().unwrap(),
        TokenKind::OAuth,
        "ALICE",
    );
    users["bob"] = json!({
        "token": "bob's-own-real-token",
        "token_type": "pat",
        "account_url": format!("https://{bob_host}"),
    });
    let mut broker = env
        .command("python3")
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../examples/broker/broker.py"
        ))
        .args(["--socket", "/run/broker.sock", "--users"])
        .arg(env.write("users.json", users.to_string()))
        .spawn_captured();
    broker.wait_for_output("listening");
    let policy = include_str!("../../../examples/broker/policy.toml");
    let policy = env.write_policy(policy, &[&alice_account.server, &bob_account.server]);

    let engine = Engine::start(&env);
    for (subject, expected_host, other_host) in [("alice", HOST, bob_host), ("bob", bob_host, HOST)]
    {
        let sandbox = attach_with_subject(&engine, &env, &policy, subject);
        assert_eq!(sandbox.env("SNOWFLAKE_HOST"), expected_host);
        assert_eq!(
            call_sql_api(&sandbox, expected_host).json()["data"][0][0],
            subject.to_uppercase()
        );
        assert_eq!(sandbox.resolve(other_host), Some(REFUSED_ADDRESS));
    }
    let unknown_subject_sandbox = Sandbox::new(&env);
    let refusal = engine
        .attach_command(&unknown_subject_sandbox, &policy)
        .args(["--subject", "eve"])
        .assert_failure();
    assert!(refusal.stderr.contains("revoked"), "{refusal:?}");
}

#[test]
fn broker_token_survives_outage_until_expiry_and_recovers() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let broker = Broker::start(&env, build_grant(TOKEN));
    env.write("engine.key", "the-engine's-key\n");
    let source = SOURCE.replace('}', ", auth_file = 'engine.key' }");
    let policy = services.write_policy(&env, &source, &[&broker.server]);
    let mut engine = Engine::start(&env);
    let sandbox = attach_with_subject(&engine, &env, &policy, "ann \"x\" & co");
    assert!(services.both_receive_token(&sandbox, TOKEN));

    let broker_request = &broker.server.requests()[0];
    assert_eq!(
        (broker_request.method.as_str(), broker_request.path()),
        ("POST", "/v1/token")
    );
    assert_eq!(
        broker_request.header("authorization"),
        Some("Bearer the-engine's-key")
    );
    assert_eq!(broker_request.json()["subject"], "ann \"x\" & co");
    assert_eq!(broker_request.json()["sandbox"], sandbox.id());

    broker.set_response(500, json!({ "error": format!("can't refresh {TOKEN}") }));
    broker.wait_for_polls();
    assert!(services.both_receive_token(&sandbox, TOKEN));

    broker.set_response(200, json!({ "token": PAT, "expires_in": 1 }));
    services.wait_for_token(&sandbox, PAT);
    broker.set_response(503, Value::Null);
    broker.wait_for_polls();
    services.wait_for_refusal(&sandbox);

    broker.set_response(200, build_grant(TOKEN));
    services.wait_for_token(&sandbox, TOKEN);
    assert_never_logged(&mut engine, &[TOKEN, PAT, "the-engine's-key"]);
}

#[test]
fn broker_revocation_closes_idle_session_across_restart() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let broker = Broker::start(&env, build_grant(TOKEN));
    let policy = services.write_policy(&env, SOURCE, &[&broker.server]);
    let mut engine = Engine::start(&env);
    let sandbox = attach_with_subject(&engine, &env, &policy, "alice");

    for restart in [false, true] {
        broker.set_response(200, build_grant(TOKEN));
        services.wait_for_token(&sandbox, TOKEN);
        let session = log_in(&sandbox);
        assert_eq!(send_heartbeat(&sandbox, &session).json()["success"], true);
        if restart {
            engine.kill();
        }
        broker.set_response(403, json!({ "revoked": true }));
        if restart {
            engine.restart();
        }
        wait_until("the session to be closed", || {
            services.snowflake.open_session_count() == 0
        });
        broker.wait_for_polls();
        services.wait_for_refusal(&sandbox);
        assert!(
            send_heartbeat(&sandbox, &session)
                .header("proxy-status")
                .is_some()
        );
    }
}

#[test]
fn broker_revocation_ends_open_stream() {
    let env = TestEnv::new();
    let senders = Mutex::new(Vec::new());
    let api = MockServer::tls(&env, &[API]).respond_with(move |_| {
        let (mut sender, body) = channel();
        sender
            .try_send(http_body::Frame::data("data: 1\n\n".into()))
            .unwrap();
        senders.lock().unwrap().push(sender);
        Response::new(body)
    });
    let broker = Broker::start(&env, build_grant(TOKEN));
    let policy = env.write_policy(&format_api_service(SOURCE), &[&api, &broker.server]);
    let engine = Engine::start(&env);
    let sandbox = attach_with_subject(&engine, &env, &policy, "alice");

    let mut clients = [sandbox.http1(API), sandbox.http2(API)];
    let streams = clients.each_mut().map(|client| {
        let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
        let request = Request::get("/events").header("authorization", bearer);
        let response = env.block_on(client.send_streaming(request.body(full("")).unwrap()));
        let mut stream = response.unwrap().into_body();
        let event = env.block_on(stream.frame()).unwrap().unwrap();
        assert_eq!(event.into_data().unwrap(), "data: 1\n\n");
        stream
    });
    broker.set_response(200, json!({ "revoked": true }));
    for stream in streams {
        assert!(env.block_on(stream.collect()).is_err());
    }
}

#[test]
fn broker_token_is_sent_only_to_initial_account() {
    let env = TestEnv::new();
    let (first, second) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "globex-lab"),
    );
    let non_snowflake_server = MockServer::tls(&env, &[API]).respond_with(|_| text(200, ""));
    let reply = |token, host| json!({ "token": token, "expires_in": 3600, "account_url": format!("https://{host}") });
    let broker = Broker::start(&env, reply(TOKEN, API));
    let servers = [
        &first.server,
        &second.server,
        &non_snowflake_server,
        &broker.server,
    ];
    let policy = env.write_policy(&format!("[service.snowflake]\ntoken = {SOURCE}"), &servers);
    let engine = Engine::start(&env);
    let refused = Sandbox::new(&env);
    let refusal = engine
        .attach_command(&refused, &policy)
        .args(["--subject", "a"])
        .assert_failure();
    assert!(
        refusal.stderr.contains("not a Snowflake account"),
        "{refusal:?}"
    );

    broker.set_response(200, reply(TOKEN, HOST));
    let sandbox = attach_with_subject(&engine, &env, &policy, "alice");
    assert_eq!(call_sql_api(&sandbox, HOST).status, 200);

    broker.set_response(200, reply(PAT, "globex-lab.snowflakecomputing.com"));
    broker.wait_for_polls();
    assert!(is_unavailable(&call_sql_api(&sandbox, HOST)));
    assert_eq!(crate::get_last_bearer(&first.server).unwrap(), TOKEN);
    assert_eq!(
        second.server.connection_count() + non_snowflake_server.connection_count(),
        0
    );
}

#[test]
fn broker_stage_list_controls_stage_access() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    let host = "bucket.s3.amazonaws.com";
    let storage = MockServer::tls(&env, &[host]).respond_with(|_| text(200, "stored"));
    let broker = Broker::start(&env, build_grant(TOKEN));
    let service = format!("[service.snowflake]\naccount = '{ACCOUNT}'\ntoken = {SOURCE}");
    let policy = env.write_policy(&service, &[&snowflake.server, &storage, &broker.server]);
    let mut engine = Engine::start(&env);
    let sandbox = attach_with_subject(&engine, &env, &policy, "alice");
    assert_eq!(sandbox.resolve(host), Some(REFUSED_ADDRESS));

    let mut reply = build_grant(TOKEN);
    reply["account_url"] = json!(format!("https://{HOST}"));
    reply["stages"] = json!([format!("https://{host}/alice/")]);
    let put = |path| sandbox.http1(host).call("PUT", path, &[], "rows");
    for restart in [false, true] {
        broker.set_response(200, reply.clone());
        wait_until("the stage to be allowed", || {
            sandbox
                .resolve(host)
                .is_some_and(|address| address != REFUSED_ADDRESS)
        });
        broker.wait_for_polls();
        assert_eq!(put("/alice/part-1").text(), "stored");
        put("/bob/part-1").assert_refused("route_not_allowed");

        if restart {
            engine.kill();
        } else {
            broker.set_response(403, json!({}));
            broker.wait_for_polls();
            put("/alice/part-2").assert_refused("credential_unavailable");
        }
        broker.set_response(200, build_grant(TOKEN));
        if restart {
            engine.restart();
        }
        wait_until("the stage to be denied", || {
            sandbox.resolve(host) == Some(REFUSED_ADDRESS)
        });
    }
    assert_eq!(storage.requests().len(), 2);
}

#[test]
fn broker_token_type_change_is_applied() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let broker = Broker::start(&env, build_grant(TOKEN));
    let policy = services.write_policy(&env, SOURCE, &[&broker.server]);
    let engine = Engine::start(&env);
    let sandbox = attach_with_subject(&engine, &env, &policy, "alice");

    broker.set_response(200, json!({ "token": PAT, "token_type": "pat" }));
    wait_until("a statement to run with the new token", || {
        call_sql_api(&sandbox, HOST).status == 200
            && crate::get_last_bearer(&services.snowflake.server).unwrap() == PAT
    });
}

#[test]
fn broker_request_rejects_redirect_and_untrusted_certificate() {
    let env = TestEnv::new();
    let redirect_target =
        MockServer::tls(&env, &[API]).respond_with(|_| text(200, build_grant(TOKEN).to_string()));
    let redirecting = MockServer::tls(&env, &["broker.example.com"]).respond_with(|_| {
        let redirect = Response::builder()
            .status(307)
            .header("location", format!("https://{API}/"));
        redirect.body(full("")).unwrap()
    });
    let untrusted = MockServer::tls(&env, &["broker.example.com"])
        .tls_config(Ca::generate().tls_server(&["broker.example.com"]))
        .respond_with(|_| text(200, build_grant(TOKEN).to_string()));
    let engine = Engine::start(&env);
    let sandbox = Sandbox::new(&env);
    for (broker, cause) in [
        (&redirecting, "returned status 307"),
        (&untrusted, "ca_file"),
    ] {
        let policy = env.write_policy(&format_api_service(SOURCE), &[broker, &redirect_target]);
        let refusal = engine
            .attach_command(&sandbox, &policy)
            .args(["--subject", "a"])
            .assert_failure();
        assert!(refusal.stderr.contains(cause), "{refusal:?}");
    }
    assert_eq!(
        redirect_target.connection_count() + untrusted.requests().len(),
        0
    );
}
