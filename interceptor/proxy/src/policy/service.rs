//! A validated service: hosts, a token source, and the fields in which the token is injected.

use std::num::NonZeroU32;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::aws::AwsSettings;
use super::error::PolicyError;
use super::git_push::GitPush;
use super::injection::AuthField;
use super::placeholder::{Placeholder, PlaceholderFormat};
use super::postgres::PostgresSettings;
use super::routes::Routes;
use super::seal::Sealing;
use super::stage::StagePrefix;
use super::token::TokenSource;
use crate::base::host::Endpoint;

pub(super) const SNOWFLAKE: &str = "snowflake";
/// Holds the placeholder of the default Snowflake service.
const SNOWFLAKE_TOKEN_VARIABLE: &str = "SNOWFLAKE_TOKEN";
/// Also holds that placeholder, unless another service lists it.
const SNOWFLAKE_PASSWORD_VARIABLE: &str = "SNOWFLAKE_PASSWORD";
/// The name of the default Snowflake service's connection in `connections.toml`.
pub const DEFAULT_CONNECTION_NAME: &str = "default";

/// A validated service, with its preset and defaults applied.
#[derive(Clone, Debug)]
pub struct Service {
    /// Unique within the policy, ignoring case.
    pub name: Arc<str>,
    /// The source of the credential.
    pub token: TokenSource,
    /// The environment variables that are set to the placeholder. Never empty.
    pub env: Vec<String>,
    /// The configured placeholder. If `None`, a random one is generated.
    pub placeholder: Option<Placeholder>,
    /// The prefix of a generated placeholder.
    pub placeholder_prefix: String,
    /// The format of a generated placeholder.
    pub placeholder_format: PlaceholderFormat,
    /// The limit on each sandbox's requests to the service's own hosts.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The protocol-specific settings.
    pub kind: ServiceKind,
}

impl Service {
    /// Returns a new random placeholder with the service's format and prefix.
    pub fn generate_placeholder(&self) -> Placeholder {
        match self.placeholder_format {
            PlaceholderFormat::Opaque => Placeholder::random(&self.placeholder_prefix),
            PlaceholderFormat::Jwt => Placeholder::random_jwt(),
        }
    }

    /// Returns whether `placeholder` has the format and prefix of a generated one.
    pub fn could_generate(&self, placeholder: &Placeholder) -> bool {
        placeholder.format() == self.placeholder_format
            && (self.placeholder_format == PlaceholderFormat::Jwt
                || placeholder.as_str().starts_with(&self.placeholder_prefix))
    }

    fn is_snowflake(&self) -> bool {
        matches!(self.kind, ServiceKind::Snowflake(_))
    }
}

/// Returns the index of the Snowflake service named `snowflake`, or else of the first one.
pub(super) fn find_default_snowflake_index(services: &[Service]) -> Option<usize> {
    let by_name = services
        .iter()
        .position(|service| &*service.name == SNOWFLAKE);
    by_name.or_else(|| services.iter().position(Service::is_snowflake))
}

/// Adds `SNOWFLAKE_TOKEN` and `SNOWFLAKE_PASSWORD` to the `env` of the default Snowflake service.
/// Fails if another Snowflake service has the name of the default connection.
pub(super) fn configure_default_snowflake(services: &mut [Service]) -> Result<(), PolicyError> {
    let default_index = find_default_snowflake_index(services);
    let mut variables = services.iter().flat_map(|service| &service.env);
    let is_password_listed = variables.any(|name| name == SNOWFLAKE_PASSWORD_VARIABLE);
    for (index, service) in services.iter_mut().enumerate() {
        if Some(index) == default_index {
            if !service
                .env
                .iter()
                .any(|name| name == SNOWFLAKE_TOKEN_VARIABLE)
            {
                service.env.insert(0, SNOWFLAKE_TOKEN_VARIABLE.to_owned());
            }
            if !is_password_listed {
                service.env.push(SNOWFLAKE_PASSWORD_VARIABLE.to_owned());
            }
        } else if service.is_snowflake() && &*service.name == DEFAULT_CONNECTION_NAME {
            let message = "this name is reserved for the default Snowflake connection; \
                           name the service `snowflake` to make it the default";
            return Err(
                PolicyError::at_key(DEFAULT_CONNECTION_NAME, message).prepend_key("service")
            );
        }
    }
    Ok(())
}

/// The set of rules that applies to a service, with its settings.
#[derive(Clone, Debug)]
pub enum ServiceKind {
    Aws(AwsSettings),
    Snowflake(SnowflakeSettings),
    Http(HttpApiSettings),
    Postgres(PostgresSettings),
}

/// The settings of one Snowflake account.
#[derive(Clone, Debug)]
pub struct SnowflakeSettings {
    /// `None` if the broker supplies the account.
    pub account: Option<Account>,
    /// The configured `token_type`. A broker can override it.
    pub token_kind: TokenKind,
    /// The role that is forced on every login and every request with a bearer token.
    pub role: Option<String>,
    /// The login name that is forced on every login.
    pub user: Option<String>,
    /// The default warehouse in the kit.
    pub warehouse: Option<String>,
    /// The default database in the kit.
    pub database: Option<String>,
    /// The default schema in the kit.
    pub schema: Option<String>,
    /// Narrows the built-in rules for the account's host.
    pub routes: Routes,
    /// The storage URL prefixes that `PUT` and `GET` may use.
    pub stages: Vec<StagePrefix>,
}

/// An OAuth access token, a programmatic access token, or the JWT of a key pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TokenKind {
    #[default]
    OAuth,
    #[serde(alias = "programmatic_access_token")]
    Pat,
    #[serde(rename = "keypair_jwt")]
    KeyPairJwt,
}

/// The settings of a generic HTTP API.
#[derive(Clone, Debug)]
pub struct HttpApiSettings {
    /// The exact endpoints that receive the token, over TLS only. Never empty.
    pub hosts: Vec<Endpoint>,
    /// The fields in which the placeholder is replaced. Never empty.
    pub inject: Vec<AuthField>,
    /// The method and path rules.
    pub routes: Routes,
    /// The response fields that are replaced with handles.
    pub sealing: Sealing,
    /// Whether request bodies may contain placeholders, which are forwarded unchanged.
    pub inert_placeholders: bool,
    /// The JSON template of an error response. `{message}` and `{reason}` in its strings are
    /// expanded.
    pub error_body: Option<serde_json::Value>,
    /// Whether the kit configures git for `hosts`.
    pub git: bool,
    /// `None` if pushes aren't checked.
    pub git_push: Option<GitPush>,
}
