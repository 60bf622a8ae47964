//! The AWS service that SDKs use unless they are given a profile.

use super::aws::AWS;
use super::service::{Service, ServiceKind};
use crate::base::aws_keys::KEY_VARIABLES;

/// Returns the index of the AWS service named `aws`, or else of the first one.
fn find_default_index(services: &[Service]) -> Option<usize> {
    let indexes = 0..services.len();
    let indexes = indexes.filter(|&index| matches!(services[index].kind, ServiceKind::Aws(_)));
    indexes.min_by_key(|&index| !services[index].name.eq_ignore_ascii_case(AWS))
}

/// Returns the service of the kit's default AWS profile.
pub fn find_default_aws_service(services: &[Service]) -> Option<&Service> {
    find_default_index(services).map(|index| &services[index])
}

/// Adds the variables of both keys to the `env` of the default AWS service.
pub(super) fn configure_default_service(services: &mut [Service]) {
    if let Some(index) = find_default_index(services) {
        let env = &mut services[index].env;
        let variables = &KEY_VARIABLES[..2];
        // Snowflake's drivers use that name for a stage's session token.
        env.retain(|name| name != "AWS_TOKEN" && !variables.contains(&name.as_str()));
        env.splice(..0, variables.iter().map(|name| name.to_string()));
    }
}
