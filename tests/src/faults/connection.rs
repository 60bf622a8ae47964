//! Serves one connection, and applies each fault at its phase.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_rustls::TlsAcceptor;

use super::transport::{
    Command, INTERNAL_ERROR, REFUSED_STREAM, Termination, relay_connection, reset_connection,
};
use super::{Fault, FaultInjector, Handler, KEEP_ALIVE_TIMEOUT};
use crate::{Body, full};

struct Connection {
    injector: FaultInjector,
    handler: Handler,
    commands: UnboundedSender<Command>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    request_count: u32,
    has_sent_goaway: bool,
    keep_alive_deadline: Option<Instant>,
}

/// Runs the TLS handshake on `tcp`, and serves requests with `handler` until the connection ends.
pub(super) async fn serve_connection(
    tcp: TcpStream,
    acceptor: TlsAcceptor,
    injector: FaultInjector,
    handler: Handler,
) -> io::Result<()> {
    let close_signal = injector.close_signal.subscribe();
    let fault = injector.take_fault(|fault, _| fault.applies_to_handshake());
    if fault == Some(Fault::ResetBeforeHandshake) {
        return reset_connection(tcp);
    }
    let peer = acceptor.accept(tcp).await?;
    if fault == Some(Fault::ResetAfterHandshake) {
        return reset_connection(peer.into_inner().0);
    }

    let (commands, command_receiver) = unbounded_channel();
    let connection = Arc::new(Connection {
        injector,
        handler,
        commands,
        state: Mutex::default(),
    });
    let service = service_fn(move |request: Request<Incoming>| {
        // Runs in stream order, which the returned futures don't.
        let accepted = connection.accept_request(request.uri().path());
        let connection = connection.clone();
        async move {
            let response = match accepted {
                Some((stream_id, fault)) => connection.serve(request, stream_id, fault).await,
                None => pending().await,
            };
            Ok::<_, Infallible>(response)
        }
    });
    let (server_end, relay_end) = tokio::io::duplex(64 * 1024);
    let builder = auto::Builder::new(TokioExecutor::new());
    let server = builder.serve_connection(TokioIo::new(server_end), service);
    let relay = relay_connection(peer, relay_end, command_receiver, close_signal);
    tokio::join!(server, relay).1
}

impl Connection {
    /// Returns the HTTP/2 stream id and the fault of a new request for `path`, or `None` if a
    /// GOAWAY excludes the request.
    fn accept_request(&self, path: &str) -> Option<(u32, Option<Fault>)> {
        let mut state = self.state.lock().unwrap();
        // hyper doesn't expose stream ids. The clients under test use consecutive odd numbers.
        let stream_id = 2 * state.request_count + 1;
        state.request_count += 1;
        if state.has_sent_goaway {
            return None;
        }
        if (state.keep_alive_deadline.take()).is_some_and(|deadline| deadline <= Instant::now()) {
            return Some((stream_id, Some(Fault::ResetAfterHead)));
        }
        let fault = self
            .injector
            .take_fault(|fault, fault_path| !fault.applies_to_handshake() && fault_path == path);
        match fault {
            Some(Fault::GoawayBeforeRequest) => state.has_sent_goaway = true,
            Some(Fault::KeepAliveTimeout) => {
                state.keep_alive_deadline = Some(Instant::now() + KEEP_ALIVE_TIMEOUT);
            }
            _ => {}
        }
        Some((stream_id, fault))
    }

    async fn serve(
        &self,
        request: Request<Incoming>,
        stream_id: u32,
        fault: Option<Fault>,
    ) -> Response<Body> {
        let (head, mut body) = request.into_parts();
        if let Some(command) = apply_request_fault(fault, stream_id, &mut body).await {
            self.send_command(command);
            // An unread body would keep its share of the HTTP/2 connection's window.
            while let Some(Ok(_)) = body.frame().await {}
            return pending().await;
        }
        let Ok(body) = body.collect().await else {
            return crate::text(400, "the request body is incomplete");
        };
        let response = (self.handler)(Request::from_parts(head, body.to_bytes())).await;
        match fault {
            Some(fault) => self.apply_response_fault(fault, stream_id, response).await,
            None => response.map(full),
        }
    }

    async fn apply_response_fault(
        &self,
        fault: Fault,
        stream_id: u32,
        mut response: Response<Bytes>,
    ) -> Response<Body> {
        let shutdown = Termination::Shutdown {
            last_stream_id: stream_id,
        };
        match fault {
            Fault::ResetAfterRequest => self.send_command(Command::Terminate(Termination::Reset)),
            Fault::CloseAfterRequest => self.send_command(Command::Terminate(Termination::Close)),
            Fault::GoawayAfterRequest => self.send_command(Command::Terminate(shutdown)),
            Fault::ResetStreamAfterRequest => self.send_command(Command::ResetStream {
                stream_id,
                error_code: INTERNAL_ERROR,
            }),
            Fault::NoResponse => {}
            Fault::ResetDuringResponse => return self.send_half(response, Termination::Reset),
            Fault::CloseDuringResponse => return self.send_half(response, Termination::Close),
            Fault::CloseAfterResponse => return self.send_all(response, shutdown),
            Fault::StallAfterResponse => return self.send_all(response, Termination::Stall),
            Fault::KeepAliveTimeout => {
                let value = format!("timeout={}", KEEP_ALIVE_TIMEOUT.as_secs());
                let headers = response.headers_mut();
                headers.insert("keep-alive", value.parse().unwrap());
                return response.map(full);
            }
            _ => return response.map(full),
        }
        pending().await
    }

    fn send_all(&self, response: Response<Bytes>, termination: Termination) -> Response<Body> {
        let body = response.body().clone();
        self.send_command(Command::TerminateAfter(body, termination));
        response.map(full)
    }

    fn send_half(&self, mut response: Response<Bytes>, termination: Termination) -> Response<Body> {
        let first_half = response.body().slice(..response.body().len() / 2);
        self.send_command(Command::TerminateAfter(first_half.clone(), termination));
        response.headers_mut().remove(CONTENT_LENGTH);
        let frames = stream::iter([Ok(Frame::data(first_half))]).chain(stream::pending());
        response.map(|_| StreamBody::new(frames).boxed_unsync())
    }

    fn send_command(&self, command: Command) {
        // The peer may have closed the connection already.
        let _ = self.commands.send(command);
    }
}

/// Returns the command that ends the request before its delivery, if `fault` has one.
async fn apply_request_fault(
    fault: Option<Fault>,
    stream_id: u32,
    body: &mut Incoming,
) -> Option<Command> {
    match fault? {
        Fault::ResetAfterHead => Some(Command::Terminate(Termination::Reset)),
        Fault::StallAfterHead => Some(Command::Terminate(Termination::Stall)),
        Fault::ResetDuringBody => {
            body.frame().await;
            Some(Command::Terminate(Termination::Reset))
        }
        Fault::GoawayBeforeRequest => Some(Command::SendGoaway {
            last_stream_id: stream_id.saturating_sub(2),
        }),
        Fault::RefuseStream => Some(Command::ResetStream {
            stream_id,
            error_code: REFUSED_STREAM,
        }),
        Fault::PauseBeforeBody(duration) => {
            tokio::time::sleep(duration).await;
            None
        }
        _ => None,
    }
}
