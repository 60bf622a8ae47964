//! Responses that arrive slowly, clients that leave, and requests that the HTTP/2 library rejects.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use interceptor_tests::api::{self, HOST};
use interceptor_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PLAIN_HOST: &str = "plain.example.com";

#[test]
fn short_response_with_content_length_is_relayed_while_server_pauses() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).alpn(&["http/1.1"]);
    let server = server.serve_raw(|mut stream| async move {
        raw_io::receive_until(&mut stream, "\r\n\r\n").await;
        let start = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\nfirst\n";
        stream.write_all(start).await.unwrap();
        stream.read_u8().await.ok();
    });
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    raw_io::send(
        &mut stream,
        &format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n"),
    );
    assert!(raw_io::read_until(&mut stream, "first\n").contains("Content-Length: 13"));
}

#[test]
fn request_is_cancelled_when_client_closes_or_half_closed_timeout_passes() {
    let env = TestEnv::new();
    let [opened_count, closed_count] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let counts = (opened_count.clone(), closed_count.clone());
    let server = MockServer::plain(&env, &[PLAIN_HOST]).serve_raw(move |mut stream| {
        let (opened_count, closed_count) = counts.clone();
        async move {
            raw_io::receive_until(&mut stream, "\r\n\r\n").await;
            opened_count.fetch_add(1, Ordering::SeqCst);
            stream.read_u8().await.ok();
            closed_count.fetch_add(1, Ordering::SeqCst);
        }
    });
    let engine = Engine::start(&env);
    for (index, (idle_timeout, is_closed)) in [("1h", true), ("2s", false)].into_iter().enumerate()
    {
        let policy =
            format!("allow.hosts = ['{PLAIN_HOST}']\nlimits.idle_timeout = '{idle_timeout}'");
        let sandbox = engine.create_sandbox(&env.write_policy(&policy, &[&server]));
        let mut stream = sandbox.tcp(PLAIN_HOST, 80).unwrap();
        raw_io::send(
            &mut stream,
            &format!("GET / HTTP/1.1\r\nHost: {PLAIN_HOST}\r\n\r\n"),
        );
        wait_until("the request", || {
            opened_count.load(Ordering::SeqCst) > index
        });
        stream.shutdown(Shutdown::Write).unwrap();
        let _open_stream = (!is_closed).then_some(stream);
        wait_until("the upstream connection to close", || {
            closed_count.load(Ordering::SeqCst) > index
        });
    }
}

#[test]
fn url_that_http2_library_rejects_is_logged_and_repeated_over_http1() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let url = format!("https://{HOST}/?q=stars:>1000");
    assert_eq!(sandbox.curl(&["--http2", &url]).text(), "hello");
    assert_eq!(server.requests().len(), 1);
    let event = (engine.audit()).wait_for(|event| event["reason"] == "malformed_request");
    assert!(event.to_string().contains("Percent-encode it"), "{event}");
    assert_eq!(event["host"], HOST);
    assert!(!engine.process().stderr().contains("stars"));
}
