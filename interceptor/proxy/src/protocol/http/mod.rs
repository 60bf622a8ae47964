//! HTTP/1.1, HTTP/2 and WebSocket. `pipeline` has the path of a request, as a list of phases.

mod aws_chunked_body;
mod half_close;
mod handled_body;
mod hop_by_hop;
mod http1_io;
mod http2_io;
mod http2_rejection;
mod method_override;
mod pipeline;
mod refusal;
mod request_body;
mod request_line;
mod response_body;
mod scan_driver;
mod scanned_body;
mod server;
mod websocket;

pub use http2_rejection::{is_rejection_callsite, observe_event};
pub(crate) use server::serve_connection;
