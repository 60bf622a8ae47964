//! Describes what a policy asks for.

use std::path::Path;

use interceptor_proxy::policy::{Policy, ServiceKind, TokenSource};

/// Returns one line for each request of `policy` that needs approval: it uses the host's files
/// outside `project`, its programs, its variables or its network.
pub fn list_host_requests(policy: &Policy, project: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    // A path that does not exist could become a link to anywhere.
    let is_outside = |path: &Path| !(path.canonicalize()).is_ok_and(|it| it.starts_with(project));
    for mount in &policy.run.mounts {
        let mode = if mount.writable {
            "writable"
        } else {
            "read-only"
        };
        lines.push(format!("mount {}, {mode}", format_path(&mount.path)));
    }
    for variable in policy.run.env.iter().filter(|it| !it.contains('=')) {
        lines.push(format!("pass on your variable {variable}"));
    }
    for port in &policy.run.publish {
        lines.push(format!("publish the port {port} on the host"));
    }
    for port in &policy.allow.inbound {
        lines.push(format!("publish the port {port} on the host"));
    }
    for service in &policy.services {
        let name = &service.name;
        match &service.token {
            TokenSource::File(_) | TokenSource::Dotenv { .. } => {}
            TokenSource::Env(variable) => {
                lines.push(format!(
                    "read the token of {name} from your variable {variable}"
                ));
            }
            // The engine runs a program or opens a connection for every other source.
            source => lines.push(format!(
                "get the token of {name} outside the sandbox, with {}",
                source.to_stored_json(false)
            )),
        }
        for path in service.token.list_secret_files() {
            if is_outside(path) {
                lines.push(format!(
                    "read a secret of {name} from {}",
                    format_path(path)
                ));
            }
        }
    }
    for endpoint in &policy.allow.tcp {
        let host = endpoint.host.to_string();
        let is_address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
        if is_address.is_ok() || endpoint.host.is_loopback() {
            lines.push(format!("connect to the address {endpoint}"));
        }
    }
    lines.extend(policy.upstream.describe_overrides());
    // Even a CA in the project lets its owner impersonate a service.
    if let Some(path) = &policy.upstream.ca_file
        && (is_outside(path) || !policy.services.is_empty())
    {
        lines.push(format!("trust the certificates in {}", format_path(path)));
    }
    lines
}

/// Returns one line for each destination of `policy`. These need no approval by themselves.
pub fn list_destinations(policy: &Policy) -> Vec<String> {
    let mut lines = Vec::new();
    for service in &policy.services {
        let destination = match &service.kind {
            ServiceKind::Aws(settings) => settings.describe_destinations(),
            ServiceKind::Http(settings) => join(&settings.hosts),
            ServiceKind::Postgres(settings) => settings.describe_server(),
            ServiceKind::Snowflake(settings) => match &settings.account {
                Some(account) => account.host().to_string(),
                None => "the broker's Snowflake account".to_owned(),
            },
        };
        let source = match &service.token {
            TokenSource::File(path) => format!(" ({})", path.display()),
            TokenSource::Dotenv { path, key } => format!(" ({key} in {})", path.display()),
            _ => String::new(),
        };
        let name = &service.name;
        lines.push(format!("send the token of {name}{source} to {destination}"));
    }
    let hosts = policy.allow.hosts.iter().map(|it| it.pattern.to_string());
    let hosts = join(hosts.chain(policy.allow.tcp.iter().map(ToString::to_string)));
    if !hosts.is_empty() {
        lines.push(format!("reach {hosts}"));
    }
    lines
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// Formats `path`, with its target if it contains a symbolic link or `..`.
fn format_path(path: &Path) -> String {
    match path.canonicalize() {
        Ok(target) if target != path => format!("{} (= {})", path.display(), target.display()),
        _ => path.display().to_string(),
    }
}
