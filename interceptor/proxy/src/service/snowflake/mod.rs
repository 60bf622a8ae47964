//! Everything that is particular to Snowflake, except its policy keys and kit files.
//!
//! In the proxy, `authorize` decides requests, and `session_reply` and `result_handler` read
//! responses. What they learn goes to the supervisor as an [`Event`]. There, `store` keeps it and
//! `logout_queue` closes sessions upstream. Each change returns as a [`ReplicaUpdate`].

mod account;
mod api_route;
mod authorize;
mod binding;
mod internal_stage;
mod login;
mod logout;
mod logout_queue;
mod messages;
mod refusal;
mod replica;
mod reply;
mod rest_api;
mod result_handler;
mod result_parser;
mod result_urls;
mod role;
mod session;
mod session_handle;
mod session_reply;
mod session_scope;
mod stage;
mod stage_credential;
mod storage;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use account::Snowflake;
pub(super) use authorize::RequestKind;
pub(super) use binding::check_metadata;
pub use binding::{Binding, BrokerMetadata};
pub use logout_queue::{LogoutContext, LogoutQueue, PendingLogout};
pub use messages::{Event, ReplicaUpdate};
pub(super) use refusal::{MISUSE_ADVICE, render_refusal};
pub(super) use result_handler::ResultHandler;
pub(super) use session_reply::SessionReplyHandler;
pub(super) use store::{SavedStore, Store};
