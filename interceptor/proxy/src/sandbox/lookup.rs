//! Decides the answer to a sandbox's DNS question, and logs the refused ones.

use std::net::Ipv4Addr;

use hickory_proto::rr::RecordType;

use super::ip_map::REFUSED_ADDRESS;
use super::search_path::{NameKind, list_originals};
use super::state::Sandbox;
use crate::audit::EventKind;
use crate::base::host::{Endpoint, HTTPS_PORT, Host};
use crate::base::origin::Origin;
use crate::service::{self, Authorizer};

/// The labels under which SRV and TXT records are fetched, with each service's default port.
/// `_http._tcp` and `_https._tcp` are omitted: apt would then connect to an unlisted target.
const SERVICE_LABELS: [(&str, u16); 7] = [
    ("_imaps._tcp.", 993),
    ("_kerberos._tcp.", 88),
    ("_ldap._tcp.", 389),
    ("_mongodb._tcp.", 27017),
    ("_submission._tcp.", 587),
    ("_submissions._tcp.", 465),
    ("_xmpp-client._tcp.", 5222),
];

/// The answer to a question about one name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resolution {
    /// The name doesn't exist.
    NxDomain,
    /// The name has this address, and no other record.
    Address(Ipv4Addr),
    /// The records are those that the host's name server has for the name.
    Upstream,
}

impl Sandbox {
    /// Returns the answer to a question for the `record_type` of `host`.
    pub fn resolve_host(&self, host: &Host, record_type: RecordType) -> Resolution {
        let snapshot = self.load_snapshot();
        let authorizer = &snapshot.authorizer;
        if matches!(record_type, RecordType::SRV | RecordType::TXT) {
            if let Some(endpoint) = parse_service_name(host) {
                return self.resolve_service_name(authorizer, host, &endpoint);
            }
            if authorizer.lists_host_exactly(host) {
                return Resolution::Upstream;
            }
        }
        if !authorizer.has_host(host) {
            return self.refuse_lookup(authorizer, host, record_type);
        }
        if let Some(service) = authorizer.find_service_at(&Origin::tls(host.clone(), HTTPS_PORT)) {
            self.preconnect(&snapshot, service.context().index);
        }
        Resolution::Address(self.addresses.get_or_assign(host))
    }

    /// Returns the last name that got [`REFUSED_ADDRESS`].
    pub fn get_latest_refused_host(&self) -> Option<Host> {
        self.latest_refused_host.lock().clone()
    }

    /// Answers for `name`, which is the host of `endpoint` under one of [`SERVICE_LABELS`].
    fn resolve_service_name(
        &self,
        authorizer: &Authorizer,
        name: &Host,
        endpoint: &Endpoint,
    ) -> Resolution {
        if authorizer.lists_host_exactly(&endpoint.host) {
            return Resolution::Upstream;
        }
        if self.classify_name(authorizer, &endpoint.host) == NameKind::Original {
            let refusal = service::refuse_tunnel(endpoint);
            self.record_refusal(EventKind::Lookup, name.as_str(), &refusal);
        }
        Resolution::NxDomain
    }

    fn refuse_lookup(
        &self,
        authorizer: &Authorizer,
        host: &Host,
        record_type: RecordType,
    ) -> Resolution {
        // Clients probe such names before they look up the host itself.
        if host.as_str().starts_with('_') {
            return Resolution::NxDomain;
        }
        let record_refusal = |host: &Host| {
            // These types accompany a question for the A record.
            if !matches!(record_type, RecordType::AAAA | RecordType::HTTPS) {
                let refusal = authorizer.refuse_lookup(host);
                self.record_refusal(EventKind::Lookup, host.as_str(), &refusal);
            }
        };
        match self.classify_name(authorizer, host) {
            NameKind::Original => record_refusal(host),
            NameKind::Expansion => return Resolution::NxDomain,
            NameKind::ExpansionOfMisclassified(original) => {
                record_refusal(&original);
                return Resolution::NxDomain;
            }
        }
        // A program that looks up its own host name, or a reserved name (RFC 6761), expects a failure.
        let top_level_domain = host.as_str().rsplit_once('.').map(|(_, label)| label);
        if matches!(top_level_domain, None | Some("invalid" | "localhost")) {
            return Resolution::NxDomain;
        }
        if record_type == RecordType::A {
            *self.latest_refused_host.lock() = Some(host.clone());
        }
        Resolution::Address(REFUSED_ADDRESS)
    }

    fn classify_name(&self, authorizer: &Authorizer, host: &Host) -> NameKind {
        let kind = self.search_history.lock().classify(host);
        // An allowed name must resolve whatever the search domains are.
        let mut originals = list_originals(host.as_str()).filter_map(|it| it.parse().ok());
        match originals.any(|original| authorizer.has_host(&original)) {
            true => NameKind::Expansion,
            false => kind,
        }
    }
}

/// Returns the host and the service's default port, if `name` starts with one of [`SERVICE_LABELS`].
fn parse_service_name(name: &Host) -> Option<Endpoint> {
    SERVICE_LABELS.iter().find_map(|&(labels, port)| {
        let host = name.as_str().strip_prefix(labels)?.parse().ok()?;
        Some(Endpoint { host, port })
    })
}
