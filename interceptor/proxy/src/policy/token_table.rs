//! Parses and validates the `token` table of a service.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use secrecy::SecretString;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::Period;
use super::token::{Broker, BrokerAddress, OAuth, TokenCommand, TokenSource};
use super::token_mint::{
    ClientCredentials, GitHubApp, GoogleServiceAccount, KeyPair, MintingSource,
};
use super::token_url::HttpsUrl;

const DEFAULT_COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_COMMAND_INTERVAL: Duration = Duration::from_secs(5 * 60);
const DEFAULT_BROKER_INTERVAL: Duration = Duration::from_secs(60);
const MAX_BROKER_INTERVAL: Duration = Duration::from_secs(60 * 60);
const SOURCE_COUNT_ERROR: &str = "a token is a table with exactly one of `file`, `dotenv`, `env`, \
    `command`, `broker`, `oauth`, `client_credentials`, `github_app`, `google_service_account`, \
    `key_pair` or `value`, such as { file = \"alice.token\" }";

/// Where the token comes from: exactly one source, and its settings.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TokenTable {
    /// A file that holds the token. It is read again when it changes.
    file: Option<PathBuf>,
    /// A `.env` file that assigns the token to `key`. It is read again when it changes.
    dotenv: Option<PathBuf>,
    /// With `dotenv`: the name of the variable.
    key: Option<String>,
    /// A variable in the environment of the command that reads the policy.
    env: Option<String>,
    /// A program and its arguments. It runs with no shell and prints the token.
    command: Option<Vec<String>>,
    /// The broker's https:// URL, or the path of its Unix socket.
    broker: Option<String>,
    oauth: Option<Box<OAuth>>,
    client_credentials: Option<ClientCredentials>,
    github_app: Option<GitHubApp>,
    google_service_account: Option<GoogleServiceAccount>,
    /// For Snowflake: a PEM file with the user's RSA private key.
    key_pair: Option<PathBuf>,
    /// With `key_pair`: a file that holds the passphrase of an encrypted key.
    passphrase_file: Option<PathBuf>,
    /// The token itself, for the control API.
    #[serde(default, deserialize_with = "deserialize_secret")]
    #[schemars(with = "Option<String>")]
    value: Option<SecretString>,
    /// With `command`: the maximum running time. 10 seconds by default.
    timeout: Option<Period>,
    /// With `command` (5 minutes by default) or `broker` (1 minute): the refresh interval.
    interval: Option<Period>,
    /// With `broker`: a file that holds the bearer token to present to it.
    auth_file: Option<PathBuf>,
    #[schemars(skip)]
    lost: Option<bool>,
}

fn deserialize_secret<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<SecretString>, D::Error> {
    Option::deserialize(input).map_err(|_| de::Error::custom("`value` must be a string"))
}

impl TryFrom<TokenTable> for TokenSource {
    type Error = &'static str;

    fn try_from(table: TokenTable) -> Result<Self, Self::Error> {
        if table.key.is_some() && table.dotenv.is_none() {
            return Err("`key` is valid only with `dotenv`");
        }
        if table.timeout.is_some() && table.command.is_none() {
            return Err("`timeout` is valid only with `command`");
        }
        if table.auth_file.is_some() && table.broker.is_none() {
            return Err("`auth_file` is valid only with `broker`");
        }
        if table.interval.is_some() && table.command.is_none() && table.broker.is_none() {
            return Err("`interval` is valid only with `command` or `broker`");
        }
        if table.passphrase_file.is_some() && table.key_pair.is_none() {
            return Err("`passphrase_file` is valid only with `key_pair`");
        }
        let passphrase_file = table.passphrase_file;
        let minting_sources = [
            table
                .client_credentials
                .map(MintingSource::ClientCredentials),
            table.github_app.map(MintingSource::GitHubApp),
            table
                .google_service_account
                .map(MintingSource::GoogleServiceAccount),
            table.key_pair.map(|key_file| {
                MintingSource::KeyPair(KeyPair {
                    key_file,
                    passphrase_file,
                })
            }),
        ]
        .map(|source| Some(Ok(Self::Minting(Box::new(source?)))));
        let (timeout, interval) = (table.timeout, table.interval);
        let mut sources = [
            table.file.map(|path| Ok(Self::File(path))),
            table
                .dotenv
                .map(|path| build_dotenv_source(path, table.key)),
            table.env.map(|name| build_env_source(&name)),
            table
                .command
                .map(|argv| build_command_source(argv, timeout, interval)),
            table
                .broker
                .map(|address| build_broker_source(address, table.auth_file, interval)),
            table.oauth.map(|oauth| Ok(Self::OAuth(oauth))),
            table.value.map(|value| Ok(Self::Value(value))),
            table.lost.map(|_| Ok(Self::NotPersisted)),
        ]
        .into_iter()
        .chain(minting_sources)
        .flatten();
        match (sources.next(), sources.next()) {
            (Some(source), None) => source,
            _ => Err(SOURCE_COUNT_ERROR),
        }
    }
}

