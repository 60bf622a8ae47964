//! Parses Snowflake's responses to logins, renewals and logouts.

use serde::Deserialize;
use serde_json::Value;

use super::session::Session;

/// The tokens that end with their session. A response's other tokens outlive it.
const SESSION_KEYS: [&str; 2] = ["token", "sessionToken"];
const MASTER_KEY: &str = "masterToken";

/// The response to a login or a renewal.
pub(super) struct LoginReply(Value);

impl LoginReply {
    pub fn parse(body: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(body).map(Self)
    }

    /// Returns the session's tokens. There are none if the request failed.
    pub fn get_session(&self) -> Session {
        let get_token = |key: &str| {
            let token = self.0["data"][key].as_str();
            token.filter(|token| !token.is_empty()).map(str::to_owned)
        };
        Session {
            tokens: Vec::from_iter(SESSION_KEYS.into_iter().find_map(get_token)),
            masters: Vec::from_iter(get_token(MASTER_KEY)),
        }
    }

    /// Returns the body for the sandbox. Each token of the session is replaced with the result of
    /// `issue_handle`, and each longer-lived token with null.
    pub fn into_sealed_body(mut self, mut issue_handle: impl FnMut(&str) -> String) -> Vec<u8> {
        let data = self.0.get_mut("data").and_then(Value::as_object_mut);
        for (key, value) in data.into_iter().flatten() {
            let Some(token) = value.as_str() else {
                continue;
            };
            if key == MASTER_KEY || SESSION_KEYS.contains(&key.as_str()) {
                if !token.is_empty() {
                    *value = issue_handle(token).into();
                }
            } else if key.to_ascii_lowercase().ends_with("token") {
                *value = Value::Null;
            }
        }
        self.0.to_string().into_bytes()
    }
}

/// The fields of any response that report its result.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ReplyStatus {
    pub success: bool,
    code: Value,
}

impl ReplyStatus {
    /// A `body` that can't be parsed is a failure with no code.
    pub fn parse(body: &[u8]) -> Self {
        serde_json::from_slice(body).unwrap_or_default()
    }

    /// Returns whether the error code is one of `codes`.
    pub fn has_code(&self, codes: &[&str]) -> bool {
        codes.iter().any(|code| self.code == *code)
    }
}
