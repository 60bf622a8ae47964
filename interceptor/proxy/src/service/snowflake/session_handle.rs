//! Resolves the handles that stand for session tokens and master tokens in requests.
//!
//! A session that an earlier release opened has its real tokens in the sandbox. Those are accepted
//! as they are, until the session ends.

use bytes::Bytes;
use http::header::AUTHORIZATION;

use super::account::Snowflake;
use crate::authz::head::AUTHORIZATION_LABEL;
use crate::authz::json_object::JsonObject;
use crate::authz::{HandleKind, InjectionTarget, IssuedSecret, Permit};
use crate::base::refusal::{Reason, Refusal};

const OLD_TOKEN_KEY: &str = "oldSessionToken";

impl Snowflake {
    /// Returns the secret if `presented`, the token in the `Authorization` header, is a session's
    /// handle. The injection that replaces the header is then added to `permit`.
    pub(super) fn resolve_session_header(
        &self,
        presented: &str,
        permit: &mut Permit,
    ) -> Result<Option<IssuedSecret>, Refusal> {
        let Some(issued) = self.resolve_session_handle(presented)? else {
            return Ok(None);
        };
        let parts = (
            Bytes::from_static(b"Snowflake Token=\""),
            Bytes::from_static(b"\""),
        );
        let target = InjectionTarget::Header(AUTHORIZATION);
        let injection = (self.context).create_injection(target, AUTHORIZATION_LABEL, parts);
        permit
            .injections
            .push(injection.with_issued(issued.clone()));
        Ok(Some(issued))
    }

    /// Refuses a token request unless its `body` renews one of the sandbox's own sessions. Adds
    /// the injection of the old session token to `permit`.
    pub(super) fn authorize_renewal(
        &self,
        mut body: JsonObject<'_>,
        permit: &mut Permit,
    ) -> Result<(), Refusal> {
        let presented = body.get_string(OLD_TOKEN_KEY)?;
        let issued = match &presented {
            Some(text) if body.has_exact_key(OLD_TOKEN_KEY) => self.resolve_session_handle(text)?,
            _ => None,
        };
        if issued.is_some() {
            body.mark_injection_point(OLD_TOKEN_KEY);
        }
        self.context.check_document(&body)?;
        if !body.has_exact_key("requestType")
            || body.get_string("requestType")?.as_deref() != Some("RENEW")
        {
            return Err(Reason::RouteNotAllowed
                .with_message("a sandbox may renew its session, but not be issued other tokens"));
        }
        if presented.is_some_and(|it| !self.replica.use_token(get_token(&it, issued.as_ref()))) {
            return Err(Refusal::foreign_credential(OLD_TOKEN_KEY, "Snowflake"));
        }
        if let Some((issued, parts)) = issued.zip(body.serialize_around_marker()) {
            let label = "json:oldSessionToken";
            let injection = (self.context).create_injection(InjectionTarget::Body, label, parts);
            permit.injections.push(injection.with_issued(issued));
        }
        Ok(())
    }

    fn resolve_session_handle(&self, text: &str) -> Result<Option<IssuedSecret>, Refusal> {
        (self.context.handles).resolve(text.as_bytes(), HandleKind::Session, |_| true)
    }
}

/// Returns the real token: that of `issued` if `presented` is a handle, and otherwise `presented`.
pub(super) fn get_token<'t>(presented: &'t str, issued: Option<&'t IssuedSecret>) -> &'t str {
    issued.map_or(presented, |issued| issued.secret.expose_session_token())
}
