//! The `key_pair` source: signs the JWT with which a Snowflake user authenticates.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use serde_json::json;
use zeroize::Zeroizing;

use super::clock::to_unix_seconds;
use super::signing_key::SigningKey;
use crate::credential::Token;
use crate::credential::blocking::run_blocking;
use crate::credential::lease::{Lease, Validity};
use crate::secret_file;
use interceptor_proxy::policy::{Account, KeyPair, Service, ServiceKind, SnowflakeSettings};

/// The drivers' value. Snowflake rejects a login whose JWT is older than this.
const LIFETIME: Duration = Duration::from_secs(60);
/// Leaves most of the lifetime for clock skew and for the request. The response guard's four tokens
/// then cover every JWT that is valid.
const REFRESH_INTERVAL: Duration = Duration::from_secs(20);

/// The key and the user of a `key_pair` source.
#[derive(Clone, PartialEq, Eq)]
pub struct KeyPairIssuer {
    config: KeyPair,
    qualified_user: String,
}

impl KeyPairIssuer {
    /// Creates the issuer. Fails unless `service` has a Snowflake `account` and a `user`.
    pub fn new(config: KeyPair, service: &Service) -> anyhow::Result<Self> {
        let ServiceKind::Snowflake(SnowflakeSettings {
            account: Some(account),
            user: Some(user),
            ..
        }) = &service.kind
        else {
            bail!("`key_pair` needs a Snowflake `account` and `user`");
        };
        Ok(Self {
            config,
            qualified_user: format_qualified_user(account, user),
        })
    }

    /// Returns a JWT that is signed with `key`, the content of the key file.
    pub async fn mint_token(&self, key: &[u8]) -> anyhow::Result<Lease> {
        let (issuer, key) = (self.clone(), Zeroizing::new(key.to_vec()));
        run_blocking(move || issuer.sign_token(&key)).await
    }

    fn sign_token(&self, key: &[u8]) -> anyhow::Result<Lease> {
        let KeyPair {
            key_file,
            passphrase_file,
        } = &self.config;
        let passphrase = passphrase_file
            .as_deref()
            .map(secret_file::read_secret)
            .transpose()?;
        let key = SigningKey::parse(key, passphrase.as_deref().map(String::as_str))
            .with_context(|| format!("can't use {}", key_file.display()))?;
        let now = SystemTime::now();
        let claims = json!({
            "iss": format!("{}.SHA256:{}", self.qualified_user, key.compute_fingerprint()?),
            "sub": self.qualified_user,
            "iat": to_unix_seconds(now),
            "exp": to_unix_seconds(now + LIFETIME),
        });
        let token = Token::parse(key.sign_jwt(None, &claims)?.as_bytes())?;
        Ok(Lease {
            value: Arc::new(token.into()),
            validity: Validity::new(now, LIFETIME, REFRESH_INTERVAL),
        })
    }
}

/// Returns `ACCOUNT.USER`, with the account's region removed as the drivers remove it.
fn format_qualified_user(account: &Account, user: &str) -> String {
    let identifier = account.identifier();
    let separator = if identifier.contains(".global") {
        '-'
    } else {
        '.'
    };
    let name = identifier.split(separator).next().unwrap_or(identifier);
    format!("{name}.{user}").to_uppercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qualified_user_is_upper_case_without_region() {
        for (account, expected) in [
            ("acme-my_data", "ACME-MY_DATA.ALICE"),
            ("xy12345.us-east-2.aws", "XY12345.ALICE"),
            ("acme-analytics.privatelink", "ACME-ANALYTICS.ALICE"),
            ("xy12345-abc.global.snowflakecomputing.com", "XY12345.ALICE"),
        ] {
            assert_eq!(
                format_qualified_user(&account.parse().unwrap(), "alice"),
                expected
            );
        }
    }
}
