//! One entry to add to a policy, and its forms as a policy line and as arguments.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use toml::Value;

pub(super) const ROUTES_KEY: &str = "routes.allow";
/// The lists of a service to which an entry can be added while a sandbox runs.
const SERVICE_KEYS: [&str; 5] = [ROUTES_KEY, "buckets", "regions", "services", "stages"];

/// An entry of one of a policy's lists. It is validated when it is applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Addition {
    /// An entry of `allow.hosts`, limited to `route` if there is one.
    Host {
        address: String,
        route: Option<String>,
    },
    /// An entry of `allow.tcp`.
    Tcp(String),
    /// An entry of `allow.presets`.
    Preset(String),
    /// An entry of the list `key` in the table of `service`.
    Service {
        service: String,
        key: String,
        value: String,
    },
}

impl Addition {
    /// Returns the entries in a `line` of the form `[table] key = [entries]`, as a refusal has it.
    pub fn parse_line(line: &str) -> Result<Vec<Self>> {
        let parse = || {
            let (table, assignment) = line.trim().strip_prefix('[')?.split_once(']')?;
            let (key, list) = assignment.split_once('=')?;
            let entries = list.trim().parse::<Value>().ok()?;
            Some((table, key.trim(), entries.as_array()?.clone()))
        };
        let (table, key, entries) = parse().context("expected `[table] key = [entries]`")?;
        let mut additions = Vec::new();
        for entry in entries {
            if (table, key) == ("allow", "hosts") && entry.is_table() {
                additions.extend(parse_host_table(entry)?);
                continue;
            }
            let value = entry.as_str().context("expected strings")?.to_owned();
            additions.push(match (table, key, table.strip_prefix("service.")) {
                ("allow", "hosts", _) => Self::for_host(value),
                ("allow", "tcp", _) => Self::Tcp(value),
                ("allow", "presets", _) => Self::Preset(value),
                (_, key, Some(service)) if SERVICE_KEYS.contains(&key) => Self::Service {
                    service: service.into(),
                    key: key.into(),
                    value,
                },
                _ => bail!(
                    "only `hosts`, `tcp` and `presets` in [allow], and a service's `{}`, can be \
                     extended; edit the file for another key",
                    SERVICE_KEYS.join("`, `")
                ),
            });
        }
        Ok(additions)
    }

    /// Returns the entry that allows every request to `address`.
    pub fn for_host(address: String) -> Self {
        let route = None;
        Self::Host { address, route }
    }

    /// Returns whether this entry allows one route of `host_address`.
    pub fn is_route_of(&self, host_address: &str) -> bool {
        matches!(self, Self::Host { address, route: Some(_) } if address == host_address)
    }

    /// Returns the arguments of `interceptor allow` that add this entry.
    pub fn to_arguments(&self) -> Vec<String> {
        let quote = |text: &str| Value::from(text).to_string();
        let (option, argument) = match self {
            Self::Host { address, route } => {
                let Some(route) = route else {
                    return vec![address.clone()];
                };
                let (address, route) = (quote(address), quote(route));
                let entry = format!("{{ host = {address}, {ROUTES_KEY} = [{route}] }}");
                ("--line", format!("[allow] hosts = [{entry}]"))
            }
            Self::Tcp(endpoint) => ("--tcp", endpoint.clone()),
            Self::Preset(name) => ("--preset", name.clone()),
            Self::Service {
                service,
                key,
                value,
            } => (
                "--line",
                format!("[service.{service}] {key} = [{}]", quote(value)),
            ),
        };
        vec![option.into(), argument]
    }
}

fn parse_host_table(entry: Value) -> Result<Vec<Addition>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct HostTable {
        host: String,
        routes: Routes,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Routes {
        allow: Vec<String>,
    }
    let table: HostTable = (entry.try_into().ok())
        .context("expected a table like { host = \"…\", routes.allow = [\"…\"] }")?;
    let additions = table.routes.allow.into_iter().map(|route| Addition::Host {
        address: table.host.clone(),
        route: Some(route),
    });
    Ok(additions.collect())
}
