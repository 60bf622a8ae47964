//! The kit: the files and environment variables that configure a sandbox's clients. It contains no
//! secret.

mod archive;
mod aws;
mod builder;
mod directory;
mod git;
mod google;
mod postgres;
mod snowflake;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use archive::ArchiveFormat;
pub use directory::remove;

use builder::KitBuilder;

use interceptor_proxy::policy::{
    Account, DEFAULT_CONNECTION_NAME, Placeholder, Policy, ServiceKind, TokenKind,
};
use interceptor_proxy::service::postgres::PostgresTargets;

/// The inputs from which a kit is generated.
pub struct Kit<'a> {
    /// The certificate of the sandbox's CA.
    pub ca_pem: &'a str,
    /// The sandbox's current policy.
    pub policy: &'a Policy,
    /// The placeholder of each service, by service name.
    pub placeholders: &'a BTreeMap<Arc<str>, Placeholder>,
    /// The account and token kind of each Snowflake service, by service name.
    pub accounts: &'a BTreeMap<Arc<str>, (Account, TokenKind)>,
    /// The server, user and database of each PostgreSQL service.
    pub databases: &'a PostgresTargets,
}

impl Kit<'_> {
    /// Creates or updates the kit in `dir`, and returns the workload's environment variables.
    /// `mount` is the path of `dir` inside the sandbox, and `owner` is the workload's user ID.
    pub fn write(
        &self,
        dir: &Path,
        mount: &Path,
        owner: Option<u32>,
    ) -> Result<BTreeMap<String, String>> {
        let builder = self.build(mount, owner.is_some())?;
        directory::write(dir, &builder.files, owner)
            .with_context(|| format!("cannot write the kit to {}", dir.display()))?;
        Ok(builder.env)
    }

    /// Returns the kit as one file in `format`, which installs it at `mount` in a guest.
    pub fn to_archive(
        &self,
        format: ArchiveFormat,
        mount: &Path,
        owner: Option<u32>,
    ) -> Result<Vec<u8>> {
        match format {
            ArchiveFormat::Tar => archive::encode_tar(&self.build(mount, owner.is_some())?, owner),
            // cloud-init takes an owner only by name.
            ArchiveFormat::CloudInit => Ok(archive::encode_cloud_config(
                &self.build(mount, false)?,
                self.ca_pem,
            )),
        }
    }

    fn build(&self, mount: &Path, has_owner: bool) -> Result<KitBuilder> {
        let mut builder = KitBuilder::new(mount)?;
        trust::add_trust_stores(&mut builder, self.ca_pem, self.policy)?;
        let mut git_services = Vec::new();
        let mut connections = Vec::new();
        let default_service = self.policy.find_default_snowflake_service();
        for service in &self.policy.services {
            let name = &service.name;
            let placeholder = self.placeholders.get(name);
            let placeholder = placeholder.with_context(|| format!("{name} has no placeholder"))?;
            builder.add_file(&format!("{name}.token"), placeholder.as_str());
            match &service.kind {
                ServiceKind::Snowflake(settings) => {
                    let entry = self.accounts.get(name);
                    let connection = snowflake::Connection {
                        name,
                        account: entry.map(|(account, _)| account),
                        token_kind: entry.map_or(settings.token_kind, |(_, kind)| *kind),
                        settings,
                        placeholder,
                    };
                    if default_service.is_some_and(|default| default.name == *name) {
                        snowflake::set_default_variables(&mut builder, &connection, has_owner);
                        if &**name != DEFAULT_CONNECTION_NAME {
                            connections.push(snowflake::Connection {
                                name: DEFAULT_CONNECTION_NAME,
                                ..connection
                            });
                        }
                    }
                    connections.push(connection);
                }
                ServiceKind::Postgres(settings) => {
                    let target = self.databases.get(name);
                    postgres::set_variables(&mut builder, (service, settings), target, placeholder);
                    continue;
                }
                ServiceKind::Http(http) if http.git => git_services.push((http, placeholder)),
                ServiceKind::Aws(_) | ServiceKind::Http(_) => {}
            }
            google::add_credentials_file(&mut builder, service, placeholder);
            for variable in &service.env {
                builder
                    .env
                    .insert(variable.clone(), placeholder.as_str().to_owned());
            }
        }
        snowflake::add_config_files(&mut builder, &connections, has_owner);
        aws::add_config_file(&mut builder, &self.policy.services, self.placeholders);
        git::add_git_config(&mut builder, &git_services);
        builder.add_env_files();
        Ok(builder)
    }
}
