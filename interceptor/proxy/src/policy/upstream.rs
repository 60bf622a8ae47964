//! The `[upstream]` table: connection settings for private links, private CAs and tests. It does
//! not allow any host.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::error::PolicyError;
use super::text::OneOrMany;
use crate::base::host::{Address, Endpoint, Host, HostPattern};

/// The validated `[upstream]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Upstream {
    /// Root certificates to trust in addition to the system's.
    pub ca_file: Option<PathBuf>,
    /// Sorted from most to least specific.
    connect_to: Vec<(Address<HostPattern>, Address<Host>)>,
    private: Vec<HostPattern>,
}

impl Upstream {
    /// Returns the `connect_to` target for `endpoint`, if there is one.
    pub fn find_connect_target(&self, endpoint: &Endpoint) -> Option<Endpoint> {
        let mut entries = self.connect_to.iter();
        let (_, target) = entries.find(|(source, _)| {
            source.host.matches(&endpoint.host)
                && source.port.is_none_or(|port| port == endpoint.port)
        })?;
        Some(target.to_endpoint(endpoint.port))
    }

    /// Describes each entry of `connect_to` and `private`, for a user who approves the policy.
    pub fn describe_overrides(&self) -> Vec<String> {
        let targets = self.connect_to.iter();
        let targets = targets.map(|(source, target)| format!("connect to {target} for {source}"));
        let hosts = self.private.iter();
        let hosts = hosts.map(|host| format!("reach {host} at a loopback or private address"));
        targets.chain(hosts).collect()
    }

    /// Returns whether `private` allows `host` to resolve to a loopback, link-local or private
    /// address.
    pub fn allows_private_address(&self, host: &Host) -> bool {
        self.private.iter().any(|pattern| pattern.matches(host))
    }
}

/// Connection settings for private links, private CAs and tests. They do not allow any host.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, like [upstream]")]
#[schemars(rename = "Upstream")]
pub(super) struct UpstreamTable {
    /// PEM certificates to trust in addition to the system's.
    pub ca_file: Option<PathBuf>,
    /// Maps a host to another "host:port" to connect to. The certificate is still verified against
    /// the original host.
    connect_to: BTreeMap<String, Address<Host>>,
    /// Hosts that may resolve to a loopback, link-local or private address.
    #[schemars(with = "OneOrMany<Address<HostPattern>>")]
    private: Vec<Address<HostPattern>>,
}

impl UpstreamTable {
    /// Validates the table.
    pub fn build(&self) -> Result<Upstream, PolicyError> {
        let mut targets = BTreeMap::new();
        for (key, target) in &self.connect_to {
            let create_error =
                |message: String| PolicyError::at_key(key, message).prepend_key("connect_to");
            let source = key.parse::<Address<HostPattern>>();
            let source =
                normalize_account_host(&source.map_err(|error| create_error(error.to_string()))?);
            if targets.entry(source).or_insert_with(|| target.clone()) != target {
                return Err(create_error(
                    "this host is listed with two targets".to_owned(),
                ));
            }
        }
        let mut connect_to: Vec<_> = targets.into_iter().collect();
        connect_to
            .sort_by_key(|(source, _)| (source.host.specificity_rank(), source.port.is_none()));
        if self.ca_file.as_ref().is_some_and(|path| path.is_relative()) {
            let message = "the path must be absolute when there is no policy file";
            return Err(PolicyError::at_key("ca_file", message));
        }
        Ok(Upstream {
            ca_file: self.ca_file.clone(),
            connect_to,
            private: self
                .private
                .iter()
                .map(|entry| normalize_account_host(entry).host)
                .collect(),
        })
    }
}

/// Returns `entry` with a Snowflake host in its hyphenated form, which is the one that the engine
/// connects to.
fn normalize_account_host(entry: &Address<HostPattern>) -> Address<HostPattern> {
    let mut entry = entry.clone();
    if let HostPattern::Exact(host) = &mut entry.host
        && let Some(account) = Account::from_host(host)
    {
        *host = account.host().clone();
    }
    entry
}
