//! Reads the responses that open, renew and close sessions, before the sandbox does.

use std::sync::Arc;

use http::StatusCode;
use zeroize::Zeroizing;

use super::account::Snowflake;
use super::authorize::RequestKind;
use super::messages::{Change, Event};
use super::reply::{LoginReply, ReplyStatus};
use crate::authz::{HandleKind, IssuedSecret};
use crate::base::json_rewriter::refuse_unreadable_response;
use crate::base::refusal::Refusal;

/// Turns the response to a login, a renewal or a logout into an [`Event`], and replaces its
/// tokens with handles.
pub(crate) struct SessionReplyHandler {
    snowflake: Arc<Snowflake>,
    call: SessionCall,
    status: StatusCode,
    body: Zeroizing<Vec<u8>>,
}

enum SessionCall {
    Login,
    Renewal { presented_token: String },
    Logout { token: String },
}

impl SessionReplyHandler {
    /// Returns the handler, or `None` if a request of `kind` changes no session.
    pub fn for_request(snowflake: &Arc<Snowflake>, kind: &RequestKind) -> Option<Self> {
        let call = match kind {
            RequestKind::Login => SessionCall::Login,
            RequestKind::Renewal { session_token } => SessionCall::Renewal {
                presented_token: session_token.clone()?,
            },
            RequestKind::Logout { session_token } => SessionCall::Logout {
                token: session_token.clone(),
            },
            RequestKind::Query | RequestKind::Statement | RequestKind::Other => return None,
        };
        Some(Self {
            snowflake: snowflake.clone(),
            call,
            status: StatusCode::OK,
            body: Zeroizing::default(),
        })
    }

    /// Sets the status of the response.
    pub fn set_status(&mut self, status: StatusCode) {
        self.status = status;
    }

    /// Buffers the next `decoded` bytes of the body.
    pub fn process_chunk(&mut self, decoded: &[u8]) -> Result<(), Refusal> {
        let max_bytes = self.snowflake.context.policy.limits.parsed_body_bytes;
        if self.body.len() + decoded.len() > max_bytes {
            return Err(refuse_unreadable_response(format_args!(
                "it is longer than limits.parsed_body_bytes = {max_bytes}"
            )));
        }
        self.body.extend_from_slice(decoded);
        Ok(())
    }

    /// Returns the length of the body so far.
    pub fn buffered_bytes(&self) -> usize {
        self.body.len()
    }

    /// Writes the sandbox's body to `output`, and adds its tokens to `issued`. Returns the event
    /// for the response.
    pub fn finish(
        &mut self,
        output: &mut Vec<u8>,
        issued: &mut Vec<IssuedSecret>,
    ) -> Result<Option<Event>, Refusal> {
        let (snowflake, body) = (&self.snowflake, std::mem::take(&mut self.body));
        let presented_token = match &self.call {
            SessionCall::Login => None,
            SessionCall::Renewal { presented_token } => Some(presented_token.clone()),
            SessionCall::Logout { token } => {
                output.extend_from_slice(&body);
                let (is_closed, token) = (ReplyStatus::parse(&body).success, token.clone());
                return Ok(is_closed.then(|| snowflake.create_event(Change::Logout { token })));
            }
        };
        let reply = match LoginReply::parse(&body) {
            Ok(reply) => reply,
            // An error page from a load balancer.
            Err(_) if !self.status.is_success() => {
                output.extend_from_slice(&body);
                return Ok(None);
            }
            Err(_) => return Err(refuse_unreadable_response("it isn't JSON")),
        };
        let (session, handles) = (reply.get_session(), &snowflake.context.handles);
        let issue_handle = |token: &str| handles.issue(HandleKind::Session, "", token, issued);
        output.extend(reply.into_sealed_body(issue_handle));
        let change = match presented_token {
            _ if session.list_tokens().next().is_none() => return Ok(None),
            Some(presented_token) => Change::Renewal {
                presented_token,
                new_tokens: session,
            },
            None => Change::Login {
                session,
                used_tokens: snowflake.replica.take_used_tokens(),
            },
        };
        Ok(Some(snowflake.create_event(change)))
    }
}
