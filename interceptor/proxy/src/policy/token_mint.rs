//! The configuration of the sources that mint tokens from a private key or a client secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::token_url::HttpsUrl;

/// A source that mints short-lived tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MintingSource {
    GitHubApp(GitHubApp),
    ClientCredentials(ClientCredentials),
    GoogleServiceAccount(GoogleServiceAccount),
    KeyPair(KeyPair),
}

/// An installation of a GitHub App.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GitHubApp {
    pub app_id: GitHubAppId,
    /// The number at the end of the installation's settings URL.
    pub installation_id: u64,
    /// The app's private key, in PEM.
    pub key_file: PathBuf,
    /// Repository names, without the owner. By default, all of the installation's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repositories: Option<Vec<String>>,
    /// Such as { contents = "read" }. By default, all of the installation's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permissions: Option<BTreeMap<String, GitHubAccess>>,
    /// The REST API's base URL. https://api.github.com by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_url: Option<HttpsUrl>,
}

/// The app's numeric ID, or its client ID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "the app's numeric ID, or its client ID as a string"
)]
pub enum GitHubAppId {
    Number(u64),
    ClientId(String),
}

/// The level of one GitHub permission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GitHubAccess {
    Read,
    Write,
    Admin,
}

/// An OAuth 2.0 client that requests tokens for itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClientCredentials {
    pub token_url: HttpsUrl,
    pub client_id: String,
    pub client_secret_file: PathBuf,
    #[serde(default)]
    pub auth_method: ClientAuthMethod,
    /// Scopes, separated by spaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// The API that the token is for, if the server requires `audience`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
    /// The API that the token is for, if the server requires `resource` (RFC 8707).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
}

/// Where a token request carries the client's id and secret: in HTTP Basic, or in the form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClientAuthMethod {
    #[default]
    #[serde(rename = "client_secret_basic")]
    Basic,
    #[serde(rename = "client_secret_post")]
    Post,
}

/// A Google Cloud service account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GoogleServiceAccount {
    /// The account's JSON key file.
    pub key_file: PathBuf,
    /// Scope URLs. https://www.googleapis.com/auth/cloud-platform by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
}

/// The RSA key of a Snowflake user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPair {
    /// The private key, in PEM.
    pub key_file: PathBuf,
    /// The passphrase of an encrypted key.
    pub passphrase_file: Option<PathBuf>,
}

impl MintingSource {
    /// Returns the file with the private key or the client secret.
    pub fn key_file(&self) -> &Path {
        match self {
            Self::GitHubApp(app) => &app.key_file,
            Self::ClientCredentials(client) => &client.client_secret_file,
            Self::GoogleServiceAccount(account) => &account.key_file,
            Self::KeyPair(key_pair) => &key_pair.key_file,
        }
    }

    pub(super) fn secret_files(&self) -> Vec<&Path> {
        let mut paths = vec![self.key_file()];
        if let Self::KeyPair(key_pair) = self {
            paths.extend(key_pair.passphrase_file.as_deref());
        }
        paths
    }

    pub(super) fn secret_files_mut(&mut self) -> Vec<&mut PathBuf> {
        match self {
            Self::GitHubApp(app) => vec![&mut app.key_file],
            Self::ClientCredentials(client) => vec![&mut client.client_secret_file],
            Self::GoogleServiceAccount(account) => vec![&mut account.key_file],
            Self::KeyPair(key_pair) => std::iter::once(&mut key_pair.key_file)
                .chain(&mut key_pair.passphrase_file)
                .collect(),
        }
    }

    pub(super) fn validate(&self, is_snowflake: bool) -> Result<(), &'static str> {
        match self {
            Self::KeyPair(_) if !is_snowflake => Err("`key_pair` is valid only for Snowflake"),
            Self::GitHubApp(_) | Self::GoogleServiceAccount(_) if is_snowflake => {
                Err("Snowflake does not accept the tokens of this source; use `key_pair`")
            }
            Self::GitHubApp(app) => app.validate(),
            Self::GoogleServiceAccount(account) if account.scopes == Some(Vec::new()) => {
                Err("`scopes` is empty; list a scope, or remove the key")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn to_json(&self) -> serde_json::Value {
        match self {
            Self::GitHubApp(app) => json!({ "github_app": serde_json::to_value(app).ok() }),
            Self::ClientCredentials(client) => {
                json!({ "client_credentials": serde_json::to_value(client).ok() })
            }
            Self::GoogleServiceAccount(account) => {
                json!({ "google_service_account": serde_json::to_value(account).ok() })
            }
            Self::KeyPair(key_pair) => {
                let mut table = json!({ "key_pair": key_pair.key_file.to_string_lossy() });
                if let Some(path) = &key_pair.passphrase_file {
                    table["passphrase_file"] = path.to_string_lossy().into();
                }
                table
            }
        }
    }
}

impl GitHubApp {
    fn validate(&self) -> Result<(), &'static str> {
        // An empty list reads as "none", but does not narrow the token.
        if self.repositories.as_ref().is_some_and(Vec::is_empty) {
            return Err("`repositories` is empty; list a repository, or remove the key for all");
        }
        if self.permissions.as_ref().is_some_and(BTreeMap::is_empty) {
            return Err("`permissions` is empty; list a permission, or remove the key for all");
        }
        let mut repositories = self.repositories.iter().flatten();
        if repositories.any(|name| name.is_empty() || name.contains('/')) {
            return Err("`repositories` lists names without the owner: \"app\", not \"acme/app\"");
        }
        Ok(())
    }
}
