//! Fetches real tokens from their sources, caches them and refreshes them.
//!
//! A source returns a `Lease`: a value and its validity. `state` computes when the next fetch is
//! due and which result callers get until then. `cache` runs the fetches.

mod aws_keys;
mod aws_role;
mod blocking;
mod broker;
mod cache;
mod command;
mod dotenv;
mod error;
mod fetch_counts;
mod file;
mod history;
mod http;
mod inotify;
mod json;
mod lease;
mod manager;
mod mint;
mod oauth;
mod paste_error;
mod response;
mod snapshot;
mod source;
mod state;
mod token;
mod token_endpoint;
mod token_store;
mod value;

pub use aws_keys::read_source_keys;
pub use error::CredentialError;
pub use fetch_counts::get_fetch_counts;
pub use lease::LeaseHandover;
pub use manager::{Credential, CredentialManager, CredentialOptions};
pub use snapshot::CredentialSnapshot;
pub use token::Token;
pub use value::{CredentialState, CredentialValue, Principal};

#[cfg(test)]
mod tests;
