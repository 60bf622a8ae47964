//! Classifies a request that got no response: whether the upstream can have processed it.

use std::error::Error;
use std::fmt::Display;
use std::io;

use super::status::ConnectionStatus;
use crate::base::buffer_sizes::{HTTP1_BUFFER_BYTES, MAX_HTTP1_HEADER_COUNT, PING_TIMEOUT};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal, Retry};
use crate::dial::CLIENT_CERTIFICATE_CAUSE;

/// The cause of an attempt that got no response head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// A GOAWAY's last stream id is below this stream's: unprocessed (RFC 9113, 8.7).
    GoAway,
    /// REFUSED_STREAM: unprocessed.
    RefusedStream,
    /// The server reset the stream with another code.
    StreamReset,
    /// The connection ended before the first byte of the response.
    Disconnected,
    /// Written data stayed unacknowledged or unread for `body_timeout`.
    WriteTimeout,
    PingTimeout,
    /// The response was malformed or incomplete, or the request's body failed.
    Other,
}

impl Failure {
    /// Classifies `error`. `has_partial_response` means that part of an HTTP/1 response was read.
    pub fn classify(error: &hyper::Error, has_partial_response: bool) -> Self {
        let h2_error = find_cause::<h2::Error>(error);
        if error.is_timeout() {
            return Self::PingTimeout;
        }
        if find_io_kind(error) == Some(io::ErrorKind::TimedOut) {
            return Self::WriteTimeout;
        }
        if error.is_user() || error.is_parse() || has_partial_response {
            return Self::Other;
        }
        match h2_error {
            None => Self::Disconnected,
            Some(error) if error.is_io() => Self::Disconnected,
            Some(error) if !error.is_remote() => Self::Other,
            // h2 gives a received GOAWAY only to the streams above its last stream id.
            Some(error) if error.is_go_away() => Self::GoAway,
            Some(error) if error.reason() == Some(h2::Reason::REFUSED_STREAM) => {
                Self::RefusedStream
            }
            Some(_) => Self::StreamReset,
        }
    }

    /// Returns the refusal for `error` on a connection to `origin`. `was_reused` means that the
    /// same client connection sent the previous request on it.
    pub fn into_refusal(self, origin: &Origin, error: &hyper::Error, was_reused: bool) -> Refusal {
        match self {
            Self::GoAway | Self::RefusedStream => {
                create_connection_refusal(origin, &"the server refused the stream")
                    .with_retry(Retry::Unprocessed)
            }
            Self::StreamReset | Self::Disconnected => create_connection_refusal(origin, error)
                .with_retry(Retry::Disconnected { was_reused }),
            Self::WriteTimeout => Reason::UpstreamUnreachable.with_message(format!(
                "{} accepted no request data for longer than body_timeout",
                origin.endpoint
            )),
            Self::PingTimeout => create_connection_refusal(
                origin,
                &format_args!("an HTTP/2 PING got no reply within {PING_TIMEOUT:?}"),
            ),
            Self::Other if error.is_parse_too_large() => create_connection_refusal(
                origin,
                &format_args!(
                    "the response's head is over the limit of {MAX_HTTP1_HEADER_COUNT} headers or \
                     {HTTP1_BUFFER_BYTES} bytes"
                ),
            ),
            Self::Other => create_connection_refusal(origin, error),
        }
    }
}

/// Returns the refusal for `error` on an established connection to `origin`.
pub fn create_connection_refusal(origin: &Origin, error: &dyn Display) -> Refusal {
    Reason::UpstreamUnreachable.with_message(format!(
        "the connection to {} failed: {error}",
        origin.endpoint
    ))
}

/// Returns the refusal for a failed connection to `origin`, if its `status` shows that the server
/// asked for a client certificate and then sent no data.
pub(super) fn find_certificate_refusal(
    origin: &Origin,
    status: &ConnectionStatus,
) -> Option<Refusal> {
    (status.has_certificate_request() && !status.has_received())
        .then(|| create_connection_refusal(origin, &CLIENT_CERTIFICATE_CAUSE))
}

fn find_io_kind(error: &hyper::Error) -> Option<io::ErrorKind> {
    let cause = find_cause::<io::Error>(error).or_else(|| find_cause::<h2::Error>(error)?.get_io());
    cause.map(io::Error::kind)
}

fn find_cause<E: Error + 'static>(error: &hyper::Error) -> Option<&E> {
    std::iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref())
}
