//! The policy: which destinations a sandbox may reach, and with which credentials.
//!
//! An invalid value fails when the [`Document`] is parsed. Conflicting values fail in
//! [`Policy::new`]. No error quotes a value, which could be a token under the wrong key.

mod account;
mod allow;
mod aws;
mod aws_catalog;
mod aws_default;
mod conflicts;
mod deserializer;
mod document;
mod duration;
mod endpoints;
mod error;
mod field_route;
mod git_push;
mod github_hosts;
mod injection;
mod limits;
mod path_base;
mod placeholder;
mod postgres;
mod postgres_url;
mod preset;
mod route;
mod routes;
mod run;
mod seal;
mod service;
mod service_table;
mod stage;
#[cfg(test)]
mod tests;
mod text;
mod token;
mod token_mint;
mod token_table;
mod token_url;
mod upstream;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use account::Account;
pub use allow::{Allow, AllowedHost};
pub use aws::{AWS_SECRET_VARIABLE, AwsSettings, is_bucket_name, read_env_keys};
pub use aws_catalog::{AwsApi, AwsEndpoint, CredentialAction};
pub use aws_default::find_default_aws_service;
pub use document::Document;
pub use duration::Period;
pub use endpoints::list_endpoints;
pub use error::PolicyError;
pub use field_route::{FieldRoute, PathField, PathTemplate, RouteMatch};
pub use git_push::{GitPush, RefPattern};
pub use injection::{AuthField, BasicField};
pub use limits::Limits;
pub use path_base::PathBase;
pub use placeholder::{Placeholder, PlaceholderFormat};
pub use postgres::{PostgresCredential, PostgresSettings, PostgresTarget};
pub(crate) use postgres_url::{ConnectionOptions, PostgresUrl};
pub use preset::Preset;
pub use route::Route;
pub use routes::{Routes, Verdict};
pub use run::{RunMount, RunSettings};
pub use seal::{SealField, SealRule, Sealing};
pub use service::{
    DEFAULT_CONNECTION_NAME, HttpApiSettings, Service, ServiceKind, SnowflakeSettings, TokenKind,
};
pub use stage::StagePrefix;
pub use token::{
    Broker, BrokerAddress, OAuth, TokenCommand, TokenSource, may_be_token, read_env_token,
};
pub use token_mint::{
    ClientAuthMethod, ClientCredentials, GitHubApp, GitHubAppId, GoogleServiceAccount, KeyPair,
    MintingSource,
};
pub use token_url::HttpsUrl;
pub use upstream::Upstream;
pub use variables::{BUNDLE_VARIABLES, is_reserved_variable};

/// A validated policy. The default value denies everything.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The services that receive a credential.
    pub services: Vec<Service>,
    /// The destinations that are reachable without a credential.
    pub allow: Allow,
    /// Connection overrides and additional root certificates.
    pub upstream: Upstream,
    /// The sandbox's resource limits.
    pub limits: Limits,
    /// The options of `interceptor run`.
    pub run: RunSettings,
}

impl Policy {
    /// Validates `document` and applies presets and defaults.
    pub fn new(document: &Document) -> Result<Self, PolicyError> {
        Self::build(&document.raw_policy, is_reserved_variable)
            .map_err(|error| document.add_location(error))
    }

    /// Like [`Self::new`], for the `document` of a stored sandbox record. It also accepts an `env`
    /// variable that was reserved after the release that stored the record.
    pub fn from_stored(document: &Document) -> Result<Self, PolicyError> {
        Self::build(
            &document.raw_policy,
            variables::is_reserved_in_stored_policy,
        )
        .map_err(|error| document.add_location(error))
    }

    /// Adds an entry to `placeholders` for each service that has none: the service's configured
    /// `placeholder`, or else a random one.
    pub fn add_missing_placeholders(&self, placeholders: &mut BTreeMap<Arc<str>, Placeholder>) {
        for service in &self.services {
            placeholders.entry(service.name.clone()).or_insert_with(|| {
                let configured = service.placeholder.clone();
                configured.unwrap_or_else(|| service.generate_placeholder())
            });
        }
    }

    /// Returns the service of the kit's default Snowflake connection: the one named `snowflake`,
    /// or else the first Snowflake service by name.
    pub fn find_default_snowflake_service(&self) -> Option<&Service> {
        service::find_default_snowflake_index(&self.services).map(|index| &self.services[index])
    }

    /// Returns the credential files and sockets, which the sandbox must not be able to read.
    pub fn list_secret_files(&self) -> Vec<&Path> {
        let sources = self.services.iter().map(|service| &service.token);
        sources.flat_map(TokenSource::list_secret_files).collect()
    }

    /// Returns the token commands and the CA file, which the sandbox must not be able to modify.
    pub fn list_trusted_files(&self) -> Vec<&Path> {
        let sources = self.services.iter().map(|service| &service.token);
        let programs = sources.flat_map(TokenSource::list_trusted_files);
        programs.chain(self.upstream.ca_file.as_deref()).collect()
    }

    fn build(
        raw_policy: &document::RawPolicy,
        is_reserved: fn(&str) -> bool,
    ) -> Result<Self, PolicyError> {
        let services = raw_policy.service.iter().map(|(name, table)| {
            let service = table.build(name);
            service.map_err(|error| error.prepend_key(name).prepend_key("service"))
        });
        let mut services: Vec<_> = services.collect::<Result<_, _>>()?;
        service_table::remove_overridden_variables(&mut services, raw_policy.service.values());
        service::configure_default_snowflake(&mut services)?;
        aws_default::configure_default_service(&mut services);
        service_table::postgres::configure_default_service(&mut services);
        let mut policy = Self {
            allow: raw_policy
                .allow
                .build(&services)
                .map_err(|error| error.prepend_key("allow"))?,
            services,
            upstream: raw_policy
                .upstream
                .build()
                .map_err(|error| error.prepend_key("upstream"))?,
            limits: raw_policy
                .limits
                .validate()
                .map_err(|error| error.prepend_key("limits"))?,
            run: raw_policy.run.build(),
        };
        conflicts::validate(&policy.services, &policy.allow, is_reserved)?;
        for (index, (name, table)) in raw_policy.service.iter().enumerate() {
            if table.has_preset_hosts(name, "github") {
                github_hosts::add_download_hosts(&mut policy.services, index, &mut policy.allow);
            }
        }
        Ok(policy)
    }
}

impl Document {
    /// Validates the policy, and returns its JSON form for the control API. Each `env` token source
    /// is replaced by the variable's value.
    pub fn to_api_json(self) -> anyhow::Result<serde_json::Value> {
        // Only the client has the source file, so only here can an error have a line number.
        Policy::new(&self)?;
        self.to_json_with_env_values()
    }
}

/// Parses TOML. Relative paths are resolved against the working directory.
impl std::str::FromStr for Policy {
    type Err = PolicyError;

    fn from_str(toml: &str) -> Result<Self, PolicyError> {
        Self::new(&Document::parse(toml, Path::new("policy"))?)
    }
}
