//! Keeps a tenant's hosts apart from the brokers, and from the services that get their tokens.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use interceptor_proxy::base::host::Host;
use interceptor_proxy::policy::{Policy, ServiceKind, list_endpoints};
use serde_json::{Value, json};

use super::cluster_service::ClusterService;
use super::json_list::list_items;
use super::operator_config::find_broker_host;
use super::tenant_keys::SecretKey;

/// Lets the engine reach the brokers of `policy` at private addresses. `json` is its JSON form.
pub(super) fn allow_private_brokers(policy: &Policy, json: &mut Value) {
    let mut hosts = list_items(json["upstream"].get("private")).to_vec();
    let brokers = policy.services.iter().filter_map(find_broker_host);
    hosts.extend(brokers.map(|host| json!(host)));
    json["upstream"]["private"] = hosts.into();
}

/// Fails if a pod could reach one of `broker_hosts`, which may trust the node's address. Also fails
/// if a tenant's service, which is one in `secrets`, shares a host with a broker's service: its
/// fields and routes would take part in requests that carry the broker's token.
pub(super) fn check_hosts(
    policy: &Policy,
    secrets: &BTreeMap<String, SecretKey>,
    cluster_services: &[ClusterService],
    broker_hosts: &[Host],
) -> Result<()> {
    for service in (policy.services.iter()).filter(|it| secrets.contains_key(&*it.name)) {
        // Otherwise the URL in the Secret would select a host that is not checked here.
        ensure!(
            !matches!(&service.kind, ServiceKind::Postgres(it) if it.endpoint.is_none()),
            "spec.service.{}: `host` is missing; add the host and port of the Secret's URL",
            service.name
        );
    }
    let list_service_hosts = |is_tenant_service: bool| -> BTreeSet<Host> {
        let services = policy.services.iter();
        services
            .filter(|service| secrets.contains_key(&*service.name) == is_tenant_service)
            .flat_map(list_endpoints)
            .map(|(_, endpoint)| endpoint.host)
            .collect()
    };
    let tenant_hosts = list_service_hosts(true);
    for host in list_service_hosts(false) {
        ensure!(
            !tenant_hosts.contains(&host),
            "spec.service: a broker's service can't share the host {host} with a Secret's"
        );
    }
    for host in broker_hosts {
        let is_reachable = tenant_hosts.contains(host)
            || (policy.allow.hosts.iter()).any(|entry| entry.pattern.matches(host))
            || policy.allow.tcp.iter().any(|entry| entry.host == *host)
            || cluster_services.iter().any(|it| it.has_alias(host));
        ensure!(!is_reachable, "spec: it allows {host}, which is a broker");
    }
    Ok(())
}
