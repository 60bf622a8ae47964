//! The data types of a credential: its principal, its value and its cached state.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use super::token::Token;
use interceptor_proxy::policy::{Account, StagePrefix, TokenKind};

/// The identity for which a credential is fetched. It is passed to a broker or a command.
#[derive(Clone, Copy, Debug)]
pub struct Principal<'a> {
    /// The sandbox's id.
    pub sandbox: &'a str,
    /// The value of `--subject`.
    pub subject: Option<&'a str>,
}

/// A credential's cached state at one instant.
#[derive(Clone, Debug)]
pub struct CredentialState {
    /// The latest value and its expiry time, which may have passed. `None` if the credential is
    /// revoked or was never fetched. A fixed source's value expires in the year 9999.
    pub value: Option<(Arc<CredentialValue>, SystemTime)>,
    /// The tokens to scan responses for, newest first.
    pub recent_tokens: Vec<Arc<Token>>,
    /// Whether the source has revoked the credential.
    pub is_revoked: bool,
    /// The interval in which no fetch is due. `None` for a fixed source, which is never fetched.
    pub fresh: Option<Range<SystemTime>>,
}

/// A token and the metadata that its source returned with it.
#[derive(Debug)]
pub struct CredentialValue {
    /// The real token.
    pub token: Token,
    /// The Snowflake account, if the source named one.
    pub account: Option<Account>,
    /// The Snowflake token type, if the source named one.
    pub token_kind: Option<TokenKind>,
    /// The URL prefixes of the Snowflake stages that the source allows.
    pub stages: Vec<StagePrefix>,
}

impl From<Token> for CredentialValue {
    fn from(secret: Token) -> Self {
        Self {
            token: secret,
            account: None,
            token_kind: None,
            stages: Vec::new(),
        }
    }
}
