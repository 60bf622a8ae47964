//! The settings of a PostgreSQL service, and the server, user and database that they select.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::postgres_url::{ConnectionOptions, PostgresUrl};
use crate::base::host::{Endpoint, Host};
use crate::base::value::ValueError;

pub(super) const POSTGRES: &str = "postgres";
const RESERVED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The keys of a PostgreSQL service. A token that is a URL supplies those that are `None`.
#[derive(Clone, Debug, Default)]
pub struct PostgresSettings {
    pub endpoint: Option<Endpoint>,
    pub user: Option<String>,
    pub database: Option<String>,
    /// Whether the kit's `PG*` variables describe this service.
    pub is_default: bool,
}

/// What a sandbox connects to. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PostgresTarget {
    pub endpoint: Endpoint,
    pub user: String,
    pub database: String,
    /// The scheme of the kit's URL, such as `postgresql+asyncpg`.
    scheme: String,
    /// The query of the kit's URL: empty, or the parameters that only the client reads, after `?`.
    client_query: String,
    /// Random for each attach or update that has read the token, and otherwise 0.
    #[serde(default)]
    pub(crate) version: u64,
}

/// The content of a token, completed with the policy's keys.
pub struct PostgresCredential {
    pub target: PostgresTarget,
    pub password: Zeroizing<String>,
    /// The password as the token spells it, if the token is a URL.
    pub encoded_password: Option<Zeroizing<String>>,
    pub(crate) connection: ConnectionOptions,
}

impl PostgresSettings {
    /// Parses `token`, which is a URL or a password. No error quotes it.
    pub fn parse_token(&self, token: &str) -> Result<PostgresCredential, ValueError> {
        let Some(url) = PostgresUrl::parse(token)? else {
            let Some(target) = self.to_target() else {
                return Err(ValueError::new(
                    "the token doesn't start with postgresql://, so it is a password, and the \
                     policy needs `host` and `user`",
                ));
            };
            return Ok(PostgresCredential {
                target,
                password: token.to_owned().into(),
                encoded_password: None,
                connection: ConnectionOptions::default(),
            });
        };
        let target = self.complete_target(&url)?;
        let Some((encoded, password)) = url.password else {
            return Err(ValueError::new("the URL has no password"));
        };
        Ok(PostgresCredential {
            target,
            password,
            encoded_password: Some(encoded.to_owned().into()),
            connection: url.connection,
        })
    }

    /// Returns the target that the policy names alone, if it has `host` and `user`.
    pub(crate) fn to_target(&self) -> Option<PostgresTarget> {
        let user = self.user.clone()?;
        Some(PostgresTarget {
            endpoint: self.endpoint.clone()?,
            database: self.database.as_ref().unwrap_or(&user).clone(),
            user,
            scheme: "postgresql".to_owned(),
            client_query: String::new(),
            version: 0,
        })
    }

    /// Returns whether `target` has each key that the policy sets.
    pub(crate) fn permits(&self, target: &PostgresTarget) -> bool {
        (self.endpoint.iter()).all(|it| *it == target.endpoint)
            && (self.user.iter()).all(|it| *it == target.user)
            && (self.database.iter()).all(|it| *it == target.database)
    }

    /// Returns the target of `url`. Fails if it contradicts a key of the policy.
    pub(crate) fn complete_target(
        &self,
        url: &PostgresUrl<'_>,
    ) -> Result<PostgresTarget, ValueError> {
        check_host(&url.endpoint.host)?;
        merge_field("host", &self.endpoint, &Some(url.endpoint.clone()))?;
        let user = merge_field("user", &self.user, &url.user)?;
        let user = user.ok_or(ValueError::new("the URL has no user"))?;
        let database = merge_field("database", &self.database, &url.database)?;
        Ok(PostgresTarget {
            endpoint: url.endpoint.clone(),
            database: database.unwrap_or_else(|| user.clone()),
            user,
            scheme: url.scheme.to_owned(),
            client_query: url.client_query.clone(),
            version: 0,
        })
    }

    /// Describes the server, for a user who reads the policy without its token.
    pub fn describe_server(&self) -> String {
        match &self.endpoint {
            Some(endpoint) => endpoint.format_with_port(),
            None => "the PostgreSQL server that the token's URL names".to_owned(),
        }
    }
}

fn merge_field<T: Clone + PartialEq>(
    key: &str,
    in_policy: &Option<T>,
    in_url: &Option<T>,
) -> Result<Option<T>, ValueError> {
    match (in_policy, in_url) {
        (Some(in_policy), Some(in_url)) if in_policy != in_url => Err(ValueError::new(format!(
            "the URL differs from the policy's `{key}`; correct or remove that key"
        ))),
        _ => Ok(in_policy.as_ref().or(in_url.as_ref()).cloned()),
    }
}

/// Fails if a sandbox's connections to `host` would not reach the engine.
pub(super) fn check_host(host: &Host) -> Result<(), ValueError> {
    match host.is_loopback() {
        false => Ok(()),
        true => Err(ValueError::new(
            "the host is a loopback address, which in a sandbox is the sandbox's own; use the name \
             in the server's certificate, and map it to the address in [upstream] connect_to",
        )),
    }
}

impl PostgresTarget {
    /// Returns the URL that a client uses, with `password` in it.
    pub fn format_url(&self, password: &str) -> String {
        let [user, password, database] = [&self.user, password, &self.database]
            .map(|text| utf8_percent_encode(text, RESERVED_IN_URL));
        let (scheme, query) = (&self.scheme, &self.client_query);
        let authority = self.endpoint.format_with_port();
        format!("{scheme}://{user}:{password}@{authority}/{database}{query}")
    }

    /// Returns whether `other` has the same server, user and database.
    pub(crate) fn is_same_login(&self, other: &Self) -> bool {
        self.is_same_database(other) && self.user == other.user
    }

    /// Returns whether `other` has the same server and database.
    pub(crate) fn is_same_database(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.database == other.database
    }
}
