//! The `[service.NAME]` tables as written, and their validation into a [`Service`].

pub(super) mod postgres;

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::sync::{LazyLock, OnceLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::aws::{AWS, AwsTable};
use super::deserializer;
use super::error::PolicyError;
use super::git_push::{GitPush, RefPattern};
use super::injection::{AuthField, InjectEntry};
use super::placeholder::{Placeholder, PlaceholderFormat};
use super::postgres::POSTGRES;
use super::preset::Preset;
use super::routes::RoutesTable;
use super::seal::{SealTable, Sealing};
use super::service::{
    HttpApiSettings, SNOWFLAKE, Service, ServiceKind, SnowflakeSettings, TokenKind,
};
use super::stage::StagePrefix;
use super::text::{NonEmptyString, OneOrMany};
use super::token::TokenSource;
use super::token_mint::MintingSource;
use crate::base::host::{Address, Endpoint, HTTP_PORT, Host, is_name_byte};
use crate::base::value::{find_most_similar, format_suggestion};

const DEFAULT_PREFIX: &str = "placeholder_";

/// A Snowflake account, a service based on a preset, or any other HTTP API.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, like [service.github]")]
#[schemars(rename = "Service")]
pub(super) struct ServiceTable {
    /// Required.
    pub token: Option<TokenSource>,
    /// The preset to start from, "aws" or "snowflake". The default is the one with the service's name, if
    /// any.
    preset: Option<NonEmptyString>,
    /// The variables that hold the placeholder. The default is NAME_TOKEN.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    env: Option<Vec<NonEmptyString>>,
    /// 72 letters, digits, `_` and `-`, to use in place of a random placeholder.
    placeholder: Option<Placeholder>,
    /// How a random placeholder starts, for clients that check a token's prefix.
    placeholder_prefix: Option<String>,
    /// "jwt" makes a random placeholder a JSON Web Token, for clients that decode their token.
    placeholder_format: Option<PlaceholderFormat>,
    /// Limits each sandbox's requests to this service. Past it, they get 429 with Retry-After.
    requests_per_minute: Option<NonZeroU32>,

    /// The exact hosts that get the token, over TLS. The default port is 443.
    #[schemars(with = "Option<OneOrMany<Endpoint>>")]
    hosts: Option<Vec<Endpoint>>,
    /// The field that takes the token, or a list of such fields.
    #[schemars(with = "Option<OneOrMany<InjectEntry>>")]
    inject: Option<Vec<InjectEntry>>,
    routes: Option<RoutesTable>,
    /// The response fields that hold a credential, which the sandbox gets a handle for. An empty
    /// list turns off the defaults.
    #[schemars(with = "Option<OneOrMany<SealTable>>")]
    seal: Option<Vec<SealTable>>,
    /// The `seal` of the preset, which applies too.
    #[serde(skip)]
    preset_seal: Vec<SealTable>,
    /// Lets the sandbox's placeholders pass in request bodies, never replaced.
    inert_placeholders: Option<bool>,
    /// The JSON body of a refusal. "{message}" and "{reason}" in its strings are filled in.
    error_body: Option<serde_json::Map<String, serde_json::Value>>,
    /// Configures git to send the placeholder to these hosts.
    git: Option<bool>,
    /// The refs that a push may update, such as "refs/heads/agent/*". It also limits API writes.
    #[schemars(with = "Option<OneOrMany<String>>")]
    git_push: Option<Vec<RefPattern>>,

    /// AWS: the role that is assumed for each sandbox, in a session named for its subject.
    role_arn: Option<NonEmptyString>,
    /// AWS: the reachable regions. The first is the default.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    regions: Option<Vec<NonEmptyString>>,
    /// AWS: the reachable services, by their names in `boto3.client`.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    services: Option<Vec<NonEmptyString>>,
    /// AWS: the reachable S3 buckets.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    buckets: Option<Vec<NonEmptyString>>,

    /// PostgreSQL: the server. The default port is 5432. A token that is a URL can supply it.
    host: Option<Address<Host>>,

    /// Snowflake: an account identifier or URL. A broker can supply it instead.
    account: Option<Account>,
    /// Snowflake: the kind of token. The default is "oauth".
    token_type: Option<TokenKind>,
    /// Snowflake: the role of every login and every call with a bearer token.
    role: Option<NonEmptyString>,
    /// Snowflake and PostgreSQL: the login name of every login.
    user: Option<NonEmptyString>,
    /// Snowflake: the warehouse that drivers are configured with.
    warehouse: Option<NonEmptyString>,
    /// Snowflake: the database that drivers are configured with. PostgreSQL: the only database.
    database: Option<NonEmptyString>,
    /// Snowflake: the schema that drivers are configured with.
    schema: Option<NonEmptyString>,
    /// Snowflake: the https URL prefixes under which PUT and GET may work.
    #[schemars(with = "Option<OneOrMany<StagePrefix>>")]
    stages: Option<Vec<StagePrefix>>,
}

impl ServiceTable {
    /// Validates the table of the service `name`, and applies its preset and defaults.
    pub fn build(&self, name: &str) -> Result<Service, PolicyError> {
        if !(1..=64).contains(&name.len()) || !name.bytes().all(is_name_byte) {
            let message = "a service's name is at most 64 letters, digits, `_` and `-`";
            return Err(PolicyError::new(message));
        }
        self.validate_placeholder_format()?;
        if let Some(service) = self.build_postgres(name)? {
            return Ok(service);
        }
        if self.is_aws(name) {
            return self.build_aws_service(name);
        }
        reject_keys(
            "only [service.aws] and services with preset = \"aws\" accept this key, without `hosts`",
            [
                ("role_arn", self.role_arn.is_some()),
                ("regions", self.regions.is_some()),
                ("services", self.services.is_some()),
                ("buckets", self.buckets.is_some()),
            ],
        )?;
        let has_snowflake_name = name.eq_ignore_ascii_case(SNOWFLAKE);
        if has_snowflake_name || self.has_snowflake_preset() {
            let name = if has_snowflake_name { SNOWFLAKE } else { name };
            let token = self.validate_token_source(true)?;
            let kind = ServiceKind::Snowflake(self.build_snowflake_settings(&token)?);
            return self.build_service(name, token, kind);
        }
        let table = self.merge_with_preset(name)?;
        let kind = ServiceKind::Http(table.build_http_settings(name)?);
        if let Some(routes) = &self.routes {
            routes.validate(|host| {
                table
                    .hosts
                    .iter()
                    .flatten()
                    .any(|endpoint| endpoint.host == *host)
            })?;
        }
        table.build_service(name, self.validate_token_source(false)?, kind)
    }

    /// Returns whether the service `name` has AWS's rules. An HTTP API may be called `aws` too.
    pub fn is_aws(&self, name: &str) -> bool {
        match &self.preset {
            Some(NonEmptyString(preset)) => preset.eq_ignore_ascii_case(AWS),
            None => name.eq_ignore_ascii_case(AWS) && self.hosts.is_none(),
        }
    }

    fn build_aws_service(&self, name: &str) -> Result<Service, PolicyError> {
        let table = serde_json::to_value(self).expect("a table is valid JSON");
        let mut keys = table.as_object().into_iter().flatten();
        if let Some((key, _)) = keys.find(|(key, value)| {
            !value.is_null() && !AwsTable::ACCEPTED_KEYS.contains(&key.as_str())
        }) {
            let message =
                "an AWS service doesn't accept this key; its hosts and fields are built in";
            return Err(PolicyError::at_key(key, message));
        }
        let token = self.validate_token_source(false)?;
        let table = AwsTable {
            role_arn: self.role_arn.as_ref(),
            regions: self.regions.as_deref().unwrap_or_default(),
            services: self.services.as_deref().unwrap_or_default(),
            buckets: self.buckets.as_deref().unwrap_or_default(),
        };
        let kind = ServiceKind::Aws(table.build(&token)?);
        self.build_service(name, token, kind)
    }

    fn validate_placeholder_format(&self) -> Result<(), PolicyError> {
        let Some(format) = self.placeholder_format else {
            return Ok(());
        };
        let has_prefix = self.placeholder_prefix.is_some() && format == PlaceholderFormat::Jwt;
        let has_other_format = (self.placeholder.as_ref()).is_some_and(|it| it.format() != format);
        reject_keys(
            "this value doesn't have the format that `placeholder_format` names; remove one key",
            [
                ("placeholder_prefix", has_prefix),
                ("placeholder", has_other_format),
            ],
        )
    }

    /// Returns whether the service `name` takes its `hosts` from the preset `preset_name`.
    pub fn has_preset_hosts(&self, name: &str, preset_name: &str) -> bool {
        let preset = self.preset.as_ref().map_or(name, |it| &it.0);
        self.hosts.is_none() && preset.eq_ignore_ascii_case(preset_name)
    }

    fn has_snowflake_preset(&self) -> bool {
        matches!(&self.preset, Some(NonEmptyString(preset)) if preset.eq_ignore_ascii_case(SNOWFLAKE))
    }

    fn validate_token_source(&self, is_snowflake: bool) -> Result<TokenSource, PolicyError> {
        let missing = "`token` is missing; add token = { file = \"…\" } or { env = \"…\" }";
        let token = self.token.clone().ok_or(PolicyError::new(missing))?;
        token
            .validate(is_snowflake)
            .map_err(|message| PolicyError::at_key("token", message))?;
        Ok(token)
    }

    /// Returns this table merged over its preset. Its keys replace the preset's, except that the
    /// `routes.deny` lists are concatenated.
    fn merge_with_preset(&self, name: &str) -> Result<Self, PolicyError> {
        let preset = match &self.preset {
            None => Preset::find_by_name(name),
            Some(NonEmptyString(requested_name)) => {
                Some(Preset::find_by_name(requested_name).ok_or_else(|| {
                    let hint = format_suggestion(requested_name, &list_built_in_names());
                    PolicyError::at_key("preset", format!("unknown preset; {hint}"))
                })?)
            }
        };
        let overrides = self.clone();
        let Some(base) = preset.map(load_preset_table) else {
            return Ok(overrides);
        };
        let (mut routes, preset_routes) = (overrides.routes.unwrap_or_default(), base.routes);
        routes
            .deny
            .extend(preset_routes.into_iter().flat_map(|routes| routes.deny));
        let mut preset_seal = base.seal.unwrap_or_default();
        for entry in &mut preset_seal {
            entry.extend_hosts(overrides.hosts.as_deref().unwrap_or_default());
        }
        Ok(Self {
            preset_seal,
            env: overrides.env.or(base.env),
            placeholder_prefix: overrides.placeholder_prefix.or(base.placeholder_prefix),
            hosts: overrides.hosts.or(base.hosts),
            inject: overrides.inject.or(base.inject),
            routes: Some(routes),
            error_body: overrides.error_body.or(base.error_body),
            git: overrides.git.or(base.git),
            ..overrides
        })
    }

    fn build_snowflake_settings(
        &self,
        token: &TokenSource,
    ) -> Result<SnowflakeSettings, PolicyError> {
        if self.inert_placeholders == Some(true) {
            let message = "not supported for Snowflake: a placeholder in SQL is always rejected";
            return Err(PolicyError::at_key("inert_placeholders", message));
        }
        reject_keys(
            "Snowflake's hosts and fields are built in; this key is for other services",
            [
                (
                    "preset",
                    self.preset.is_some() && !self.has_snowflake_preset(),
                ),
                ("hosts", self.hosts.is_some()),
                ("inject", self.inject.is_some()),
                ("seal", self.seal.is_some()),
                ("error_body", self.error_body.is_some()),
                ("git", self.git.is_some()),
                ("git_push", self.git_push.is_some()),
            ],
        )?;
        if self.account.is_none()
            && !matches!(token, TokenSource::Broker(_) | TokenSource::NotPersisted)
        {
            let message = "`account` is missing; add account = \"myorg-myaccount\"";
            return Err(PolicyError::new(message));
        }
        let routes = self.routes.clone().unwrap_or_default();
        routes.validate(|host| self.account.as_ref().is_some_and(|it| it.host() == host))?;
        Ok(SnowflakeSettings {
            account: self.account.clone(),
            token_kind: self.resolve_token_kind(token)?,
            role: self.role.as_ref().map(NonEmptyString::to_string),
            user: self.user.as_ref().map(NonEmptyString::to_string),
            warehouse: self.warehouse.as_ref().map(NonEmptyString::to_string),
            database: self.database.as_ref().map(NonEmptyString::to_string),
            schema: self.schema.as_ref().map(NonEmptyString::to_string),
            routes: routes.build(),
            stages: self.stages.clone().unwrap_or_default(),
        })
    }

    fn resolve_token_kind(&self, token: &TokenSource) -> Result<TokenKind, PolicyError> {
        let (kind, conflict) = match token {
            TokenSource::Minting(source) if matches!(**source, MintingSource::KeyPair(_)) => {
                if self.user.is_none() {
                    return Err(PolicyError::new(
                        "`key_pair` needs `user`, the user's login name",
                    ));
                }
                (
                    TokenKind::KeyPairJwt,
                    "a `key_pair` source returns JWTs; remove this key",
                )
            }
            TokenSource::Minting(_) => (
                TokenKind::OAuth,
                "this source returns OAuth tokens; remove this key",
            ),
            TokenSource::OAuth(_) => (
                TokenKind::OAuth,
                "an `oauth` source returns OAuth tokens; remove this key",
            ),
            _ => return Ok(self.token_type.unwrap_or_default()),
        };
        if self.token_type.is_some_and(|configured| configured != kind) {
            return Err(PolicyError::at_key("token_type", conflict));
        }
        Ok(kind)
    }

    fn build_http_settings(&self, name: &str) -> Result<HttpApiSettings, PolicyError> {
        reject_keys(
            "only [service.snowflake] and services with preset = \"snowflake\" accept this key",
            [
                ("account", self.account.is_some()),
                ("token_type", self.token_type.is_some()),
                ("role", self.role.is_some()),
                ("user", self.user.is_some()),
                ("warehouse", self.warehouse.is_some()),
                ("database", self.database.is_some()),
                ("schema", self.schema.is_some()),
                ("stages", self.stages.is_some()),
            ],
        )?;
        let hosts = self.validate_hosts(name)?;
        let inject = self.inject.iter().flatten().enumerate();
        let inject = inject.map(|(index, entry)| {
            let injection = entry.build().and_then(|injection| match &injection {
                AuthField::Json { route, .. } | AuthField::Form { route, .. }
                    if route.route().host().is_some_and(|host| {
                        hosts.iter().all(|endpoint| endpoint.host != *host)
                    }) =>
                {
                    Err(PolicyError::at_key("route", "this host isn't in `hosts`"))
                }
                _ => Ok(injection),
            });
            injection.map_err(|error| error.prepend_item("inject", index))
        });
        let inject: Vec<_> = inject.collect::<Result<_, _>>()?;
        if inject.is_empty() {
            return Err(PolicyError::new(
                "`inject` is missing; add inject = \"bearer\", or { header = \"X-Api-Key\" }",
            ));
        }
        let routes = self.routes.as_ref().map(RoutesTable::build);
        Ok(HttpApiSettings {
            sealing: Sealing::build(self.seal.as_deref(), &self.preset_seal, &hosts)?,
            hosts,
            inject,
            routes: routes.unwrap_or_default(),
            inert_placeholders: self.inert_placeholders.unwrap_or_default(),
            error_body: self.error_body.clone().map(Into::into),
            git: self.git.unwrap_or_default(),
            git_push: (self.git_push.as_deref())
                .map(|patterns| GitPush::new(patterns, self.routes.as_ref())),
        })
    }

    fn validate_hosts(&self, name: &str) -> Result<Vec<Endpoint>, PolicyError> {
        let mut hosts = Vec::new();
        for (index, endpoint) in self.hosts.iter().flatten().enumerate() {
            let reject = |message| Err(PolicyError::new(message).prepend_item("hosts", index));
            if endpoint.port == HTTP_PORT {
                return reject("a token is never sent over plain HTTP; give the https host");
            }
            if Account::from_host(&endpoint.host).is_some() {
                return reject(
                    "a Snowflake host requires the Snowflake rules; use [service.snowflake] or preset = \"snowflake\"",
                );
            }
            if !hosts.contains(endpoint) {
                hosts.push(endpoint.clone());
            }
        }
        if hosts.is_empty() {
            return Err(PolicyError::new(
                match find_most_similar(name, &list_built_in_names()) {
                    Some(suggestion) => {
                        format!("`hosts` is missing; did you mean [service.{suggestion}]?")
                    }
                    None => "`hosts` is missing; add hosts = [\"api.example.com\"]".to_owned(),
                },
            ));
        }
        Ok(hosts)
    }

    fn build_service(
        &self,
        name: &str,
        token: TokenSource,
        kind: ServiceKind,
    ) -> Result<Service, PolicyError> {
        let prefix = self.placeholder_prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
        if prefix.len() > Placeholder::MAX_PREFIX_LENGTH || !prefix.bytes().all(is_name_byte) {
            let message = "a prefix is at most 32 letters, digits, `_` and `-`";
            return Err(PolicyError::at_key("placeholder_prefix", message));
        }
        let mut env: Vec<_> = self
            .env
            .iter()
            .flatten()
            .map(NonEmptyString::to_string)
            .collect();
        if env.is_empty() {
            env.push(format!(
                "{}_TOKEN",
                name.to_ascii_uppercase().replace('-', "_")
            ));
        }
        Ok(Service {
            name: name.into(),
            token,
            env,
            placeholder: self.placeholder.clone(),
            requests_per_minute: self.requests_per_minute,
            placeholder_prefix: prefix.to_owned(),
            placeholder_format: self.placeholder_format.unwrap_or_default(),
            kind,
        })
    }
}

fn list_built_in_names() -> Vec<&'static str> {
    [Preset::list_names(), vec![AWS, POSTGRES, SNOWFLAKE]].concat()
}

