//! Apart from the credential, the client and the server see what they would with no proxy.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use interceptor_tests::api::{self, HOST, TOKEN};
use interceptor_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;

const HEAD_END: &str = "\r\n\r\n";
const MIB: usize = 1 << 20;

fn attach_sandbox<'e>(env: &'e TestEnv, server: &MockServer) -> (Engine<'e>, Sandbox) {
    let engine = Engine::start(env);
    let sandbox = engine.create_sandbox(&api::write_policy(env, "", &[server]));
    (engine, sandbox)
}

fn build_http1_server(env: &TestEnv) -> MockServerBuilder {
    MockServer::tls(env, &[HOST]).alpn(&["http/1.1"])
}

/// Returns a request head with the placeholder. Each line of `extra_headers` ends in CRLF.
fn format_head(sandbox: &Sandbox, line: &str, extra_headers: &str) -> String {
    let bearer = api::bearer_header(sandbox);
    format!("{line} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: {bearer}\r\n{extra_headers}\r\n")
}

fn build_authorized_request(
    sandbox: &Sandbox,
    method: &str,
    path: &str,
    body: Body,
) -> Request<Body> {
    let request = Request::builder().method(method).uri(path);
    request
        .header("authorization", api::bearer_header(sandbox))
        .body(body)
        .unwrap()
}

#[test]
fn request_is_refused_when_host_differs_from_sni() {
    let env = TestEnv::new();
    let other_host = "files.example.com";
    let server = MockServer::tls(&env, &[HOST, other_host]).respond_with(|_| text(200, "hello"));
    let engine = Engine::start(&env);
    let allow = format!("[allow]\nhosts = ['{other_host}']");
    let sandbox = engine.create_sandbox(&api::write_policy(&env, &allow, &[&server]));

    let url = format!("https://{other_host}/");
    for reply in [
        sandbox
            .http1(HOST)
            .call("GET", "/", &[("host", other_host)], ""),
        sandbox
            .http1(HOST)
            .call("GET", "/", &[("host", "api.example.com:8443")], ""),
        sandbox.http1(HOST).get(&url),
        sandbox.http2(HOST).get(&url),
        sandbox
            .http2(HOST)
            .call("GET", "/", &[("host", other_host)], ""),
    ] {
        reply.assert_refused("host_mismatch");
    }
    assert!(server.requests().is_empty());
    let same_host = [("host", "API.example.com:443")];
    assert_eq!(
        sandbox.http1(HOST).call("GET", "/", &same_host, "").text(),
        "hello"
    );
    assert_eq!(sandbox.http1(other_host).get("/").text(), "hello");
}

#[test]
fn request_coalesced_with_tls_finished_is_served() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (_engine, sandbox) = attach_sandbox(&env, &server);
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    let (tls, tcp) = (&mut stream.conn, &mut stream.sock);

    tls.writer()
        .write_all(format_head(&sandbox, "GET /", "").as_bytes())
        .unwrap();
    tls.write_tls(tcp).unwrap();
    while tls.is_handshaking() {
        assert_ne!(tls.read_tls(tcp).unwrap(), 0);
        tls.process_new_packets().unwrap();
    }
    let mut flight = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut flight).unwrap();
    }
    tcp.write_all(&flight).unwrap();
    assert!(raw_io::read_until(&mut stream, "hello").starts_with("HTTP/1.1 200"));
}

#[test]
fn slow_reader_receives_complete_body() {
    let env = TestEnv::new();
    // Every byte is a token character, which makes the response guard buffer it.
    let body = Bytes::from("abcdefgh".repeat(MIB / 8));
    let sent = body.clone();
    let server = MockServer::tls(&env, &[HOST]).respond_with(move |_| text(200, sent.clone()));
    let (_engine, sandbox) = attach_sandbox(&env, &server);
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(&stream.sock, 64 << 10).unwrap();

    raw_io::send(&mut stream, &format_head(&sandbox, "GET /", ""));
    raw_io::read_until(&mut stream, HEAD_END);
    let mut received = vec![0; MIB];
    for chunk in received.chunks_mut(8 << 10) {
        std::thread::sleep(Duration::from_millis(3));
        stream.read_exact(chunk).unwrap();
    }
    assert!(received == body);
}

