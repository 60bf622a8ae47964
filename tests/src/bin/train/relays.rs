//! A WebSocket to a service, and a TCP tunnel.

use std::sync::Arc;

use http::Request;
use hyper_util::rt::TokioIo;
use interceptor_tests::{MockServer, full, text};
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::Training;
use crate::content::Generator;
use crate::round_trip::{RoundTrip, send_requests, serve_requests};

const WEBSOCKET_HOST: &str = "live.example.net";
const TUNNEL_HOST: &str = "cache.example.net";
const TUNNEL_PORT: u16 = 6380;

pub fn run_relays(training: &mut Training) {
    let (env, mut generator) = (training.env, Generator::default());
    let mut create_round_trip = |index: u32| {
        let max_bytes = if index == 0 { 150_000 } else { 1800 };
        let mut encode_frame = |mask| {
            let payload = generator.generate_json(max_bytes / 30..max_bytes);
            let mut frame = Frame::message(payload, OpCode::Data(Data::Text), true);
            frame.header_mut().mask = mask;
            let mut encoded = Vec::new();
            frame.format(&mut encoded).unwrap();
            encoded
        };
        RoundTrip {
            request: encode_frame(Some((0x5e1d_93c7 + index).to_be_bytes())),
            response: encode_frame(None),
        }
    };
    let round_trips: Arc<[_]> = (0..60).map(&mut create_round_trip).collect();

    let served = round_trips.clone();
    let websocket_server =
        MockServer::tls(env, &[WEBSOCKET_HOST]).serve_streaming(move |request| {
            let served = served.clone();
            tokio::spawn(async move {
                let stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                serve_requests(stream, &served).await
            });
            let mut response = text(101, "");
            for (name, value) in [("connection", "upgrade"), ("upgrade", "websocket")] {
                response.headers_mut().insert(name, value.parse().unwrap());
            }
            async { response }
        });
    let served = round_trips.clone();
    let tunnel_server = MockServer::plain(env, &[TUNNEL_HOST]).serve_raw(move |stream| {
        let served = served.clone();
        async move { drop(serve_requests(stream, &served).await) }
    });
    env.write("live.token", "lv_Hs73kdPq0ZxW5nTe2YbM");
    let toml = format!(
        "service.live = {{ hosts = '{WEBSOCKET_HOST}', inject = 'bearer', token.file = 'live.token' }}
         allow.tcp = '{TUNNEL_HOST}:{TUNNEL_PORT}'"
    );
    let policy = env.write_policy(&toml, &[&websocket_server, &tunnel_server]);
    let sandbox = training.engine.create_sandbox(&policy);

    let upgrade = Request::get("/v1/realtime")
        .header(
            "authorization",
            format!("Bearer {}", sandbox.env("LIVE_TOKEN")),
        )
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "dHJhaW5pbmctc29ja2V0IQ==");
    let mut client = sandbox.http1(WEBSOCKET_HOST);
    let tunnel = sandbox.tcp(TUNNEL_HOST, TUNNEL_PORT).unwrap();
    tunnel.set_nonblocking(true).unwrap();
    let count = training.scale_count(4000);
    env.block_on(async {
        let response = client.send_streaming(upgrade.body(full("")).unwrap()).await;
        let websocket = hyper::upgrade::on(response.unwrap()).await.unwrap();
        send_requests(TokioIo::new(websocket), &round_trips, count).await;
        let tunnel = tokio::net::TcpStream::from_std(tunnel).unwrap();
        send_requests(tunnel, &round_trips, count).await;
    });
}
