//! Serves HTTP/1 or HTTP/2 on a sandbox's connection, and passes each request to the pipeline.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use super::http1_io::{ClientStream, Http1Io, Phase, get_socket};
use super::http2_io::Http2Io;
use super::request_body::LINGER_TIMEOUT;
use super::{http2_rejection, pipeline, refusal};
use crate::audit::{Event, EventKind};
use crate::base::buffer_sizes;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal, Retry};
use crate::base::scheduler;
use crate::base::stream::{Abortable, reset_on_close};
use crate::policy::Limits;
use crate::sandbox::Connection;

const MAX_HTTP2_WINDOW: u32 = (1 << 31) - 1;

/// Serves requests for `origin` until `stream` closes.
pub(crate) async fn serve_connection(
    connection: &Arc<Connection>,
    stream: ClientStream,
    origin: Origin,
    is_http2: bool,
) {
    let limits = *connection.sandbox.load_snapshot().limits();
    match is_http2 {
        true => serve_http2(connection, stream, &origin, &limits).await,
        false => serve_http1(connection, stream, &origin, &limits).await,
    }
}

/// Authorization applies `header_bytes` itself. With this margin, it can name most requests that
/// exceed the limit.
fn get_max_head_bytes(limits: &Limits) -> usize {
    limits.header_bytes.saturating_mul(2)
}

async fn serve_http1(
    connection: &Arc<Connection>,
    stream: ClientStream,
    origin: &Origin,
    limits: &Limits,
) {
    let (has_served, phase) = (AtomicBool::new(false), Arc::new(Phase::default()));
    let upgrade = &Mutex::new(None);
    let service = service_fn(|request| {
        let is_reused = has_served.load(Ordering::Relaxed);
        has_served.store(true, Ordering::Relaxed);
        let phase = &phase;
        phase.is_responding.store(true, Ordering::Relaxed);
        pipeline::handle_request(connection, origin, request).map(move |mut response| {
            if let Some(relay) = response.body_mut().upgrade.take() {
                *upgrade.lock() = Some(relay);
                phase.is_upgraded.store(true, Ordering::Relaxed);
            }
            if connection.is_draining() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
            }
            // On an error, hyper closes the connection.
            refusal::get_reset(&response, is_reused).map_or(Ok(response), Err)
        })
    });
    let mut io = Http1Io::new(stream, connection.clone(), phase.clone());
    // hyper's default of 100 needs no allocation, so it is raised only for a head that exceeds it.
    let mut allows_many_headers = false;
    // HTTP/1 can't warn an idle client, which may be sending. So a replacement doesn't close the
    // connection until a response has announced that.
    let is_stopping = || connection.sandbox.resources.closing.is_cancelled();
    let (error, io) = loop {
        let mut server = create_http1_builder(limits, allows_many_headers)
            .serve_connection(TokioIo::new(io), &service)
            .with_upgrades();
        let serving = run_server(connection, &mut server, is_stopping, |it| {
            it.graceful_shutdown()
        });
        let error = match serving.await {
            Err(error) if error.is_parse() => error,
            Err(_) => return,
            Ok(()) => {
                let relay = upgrade.lock().take();
                if let Some(relay) = relay {
                    relay.await;
                }
                return;
            }
        };
        let Some(parts) = server.into_parts() else {
            return;
        };
        io = parts.io.into_inner();
        // A new server parses the head again.
        let input = if !io.has_discarded_response {
            None
        } else if error.is_parse_too_large()
            && !allows_many_headers
            && exceeds_default_header_count(&parts.read_buf)
        {
            allows_many_headers = true;
            Some(parts.read_buf)
        } else {
            io.take_encoded_request(parts.read_buf.len())
        };
        match input {
            Some(input) => io.unread(&input),
            None => break (error, io),
        }
    };
    let refusal = match error.is_parse_too_large() {
        true => refuse_large_head(limits),
        false => {
            Reason::MalformedRequest.with_message(format!("the request isn't HTTP/1.1: {error}"))
        }
    };
    let (status, response) = refusal::render_parse_error(&refusal);
    connection.sandbox.audit.record(&Event {
        host: origin.endpoint.host.as_str(),
        refusal: Some(&refusal),
        status: Some(status.as_u16()),
        ..Event::default()
    });
    if io.has_discarded_response {
        let mut stream = io.stream;
        let respond_and_linger = async {
            stream.write_all(response.as_bytes()).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        (tokio::time::timeout(LINGER_TIMEOUT, Box::pin(respond_and_linger)).await).ok();
    }
}

