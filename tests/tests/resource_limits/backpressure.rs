//! A peer that stops reading blocks only its own transfer.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use interceptor_tests::api::{self, HOST};
use interceptor_tests::*;
use tokio::io::AsyncWriteExt;

use crate::MIB;

static CHUNK: Bytes = Bytes::from_static(&[b' '; 65536]);

/// Never reads the body of a request for `/stall`. Echoes the body of any other request.
async fn stall_or_echo(request: Request<Incoming>) -> Response<Body> {
    if request.uri().path() == "/stall" {
        std::future::pending::<()>().await;
    }
    text(200, request.collect().await.unwrap().to_bytes())
}

/// Uploads to `/stall` until every buffer between the client and the server is full.
fn upload_until_blocked(
    env: &TestEnv,
    sandbox: &Sandbox,
    mut client: Client,
) -> impl Sized + use<> {
    let (mut sender, body) = channel();
    let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
    let request = Request::post("/stall").header("authorization", bearer);
    let request = request.body(body).unwrap();
    env.block_on(async {
        let call = tokio::spawn(async move { client.send_streaming(request).await });
        let send_timeout = Duration::from_millis(300);
        while let Ok(sent) =
            tokio::time::timeout(send_timeout, sender.send_data(CHUNK.clone())).await
        {
            sent.unwrap();
        }
        (call, sender)
    })
}

#[test]
fn blocked_upload_is_audited_and_closed_on_detach() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(stall_or_echo);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let _blocked = [sandbox.http1(HOST), sandbox.http2(HOST)]
        .map(|client| upload_until_blocked(&env, &sandbox, client));
    wait_until("both uploads to arrive", || server.requests().len() == 2);
    assert_eq!(env.count_connections_to(&server), 2);

    engine.detach(&sandbox, &[]);
    let is_upload = |event: &serde_json::Value| event["injected_at"] == "header:authorization";
    assert_eq!(engine.audit().wait_for_count(2, is_upload).len(), 2);
    wait_until("the upstream connections to close", || {
        env.count_connections_to(&server) == 0
    });
}

#[test]
fn blocked_upload_is_audited_on_shutdown() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).serve_streaming(stall_or_echo);
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args(["--drain-timeout", "100ms"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let _blocked = upload_until_blocked(&env, &sandbox, sandbox.http1(HOST));
    wait_until("the upload to arrive", || server.requests().len() == 1);
    engine.stop();
    assert_eq!(engine.audit().events()[0]["path"], "/stall");
}

/// curl reports a stream reset as a failure, and doesn't show the refusal that precedes it.
#[test]
fn refused_http2_request_can_finish_its_body() {
    let env = TestEnv::new();
    let (server, engine) = (api::start_server(&env), Engine::start(&env));
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let (mut client, (mut sender, body)) = (sandbox.http2(HOST), channel());
    let request = Request::post("/").header("authorization", "Bearer other");
    env.block_on(async {
        let response = client
            .send_streaming(request.body(body).unwrap())
            .await
            .unwrap();
        assert_eq!(response.status(), 403);
        for _ in 0..16 {
            sender.send_data(CHUNK.clone()).await.unwrap();
        }
    });
    assert!(server.requests().is_empty());
}

#[test]
fn blocked_uploads_do_not_block_other_streams_on_connection() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).alpn(&["http/1.1"]);
    let server = server.serve_streaming(stall_or_echo);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let mut client = sandbox.http2(HOST);
    let _blocked = [(); 6].map(|()| upload_until_blocked(&env, &sandbox, client.share()));
    assert_eq!(client.call("POST", "/", &[], "hello").text(), "hello");
}

#[test]
fn tunnel_client_can_pause_beyond_idle_timeout() {
    const LENGTH: usize = 32 * MIB;
    let env = TestEnv::new();
    let completed_count = Arc::new(AtomicUsize::new(0));
    let count = completed_count.clone();
    let database = MockServer::plain(&env, &["db.example.com"]).serve_raw(move |mut stream| {
        let count = count.clone();
        async move {
            stream.write_all(&vec![0; LENGTH]).await.ok();
            count.fetch_add(1, Ordering::SeqCst);
        }
    });
    let policy = "allow.tcp = ['db.example.com:80']\nlimits.idle_timeout = '1s'";
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(policy, &[&database]));
    let mut stream = sandbox.tcp("db.example.com", 80).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(
        completed_count.load(Ordering::SeqCst),
        0,
        "the whole response fit in the socket buffers"
    );
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), LENGTH);
}
