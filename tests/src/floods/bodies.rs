//! Floods of requests that are expensive to check or to hold.

use std::io::Write;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http::request::Builder;
use http_body_util::BodyExt;

use super::{Flooder, MIB};
use crate::snowflake::{self, gzip};
use crate::{api, full};

const STATEMENTS: &str = "/api/v2/statements";
const LOGIN: &str = "/session/v1/login-request";

/// Sends `stream_count` concurrent requests with `head` and `body` to `host`, over HTTP/2.
fn send_concurrently(
    flooder: &Flooder<'_>,
    host: &str,
    stream_count: usize,
    head: Builder,
    body: &Bytes,
) {
    let (client, request) = (flooder.sandbox.http2(host), head.body(()).unwrap());
    let calls = (0..stream_count).map(|_| {
        let (mut client, request) = (client.share(), request.clone().map(|()| full(body.clone())));
        async move { client.send_streaming(request).await?.collect().await }
    });
    flooder.run_until_deadline(join_all(calls));
}

fn build_api_head(flooder: &Flooder<'_>, path: &str) -> Builder {
    Request::post(path).header("authorization", api::bearer_header(flooder.sandbox))
}

fn format_snowflake_bearer(flooder: &Flooder<'_>) -> String {
    format!("Bearer {}", flooder.sandbox.env("SNOWFLAKE_TOKEN"))
}

pub fn send_long_paths(flooder: &Flooder<'_>) {
    let head = build_api_head(flooder, &format!("{}/secrets/keys", "/a".repeat(30_000)));
    send_concurrently(flooder, api::HOST, 250, head, &Bytes::new());
}

/// Sends bodies that lack their last byte, and together far exceed `buffered_bytes`.
pub fn send_partial_bodies(flooder: &Flooder<'_>) {
    let partial_request = format!(
        "POST {STATEMENTS} HTTP/1.1\r\nHost: {}\r\nAuthorization: {}\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{}",
        snowflake::HOST,
        format_snowflake_bearer(flooder),
        2 * MIB + 1,
        " ".repeat(2 * MIB)
    );
    let mut open_streams = Vec::new();
    for _ in 0..120 {
        let mut stream = flooder.sandbox.tls(snowflake::HOST, &[]).unwrap();
        stream.write_all(partial_request.as_bytes()).ok();
        open_streams.push(stream);
    }
}

pub fn send_gzip_bomb(flooder: &Flooder<'_>) {
    static BODY: LazyLock<Bytes> = LazyLock::new(|| gzip(&vec![b' '; 8 * MIB]).repeat(128).into());
    let head = Request::post(STATEMENTS)
        .header("authorization", format_snowflake_bearer(flooder))
        .header("content-type", "application/json")
        .header("content-encoding", "gzip");
    send_concurrently(flooder, snowflake::HOST, 1, head, &BODY);
}

/// Sends small bodies that inflate to megabytes of escapes, which are the slowest text to scan.
pub fn send_gzip_escapes(flooder: &Flooder<'_>) {
    static BODY: LazyLock<Bytes> = LazyLock::new(|| gzip(&br"%41\u0041".repeat(250_000)).into());
    let head = build_api_head(flooder, "/").header("content-encoding", "gzip");
    send_concurrently(flooder, api::HOST, 200, head, &BODY);
}

/// Sends bodies that take time to decode and have no output.
pub fn send_empty_gzip_members(flooder: &Flooder<'_>) {
    static BODY: LazyLock<Bytes> = LazyLock::new(|| gzip(b"").repeat(20_000).into());
    let head = build_api_head(flooder, "/").header("content-encoding", "gzip");
    send_concurrently(flooder, api::HOST, 20, head, &BODY);
}

fn send_logins(flooder: &Flooder<'_>, stream_count: usize, data: &str) {
    let head = Request::post(LOGIN).header("content-type", "application/json");
    let body = format!(r#"{{"data":{data}}}"#).into();
    send_concurrently(flooder, snowflake::HOST, stream_count, head, &body);
}

pub fn send_deep_json(flooder: &Flooder<'_>) {
    send_logins(flooder, 1, &("[".repeat(400_000) + &"]".repeat(400_000)));
}

/// Sends logins with `key_count` short keys, which are the most expensive to parse.
pub fn send_wide_json(flooder: &Flooder<'_>, key_count: usize) {
    let members: Vec<_> = (0..key_count).map(|n| format!(r#""k{n}":0"#)).collect();
    send_logins(flooder, 20, &format!("{{{}}}", members.join(",")));
}
