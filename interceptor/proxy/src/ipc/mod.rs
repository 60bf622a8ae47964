//! The protocol between the supervisor and a proxy process.
//!
//! The supervisor sends [`Command`]s and the proxy sends [`Request`]s, on one Unix stream socket.
//! Each side handles messages in the order in which they were sent.

mod channel;
mod frame;
mod messages;

pub use channel::{Caller, Receiver, Responder, open_channel};
pub use messages::{
    Command, PROTOCOL_VERSION, ProxySettings, ProxyStatus, RefusalReport, Request, ResourceUsage,
    SandboxConfig, SandboxKey, StoredAuthority,
};