fn build_dotenv_source(path: PathBuf, key: Option<String>) -> Result<TokenSource, &'static str> {
    let key = key.unwrap_or_default().trim().to_owned();
    if key.is_empty()
        || !key
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    {
        return Err("`dotenv` needs `key`, the name of a variable, such as key = \"API_KEY\"");
    }
    Ok(TokenSource::Dotenv { path, key })
}

fn build_env_source(name: &str) -> Result<TokenSource, &'static str> {
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err("`env` is the name of a variable, such as \"GITHUB_TOKEN\", with no `$`");
    }
    Ok(TokenSource::Env(name.to_owned()))
}

fn build_command_source(
    argv: Vec<String>,
    timeout: Option<Period>,
    interval: Option<Period>,
) -> Result<TokenSource, &'static str> {
    let mut argv = argv.into_iter();
    let program = argv.next().filter(|program| !program.is_empty());
    Ok(TokenSource::Command(TokenCommand {
        program: program
            .ok_or(r#"`command` lists a program and its arguments: ["gh", "auth", "token"]"#)?
            .into(),
        arguments: argv.collect(),
        timeout: timeout.map_or(DEFAULT_COMMAND_TIMEOUT, |period| period.0),
        interval: interval.map_or(DEFAULT_COMMAND_INTERVAL, |period| period.0),
    }))
}

fn build_broker_source(
    address: String,
    auth_file: Option<PathBuf>,
    interval: Option<Period>,
) -> Result<TokenSource, &'static str> {
    let interval = interval.map_or(DEFAULT_BROKER_INTERVAL, |period| period.0);
    if interval > MAX_BROKER_INTERVAL {
        return Err(
            "a broker's `interval` is at most \"1h\", because it bounds the revocation delay",
        );
    }
    let address = match address.trim().strip_prefix("unix:") {
        Some(path) => BrokerAddress::Socket(path.strip_prefix("//").unwrap_or(path).into()),
        None if address.contains("://") => BrokerAddress::Https(HttpsUrl::try_from(address)?.0),
        None => BrokerAddress::Socket(address.trim().into()),
    };
    Ok(TokenSource::Broker(Broker {
        address,
        auth_file,
        interval,
    }))
}

impl<'de> Deserialize<'de> for TokenSource {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// Serde's own message for `token = "ghp_…"` would quote the token.
        struct TokenSourceVisitor;

        impl<'de> Visitor<'de> for TokenSourceVisitor {
            type Value = TokenSource;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a table such as { file = \"alice.token\" }")
            }

            fn visit_str<E: de::Error>(self, _: &str) -> Result<TokenSource, E> {
                Err(E::custom(SOURCE_COUNT_ERROR))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<TokenSource, A::Error> {
                let table = TokenTable::deserialize(MapAccessDeserializer::new(map))?;
                table.try_into().map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(TokenSourceVisitor)
    }
}

impl JsonSchema for TokenSource {
    fn schema_name() -> Cow<'static, str> {
        "TokenSource".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let sources = [
            "file",
            "dotenv",
            "env",
            "command",
            "broker",
            "oauth",
            "client_credentials",
            "github_app",
            "google_service_account",
            "key_pair",
            "value",
        ];
        let mut schema = TokenTable::json_schema(generator);
        let choices = sources.map(|key| json_schema!({ "required": [key] }));
        schema.insert("oneOf".into(), json!(choices));
        schema
    }
}