#[test]
fn server_sent_event_is_forwarded_while_server_pauses() {
    let env = TestEnv::new();
    let streams = Arc::new(Mutex::new(Vec::new()));
    let paused = streams.clone();
    let server = MockServer::tls(&env, &[HOST]).respond_with(move |_| {
        let (mut events, body) = channel();
        events
            .try_send(hyper::body::Frame::data("data: first\n\n".into()))
            .unwrap();
        paused.lock().unwrap().push(events);
        Response::builder()
            .header("content-type", "text/event-stream")
            .body(body)
            .unwrap()
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);

    for mut client in [sandbox.http1(HOST), sandbox.http2(HOST)] {
        env.block_on(async {
            let response = client
                .send_streaming(build_authorized_request(
                    &sandbox,
                    "GET",
                    "/events",
                    full(""),
                ))
                .await;
            let (mut body, mut received) = (response.unwrap().into_body(), Vec::new());
            while received != b"data: first\n\n" {
                received.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
            }
        });
    }
    assert_eq!(streams.lock().unwrap().len(), 2);
}

#[test]
fn burst_of_events_is_forwarded_in_few_chunks() {
    const EVENT: &str = "data: some text\n\n";
    const EVENT_COUNT: usize = 400;
    let env = TestEnv::new();
    let server = build_http1_server(&env).serve_raw(|mut stream| async move {
        raw_io::receive_until(&mut stream, HEAD_END).await;
        let chunks = format!("{:x}\r\n{EVENT}\r\n", EVENT.len()).repeat(EVENT_COUNT);
        let reply =
            format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
        stream.write_all(reply.as_bytes()).await.unwrap();
        stream.shutdown().await.unwrap();
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);
    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    raw_io::send(&mut stream, &format_head(&sandbox, "GET /events", ""));
    let reply = raw_io::read_until(&mut stream, "\r\n0\r\n\r\n");
    let (_, body) = reply.split_once(HEAD_END).unwrap();
    let chunks: Vec<_> = body.split("\r\n").skip(1).step_by(2).collect();
    assert_eq!(chunks.concat(), EVENT.repeat(EVENT_COUNT));
    assert!(chunks.len() < EVENT_COUNT / 2, "{} chunks", chunks.len());
}

#[test]
fn expect_continue_receives_100_then_final_status() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    for builder in [build_http1_server(&env), MockServer::tls(&env, &[HOST])] {
        let server = builder.respond_with(|_| text(201, "stored"));
        let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
        let mut stream = sandbox.tls(HOST, &[]).unwrap();
        let expect = "Expect: 100-continue\r\nContent-Length: 4\r\n";
        raw_io::send(&mut stream, &format_head(&sandbox, "PUT /file", expect));
        assert!(raw_io::read_until(&mut stream, HEAD_END).starts_with("HTTP/1.1 100"));
        raw_io::send(&mut stream, "data");
        assert!(raw_io::read_until(&mut stream, "stored").starts_with("HTTP/1.1 201"));
        assert_eq!(server.requests()[0].text(), "data");
    }
}

/// Returns 1 MiB of pseudorandom bytes, in which a shifted or repeated range is detectable.
fn generate_block() -> Bytes {
    let scramble = |index: u32| (index.wrapping_mul(2_654_435_761) >> 13) as u8;
    (0..MIB as u32).map(scramble).collect()
}

fn stream_blocks(runtime: &tokio::runtime::Handle, count: usize) -> Body {
    let (mut sender, body) = channel();
    runtime.spawn(async move {
        let block = generate_block();
        for _ in 0..count {
            sender.send_data(block.clone()).await.unwrap();
        }
    });
    body
}

/// Asserts that `body` consists of repeated blocks, and returns its length in bytes.
async fn verify_blocks(mut body: Incoming) -> usize {
    let twice = [generate_block(), generate_block()].concat();
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        for data in frame.unwrap().into_data().unwrap().chunks(MIB) {
            assert!(
                data == &twice[length % MIB..][..data.len()],
                "the body differs after byte {length}"
            );
            length += data.len();
        }
    }
    length
}

