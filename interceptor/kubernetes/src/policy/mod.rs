//! Translates a tenant's SandboxPolicy into the engine's policy. It does no I/O.

mod broker_hosts;
mod cluster_service;
mod crd;
mod json_list;
mod operator_config;
mod tenant_keys;
#[cfg(test)]
mod tests;
mod validation;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub use cluster_service::ClusterService;
pub use crd::build_crd;
pub use operator_config::OperatorConfig;
use tenant_keys::{ALLOW_KEYS, SPEC_KEYS, check_keys, translate_service};
pub use tenant_keys::{SecretKey, is_object_name};
use validation::validate_policy;

/// Stands for a Secret's token while a policy is validated.
const VALIDATION_TOKEN: &str = "token-for-validation";
/// Every node's agent validates every policy.
const MAX_SPEC_BYTES: usize = 64 * 1024;
/// Each needs a connection to the API server, for each pod.
const MAX_WATCHED_OBJECTS: usize = 32;

/// A valid SandboxPolicy, without the contents of the Secrets and Services that it names.
pub struct PolicyTemplate {
    /// The service accounts whose pods may use it.
    pub service_accounts: Vec<String>,
    /// The source of each token that is in a Secret, by service name.
    pub secrets: BTreeMap<String, SecretKey>,
    /// The Kubernetes Services that it allows.
    pub cluster_services: Vec<ClusterService>,
    /// The ports of `allow.inbound`.
    pub inbound: Vec<u16>,
    /// The engine's policy, in which the tokens of `secrets` have yet to be set.
    pub policy: Value,
}

impl PolicyTemplate {
    /// Validates the `spec` of a SandboxPolicy in `namespace`.
    pub fn parse(spec: &Value, namespace: &str, config: &OperatorConfig) -> Result<Self> {
        let byte_count = spec.to_string().len();
        ensure!(
            byte_count <= MAX_SPEC_BYTES,
            "spec: it has {byte_count} bytes as JSON, and the limit is {MAX_SPEC_BYTES}"
        );
        let spec = check_keys(spec, &SPEC_KEYS, "spec")?;
        let service_accounts = spec.get("serviceAccounts");
        let service_accounts = service_accounts.and_then(|names| Vec::deserialize(names).ok());
        let service_accounts = service_accounts
            .context("spec.serviceAccounts: list the service accounts that may use this policy")?;

        let (mut services, mut secrets) = (Map::new(), BTreeMap::new());
        let tenant_services = spec.get("service").unwrap_or(&Value::Null);
        ensure!(
            tenant_services.is_object() || tenant_services.is_null(),
            "spec.service: expected a map from names to services"
        );
        for (name, table) in tenant_services.as_object().into_iter().flatten() {
            let (table, secret) = translate_service(name, table, config)?;
            services.insert(name.clone(), table.into());
            secrets.extend(secret.map(|secret| (name.clone(), secret)));
        }
        let mut policy = config.build_base_policy();
        policy["service"] = services.into();
        policy["allow"] = match spec.get("allow") {
            Some(allow) => check_keys(allow, &ALLOW_KEYS, "spec.allow")?.clone().into(),
            None => json!({}),
        };
        for name in secrets.keys() {
            set_token(&mut policy, name, VALIDATION_TOKEN);
        }
        // This comes before the aliases, so that an error has the tenant's own indices.
        validate_policy(&policy)?;
        let cluster_services =
            cluster_service::add_aliases(&mut policy, secrets.keys(), namespace, config)?;
        let object_count = secrets.len() + cluster_services.len();
        ensure!(
            object_count <= MAX_WATCHED_OBJECTS,
            "spec: it names {object_count} Secrets and Services, and the limit is {MAX_WATCHED_OBJECTS}"
        );
        let validated = validate_policy(&policy)?;
        broker_hosts::check_hosts(
            &validated,
            &secrets,
            &cluster_services,
            &config.broker_hosts,
        )?;
        broker_hosts::allow_private_brokers(&validated, &mut policy);
        Ok(Self {
            inbound: validated.allow.inbound,
            service_accounts,
            secrets,
            cluster_services,
            policy,
        })
    }
}

/// Sets the token of the service `name` in the engine's `policy`.
pub fn set_token(policy: &mut Value, name: &str, token: &str) {
    policy["service"][name]["token"] = json!({ "value": token });
}