fn create_http1_builder(limits: &Limits, allows_many_headers: bool) -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .auto_date_header(false)
        .preserve_header_case(true)
        // `Http1Io` detects a client that has closed the connection completely.
        .half_close(true)
        .header_read_timeout(None)
        .max_header_size(get_max_head_bytes(limits))
        .max_buf_size(get_max_head_bytes(limits).max(buffer_sizes::HTTP1_BUFFER_BYTES));
    if allows_many_headers {
        builder.max_headers(buffer_sizes::MAX_HTTP1_HEADER_COUNT);
    }
    builder
}

/// Returns whether `input` starts with a head that has more headers than hyper allows by default.
fn exceeds_default_header_count(input: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    httparse::Request::new(&mut headers).parse(input) == Err(httparse::Error::TooManyHeaders)
}

fn refuse_large_head(limits: &Limits) -> Refusal {
    let subject = format!(
        "the request has more than {} headers, or they are",
        buffer_sizes::MAX_HTTP1_HEADER_COUNT
    );
    Refusal::size_limit_exceeded(&subject, "header_bytes", limits.header_bytes)
}

async fn serve_http2(
    connection: &Arc<Connection>,
    stream: ClientStream,
    origin: &Origin,
    limits: &Limits,
) {
    let is_aborted = Arc::new(AtomicBool::new(false));
    let stream = Abortable {
        stream,
        is_aborted: is_aborted.clone(),
        abort: |stream: &ClientStream| reset_on_close(get_socket(stream)),
    };
    let has_served = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_served.store(true, Ordering::Relaxed);
        let is_aborted = is_aborted.clone();
        pipeline::handle_request(connection, origin, request).map(move |response| {
            // On an error, hyper resets the stream.
            let Some(reset) = refusal::get_reset(&response, false) else {
                return Ok(response);
            };
            let is_tcp_reset = response.extensions().get() == Some(&Retry::ReusedConnectionReset);
            let connection = response.into_body().operation.connection.clone();
            // Other streams may be on upstream connections that are intact.
            if is_tcp_reset && connection.activity.is_idle() {
                is_aborted.store(true, Ordering::Relaxed);
                connection.waker.wake();
            }
            Err(reset)
        })
    });
    let max_streams = u32::try_from(limits.streams).unwrap_or(u32::MAX);
    // The sum of all stream windows, so that uploads which wait can't block the others.
    let window = buffer_sizes::SANDBOX_STREAM_WINDOW.saturating_mul(max_streams);
    let mut server = Box::new(
        http2::Builder::new(scheduler::Executor)
            .auto_date_header(false)
            .max_header_list_size(u32::try_from(get_max_head_bytes(limits)).unwrap_or(u32::MAX))
            .max_concurrent_streams(max_streams)
            .initial_stream_window_size(buffer_sizes::SANDBOX_STREAM_WINDOW)
            .initial_connection_window_size(window.min(MAX_HTTP2_WINDOW))
            .max_send_buf_size(buffer_sizes::STREAM_SEND_BUFFER_BYTES)
            .serve_connection(TokioIo::new(Http2Io::new(stream)), service),
    );
    // Some clients don't retry the first request of a connection after a GOAWAY.
    let can_shut_down = || {
        has_served.load(Ordering::Relaxed) || connection.sandbox.resources.closing.is_cancelled()
    };
    let mut serving = pin!(run_server(connection, &mut *server, can_shut_down, |it| it
        .graceful_shutdown()));
    poll_fn(|context| {
        if is_aborted.load(Ordering::Relaxed) {
            return Poll::Ready(());
        }
        let (poll, rejections) =
            http2_rejection::collect_rejections(|| serving.as_mut().poll(context));
        for rejection in rejections {
            let (host, refusal) = (
                origin.endpoint.host.as_str(),
                rejection.into_refusal(limits),
            );
            (connection.sandbox).record_refusal(EventKind::Request, host, &refusal);
        }
        poll.map(drop)
    })
    .await;
}

/// Runs `server` to completion, and calls `shut_down` once, when the connection is draining and
/// `can_shut_down` returns true.
async fn run_server<S: Future + Unpin>(
    connection: &Connection,
    server: &mut S,
    can_shut_down: impl Fn() -> bool,
    shut_down: fn(Pin<&mut S>),
) -> S::Output {
    // A task's waker doesn't change, so it is registered once.
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    connection.waker.register(&waker);
    let mut shut_down = Some(shut_down);
    poll_fn(|context| {
        // Polled first, so that a request that has already arrived is served.
        let poll = server.poll_unpin(context);
        if poll.is_pending()
            && let Some(shut_down) =
                shut_down.take_if(|_| connection.is_draining() && can_shut_down())
        {
            shut_down(Pin::new(server));
            return server.poll_unpin(context);
        }
        poll
    })
    .await
}
