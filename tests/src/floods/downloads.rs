//! Floods of endless responses.

use http::Request;
use http_body_util::BodyExt;

use super::Flooder;
use crate::{Body, full};

pub fn list_hosts() -> Vec<String> {
    (0..30).map(|n| format!("files-{n}.example.org")).collect()
}

fn build_request() -> Request<Body> {
    Request::get("/").body(full("")).unwrap()
}

pub fn read_download(flooder: &Flooder<'_>) {
    let mut client = flooder.sandbox.http1(&list_hosts()[0]);
    flooder.run_until_deadline(async {
        let mut response = client.send_streaming(build_request()).await.unwrap();
        while let Some(Ok(_)) = response.frame().await {}
    });
}

/// Starts downloads, and reads only their response heads.
pub fn abandon_downloads(flooder: &Flooder<'_>) {
    let mut responses = Vec::new();
    for host in list_hosts() {
        let mut client = flooder.sandbox.http2(&host);
        for _ in 0..8 {
            responses.push(flooder.env.block_on(client.send_streaming(build_request())));
        }
    }
    flooder.run_until_deadline(std::future::pending::<()>());
}