#[test]
fn large_download_and_chunked_upload_are_intact_in_bounded_memory() {
    let env = TestEnv::new();
    let server = build_http1_server(&env).serve_streaming(|request| async move {
        if request.method() == "GET" {
            return Response::new(stream_blocks(&tokio::runtime::Handle::current(), 1024));
        }
        assert_eq!(request.headers()["transfer-encoding"], "chunked");
        text(200, verify_blocks(request.into_body()).await.to_string())
    });
    let (mut engine, sandbox) = attach_sandbox(&env, &server);
    let before = engine.process().read_memory_bytes("VmHWM");

    let mut client = sandbox.http1(HOST);
    let downloaded = env.block_on(async {
        let response = client
            .send_streaming(build_authorized_request(&sandbox, "GET", "/pack", full("")))
            .await;
        verify_blocks(response.unwrap().into_body()).await
    });
    assert_eq!(downloaded, 1024 * MIB);
    let push =
        build_authorized_request(&sandbox, "POST", "/pack", stream_blocks(env.runtime(), 256));
    assert_eq!(client.send(push).text(), (256 * MIB).to_string());

    let growth = engine.process().read_peak_growth(before);
    assert!(
        growth < 64 * MIB as u64,
        "the engine's peak memory grew by {growth} bytes"
    );
}

