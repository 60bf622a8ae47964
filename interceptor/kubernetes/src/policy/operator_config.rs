//! The operator's settings, which the chart writes from its values.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use interceptor_proxy::base::host::Host;
use interceptor_proxy::policy::{BrokerAddress, Service, TokenSource};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::validation::validate_policy;

/// The parts of each sandbox's policy that a tenant cannot set.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OperatorConfig {
    /// The DNS suffix of Services, such as `cluster.local`.
    pub cluster_domain: String,
    /// The namespaces whose Services a policy in any namespace may allow.
    pub shared_namespaces: Vec<String>,
    /// Complete `[service.NAME]` tables, which a tenant selects by name.
    pub broker_services: BTreeMap<String, Map<String, Value>>,
    /// The hosts of the brokers in `broker_services`.
    #[serde(skip)]
    pub broker_hosts: Vec<Host>,
    /// The `[upstream]` table.
    pub upstream: Map<String, Value>,
    /// The `[limits]` table.
    pub limits: Map<String, Value>,
}

impl OperatorConfig {
    /// Reads and validates the JSON file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use the chart's values in {}", path.display()))
    }

    /// Parses and validates the JSON `text`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = serde_json::from_str(text)?;
        validate_policy(&config.build_base_policy())?;
        for (name, table) in &config.broker_services {
            let policy = validate_policy(&json!({ "service": { name: table } }))?;
            (config.broker_hosts).extend(policy.services.iter().filter_map(find_broker_host));
        }
        Ok(config)
    }

    /// Returns a policy that has the operator's tables, and allows nothing.
    pub fn build_base_policy(&self) -> Value {
        json!({ "upstream": self.upstream, "limits": self.limits })
    }
}

/// Returns the host of the broker of `service`, if it has one at a URL.
pub(super) fn find_broker_host(service: &Service) -> Option<Host> {
    let TokenSource::Broker(broker) = &service.token else {
        return None;
    };
    match &broker.address {
        BrokerAddress::Https(url) => url.host_str()?.parse().ok(),
        BrokerAddress::Socket(_) => None,
    }
}