/// Returns the parsed table of `preset`. It is cached, so that all policies share its routes.
fn load_preset_table(preset: &Preset) -> ServiceTable {
    static CACHE: LazyLock<HashMap<&str, OnceLock<ServiceTable>>> = LazyLock::new(|| {
        let names = Preset::list_names().into_iter();
        names.map(|name| (name, OnceLock::new())).collect()
    });
    let table = CACHE[preset.name].get_or_init(|| {
        let tree: serde_json::Value = toml::from_str(preset.toml).expect("presets are valid TOML");
        deserializer::deserialize(&tree["service"][preset.name]).expect("presets are valid")
    });
    table.clone()
}

/// Fails with `message` for the first of `keys` that is set.
fn reject_keys<const N: usize>(message: &str, keys: [(&str, bool); N]) -> Result<(), PolicyError> {
    let first_set = keys.into_iter().find(|(_, is_set)| *is_set);
    first_set.map_or(Ok(()), |(key, _)| Err(PolicyError::at_key(key, message)))
}

/// Removes each of a preset's variables, except its first, that the `env` of another service lists.
/// A preset can then gain a variable and keep such a policy valid. `tables` are those of `services`.
pub(super) fn remove_overridden_variables<'t>(
    services: &mut [Service],
    tables: impl Iterator<Item = &'t ServiceTable> + Clone,
) {
    let listed = tables.clone().flat_map(|table| table.env.iter().flatten());
    let listed: HashSet<_> = listed.map(|NonEmptyString(name)| name).collect();
    for (service, _) in (services.iter_mut().zip(tables)).filter(|(_, it)| it.env.is_none()) {
        let aliases = service.env.split_off(1);
        (service.env).extend(aliases.into_iter().filter(|name| !listed.contains(name)));
    }
}
