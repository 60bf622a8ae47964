//! The protocols that a sandbox's connections carry. Each authorizes and audits its work through
//! an [`Operation`](crate::sandbox::Operation) or, for a lookup, through the sandbox.

pub mod dns;
pub mod http;
pub mod postgres;
pub mod tcp;
