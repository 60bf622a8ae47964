//! The hosts and ports that a policy names, for lookups and new connections.

use super::Authorizer;
use crate::base::host::{Endpoint, Host, HostPattern};
use crate::base::origin::Origin;
use crate::service::http_service::HttpService;

impl Authorizer {
    /// Returns whether the sandbox may look up `host`.
    pub(crate) fn has_host(&self, host: &Host) -> bool {
        let allow = &self.policy.allow;
        // A service may accept spellings of its host that it does not list.
        (self.find_service_at(&Origin::tls(host.clone(), 443))).is_some()
            || (self.services.iter()).any(|service| service.has_endpoint(|known, _| known == host))
            || (self.list_databases()).any(|(_, target)| target.endpoint.host == *host)
            || allow.tcp.iter().any(|endpoint| endpoint.host == *host)
            || allow.hosts.iter().any(|entry| entry.pattern.matches(host))
    }

    /// Returns whether the policy names `host` itself, so that the sandbox chose no part of it.
    pub(crate) fn lists_host_exactly(&self, host: &Host) -> bool {
        let exact = HostPattern::Exact(host.clone());
        (self.policy.allow.hosts.iter()).any(|entry| entry.pattern == exact)
            || self.list_hosts().any(|listed| listed == *host)
    }

    /// Returns whether a connection to `port` is read as HTTP.
    pub(crate) fn is_http_port(&self, port: u16) -> bool {
        matches!(port, 80 | 443)
            || (self.services.iter()).any(|service| service.has_endpoint(|_, known| known == port))
            || (self.policy.allow.hosts.iter()).any(|entry| entry.port == Some(port))
    }

    /// Returns whether `[allow] tcp` lists `endpoint`.
    pub(crate) fn has_tunnel(&self, endpoint: &Endpoint) -> bool {
        self.policy.allow.tcp.contains(endpoint)
    }

    /// Returns the hosts of the tunnels and the services.
    pub fn list_hosts(&self) -> impl Iterator<Item = Host> {
        let service_endpoints = self.services.iter().flat_map(HttpService::list_endpoints);
        let endpoints = (self.policy.allow.tcp.iter().cloned()).chain(service_endpoints);
        endpoints.map(|endpoint| endpoint.host)
    }
}
