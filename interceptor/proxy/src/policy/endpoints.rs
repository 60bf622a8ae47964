//! The destinations that a service owns.

use super::{Account, Service, ServiceKind};
use crate::base::host::{Endpoint, HTTPS_PORT, Host};

/// Returns each endpoint that `service` allows, with the policy key that lists it.
pub fn list_endpoints(service: &Service) -> Vec<(&'static str, Endpoint)> {
    match &service.kind {
        ServiceKind::Aws(aws) => {
            Vec::from_iter(aws.list_endpoints().into_iter().map(|it| ("services", it)))
        }
        ServiceKind::Http(http) => http
            .hosts
            .iter()
            .map(|endpoint| ("hosts", endpoint.clone()))
            .collect(),
        ServiceKind::Postgres(postgres) => {
            Vec::from_iter(postgres.endpoint.clone().map(|endpoint| ("host", endpoint)))
        }
        ServiceKind::Snowflake(snowflake) => {
            let hosts = snowflake.account.iter().flat_map(Account::hosts);
            let stages = snowflake.stages.iter();
            let stages = stages.map(|stage| ("stages", stage.endpoint().clone()));
            hosts
                .map(|host| ("account", create_https_endpoint(host)))
                .chain(stages)
                .collect()
        }
    }
}

/// Returns the endpoint of `host` on port 443.
pub(super) fn create_https_endpoint(host: &Host) -> Endpoint {
    Endpoint {
        host: host.clone(),
        port: HTTPS_PORT,
    }
}
