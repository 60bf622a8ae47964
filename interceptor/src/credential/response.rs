//! Parses the JSON response of a `broker` or `command` source.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::json::{MAX_LIFETIME, NumberOrString, parse_json};
use super::lease::{Lease, Validity};
use super::{CredentialError, CredentialValue, Token, aws_keys};
use interceptor_proxy::policy::{Account, Service, ServiceKind, TokenKind};

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<SecretString>,
    expires_in: Option<NumberOrString>,
    expires_at: Option<NumberOrString>,
    account_url: Option<String>,
    token_type: Option<String>,
    stages: Option<Vec<String>>,
}

/// Returns whether `json` contains `"revoked": true`.
pub fn is_revocation(json: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Revocation {
        revoked: bool,
    }
    parse_json(json).is_ok_and(|revocation: Revocation| revocation.revoked)
}

/// Parses and validates the responses for one service.
pub struct ResponseParser {
    /// `None` for other services. Otherwise the policy's optional `account`.
    snowflake: Option<Option<Account>>,
    is_aws: bool,
    interval: Duration,
}

impl ResponseParser {
    /// Creates a parser. `interval` is the maximum time between fetches.
    pub fn new(service: &Service, interval: Duration) -> Self {
        let snowflake = match &service.kind {
            ServiceKind::Snowflake(snowflake) => Some(snowflake.account.clone()),
            _ => None,
        };
        Self {
            snowflake,
            is_aws: matches!(service.kind, ServiceKind::Aws(_)),
            interval,
        }
    }

    /// Returns whether the service's credential is a set of AWS keys, which is never a bare token.
    pub fn is_aws(&self) -> bool {
        self.is_aws
    }

    /// Returns the lease in `json`, or the revocation that it reports.
    pub fn parse(&self, json: &[u8]) -> Result<Lease, CredentialError> {
        if is_revocation(json) {
            return Err(CredentialError::revoked_by_source());
        }
        if self.is_aws {
            let (token, lifetime) = aws_keys::parse_keys(json)?;
            return Ok(self.create_lease(token.into(), lifetime.map(|it| it.min(MAX_LIFETIME))));
        }
        let response: TokenResponse = parse_json(json)?;
        Ok(self.create_lease(self.parse_value(&response)?, response.parse_lifetime()?))
    }

    /// Returns a lease that starts now. `lifetime` defaults to twice the interval, so that the
    /// token stays valid during one interval of failed fetches.
    pub fn create_lease(&self, value: CredentialValue, lifetime: Option<Duration>) -> Lease {
        let lifetime = lifetime.unwrap_or(2 * self.interval);
        Lease {
            value: Arc::new(value),
            validity: Validity::new(SystemTime::now(), lifetime, self.interval),
        }
    }

    fn parse_value(&self, response: &TokenResponse) -> anyhow::Result<CredentialValue> {
        let token = response
            .token
            .as_ref()
            .context("the response has no `token`")?;
        let secret = Token::parse(token.expose_secret().as_bytes());
        let secret = secret.context("can't use `token` in the response")?;
        let Some(policy_account) = &self.snowflake else {
            return Ok(secret.into());
        };
        let stages = response.stages.iter().flatten().map(|url| url.parse().ok());
        Ok(CredentialValue {
            token: secret,
            account: response.parse_account(policy_account.as_ref())?,
            token_kind: response.parse_token_kind()?,
            stages: stages
                .collect::<Option<_>>()
                .context("an entry of `stages` in the response is not an https:// URL prefix")?,
        })
    }
}

impl TokenResponse {
    fn parse_lifetime(&self) -> anyhow::Result<Option<Duration>> {
        let lifetime = match (&self.expires_in, &self.expires_at) {
            (None, None) => return Ok(None),
            (Some(seconds), _) => (seconds.as_lifetime())
                .context("`expires_in` in the response is not a number of seconds")?,
            (None, Some(time)) => (time.as_time())
                .context("`expires_at` in the response is neither RFC 3339 nor Unix seconds")?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        };
        ensure!(
            !lifetime.is_zero(),
            "the token in the response has already expired"
        );
        Ok(Some(lifetime.min(MAX_LIFETIME)))
    }

    fn parse_account(&self, policy_account: Option<&Account>) -> anyhow::Result<Option<Account>> {
        let Some(url) = &self.account_url else {
            ensure!(
                policy_account.is_some(),
                "the response has no `account_url`, and the policy has no `account`"
            );
            return Ok(None);
        };
        let account: Account = (url.parse().ok())
            .context("`account_url` in the response is not a Snowflake account URL")?;
        ensure!(
            policy_account.is_none_or(|expected| *expected == account),
            "`account_url` in the response is not the policy's `account`: remove one of them"
        );
        Ok(Some(account))
    }

    fn parse_token_kind(&self) -> anyhow::Result<Option<TokenKind>> {
        let name = self.token_type.as_deref().map(str::to_ascii_lowercase);
        Ok(match name.as_deref() {
            // A broker may forward an OAuth server's `bearer`, which identifies neither kind.
            None | Some("bearer") => None,
            Some("oauth") => Some(TokenKind::OAuth),
            Some("pat" | "programmatic_access_token") => Some(TokenKind::Pat),
            Some(_) => bail!("`token_type` in the response is neither \"oauth\" nor \"pat\""),
        })
    }
}
