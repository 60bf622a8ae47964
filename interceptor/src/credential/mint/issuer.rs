//! Dispatches to the protocol of each minting source.

use std::time::Duration;

use anyhow::anyhow;

use super::key_pair::KeyPairIssuer;
use super::{client_credentials, github_app, google};
use crate::credential::CredentialError;
use crate::credential::lease::Lease;
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{
    ClientCredentials, GitHubApp, GoogleServiceAccount, MintingSource, Service,
};

const MINT_TIMEOUT: Duration = Duration::from_secs(20);

/// Every setting that determines a token, apart from the key's content.
#[derive(PartialEq, Eq)]
pub enum Issuer {
    GitHubApp(GitHubApp),
    ClientCredentials(ClientCredentials),
    Google(GoogleServiceAccount),
    KeyPair(KeyPairIssuer),
}

impl Issuer {
    /// Returns the issuer that `config` describes for `service`.
    pub fn new(config: &MintingSource, service: &Service) -> anyhow::Result<Self> {
        Ok(match config.clone() {
            MintingSource::GitHubApp(app) => Self::GitHubApp(app),
            MintingSource::ClientCredentials(client) => Self::ClientCredentials(client),
            MintingSource::GoogleServiceAccount(account) => Self::Google(account),
            MintingSource::KeyPair(config) => Self::KeyPair(KeyPairIssuer::new(config, service)?),
        })
    }

    /// Returns a new token. `key` is the content of the source's key file.
    pub async fn mint_token(&self, key: &[u8], dialer: &Dialer) -> Result<Lease, CredentialError> {
        let mint = async {
            match self {
                Self::GitHubApp(app) => github_app::mint_token(app, key, dialer).await,
                Self::ClientCredentials(client) => {
                    client_credentials::mint_token(client, key, dialer).await
                }
                Self::Google(account) => google::mint_token(account, key, dialer).await,
                Self::KeyPair(issuer) => issuer.mint_token(key).await,
            }
        };
        let result = tokio::time::timeout(MINT_TIMEOUT, mint).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("no result within {MINT_TIMEOUT:?}")));
        result.map_err(|error| match error.downcast::<CredentialError>() {
            Ok(revocation) => revocation,
            Err(error) => CredentialError::from(error).with_source(self.label()),
        })
    }

    fn label(&self) -> &'static str {
        match self {
            Self::GitHubApp(_) => "the `github_app` source",
            Self::ClientCredentials(_) => "the `client_credentials` source",
            Self::Google(_) => "the `google_service_account` source",
            Self::KeyPair(_) => "the `key_pair` source",
        }
    }
}
