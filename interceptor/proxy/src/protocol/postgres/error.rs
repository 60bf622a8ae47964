//! The ways in which a login fails, and the `ErrorResponse` that reports each.

use super::wire::{ERROR_RESPONSE, append_message};
use crate::base::refusal::{Reason, Refusal, Retry};
use crate::service::format_refusal;

/// Why a connection got no session.
pub(crate) enum LoginError {
    /// The client has closed its connection.
    Disconnected,
    Refused(Refusal),
    /// The body of the server's `ErrorResponse`. Drivers retry some of them, so it is relayed.
    Rejected(Vec<u8>),
}

impl From<Refusal> for LoginError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl LoginError {
    /// Returns the refusal for the audit log, and the message for the client.
    pub(super) fn into_report(self) -> Option<(Refusal, Vec<u8>)> {
        let mut message = Vec::new();
        let refusal = match self {
            Self::Disconnected => return None,
            Self::Refused(refusal) => {
                append_refusal(&mut message, &refusal);
                refusal
            }
            Self::Rejected(body) => {
                append_message(&mut message, ERROR_RESPONSE, &[&body]);
                let mut fields = body.split(|byte| *byte == 0);
                let code = fields.find_map(|field| field.strip_prefix(b"C")?.get(..5));
                Reason::UpstreamUnreachable.with_message(format!(
                    "the server rejected the login with SQLSTATE {}",
                    code.unwrap_or(b"unknown").escape_ascii()
                ))
            }
        };
        Some((refusal, message))
    }
}

/// Appends `refusal` as an `ErrorResponse` that ends the session.
pub(super) fn append_refusal(output: &mut Vec<u8>, refusal: &Refusal) {
    let (text, code) = (format_refusal(refusal), get_sqlstate(refusal));
    let mut fields = format!("SFATAL\0VFATAL\0C{code}\0M{text}\0");
    if let Some(remedy) = &refusal.remedy {
        fields += &format!("HTo allow it, add to the policy: {remedy}\0");
    }
    append_message(output, ERROR_RESPONSE, &[fields.as_bytes(), b"\0"]);
}

/// Returns the code that a server has for the same kind of failure, by which drivers retry.
fn get_sqlstate(refusal: &Refusal) -> &'static str {
    match (refusal.reason, refusal.retry) {
        // invalid_password
        (Reason::ForeignCredential, _) => "28P01",
        // insufficient_privilege
        (Reason::PlaceholderMisuse, _) => "42501",
        // protocol_violation
        (Reason::MalformedRequest, _) => "08P01",
        // too_many_connections
        (Reason::LimitExceeded, _) => "53300",
        // invalid_authorization_specification
        (_, Retry::Never) => "28000",
        // connection_failure
        _ => "08006",
    }
}
