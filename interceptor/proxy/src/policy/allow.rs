//! The `[allow]` table: destinations that are reachable without a credential.

use interceptor_common::MAX_INBOUND;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::endpoints::list_endpoints;
use super::error::PolicyError;
use super::preset::Preset;
use super::routes::{Routes, RoutesTable};
use super::service::Service;
use super::text::{NonEmptyString, OneOrMany, StringOrTable};
use crate::base::host::{Address, Endpoint, HTTP_PORT, HTTPS_PORT, Host, HostPattern};
use crate::base::value::format_suggestion;

const DNS_PORT: u16 = 53;

/// The validated `[allow]` table.
#[derive(Clone, Debug, Default)]
pub struct Allow {
    /// Sorted from most to least specific. The first match applies.
    pub hosts: Vec<AllowedHost>,
    /// The destinations of TCP passthrough, which is not inspected.
    pub tcp: Vec<Endpoint>,
    /// The sandbox's ports that accept external connections, sorted and deduplicated.
    pub inbound: Vec<u16>,
    /// Each preset host that is omitted because a service or `tcp` lists it, with the preset's name.
    pub overridden_preset_hosts: Vec<(&'static str, Host)>,
}

impl Allow {
    /// The most loopback entries of `tcp` that `run` serves. Each needs up to two listeners.
    pub const MAX_LOOPBACK_TCP: usize = 32;

    /// Returns the entries of `tcp` that name the host's loopback interface. Only `run` serves them.
    pub fn iter_loopback_tcp(&self) -> impl Iterator<Item = &Endpoint> {
        self.tcp.iter().filter(|entry| entry.host.is_loopback())
    }
}

/// An entry of `allow.hosts`.
#[derive(Clone, Debug)]
pub struct AllowedHost {
    /// The exact host or wildcard.
    pub pattern: HostPattern,
    /// `None` means port 443 with TLS and port 80 without.
    pub port: Option<u16>,
    /// The method and path rules for this entry.
    pub routes: Routes,
}

impl AllowedHost {
    /// Returns whether this entry matches `endpoint` without a wildcard.
    pub(super) fn matches_exactly(&self, endpoint: &Endpoint) -> bool {
        let ports = self.port.map_or([HTTPS_PORT, HTTP_PORT], |port| [port; 2]);
        matches!(&self.pattern, HostPattern::Exact(host) if *host == endpoint.host)
            && ports.contains(&endpoint.port)
    }
}

/// The destinations that are reachable without a credential. All lists are empty by default.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, like [allow]")]
#[schemars(rename = "Allow")]
pub(super) struct AllowTable {
    /// Package registries to download from, such as "pypi", "npm" and "crates".
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<NonEmptyString>")]
    presets: Vec<NonEmptyString>,
    /// HTTP and HTTPS hosts, scanned and audited. "*.example.com" covers every name below it.
    #[schemars(with = "OneOrMany<HostEntry>")]
    hosts: Vec<HostEntry>,
    /// "host:port" destinations whose bytes are relayed without inspection.
    #[schemars(with = "OneOrMany<Address<Host>>")]
    tcp: Vec<Address<Host>>,
    /// Ports of the sandbox that may be reached from outside it.
    #[schemars(with = "OneOrMany<u16>")]
    inbound: Vec<u16>,
}

type HostEntry = StringOrTable<Address<HostPattern>, HostTable>;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "AllowedHost")]
struct HostTable {
    host: Address<HostPattern>,
    routes: Option<RoutesTable>,
}

impl HostEntry {
    fn as_parts(&self) -> (&Address<HostPattern>, Option<&RoutesTable>) {
        match self {
            Self::String(address) => (address, None),
            Self::Table(table) => (&table.host, table.routes.as_ref()),
        }
    }
}

