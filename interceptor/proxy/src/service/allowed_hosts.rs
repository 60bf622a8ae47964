//! `[allow] hosts`: HTTP destinations that get no credential.

use http::request::Parts;

use super::{remedy, routes};
use crate::authz::{Permit, Scope};
use crate::base::origin::Origin;
use crate::base::refusal::Refusal;
use crate::policy::{Allow, AllowedHost};

/// Ends the refusal of a body that has a placeholder.
pub(super) const MISUSE_ADVICE: &str = ", and this host takes no credential";

/// Returns the most specific entry of `allow.hosts` that matches `origin`.
pub(super) fn find_entry<'a>(allow: &'a Allow, origin: &Origin) -> Option<&'a AllowedHost> {
    allow.hosts.iter().find(|entry| {
        entry.port.unwrap_or(origin.default_port()) == origin.endpoint.port
            && entry.pattern.matches(&origin.endpoint.host)
    })
}

/// Returns the permit for `head`, which has no placeholder, if the routes of `entry` allow it.
pub(super) fn authorize(
    entry: &AllowedHost,
    origin: &Origin,
    head: &Parts,
) -> Result<Permit, Refusal> {
    routes::check_route(&entry.routes, origin, head, || {
        let address = remedy::format_address(&origin.endpoint, entry.port.is_some());
        remedy::suggest_host_entry(&address, head)
    })?;
    let mut permit = Permit::new(origin.endpoint.clone(), Scope::Public);
    permit.allows_http2_and_websocket = true;
    permit.depends_on_method = entry.routes.depends_on_method();
    Ok(permit)
}
