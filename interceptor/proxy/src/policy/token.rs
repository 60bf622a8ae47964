//! The configuration of token sources. The `credential` module fetches the tokens.

use std::env::VarError;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;
use url::Url;

use super::token_mint::MintingSource;
use super::token_url::HttpsUrl;
use super::{PathBase, Period};

/// The source of a service's token.
#[derive(Clone, Debug)]
pub enum TokenSource {
    /// A file that contains the token.
    File(PathBuf),
    /// The variable `key` of the `.env` file at `path`.
    Dotenv { path: PathBuf, key: String },
    /// The name of an environment variable that contains the token.
    Env(String),
    /// The token itself, received through the control API.
    Value(SecretString),
    /// A `Value` that was not persisted across a restart.
    NotPersisted,
    /// A program that prints the token.
    Command(TokenCommand),
    /// A service that issues tokens.
    Broker(Broker),
    /// An OAuth 2.0 refresh token grant.
    OAuth(Box<OAuth>),
    /// A private key or a client secret from which tokens are minted.
    Minting(Box<MintingSource>),
}

/// A program that prints a token. It runs outside the sandbox, without a shell.
#[derive(Clone, Debug)]
pub struct TokenCommand {
    /// A path, or a name to look up in `PATH`.
    pub program: PathBuf,
    /// The arguments after the program name.
    pub arguments: Vec<String>,
    /// The maximum running time.
    pub timeout: Duration,
    /// How long the output is cached.
    pub interval: Duration,
}

/// The connection settings of a token broker.
#[derive(Clone, Debug)]
pub struct Broker {
    /// Where the broker listens.
    pub address: BrokerAddress,
    /// The file with the bearer token that authenticates the engine to the broker.
    pub auth_file: Option<PathBuf>,
    /// The maximum time between requests, which bounds the delay in detecting a revocation.
    pub interval: Duration,
}

/// A broker's HTTPS URL, or the path of its Unix socket.
#[derive(Clone, Debug)]
pub enum BrokerAddress {
    Https(Url),
    Socket(PathBuf),
}

/// An OAuth 2.0 grant that the engine renews with its refresh token.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    /// The token endpoint. For Snowflake it defaults to the account's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_url: Option<HttpsUrl>,
    pub client_id: String,
    /// Omitted for a public client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_secret_file: Option<PathBuf>,
    /// Rewritten when the server rotates the refresh token.
    pub refresh_token_file: PathBuf,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
}

impl TokenSource {
    /// Resolves relative and `~` paths against `base`.
    pub fn make_absolute(&mut self, base: &PathBase<'_>) {
        let mut paths = Vec::new();
        match self {
            Self::Env(_) | Self::Value(_) | Self::NotPersisted => {}
            Self::File(path) | Self::Dotenv { path, .. } => paths.push(path),
            Self::Command(command) => {
                for argument in &mut command.arguments {
                    if argument.starts_with("./") || argument.starts_with("../") {
                        *argument = base.join(&*argument).to_string_lossy().into_owned();
                    }
                }
                paths.extend(command.is_program_path().then_some(&mut command.program));
            }
            Self::Broker(broker) => {
                paths.extend(&mut broker.auth_file);
                if let BrokerAddress::Socket(path) = &mut broker.address {
                    paths.push(path);
                }
            }
            Self::OAuth(oauth) => {
                paths.push(&mut oauth.refresh_token_file);
                paths.extend(&mut oauth.client_secret_file);
            }
            Self::Minting(source) => paths = source.secret_files_mut(),
        }
        for path in paths {
            *path = base.join(path.to_string_lossy().trim());
        }
    }

    /// Returns the files and sockets that the workload must not be able to open.
    pub fn list_secret_files(&self) -> Vec<&Path> {
        let mut paths: Vec<&Path> = Vec::new();
        match self {
            Self::Env(_) | Self::Value(_) | Self::NotPersisted | Self::Command(_) => {}
            Self::File(path) | Self::Dotenv { path, .. } => paths.push(path),
            Self::Broker(broker) => {
                paths.extend(broker.auth_file.as_deref());
                if let BrokerAddress::Socket(path) = &broker.address {
                    paths.push(path);
                }
            }
            Self::OAuth(oauth) => {
                paths.push(&oauth.refresh_token_file);
                paths.extend(oauth.client_secret_file.as_deref());
            }
            Self::Minting(source) => paths = source.secret_files(),
        }
        paths
    }

