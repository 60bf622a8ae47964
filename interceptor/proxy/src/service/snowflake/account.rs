//! One Snowflake service of one sandbox, in the proxy.

use super::binding::{Binding, BrokerMetadata};
use super::messages::{Change, Event, ReplicaUpdate};
use super::replica::Replica;
use crate::base::host::{Endpoint, HTTPS_PORT, Host};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{Account, Routes, SnowflakeSettings, StagePrefix, TokenKind};
use crate::service::context::ServiceContext;

/// An account, the role that is pinned, and what the account has issued to the sandbox.
pub(crate) struct Snowflake {
    pub context: ServiceContext,
    pub(super) role: Option<String>,
    pub(super) user: Option<String>,
    pub(super) routes: Routes,
    pub(super) binding: Binding,
    pub(super) replica: Replica,
}

/// Returns the one endpoint at which `account` is dialed, whichever spelling the client uses.
pub(super) fn get_endpoint(account: &Account) -> Endpoint {
    Endpoint {
        host: account.host().clone(),
        port: HTTPS_PORT,
    }
}

impl Snowflake {
    /// Without the supervisor's `state`, the service has only its `settings`.
    pub fn new(
        context: ServiceContext,
        settings: SnowflakeSettings,
        state: Option<(Binding, ReplicaUpdate)>,
    ) -> Self {
        let (binding, contents) = state.unwrap_or_else(|| {
            let binding = Binding::new(&settings, &BrokerMetadata::default(), 0);
            (binding, ReplicaUpdate::default())
        });
        let replica = Replica::default();
        replica.apply_update(contents);
        Self {
            context,
            role: settings.role,
            user: settings.user,
            routes: settings.routes,
            binding,
            replica,
        }
    }

    /// Returns the account's endpoint.
    pub fn get_upstream(&self) -> Option<Endpoint> {
        self.binding.account.as_ref().map(get_endpoint)
    }

    /// Returns whether `endpoint` is the account's, in any spelling.
    pub fn serves(&self, endpoint: &Endpoint) -> bool {
        let account = self.binding.account.as_ref();
        endpoint.port == HTTPS_PORT && account.is_some_and(|it| it.matches_host(&endpoint.host))
    }

    /// Returns whether `is_match` accepts a host of the account, its stages or its results.
    pub fn has_endpoint(&self, is_match: impl Fn(&Host, u16) -> bool) -> bool {
        let mut account_hosts = self.binding.account.iter().flat_map(Account::hosts);
        account_hosts.any(|host| is_match(host, HTTPS_PORT))
            || self.has_storage(|endpoint| is_match(&endpoint.host, endpoint.port))
    }

    /// Returns whether `is_match` accepts an endpoint of a stage or of an unexpired result.
    pub(super) fn has_storage(&self, is_match: impl Fn(&Endpoint) -> bool) -> bool {
        (self.binding.stages.iter()).any(|stage| is_match(stage.endpoint()))
            || self
                .replica
                .result_urls
                .read()
                .list_endpoints()
                .any(is_match)
    }

    /// Returns the endpoints of the account, its stages and its results.
    pub fn list_endpoints(&self) -> Vec<Endpoint> {
        let account_hosts = self.binding.account.iter().flat_map(Account::hosts);
        let mut endpoints = Vec::from_iter(account_hosts.map(|host| Endpoint {
            host: host.clone(),
            port: HTTPS_PORT,
        }));
        endpoints.extend(
            self.binding
                .stages
                .iter()
                .map(StagePrefix::endpoint)
                .cloned(),
        );
        endpoints.extend(self.replica.result_urls.read().list_endpoints().cloned());
        endpoints
    }

    /// Returns whether the sessions of `earlier` are still open.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.binding.epoch == earlier.binding.epoch
    }

    /// Applies the supervisor's `update`.
    pub fn apply_update(&self, update: ReplicaUpdate) {
        self.replica.apply_update(update);
    }

    pub(super) fn create_event(&self, change: Change) -> Event {
        let epoch = self.binding.epoch;
        Event { epoch, change }
    }

    /// Returns the name of the token's kind in a login.
    pub(super) fn get_authenticator(&self) -> &'static str {
        match self.binding.token_kind {
            TokenKind::KeyPairJwt => "SNOWFLAKE_JWT",
            TokenKind::OAuth | TokenKind::Pat => self.get_token_type(),
        }
    }

    /// Returns the name of the token's kind in the REST API's header.
    pub(super) fn get_token_type(&self) -> &'static str {
        match self.binding.token_kind {
            TokenKind::OAuth => "OAUTH",
            TokenKind::Pat => "PROGRAMMATIC_ACCESS_TOKEN",
            TokenKind::KeyPairJwt => "KEYPAIR_JWT",
        }
    }

    /// Refuses a request that names another account than the sandbox's.
    pub(super) fn check_account_name(&self, account_name: &str) -> Result<(), Refusal> {
        let account = self.binding.account.as_ref();
        if account.is_some_and(|account| account.matches_account_name(account_name)) {
            return Ok(());
        }
        Err(Reason::HostMismatch.with_message(format!(
            "the request names another account than this sandbox's, which is {}",
            account.map_or("unknown", Account::identifier)
        )))
    }
}
