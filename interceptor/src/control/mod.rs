//! The control API over HTTP: its server, its client and its OpenAPI document.

mod call_tracker;
mod client;
mod daemon;
mod listeners;
pub mod openapi;
mod replacement;
mod route;
mod server;
mod status;

pub use client::Client;
pub use daemon::{Options, serve};
