//! Refusals of unlisted destinations, and policy lines that allow one request and no other.

use http::request::Parts;

use crate::base::host::{Endpoint, Host};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::Route;

/// Returns the refusal for an `origin` that the policy doesn't list, when no request is known.
pub(crate) fn refuse_origin(origin: &Origin) -> Refusal {
    let address = format_address(&origin.endpoint, !origin.has_default_port());
    // An entry in `[allow] hosts` would open every object, and on a shared host every bucket.
    if is_cloud_storage(&origin.endpoint.host) {
        return Reason::HostNotAllowed.with_message(format!(
            "the policy doesn't allow {address}, a cloud storage host. For a Snowflake result, run \
             the query again. For a stage, list its prefix in `stages`. For other objects, allow \
             only their paths, with `routes.allow`"
        ));
    }
    Reason::HostNotAllowed
        .with_message(format!("the policy doesn't allow {address}"))
        .with_remedy(format!("[allow] hosts = [\"{address}\"]"))
}

/// Returns the refusal for a TCP connection to an `endpoint` that `[allow] tcp` doesn't list.
pub(crate) fn refuse_tunnel(endpoint: &Endpoint) -> Refusal {
    let address = format_address(endpoint, true);
    let refusal =
        Reason::HostNotAllowed.with_message(format!("the policy doesn't allow {address}"));
    // That line would open a port of the host, to a sandbox that has put the name in its SNI.
    match endpoint.host.is_loopback() {
        true => refusal,
        false => refusal.with_remedy(format!("[allow] tcp = [\"{address}\"]")),
    }
}

/// Returns whether `host` is an endpoint of Amazon S3, Azure Storage or Google Cloud Storage.
pub(super) fn is_cloud_storage(host: &Host) -> bool {
    let labels: Vec<_> = host.as_str().split('.').collect();
    let is_s3 = |label: &&str| *label == "s3" || label.starts_with("s3-");
    match labels[..] {
        [ref rest @ .., "amazonaws", "com"] | [ref rest @ .., "amazonaws", "com", "cn"] => {
            rest.iter().any(is_s3)
        }
        [ref rest @ .., "googleapis", "com"] => rest.contains(&"storage"),
        [.., "blob" | "dfs", "core", _, _] | ["storage", "cloud", "google", "com"] => true,
        _ => false,
    }
}

/// Returns the host of `endpoint` as a policy writes it, with its port if `has_port`.
pub(super) fn format_address(endpoint: &Endpoint, has_port: bool) -> String {
    let Endpoint { host, port } = endpoint;
    match (has_port, host.as_str().contains(':')) {
        (false, _) => host.to_string(),
        (true, false) => format!("{host}:{port}"),
        (true, true) => format!("[{host}]:{port}"),
    }
}

/// Returns the `[allow] hosts` entry for `address` with the one route of `head`.
pub(super) fn suggest_host_entry(address: &str, head: &Parts) -> Option<String> {
    let route = suggest_route(None, head)?;
    Some(format!(
        "[allow] hosts = [{{ host = \"{address}\", routes.allow = [{route}] }}]"
    ))
}

/// Returns, as a TOML string, the route that matches only the method and path of `head`, on `host`
/// if that is given. Returns `None` if no route can express that.
pub(super) fn suggest_route(host: Option<&Host>, head: &Parts) -> Option<String> {
    let route = Route::for_request(&head.method, host, head.uri.path())?;
    Some(format!("\"{route}\""))
}