#[test]
fn http1_upload_is_forwarded_in_large_frames() {
    let env = TestEnv::new();
    let server = build_http1_server(&env).serve_streaming(|request| async move {
        let (mut body, mut frame_count) = (request.into_body(), 0);
        while body.frame().await.is_some() {
            frame_count += 1;
        }
        text(200, frame_count.to_string())
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);
    let file = format!("@{}", env.write("body", vec![b'x'; 32 * MIB]).display());
    let url = format!("https://{HOST}/");
    let reply = sandbox.curl(&["--http1.1", "-HExpect:", "--data-binary", &file, &url]);
    let frame_count: usize = reply.text().parse().unwrap();
    assert!(frame_count < 32 * 1024, "{frame_count} frames");
}

#[test]
fn header_case_and_encoded_slash_are_preserved() {
    let env = TestEnv::new();
    let heads = Arc::new(Mutex::new(Vec::new()));
    let received = heads.clone();
    let server = build_http1_server(&env).serve_raw(move |mut stream| {
        let received = received.clone();
        async move {
            while let Some(head) = raw_io::receive_until(&mut stream, HEAD_END).await {
                received.lock().unwrap().push(head);
                let reply = b"HTTP/1.1 200 OK\r\nx-RePLy-ID: 7\r\nContent-Length: 0\r\n\r\n";
                stream.write_all(reply).await.unwrap();
            }
        }
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);

    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    let extra_headers = "X-MiXed-CASE: a\r\nAccept-Encoding: gzip\r\nclient_app_id: b\r\n";
    let sent = format_head(&sandbox, "GET /@scope%2fname?write=true", extra_headers);
    raw_io::send(&mut stream, &sent);
    let reply = raw_io::read_until(&mut stream, HEAD_END);
    assert_eq!(
        reply,
        "HTTP/1.1 200 OK\r\nx-RePLy-ID: 7\r\nContent-Length: 0\r\n\r\n"
    );
    assert_eq!(
        *heads.lock().unwrap(),
        [sent.replace(sandbox.env("API_KEY"), TOKEN)]
    );
}

#[test]
fn grpc_negotiates_http2_and_receives_trailers() {
    let env = TestEnv::new();
    let message = Bytes::from_static(b"\0\0\0\0\x04\x0a\x02hi");
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(|request| async move {
        let (mut sender, body) = channel();
        tokio::spawn(async move {
            sender.send_data(request.body).await.unwrap();
            let status = ("grpc-status".parse().unwrap(), "0".parse().unwrap());
            sender
                .send_trailers(HeaderMap::from_iter([status]))
                .await
                .unwrap();
        });
        Response::builder()
            .header("content-type", "application/grpc")
            .body(body)
            .unwrap()
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);

    let tls = env
        .block_on(sandbox.tls_async(HOST, &["h2", "http/1.1"]))
        .unwrap();
    assert_eq!(tls.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    let headers = [
        ("authorization", &*api::bearer_header(&sandbox)),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
    ];
    let mut client = Client::handshake(env.runtime(), tls, &format!("https://{HOST}"), true);
    let reply = client.call("POST", "/echo.Echo/Say", &headers, message.clone());
    assert_eq!(reply.body, message);
    assert_eq!(reply.trailers["grpc-status"], "0");
    let request = &server.requests()[0];
    assert_eq!(
        (request.version, request.header("te")),
        (Version::HTTP_2, Some("trailers"))
    );
}

#[test]
fn websocket_upgrade_and_frames_are_forwarded() {
    const SWITCHING: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\
        Connection: Upgrade\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\
        Sec-WebSocket-Protocol: chat\r\n\r\n";
    let env = TestEnv::new();
    let server = build_http1_server(&env).serve_raw(|mut stream| async move {
        let Some(head) = raw_io::receive_until(&mut stream, HEAD_END).await else {
            return;
        };
        assert!(head.contains(TOKEN), "{head}");
        // The first frame shares a write with the 101.
        stream
            .write_all(&[SWITCHING.as_bytes(), b"\x81\x05first"].concat())
            .await
            .unwrap();
        let mut frame = [0; 10];
        stream.read_exact(&mut frame).await.unwrap();
        let unmasked = (0..4).map(|index| frame[6 + index] ^ frame[2 + index]);
        let echo: Vec<u8> = [0x81, 4].into_iter().chain(unmasked).collect();
        stream.write_all(&echo).await.unwrap();
        stream.read_u8().await.ok();
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);

    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    let upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Protocol: chat\r\n";
    raw_io::send(&mut stream, &format_head(&sandbox, "GET /chat", upgrade));
    let lines = |head: &str| head.to_lowercase().lines().map(String::from).collect();
    let received: std::collections::BTreeSet<_> = lines(&raw_io::read_until(&mut stream, HEAD_END));
    assert_eq!(received, lines(SWITCHING));
    let role = tungstenite::protocol::Role::Client;
    let mut socket = tungstenite::WebSocket::from_raw_socket(stream, role, None);
    assert_eq!(socket.read().unwrap().to_text().unwrap(), "first");
    socket.send("ping".into()).unwrap();
    assert_eq!(socket.read().unwrap().to_text().unwrap(), "ping");
}

#[test]
fn post_is_delivered_once_after_upstream_idle_close() {
    let env = TestEnv::new();
    let (close_requested, closed) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let delivered = Arc::new(Mutex::new(Vec::new()));
    let shared = (close_requested.clone(), closed.clone(), delivered.clone());
    let server = build_http1_server(&env).serve_raw(move |mut stream| {
        let (close_requested, closed, delivered) = shared.clone();
        async move {
            let Some(request) = raw_io::receive_until(&mut stream, "payment").await else {
                return;
            };
            delivered.lock().unwrap().push(request);
            stream
                .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
                .await
                .unwrap();
            close_requested.notified().await;
            stream.shutdown().await.unwrap();
            stream.read_u8().await.ok();
            closed.notify_one();
        }
    });
    let (_engine, sandbox) = attach_sandbox(&env, &server);

    let mut client = sandbox.http1(HOST);
    for sent in 1..=10 {
        let reply = client.send(build_authorized_request(
            &sandbox,
            "POST",
            "/",
            full("payment"),
        ));
        assert_eq!((reply.status, delivered.lock().unwrap().len()), (204, sent));
        close_requested.notify_one();
        env.block_on(closed.notified());
    }
}

/// Nagle's delay is observable only by timing, so this checks the socket option.
#[test]
fn tcp_nodelay_is_set_on_client_and_upstream_sockets() {
    use rustix::net::{SocketType, getpeername, sockopt};
    use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

    let env = TestEnv::new();
    let server = api::start_server(&env);
    let (mut engine, sandbox) = attach_sandbox(&env, &server);
    let mut client = sandbox.http1(HOST);
    assert_eq!(client.get("/").text(), "hello");

    let pid = Pid::from_raw(engine.process().get_proxy_id().cast_signed()).unwrap();
    let process = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let no_delay: Vec<bool> = (0..512)
        .filter_map(|descriptor| pidfd_getfd(&process, descriptor, PidfdGetfdFlags::empty()).ok())
        .filter(|socket| sockopt::socket_type(socket) == Ok(SocketType::STREAM))
        .filter(|socket| getpeername(socket).is_ok())
        .filter_map(|socket| sockopt::tcp_nodelay(socket).ok())
        .collect();
    assert!(
        no_delay.len() >= 2 && !no_delay.contains(&false),
        "{no_delay:?}"
    );
}
