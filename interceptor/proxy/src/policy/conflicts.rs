//! Rejects a policy in which two entries have the same destination, variable or placeholder.

use std::collections::{HashMap, HashSet};

use super::endpoints::{create_https_endpoint, list_endpoints};
use super::error::PolicyError;
use super::{Account, Allow, AuthField, Service, ServiceKind};
use crate::base::host::Endpoint;

/// Returns the first conflict among `services` and `allow`. A service's `env` must not list a name
/// for which `is_reserved_variable` returns true.
pub(super) fn validate(
    services: &[Service],
    allow: &Allow,
    is_reserved_variable: fn(&str) -> bool,
) -> Result<(), PolicyError> {
    let mut owners = HashMap::new();
    let mut variables = HashMap::new();
    let mut placeholders = HashMap::new();
    let mut names = HashSet::new();
    let endpoints = Vec::from_iter(services.iter().map(|service| {
        HashSet::<_>::from_iter(list_endpoints(service).into_iter().map(|(_, it)| it))
    }));
    for (index, service) in services.iter().enumerate() {
        let name = &*service.name;
        let reject = |key, message: String| {
            let error = PolicyError::at_key(key, message);
            Err(error.prepend_key(name).prepend_key("service"))
        };
        if !names.insert(name.to_ascii_lowercase()) {
            let error = PolicyError::at_key(name, "two services' names differ only in case");
            return Err(error.prepend_key("service"));
        }
        for (key, endpoint) in list_endpoints(service) {
            if owners.contains_key(&endpoint)
                && let Some(message) = (services.iter().zip(&endpoints[..index]))
                    .filter(|(_, listed)| listed.contains(&endpoint))
                    .find_map(|(other, _)| describe_host_conflict(&endpoint, service, other))
            {
                return reject(key, message);
            }
            owners.entry(endpoint).or_insert(name);
        }
        for variable in &service.env {
            if !is_variable_name(variable) {
                return reject("env", "expected a variable's name, like API_KEY".to_owned());
            }
            if is_reserved_variable(variable) {
                return reject(
                    "env",
                    format!("{variable} is reserved: the kit or `run` sets it"),
                );
            }
            if let Some(other) = variables
                .insert(variable, name)
                .filter(|owner| *owner != name)
            {
                let message =
                    format!("service `{other}` uses the same variable; set a different `env`");
                return reject("env", message);
            }
        }
        if let Some(placeholder) = &service.placeholder
            && let Some(other) = placeholders.insert(placeholder, name)
        {
            let message =
                format!("service `{other}` has the same placeholder; placeholders must be unique");
            return reject("placeholder", message);
        }
    }
    (validate_allow_table(allow, &owners))
        .and_then(|()| validate_git_tunnels(services, allow))
        .map_err(|error| error.prepend_key("allow"))
}

/// Rejects a tunnel to a host with `git_push`, or to a subdomain such as `ssh.github.com`. A push
/// through it would not be checked.
fn validate_git_tunnels(services: &[Service], allow: &Allow) -> Result<(), PolicyError> {
    for service in services {
        let ServiceKind::Http(settings) = &service.kind else {
            continue;
        };
        let is_git_host = |tunnel: &Endpoint| {
            settings.hosts.iter().any(|endpoint| {
                let prefix = tunnel.host.as_str().strip_suffix(endpoint.host.as_str());
                prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
            })
        };
        if settings.git_push.is_some()
            && let Some(index) = allow.tcp.iter().position(is_git_host)
        {
            let message = format!(
                "a push through this tunnel would bypass `git_push` of service `{}`; \
                 remove this entry, and push over HTTPS",
                service.name
            );
            return Err(PolicyError::new(message).prepend_item("tcp", index));
        }
    }
    Ok(())
}

/// Returns why `service` and `other` can't both list `endpoint`, or `None` if they can.
fn describe_host_conflict(
    endpoint: &Endpoint,
    service: &Service,
    other: &Service,
) -> Option<String> {
    // The access key ID of a signature selects the service.
    if let (ServiceKind::Aws(_), ServiceKind::Aws(_)) = (&service.kind, &other.kind) {
        return None;
    }
    // Snowflake accounts in one region share a bucket, and each lists its own prefix.
    let is_stage = |it: &Service| list_endpoints(it).contains(&("stages", endpoint.clone()));
    if is_stage(service) && is_stage(other) {
        return None;
    }
    // A client's user and database select the service.
    if let (ServiceKind::Postgres(_), ServiceKind::Postgres(_)) = (&service.kind, &other.kind) {
        return None;
    }
    let conflict = format!("{endpoint} is also in service `{}`", other.name);
    let (ServiceKind::Http(own), ServiceKind::Http(other)) = (&service.kind, &other.kind) else {
        return Some(format!("{conflict}; list it in only one service"));
    };
    let is_shared = |field: &AuthField| other.inject.iter().any(|it| it.overlaps(field));
    let index = own.inject.iter().position(is_shared)?;
    Some(format!(
        "{conflict}, which has the same field as inject[{index}]; \
         services that share a host need different fields"
    ))
}

fn validate_allow_table(
    allow: &Allow,
    owners: &HashMap<Endpoint, &str>,
) -> Result<(), PolicyError> {
    let is_listed = |endpoint: &Endpoint| {
        allow
            .hosts
            .iter()
            .any(|host| host.matches_exactly(endpoint))
    };
    let create_conflict_error = |endpoint: &Endpoint, owner: &str| {
        PolicyError::new(format!(
            "{endpoint} belongs to service `{owner}`, which already allows it; remove this entry"
        ))
    };
    for (index, endpoint) in allow.tcp.iter().enumerate() {
        let account =
            Account::from_host(&endpoint.host).map(|account| create_https_endpoint(account.host()));
        let normalized = account.filter(|account| account.port == endpoint.port);
        if let Some(owner) = owners.get(normalized.as_ref().unwrap_or(endpoint)) {
            return Err(create_conflict_error(endpoint, owner).prepend_item("tcp", index));
        }
        if is_listed(endpoint) {
            let message = format!(
                "{endpoint} is also in `hosts`; a destination can't be both inspected and passed through"
            );
            return Err(PolicyError::new(message).prepend_item("tcp", index));
        }
    }
    match owners
        .iter()
        .filter(|(endpoint, _)| is_listed(endpoint))
        .min()
    {
        Some((endpoint, owner)) => Err(create_conflict_error(endpoint, owner).prepend_key("hosts")),
        None => Ok(()),
    }
}

fn is_variable_name(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
