//! Replaces the credentials that an HTTP API issues with handles.
//!
//! - Only a response to a request that carried one of the service's credentials is sealed.
//! - A value that the sandbox sent is relayed unchanged. As a handle, it would make the engine
//!   inject somebody else's token.
//! - If it is unknown whose credential a value is, it becomes a handle that nothing accepts.

mod audience;
mod grant;
mod handler;
mod plan;
mod remedy;
mod sealer;
mod sent_text;

pub(super) use audience::{HandleUse, list_body_handle_fields, list_head_handle_fields};
pub(super) use handler::SealHandler;
pub(super) use plan::{SealPlan, SealedRequest};
pub(super) use remedy::explain_misuse;
