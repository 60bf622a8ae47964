//! A prepared HTTP request with its response, and the server that replays the responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use interceptor_tests::snowflake::gzip;
use interceptor_tests::{Body, Client, MockServer, MockServerBuilder, channel, full};

/// Carries the index of a request's exchange.
const INDEX_HEADER: &str = "x-request-id";
const CHUNK_BYTES: usize = 24_000;

type Headers = Vec<(&'static str, &'static str)>;

/// How a body is divided.
#[derive(Clone, Copy, Default)]
pub enum Framing {
    #[default]
    ContentLength,
    Chunks,
    /// One event at a time, with a pause after each.
    Events,
}

/// The headers and the body of a request or a response.
#[derive(Clone, Default)]
pub struct Message {
    headers: Headers,
    body: Bytes,
    framing: Framing,
}

impl Message {
    pub fn new(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self {
            headers: vec![("content-type", content_type)],
            body: body.into(),
            framing: Framing::ContentLength,
        }
    }

    pub fn from_json(body: String) -> Self {
        Self::new("application/json", body)
    }

    pub fn with_headers(mut self, headers: &[(&'static str, &'static str)]) -> Self {
        self.headers.extend(headers);
        self
    }

    pub fn with_framing(self, framing: Framing) -> Self {
        Self { framing, ..self }
    }

    pub fn compress_body(mut self) -> Self {
        self.body = gzip(&self.body).into();
        self.with_headers(&[("content-encoding", "gzip")])
    }

    fn create_body(&self) -> Body {
        let (mut rest, framing) = (self.body.clone(), self.framing);
        if let Framing::ContentLength = framing {
            return full(rest);
        }
        let (mut sender, body) = channel();
        tokio::spawn(async move {
            while !rest.is_empty() {
                let mut length = rest.len().min(CHUNK_BYTES);
                if let Framing::Events = framing {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    length = memchr::memmem::find(&rest, b"\n\n").unwrap() + 2;
                }
                sender.send_data(rest.split_to(length)).await.unwrap();
            }
        });
        body
    }
}

#[derive(Clone)]
pub struct Exchange {
    /// The method and the target, such as `GET /`.
    pub request_line: String,
    pub request: Message,
    pub response: Message,
}

impl Exchange {
    /// Returns the request, with no credential. `index` is this exchange's in the server's list.
    pub fn build_request(&self, index: usize) -> Request<Bytes> {
        let (method, target) = self.request_line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(target);
        for &(name, value) in &self.request.headers {
            request = request.header(name, value);
        }
        let request = request.header(INDEX_HEADER, index);
        request.body(self.request.body.clone()).unwrap()
    }

    /// Sends `request`, which is from [`Self::build_request`], and checks the response's status.
    pub async fn send_request(&self, client: &mut Client, request: Request<Bytes>) {
        let request = request.map(|_| self.request.create_body());
        let (head, mut body) = client.send_streaming(request).await.unwrap().into_parts();
        assert_eq!(head.status, 200, "{}: {head:?}", self.request_line);
        drain_body(&mut body).await;
    }
}

/// Starts `builder` as a server of the responses of `exchanges`. It records no request.
pub fn serve_exchanges(builder: MockServerBuilder, exchanges: Arc<[Exchange]>) -> MockServer {
    builder.serve_raw(move |stream| {
        let exchanges = exchanges.clone();
        let service = service_fn(move |request| replay_response(exchanges.clone(), request));
        async {
            let server = auto::Builder::new(TokioExecutor::new());
            // The engine may reset an idle connection.
            (server.serve_connection(TokioIo::new(stream), service).await).ok();
        }
    })
}

async fn replay_response(
    exchanges: Arc<[Exchange]>,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    drain_body(request.body_mut()).await;
    let index = request.headers()[INDEX_HEADER].to_str().unwrap();
    let message = &exchanges[index.parse::<usize>().unwrap()].response;
    let mut response = Response::builder();
    for &(name, value) in &message.headers {
        response = response.header(name, value);
    }
    Ok(response.body(message.create_body()).unwrap())
}

async fn drain_body(body: &mut Incoming) {
    while let Some(frame) = body.frame().await {
        frame.unwrap();
    }
}
