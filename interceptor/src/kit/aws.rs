//! The shared configuration file of AWS's SDKs and CLI.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::builder::KitBuilder;
use interceptor_proxy::policy::{Placeholder, Service, ServiceKind, find_default_aws_service};

const DEFAULT_PROFILE: &str = "default";

/// Adds a profile for each AWS service among `services`, and the default one's variables.
pub(super) fn add_config_file(
    builder: &mut KitBuilder,
    services: &[Service],
    placeholders: &BTreeMap<Arc<str>, Placeholder>,
) {
    let Some(default_service) = find_default_aws_service(services) else {
        return;
    };
    let named = services
        .iter()
        .filter(|service| &*service.name != DEFAULT_PROFILE);
    let named = named.map(|service| (format!("profile {}", service.name), service));
    let mut profiles = Vec::new();
    for (section, service) in [(DEFAULT_PROFILE.to_owned(), default_service)]
        .into_iter()
        .chain(named)
    {
        let (ServiceKind::Aws(settings), Some(placeholder)) =
            (&service.kind, placeholders.get(&service.name))
        else {
            continue;
        };
        let region = &settings.regions[0];
        if profiles.is_empty() {
            builder.set_env("AWS_REGION", region);
            builder.set_env("AWS_DEFAULT_REGION", region);
        }
        // By default, boto3 presigns with Signature Version 2 in older regions, and DynamoDB's
        // clients put the account ID of an assumed role into the host name.
        profiles.push(format!(
            "[{section}]\n\
             aws_access_key_id = {placeholder}\n\
             aws_secret_access_key = {placeholder}\n\
             region = {region}\n\
             account_id_endpoint_mode = disabled\n\
             s3 =\n  signature_version = s3v4\n"
        ));
    }
    let path = builder.add_file("aws-config", profiles.join("\n"));
    builder.set_env("AWS_CONFIG_FILE", path);
}
