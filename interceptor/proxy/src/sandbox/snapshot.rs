//! One version of a sandbox's policy, with its credentials and upstream connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::container_sockets::create_socket_source;
use super::request_rate::RequestRates;
use super::resources::Resources;
use super::shared_matchers::SharedMatchers;
use crate::authz::{HandleKey, Permit};
use crate::base::refusal::Refusal;
use crate::credential::Credential;
use crate::dial::Dialer;
use crate::ipc::SandboxConfig;
use crate::policy::{Document, Limits, Policy};
use crate::scan::SecretMatcher;
use crate::service::Authorizer;
use crate::upstream::Pool;

/// An operation keeps the snapshot that authorized it. An update replaces the sandbox's.
pub(crate) struct PolicySnapshot {
    pub authorizer: Authorizer,
    /// In the order of the policy's services.
    pub credentials: Vec<Credential>,
    shared_matchers: SharedMatchers,
    pub pool: Arc<Pool>,
    request_rates: RequestRates,
    policy_version: u64,
}

impl PolicySnapshot {
    /// Returns the snapshot for `config`. It shares the pool of `earlier` if the policy is the same.
    pub(super) fn new(
        resources: &Resources,
        config: SandboxConfig,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let policy = Policy::from_stored(&serde_json::from_str::<Document>(config.policy.get())?)?;
        let pool = match earlier.filter(|it| it.policy_version == config.policy_version) {
            Some(earlier) => earlier.pool.clone(),
            None => {
                let dialer =
                    Dialer::new(&resources.egress, &policy.upstream, config.upstream_ca_pem)?;
                dialer.set_container_sockets(create_socket_source(resources, config.key));
                let own_sockets = earlier.map(|it| it.pool.socket_quota().own.clone());
                let sockets =
                    resources.create_socket_quota(own_sockets.unwrap_or_default(), &policy.limits);
                Pool::new(dialer, resources.workers.len(), sockets)
            }
        };
        ensure!(
            config.credentials.len() == policy.services.len(),
            "the numbers of credentials and services differ"
        );
        let request_rates =
            RequestRates::new(&policy.services, earlier.map(|it| &it.request_rates));
        let handle_key = HandleKey::new(&config.handle_key);
        let authorizer = Authorizer::new(policy, config.placeholders, handle_key, config.bindings)?;
        let services = authorizer
            .services()
            .iter()
            .map(|service| service.context());
        let credentials = (services.zip(config.credentials))
            .map(|(service, update)| {
                let issued = earlier.and_then(|earlier| {
                    let index = earlier
                        .authorizer
                        .find_service(&service.name)?
                        .context()
                        .index;
                    Some(earlier.credentials[index].issued_secrets().clone())
                });
                Credential::new(
                    service.name.clone(),
                    service.secret,
                    update,
                    issued.unwrap_or_default(),
                )
            })
            .collect();
        Ok(Self {
            authorizer,
            credentials,
            shared_matchers: SharedMatchers::default(),
            pool,
            request_rates,
            policy_version: config.policy_version,
        })
    }

    /// Returns a snapshot that has no credential and permits nothing.
    pub(super) fn to_empty(&self) -> Self {
        let policy = Policy {
            limits: *self.limits(),
            ..Policy::default()
        };
        let scanner = self.authorizer.placeholders();
        let (placeholders, handle_key) =
            (scanner.placeholders().clone(), scanner.handle_key().clone());
        Self {
            authorizer: Authorizer::new(policy, placeholders, handle_key, BTreeMap::new())
                .expect("only a service can lack a placeholder"),
            credentials: Vec::new(),
            shared_matchers: SharedMatchers::default(),
            pool: self.pool.clone_empty(),
            request_rates: RequestRates::default(),
            policy_version: u64::MAX,
        }
    }

    /// Returns the matcher for the response to the request of `permit`, if that must be scanned.
    pub fn get_matcher(&self, permit: &Permit) -> Option<Arc<SecretMatcher>> {
        if permit.is_host_shared {
            let indexes = self.authorizer.list_services_at(&permit.upstream);
            let matchers = indexes.filter_map(|index| self.credentials[index].get_matcher(permit));
            return (self.shared_matchers).join(&permit.upstream, matchers.collect());
        }
        let index = permit.scope.credential_index()?;
        let is_scanned = permit.scope.service_index().is_some() || !permit.injections.is_empty();
        is_scanned.then(|| self.credentials[index].get_matcher(permit))?
    }

    /// Counts the request of `permit`, or fails if that exceeds a service's `requests_per_minute`.
    pub fn check_request_rate(&self, permit: &Permit) -> Result<(), Refusal> {
        (permit.list_services()).try_for_each(|index| self.request_rates.count_request(index))
    }

    /// Returns the policy's limits.
    pub fn limits(&self) -> &Limits {
        self.authorizer.limits()
    }
}
