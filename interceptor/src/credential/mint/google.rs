//! The `google_service_account` source: exchanges a signed JWT for an access token (RFC 7523).

use std::time::SystemTime;

use anyhow::{Context, bail};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use super::clock::{ISSUE_TIME_MARGIN_SECONDS, create_clock_error, to_unix_seconds};
use super::signing_key::SigningKey;
use crate::credential::CredentialError;
use crate::credential::json::parse_json;
use crate::credential::lease::Lease;
use crate::credential::token_endpoint::{ErrorResponse, TokenResponse, send_form};
use crate::secret_file::convert_utf16;
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{GoogleServiceAccount, HttpsUrl};

const DEFAULT_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// Google's libraries send this audience whatever the key file's `token_uri` is.
const AUDIENCE: &str = "https://oauth2.googleapis.com/token";
const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
/// Google's limit.
const JWT_LIFETIME_SECONDS: u64 = 3600;

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: SecretString,
    private_key_id: Option<String>,
    token_uri: HttpsUrl,
}

/// Returns an access token with `account`'s scopes. `key` is the content of the JSON key file.
pub async fn mint_token(
    account: &GoogleServiceAccount,
    key: &[u8],
    dialer: &Dialer,
) -> anyhow::Result<Lease> {
    let (key_file, key) =
        parse_key_file(key).with_context(|| format!("can't use {}", account.key_file.display()))?;
    let now = SystemTime::now();
    let issued_at = to_unix_seconds(now).saturating_sub(ISSUE_TIME_MARGIN_SECONDS);
    let claims = json!({
        "iss": key_file.client_email,
        "scope": account.scopes.as_ref().map_or(DEFAULT_SCOPE.into(), |scopes| scopes.join(" ")),
        "aud": AUDIENCE,
        "iat": issued_at,
        "exp": issued_at + JWT_LIFETIME_SECONDS,
    });
    let assertion = key.sign_jwt(key_file.private_key_id.as_deref(), &claims)?;
    let form = [("grant_type", GRANT_TYPE), ("assertion", &assertion)];
    let response = send_form(&key_file.token_uri.0, &form, None, dialer).await?;
    let error = ErrorResponse::parse(&response);
    match error.code.as_str() {
        // Only the description distinguishes clock skew from a revocation.
        "invalid_grant" if error.has_description_with("iat and exp") => {
            Err(create_clock_error(&response))
        }
        code @ ("invalid_grant" | "disabled_client" | "deleted_client") => {
            bail!(CredentialError::Revoked(
                format!(
                    "Google rejected the key in {} ({code}): the key or its service account is \
                     disabled or deleted",
                    account.key_file.display()
                )
                .into()
            ))
        }
        "invalid_scope" => bail!("the server refused `scopes` (invalid_scope)"),
        _ => TokenResponse::parse(&response)?.create_lease(now),
    }
}

fn parse_key_file(bytes: &[u8]) -> anyhow::Result<(KeyFile, SigningKey)> {
    let key_file: KeyFile = parse_json(&convert_utf16(bytes)?).ok().context(
        "it is not a service account's JSON key, with `client_email`, `private_key` and an \
         https:// `token_uri`",
    )?;
    let key = SigningKey::parse(key_file.private_key.expose_secret().as_bytes(), None)?;
    Ok((key_file, key))
}
