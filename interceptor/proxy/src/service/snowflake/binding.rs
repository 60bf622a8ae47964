//! The account of a Snowflake service, as the policy and the broker determine it.

use anyhow::bail;
use serde::{Deserialize, Serialize};

use crate::policy::{Account, Service, ServiceKind, SnowflakeSettings, StagePrefix, TokenKind};

/// What a broker returns besides the token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BrokerMetadata {
    pub account: Option<Account>,
    pub token_kind: Option<TokenKind>,
    pub stages: Vec<StagePrefix>,
}

/// The policy's settings merged with the broker's metadata.
#[derive(Clone, Serialize, Deserialize)]
pub struct Binding {
    /// `None` until a broker names it. The service then has no host.
    pub(super) account: Option<Account>,
    pub(super) token_kind: TokenKind,
    pub(super) stages: Vec<StagePrefix>,
    /// Changes whenever all sessions end. Requests and events of another epoch are stale.
    pub(super) epoch: u64,
}

impl Binding {
    pub(super) fn new(settings: &SnowflakeSettings, metadata: &BrokerMetadata, epoch: u64) -> Self {
        Self {
            account: (settings.account.clone()).or_else(|| metadata.account.clone()),
            token_kind: metadata.token_kind.unwrap_or(settings.token_kind),
            stages: [&settings.stages[..], &metadata.stages].concat(),
            epoch,
        }
    }

    /// Returns the epoch of the account's sessions and handles.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }
}

/// Fails if a Snowflake service among `services` has no account, or the same account as another.
/// Each service is paired with the metadata of its credential.
pub(crate) fn check_metadata(services: &[(&Service, BrokerMetadata)]) -> anyhow::Result<()> {
    let mut owners: Vec<(Account, &str)> = Vec::new();
    for (service, metadata) in services {
        let ServiceKind::Snowflake(settings) = &service.kind else {
            continue;
        };
        let name = &*service.name;
        let Some(account) = Binding::new(settings, metadata, 0).account else {
            bail!("the service {name} has no account: set `account`, or have the broker name it");
        };
        if let Some((_, owner)) = owners.iter().find(|(other, _)| *other == account) {
            bail!(
                "the services {owner} and {name} both resolve to the Snowflake account {}; \
                 an account can be in only one service",
                account.identifier()
            );
        }
        owners.push((account, name));
    }
    Ok(())
}
