//! The `github_app` source: creates and revokes installation access tokens.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::{Method, Response};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;
use url::Url;
use zeroize::Zeroizing;

use super::clock::{
    ISSUE_TIME_MARGIN_SECONDS, create_clock_error, parse_server_time, to_unix_seconds,
};
use super::signing_key::SigningKey;
use crate::credential::http::ApiRequest;
use crate::credential::json::{NumberOrString, parse_json};
use crate::credential::lease::{Lease, Validity};
use crate::credential::{CredentialError, Token};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{GitHubApp, GitHubAppId};

const DEFAULT_API_URL: &str = "https://api.github.com";
/// GitHub's limit.
const JWT_LIFETIME_SECONDS: u64 = 600;
/// The documented lifetime of an installation token.
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(3600);
/// Short, because it delays the exit of `run`.
const REVOCATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct TokenResponse {
    token: SecretString,
    expires_at: NumberOrString,
}

#[derive(Default, Deserialize)]
struct ErrorResponse {
    message: String,
}

/// Returns an installation token with `app`'s repositories and permissions.
pub async fn mint_token(app: &GitHubApp, key: &[u8], dialer: &Dialer) -> anyhow::Result<Lease> {
    let key = SigningKey::parse(key, None)
        .with_context(|| format!("can't use {}", app.key_file.display()))?;
    let now = SystemTime::now();
    let issued_at = to_unix_seconds(now).saturating_sub(ISSUE_TIME_MARGIN_SECONDS);
    let issuer = match &app.app_id {
        GitHubAppId::Number(id) => id.to_string(),
        GitHubAppId::ClientId(id) => id.clone(),
    };
    let claims =
        json!({ "iss": issuer, "iat": issued_at, "exp": issued_at + JWT_LIFETIME_SECONDS });
    let mut body = json!({});
    if let Some(repositories) = &app.repositories {
        body["repositories"] = json!(repositories);
    }
    if let Some(permissions) = &app.permissions {
        body["permissions"] = json!(permissions);
    }
    let jwt = key.sign_jwt(None, &claims)?;
    let request = create_request(Method::POST, &jwt, body.to_string().into());
    let url = build_url(
        app,
        &format!("app/installations/{}/access_tokens", app.installation_id),
    )?;
    let response = request.send_to_url(&url, dialer).await?;
    if !response.status().is_success() {
        return Err(classify_failure(app, &response));
    }

    let TokenResponse { token, expires_at } = parse_json(response.body())?;
    let token = Token::parse(token.expose_secret().as_bytes()).context("can't use `token`")?;
    // Measured on the server's clock, so that skew does not change the lifetime.
    let lifetime = (expires_at.as_time())
        .and_then(|time| {
            time.duration_since(parse_server_time(&response).unwrap_or(now))
                .ok()
        })
        .context("`expires_at` in the response is not a time in the future")?
        .min(MAX_TOKEN_LIFETIME);
    Ok(Lease {
        value: Arc::new(token.into()),
        validity: Validity::new(now, lifetime, lifetime),
    })
}

/// GitHub has no error codes, so its `message` selects the error. It is never quoted.
fn classify_failure(app: &GitHubApp, response: &Response<Bytes>) -> anyhow::Error {
    let ErrorResponse { message } = parse_json(response.body()).unwrap_or_default();
    let installation_id = app.installation_id;
    let create_revocation = |problem: &str| {
        let cause = format!("the GitHub App's installation {installation_id} {problem}");
        anyhow!(CredentialError::Revoked(cause.into()))
    };
    match response.status().as_u16() {
        401 if message.contains("('exp')") || message.contains("('iat')") => {
            create_clock_error(response)
        }
        401 => anyhow!(
            "the server rejected the JWT (status 401): check that `key_file` is a current key of \
             the app `app_id`"
        ),
        403 if message.contains("suspended") => create_revocation("is suspended"),
        404 => create_revocation(
            "does not exist (status 404): check `installation_id`, `app_id` and `api_url`",
        ),
        422 => anyhow!(
            "the installation {installation_id} lacks one of `repositories` or `permissions` \
             (status 422)"
        ),
        status => anyhow!("the server returned status {status}"),
    }
}

/// An installation token that has not been revoked.
pub struct IssuedToken {
    app: GitHubApp,
    lease: Lease,
    dialer: Arc<Dialer>,
}

impl IssuedToken {
    /// Records `lease`, which `app` obtained through `dialer`.
    pub fn new(app: &GitHubApp, lease: &Lease, dialer: &Arc<Dialer>) -> Self {
        Self {
            app: app.clone(),
            lease: lease.clone(),
            dialer: dialer.clone(),
        }
    }

    /// Returns whether the token has expired.
    pub fn is_expired(&self) -> bool {
        self.lease.validity.expires_at <= SystemTime::now()
    }

    /// Revokes the token, and logs a failure.
    pub async fn revoke(self) {
        if !self.is_expired()
            && let Err(error) = self.send_revocation().await
        {
            tracing::warn!(
                "failed to revoke a token of the GitHub App's installation {}, which stays valid \
                 until {}: {error:#}",
                self.app.installation_id,
                humantime::format_rfc3339_seconds(self.lease.validity.expires_at),
            );
        }
    }

    async fn send_revocation(&self) -> anyhow::Result<()> {
        let request = create_request(
            Method::DELETE,
            self.lease.value.token.expose(),
            Bytes::new(),
        );
        let url = build_url(&self.app, "installation/token")?;
        let response = request.send_to_url(&url, &self.dialer);
        let Ok(response) = tokio::time::timeout(REVOCATION_TIMEOUT, response).await else {
            bail!("no response within {REVOCATION_TIMEOUT:?}");
        };
        // 401 means that the token is already invalid.
        let status = response?.status().as_u16();
        ensure!(
            matches!(status, 200..300 | 401),
            "the server returned status {status}"
        );
        Ok(())
    }
}

fn create_request(method: Method, bearer_token: &str, body: Bytes) -> ApiRequest {
    ApiRequest {
        method,
        content_type: "application/json",
        authorization: Some(Zeroizing::new(["Bearer ", bearer_token].concat())),
        body,
    }
}

fn build_url(app: &GitHubApp, path: &str) -> anyhow::Result<Url> {
    let base = app
        .api_url
        .as_ref()
        .map_or(DEFAULT_API_URL, |url| url.0.as_str());
    Ok(format!("{}/{path}", base.trim_end_matches('/')).parse()?)
}
