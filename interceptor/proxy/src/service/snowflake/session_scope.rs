//! The settings that decide whose session a login opens.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::policy::{Account, SnowflakeSettings, TokenSource};
use crate::service::source_identity::identify_source;

/// The account, role, user and token source that sessions were opened under. It holds no token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SessionScope {
    account: Account,
    role: Option<String>,
    /// Upper case, because Snowflake's login names are case-insensitive.
    user: Option<String>,
    token_source: Value,
}

impl SessionScope {
    pub fn new(account: Account, settings: &SnowflakeSettings, source: &TokenSource) -> Self {
        Self {
            account,
            role: settings.role.clone(),
            user: settings.user.as_deref().map(str::to_uppercase),
            token_source: identify_source(source),
        }
    }

    /// Returns whether a session that was opened under `earlier` may stay open under `self`.
    pub fn keeps_sessions_of(&self, earlier: &Self) -> bool {
        self.account == earlier.account
            && (self.role.is_none() || self.role == earlier.role)
            && self.user == earlier.user
            && self.token_source == earlier.token_source
    }
}
