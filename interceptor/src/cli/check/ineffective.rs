//! Finds the entries of a valid policy that can have no effect.

use interceptor_proxy::base::host::{Endpoint, HTTPS_PORT, Host, HostPattern};
use interceptor_proxy::dial::is_public;
use interceptor_proxy::policy::{Policy, ServiceKind};

/// Returns one message for each entry of `policy` that has no effect, or has one only under `run`.
pub fn list_warnings(policy: &Policy) -> Vec<String> {
    let mut warnings = Vec::new();
    for (key, Endpoint { host, port }) in list_inspected_endpoints(policy) {
        if host.is_loopback() {
            warnings.push(format!(
                "{key}: {host} has no effect, because it is the sandbox's own loopback; list \
                 another name, and map it to \"{host}:{port}\" in [upstream] connect_to"
            ));
        } else {
            warnings.extend(check_private_address(policy, &key, &host, port));
        }
    }
    for Endpoint { host, port } in &policy.allow.tcp {
        if host.is_loopback() {
            warnings.push(format!(
                "allow.tcp: port {port} of {host} is reachable under `interceptor run` only"
            ));
        } else {
            warnings.extend(check_private_address(policy, "allow.tcp", host, *port));
        }
    }
    for (preset, host) in &policy.allow.overridden_preset_hosts {
        warnings.push(format!(
            "allow.presets: `{preset}` has no effect on {host}, which a service or `tcp` lists"
        ));
    }
    warnings
}

/// Returns each exact host of a service or of `allow.hosts`, with the key that lists it.
fn list_inspected_endpoints(policy: &Policy) -> Vec<(String, Endpoint)> {
    let mut endpoints = Vec::new();
    for service in &policy.services {
        if let ServiceKind::Http(http) = &service.kind {
            let key = format!("service.{}.hosts", service.name);
            endpoints.extend(http.hosts.iter().map(|it| (key.clone(), it.clone())));
        } else if let ServiceKind::Postgres(postgres) = &service.kind {
            let key = format!("service.{}.host", service.name);
            endpoints.extend(postgres.endpoint.clone().map(|it| (key, it)));
        }
    }
    for entry in &policy.allow.hosts {
        if let HostPattern::Exact(host) = &entry.pattern {
            let (host, port) = (host.clone(), entry.port.unwrap_or(HTTPS_PORT));
            endpoints.push(("allow.hosts".to_owned(), Endpoint { host, port }));
        }
    }
    endpoints
}

fn check_private_address(policy: &Policy, key: &str, host: &Host, port: u16) -> Option<String> {
    let endpoint = Endpoint {
        host: host.clone(),
        port,
    };
    let is_refused = !is_public(host.ip()?)
        && !policy.upstream.allows_private_address(host)
        && policy.upstream.find_connect_target(&endpoint).is_none();
    is_refused.then(|| {
        format!(
            "{key}: {host} has no effect, because it is a private address; add it to [upstream] \
             private"
        )
    })
}
