//! The hosts that GitHub redirects downloads to. They are not in the preset's `hosts`, because a
//! policy may list them elsewhere.

use super::allow::{Allow, AllowedHost};
use super::endpoints::list_endpoints;
use super::routes::RoutesTable;
use super::service::{Service, ServiceKind};
use crate::base::host::Endpoint;

/// These take the token, for private repositories.
const AUTHENTICATED_HOSTS: [&str; 3] = [
    "codeload.github.com",
    "media.githubusercontent.com",
    "raw.githubusercontent.com",
];
/// These serve signed URLs from cloud storage, which must not get the token.
const STORAGE_HOSTS: [&str; 3] = [
    "github-cloud.githubusercontent.com",
    "objects.githubusercontent.com",
    "release-assets.githubusercontent.com",
];

/// Opens each download host that the policy doesn't list, for the GitHub service at `index`.
/// Does nothing if that service has `routes.allow`.
pub(super) fn add_download_hosts(services: &mut [Service], index: usize, allow: &mut Allow) {
    let listed: Vec<_> = services.iter().flat_map(list_endpoints).collect();
    let ServiceKind::Http(settings) = &mut services[index].kind else {
        return;
    };
    if settings.routes.has_allow_list() {
        return;
    }
    let parse_unlisted = |name: &str, allow: &Allow| {
        let endpoint: Endpoint = name.parse().expect("it is a host name");
        let is_listed = listed.iter().any(|(_, other)| *other == endpoint)
            || allow.tcp.contains(&endpoint)
            || (allow.hosts.iter()).any(|entry| entry.pattern.matches(&endpoint.host));
        (!is_listed).then_some(endpoint)
    };
    let hosts = AUTHENTICATED_HOSTS.iter();
    (settings.hosts).extend(hosts.filter_map(|name| parse_unlisted(name, allow)));
    let routes = RoutesTable {
        allow: Some(vec!["GET /**".parse().expect("it is a route")]),
        deny: Vec::new(),
    };
    for name in STORAGE_HOSTS {
        if let Some(endpoint) = parse_unlisted(name, allow) {
            allow.hosts.push(AllowedHost {
                pattern: name.parse().expect("it is a host name"),
                port: Some(endpoint.port),
                routes: routes.build(),
            });
        }
    }
}