impl AllowTable {
    /// Validates the table, and applies its presets. A host of `services` is omitted from a preset.
    pub fn build(&self, services: &[Service]) -> Result<Allow, PolicyError> {
        if let Some(index) = self.inbound.iter().position(|port| *port == 0) {
            let error = PolicyError::new("a port is a number from 1 to 65535");
            return Err(error.prepend_item("inbound", index));
        }
        let mut inbound = self.inbound.clone();
        inbound.sort_unstable();
        inbound.dedup();
        if inbound.len() > MAX_INBOUND {
            let error = PolicyError::new(format!("list at most {MAX_INBOUND} ports"));
            return Err(error.prepend_item("inbound", MAX_INBOUND));
        }

        let tcp = self.tcp.iter().enumerate().map(|(index, address)| {
            let message = match address.port {
                None => "add the port, like db.example.com:5432",
                Some(DNS_PORT) => {
                    "port 53 can't be relayed, because the engine handles all DNS queries"
                }
                Some(port) => return Ok(address.to_endpoint(port)),
            };
            Err(PolicyError::new(message).prepend_item("tcp", index))
        });
        let tcp: Vec<_> = tcp.collect::<Result<_, _>>()?;

        let service_endpoints = services.iter().flat_map(list_endpoints);
        let service_endpoints = service_endpoints.map(|(_, endpoint)| endpoint);
        let reserved_hosts: Vec<_> = service_endpoints
            .chain(tcp.iter().cloned())
            .filter(|endpoint| [HTTPS_PORT, HTTP_PORT].contains(&endpoint.port))
            .map(|endpoint| endpoint.host)
            .collect();
        let mut entries = self.hosts.clone();
        let mut overridden_preset_hosts = Vec::new();
        for preset in self.find_presets()? {
            for entry in load_preset_entries(preset) {
                let pattern = &entry.as_parts().0.host;
                match reserved_hosts.iter().find(|host| pattern.matches(host)) {
                    Some(host) => overridden_preset_hosts.push((preset.name, host.clone())),
                    None => merge_preset_entry(&mut entries, entry),
                }
            }
        }
        Ok(Allow {
            hosts: Self::build_hosts(&entries)?,
            tcp,
            inbound,
            overridden_preset_hosts,
        })
    }

    /// Returns the presets that `presets` names, without duplicates.
    fn find_presets(&self) -> Result<Vec<&'static Preset>, PolicyError> {
        let mut presets = Vec::new();
        for (index, NonEmptyString(name)) in self.presets.iter().enumerate() {
            presets.push(Preset::find_registry(name).ok_or_else(|| {
                let names = Vec::from_iter(Preset::list_registries().iter().map(|it| it.name));
                PolicyError::new(format!(
                    "unknown preset; {}",
                    format_suggestion(name, &names)
                ))
                .prepend_item("presets", index)
            })?);
        }
        presets.sort_by_key(|preset| preset.name);
        presets.dedup_by_key(|preset| preset.name);
        Ok(presets)
    }

    fn build_hosts(entries: &[HostEntry]) -> Result<Vec<AllowedHost>, PolicyError> {
        let mut hosts = Vec::new();
        let mut has_routes = std::collections::BTreeMap::new();
        for (index, entry) in entries.iter().enumerate() {
            let (address, routes) = entry.as_parts();
            let add_key_path = |error: PolicyError| error.prepend_item("hosts", index);
            let ports = address
                .port
                .map_or(vec![HTTPS_PORT, HTTP_PORT], |port| vec![port]);
            for port in ports {
                let previous_entry = has_routes.insert((&address.host, port), routes.is_some());
                if previous_entry.is_some_and(|had_routes| had_routes || routes.is_some()) {
                    let message = "this host is listed twice; put its routes in one entry";
                    return Err(add_key_path(PolicyError::new(message)));
                }
            }
            if let Some(routes) = routes {
                routes
                    .validate(|host| address.host.matches(host))
                    .map_err(add_key_path)?;
            }
            hosts.push(AllowedHost {
                pattern: address.host.clone(),
                port: address.port,
                routes: routes.map(RoutesTable::build).unwrap_or_default(),
            });
        }
        hosts.sort_by_key(|host| host.pattern.specificity_rank());
        Ok(hosts)
    }
}

fn load_preset_entries(preset: &Preset) -> Vec<HostEntry> {
    #[derive(Deserialize)]
    struct PresetFile {
        allow: AllowTable,
    }
    let file: PresetFile = toml::from_str(preset.toml).expect("a unit test loads every preset");
    file.allow.hosts
}

/// Appends `preset_entry` to `entries`. If an entry already lists its host on a default port, adds
/// the preset's routes to that entry's `routes.allow` instead.
fn merge_preset_entry(entries: &mut Vec<HostEntry>, preset_entry: HostEntry) {
    let (preset_address, preset_routes) = preset_entry.as_parts();
    let preset_routes = preset_routes.and_then(|routes| routes.allow.as_deref());
    let mut is_listed = false;
    for entry in entries.iter_mut() {
        let Address { host, port } = entry.as_parts().0;
        if *host != preset_address.host || !matches!(*port, None | Some(HTTPS_PORT | HTTP_PORT)) {
            continue;
        }
        is_listed = true;
        if let HostEntry::Table(table) = entry
            && let Some(routes) = table.routes.as_mut()
        {
            let allow = routes.allow.get_or_insert_default();
            allow.extend_from_slice(preset_routes.unwrap_or_default());
        }
    }
    if !is_listed {
        entries.push(preset_entry);
    }
}
