//! What each kind of service permits, and what the engine learns from its responses.
//!
//! [`Authorizer::authorize`] is the entry point for requests. A new kind of service needs a variant
//! of `policy::ServiceKind`, a module like `http_api`, a variant of each enum in `http_service`, and a
//! field in `store` if its responses issue state.

mod allowed_hosts;
mod api_host;
mod authorizer;
mod aws;
mod context;
mod database_sessions;
mod explain;
mod handle_epochs;
mod http_api;
mod http_service;
mod path_redaction;
pub mod postgres;
mod refusal_text;
mod remedy;
mod response;
mod routes;
mod seal;
pub mod snowflake;
mod source_identity;
mod store;

pub use authorizer::{Authorization, Authorizer, PendingRequest};
pub use explain::{Explanation, explain_request};
pub(crate) use http_service::Grant;
pub use http_service::{AuthorizedRequest, ReplicaUpdate, ServiceBinding};
pub(crate) use refusal_text::format_refusal;
pub(crate) use remedy::refuse_tunnel;
pub use response::{HandlerOutput, ResponseHandler, ServiceEvent};
pub use snowflake::{
    BrokerMetadata as CredentialMetadata, LogoutContext, LogoutQueue, PendingLogout,
};
pub use store::{SavedServices, ServiceStore};
