//! PostgreSQL's wire protocol. There are two logins: the client's to the engine, with the
//! placeholder, and the engine's to the server. After them, messages are relayed unchanged.

mod cancel;
mod channel_binding;
mod client;
mod error;
mod relay;
mod session;
mod upstream;
mod wire;

pub(crate) use channel_binding::hash_certificate;
pub(crate) use client::{Client, Negotiation, negotiate_encryption, read_startup_packet};
pub(crate) use session::serve_client;