    /// Returns the absolute paths in a `command`. It runs outside the sandbox, so the workload must
    /// not be able to modify them.
    pub fn list_trusted_files(&self) -> Vec<&Path> {
        let Self::Command(command) = self else {
            return Vec::new();
        };
        std::iter::once(command.program.as_path())
            .chain(command.arguments.iter().map(Path::new))
            .filter(|path| path.is_absolute())
            .collect()
    }

    /// Rejects relative paths, and an `oauth` source without `token_url` unless `is_snowflake`.
    /// Call it after [`Self::make_absolute`].
    pub(super) fn validate(&self, is_snowflake: bool) -> Result<(), &'static str> {
        let has_relative_path = match self {
            Self::Command(command) => command.is_program_path() && command.program.is_relative(),
            _ => self
                .list_secret_files()
                .iter()
                .any(|path| path.is_relative()),
        };
        match self {
            _ if has_relative_path => {
                Err("a token's paths must be absolute when there is no policy file")
            }
            Self::OAuth(oauth) if oauth.token_url.is_none() && !is_snowflake => {
                Err("`oauth` needs `token_url`, the service's token endpoint")
            }
            Self::Minting(source) => source.validate(is_snowflake),
            _ => Ok(()),
        }
    }

    /// Returns the JSON form for the control API. An `env` source is replaced by the variable's
    /// value, because the engine has a different environment.
    pub fn to_api_json(&self) -> anyhow::Result<serde_json::Value> {
        Ok(match self {
            Self::Env(name) => Self::Value(read_env_token(name)?).to_stored_json(true),
            other => other.to_stored_json(true),
        })
    }

    /// Returns the JSON form for a sandbox record. A `Value` is included only if `keep_values` is
    /// true.
    pub fn to_stored_json(&self, keep_values: bool) -> serde_json::Value {
        match self {
            Self::File(path) => json!({ "file": path.to_string_lossy() }),
            Self::Dotenv { path, key } => json!({ "dotenv": path.to_string_lossy(), "key": key }),
            Self::Env(name) => json!({ "env": name }),
            Self::Value(value) if keep_values => json!({ "value": value.expose_secret() }),
            Self::Value(_) | Self::NotPersisted => json!({ "lost": true }),
            Self::Command(command) => {
                let mut argv = vec![command.program.to_string_lossy().into_owned()];
                argv.extend_from_slice(&command.arguments);
                json!({
                    "command": argv,
                    "timeout": Period(command.timeout),
                    "interval": Period(command.interval),
                })
            }
            Self::Broker(broker) => {
                let address = match &broker.address {
                    BrokerAddress::Https(url) => url.as_str().into(),
                    BrokerAddress::Socket(path) => path.to_string_lossy(),
                };
                let mut table = json!({ "broker": address, "interval": Period(broker.interval) });
                if let Some(path) = &broker.auth_file {
                    table["auth_file"] = path.to_string_lossy().into();
                }
                table
            }
            Self::OAuth(oauth) => json!({ "oauth": serde_json::to_value(oauth).ok() }),
            Self::Minting(source) => source.to_json(),
        }
    }
}

impl TokenCommand {
    /// Returns whether `program` is a path. A name without a slash is looked up in `PATH`.
    fn is_program_path(&self) -> bool {
        self.program.to_string_lossy().contains('/')
    }
}

/// Returns whether the variable name `name` may be a token that was entered by mistake.
pub fn may_be_token(name: &str) -> bool {
    name.len() > 16 && name.contains(char::is_lowercase)
}

/// Returns the value of the environment variable `name`.
pub fn read_env_token(name: &str) -> anyhow::Result<SecretString> {
    match std::env::var(name) {
        Ok(value) => Ok(value.into()),
        Err(VarError::NotPresent) if may_be_token(name) => {
            bail!("the variable that `env` names is not set: give its name, not the token")
        }
        Err(VarError::NotPresent) => bail!(
            "the variable {name} is not set: export it, and pass it through sudo with \
             `sudo --preserve-env={name}`"
        ),
        Err(VarError::NotUnicode(_)) => bail!("the variable {name} is not UTF-8"),
    }
}

/// Omits a `Value`. Only `to_stored_json` and `to_api_json` can include it.
impl Serialize for TokenSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_stored_json(false).serialize(serializer)
    }
}

impl PartialEq for TokenSource {
    fn eq(&self, other: &Self) -> bool {
        self.to_stored_json(true) == other.to_stored_json(true)
    }
}
