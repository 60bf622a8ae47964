//! Kubernetes Services among a policy's hosts.
//!
//! A pod has no DNS search path, so the policy lists each of a Service's names. The engine connects
//! to the Service's cluster IP and resolves nothing: a tenant could point the DNS name of an
//! ExternalName Service at the node's loopback interface.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use interceptor_proxy::base::host::{Address, Host};
use serde_json::{Value, json};

use super::json_list::list_items;
use super::operator_config::OperatorConfig;
use super::tenant_keys::is_object_name;

/// A Service that a policy allows.
#[derive(Debug, PartialEq)]
pub struct ClusterService {
    pub namespace: String,
    pub name: String,
    /// The host names by which the pod reaches it.
    aliases: Vec<String>,
    /// Whether its namespace is in the operator's `sharedNamespaces`.
    is_shared: bool,
}

impl ClusterService {
    /// Returns the Service that `host` names in a policy of `own_namespace`, if it names one.
    fn from_host(
        host: &Host,
        own_namespace: &str,
        config: &OperatorConfig,
    ) -> Result<Option<Self>> {
        let domain_suffix = format!(".{}", config.cluster_domain);
        let text = host.as_str();
        let labels = Vec::from_iter(text.strip_suffix(&domain_suffix).unwrap_or(text).split('.'));
        let (name, namespace) = match labels[..] {
            [name] if name == text && !host.is_loopback() => (name, own_namespace),
            [name, namespace, "svc"] => (name, namespace),
            _ => return Ok(None),
        };
        if !is_object_name(name) {
            return Ok(None);
        }
        let is_shared = config.shared_namespaces.iter().any(|it| it == namespace);
        ensure!(
            namespace == own_namespace || is_shared,
            "the Service {name} is in the namespace {namespace}, which is not in the operator's \
             sharedNamespaces"
        );
        let mut aliases = Vec::from(
            ["", ".svc", &format!(".svc{domain_suffix}")]
                .map(|it| format!("{name}.{namespace}{it}")),
        );
        aliases.extend((namespace == own_namespace).then(|| name.to_owned()));
        // A namespace's name can be a number, which is not the end of a valid host.
        aliases.retain(|alias| alias.parse::<Host>().is_ok());
        Ok(Some(Self {
            namespace: namespace.into(),
            name: name.into(),
            aliases,
            is_shared,
        }))
    }

    /// Returns whether `host` is one of its names.
    pub(super) fn has_alias(&self, host: &Host) -> bool {
        self.aliases.iter().any(|alias| alias == host.as_str())
    }

    /// Makes the engine's `policy` connect to the TCP ports of the Service whose spec is `spec`.
    /// An operator's `connect_to` entry with the same host and port is kept.
    pub fn add_connect_targets(&self, policy: &mut Value, spec: &Value) -> Result<()> {
        let address = (spec["clusterIP"].as_str()).and_then(|text| text.parse::<IpAddr>().ok());
        let address = address.context("it has no cluster IP")?;
        // Without a selector, its endpoints could be any addresses that the node can reach.
        let has_selector = spec["selector"]
            .as_object()
            .is_some_and(|it| !it.is_empty());
        ensure!(has_selector || self.is_shared, "it has no selector");
        let ports = list_items(spec.get("ports")).iter();
        let ports = ports.filter(|port| port["protocol"] == "TCP");
        for port in ports.filter_map(|port| u16::try_from(port["port"].as_u64()?).ok()) {
            for alias in &self.aliases {
                let target = &mut policy["upstream"]["connect_to"][format!("{alias}:{port}")];
                if target.is_null() {
                    *target = json!(SocketAddr::new(address, port));
                }
            }
        }
        Ok(())
    }
}

/// Returns the Services that `allow` and `tenant_services` name in `policy`, and adds the other
/// names of each to `allow`.
pub(super) fn add_aliases<'n>(
    policy: &mut Value,
    tenant_services: impl Iterator<Item = &'n String>,
    namespace: &str,
    config: &OperatorConfig,
) -> Result<Vec<ClusterService>> {
    let find_service = |entry: &Value| {
        let text = entry.get("host").unwrap_or(entry).as_str();
        let Some(address) = text.and_then(|text| text.parse::<Address<Host>>().ok()) else {
            return anyhow::Ok(None);
        };
        let service = ClusterService::from_host(&address.host, namespace, config)?;
        Ok(service.map(|service| (service, address.port)))
    };
    let mut services = Vec::new();
    for name in tenant_services {
        let entries = ["host", "hosts"].map(|key| list_items(policy["service"][name].get(key)));
        for entry in entries.into_iter().flatten() {
            services.extend(find_service(entry)?.map(|(service, _)| service));
        }
    }
    for key in ["hosts", "tcp"] {
        let mut entries = Vec::new();
        for entry in list_items(policy["allow"].get(key)) {
            let Some((service, port)) = find_service(entry)? else {
                entries.push(entry.clone());
                continue;
            };
            let port_suffix = port.map(|port| format!(":{port}")).unwrap_or_default();
            for alias in &service.aliases {
                let (mut entry, host) = (entry.clone(), json!(format!("{alias}{port_suffix}")));
                match entry.get_mut("host") {
                    Some(table_host) => *table_host = host,
                    None => entry = host,
                }
                entries.push(entry);
            }
            services.push(service);
        }
        policy["allow"][key] = entries.into();
    }
    services.sort_by(|left, right| left.aliases.cmp(&right.aliases));
    services.dedup();
    Ok(services)
}
