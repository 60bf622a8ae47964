//! A sandbox that exceeds a resource limit or a timeout affects no other sandbox.

mod backpressure;
mod budgets;
mod descriptors;
mod noisy_neighbor;
mod request_rate;
mod shares;

use std::sync::Arc;

use bytes::Bytes;
use interceptor_tests::*;
use tokio::sync::Notify;

const MIB: usize = 1 << 20;
const STATEMENTS: &str = "/api/v2/statements";
const LOGIN: &str = "/session/v1/login-request";

fn format_snowflake_bearer(sandbox: &Sandbox) -> String {
    format!("Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"))
}

/// Returns an SQL API body with `size` bytes of padding.
fn build_statement(size: usize) -> String {
    format!(
        r#"{{"statement":"SELECT 1","padding":"{}"}}"#,
        " ".repeat(size)
    )
}

#[track_caller]
fn post_statement(
    client: &mut Client,
    sandbox: &Sandbox,
    coding: &str,
    body: impl Into<Bytes>,
) -> BufferedResponse {
    let headers = [
        ("authorization", &*format_snowflake_bearer(sandbox)),
        ("content-type", "application/json"),
        ("content-encoding", coding),
    ];
    client.call("POST", STATEMENTS, &headers, body)
}

/// Returns the head of an SQL API request whose body has `length` bytes.
fn format_statement_head(sandbox: &Sandbox, length: usize) -> String {
    let (host, bearer) = (snowflake::HOST, format_snowflake_bearer(sandbox));
    format!(
        "POST {STATEMENTS} HTTP/1.1\r\nHost: {host}\r\nAuthorization: {bearer}\r\n\
         Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    )
}

/// Returns the value of `series`, which is a metric's name and labels without the common prefix.
fn read_metric(engine: &Engine, series: &str) -> usize {
    let page = engine.call_api("GET", "/metrics", None).text();
    let prefix = format!("interceptor_{series} ");
    let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
    value.expect(series).parse().unwrap()
}

fn get_cpu_seconds(engine: &Engine, sandbox: &Sandbox) -> f64 {
    let listing = engine.cli(&["list", "--json"]).assert_success().json();
    let mut sandboxes = listing["sandboxes"].as_array().unwrap().iter();
    let status = sandboxes.find(|status| status["id"] == sandbox.id());
    status.unwrap()["counters"]["cpu_seconds"].as_f64().unwrap()
}

fn build_download_request() -> http::Request<Body> {
    http::Request::get("/").body(full("")).unwrap()
}

/// Starts a server with endless response bodies. The `Notify` fires when a body's reader is
/// dropped.
fn start_endless_download_server(env: &TestEnv, hosts: &[&str]) -> (MockServer, Arc<Notify>) {
    let abandoned = Arc::new(Notify::new());
    let shared = abandoned.clone();
    let server = MockServer::tls(env, hosts).respond_with(move |_| {
        let ((mut sender, body), abandoned) = (channel(), shared.clone());
        tokio::spawn(async move {
            let chunk = Bytes::from_static(&[b' '; 65536]);
            while sender.send_data(chunk.clone()).await.is_ok() {}
            abandoned.notify_one();
        });
        http::Response::new(body)
    });
    (server, abandoned)
}
