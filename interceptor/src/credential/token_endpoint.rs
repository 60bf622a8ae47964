//! The requests and responses of an OAuth 2.0 token endpoint, for any grant type.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{Method, Response};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;
use zeroize::Zeroizing;

use super::Token;
use super::http::ApiRequest;
use super::json::{NumberOrString, parse_json};
use super::lease::{Lease, Validity};
use interceptor_proxy::dial::Dialer;

/// Long, because a timeout may lose the rotated refresh token in the response.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Applies if the response has no valid `expires_in`.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(600);

/// Posts `form` to `url`, with `authorization` as that header's value.
pub async fn send_form(
    url: &Url,
    form: &[(&str, &str)],
    authorization: Option<Zeroizing<String>>,
    dialer: &Dialer,
) -> anyhow::Result<Response<Bytes>> {
    let body = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(form)
        .finish();
    let request = ApiRequest {
        method: Method::POST,
        content_type: "application/x-www-form-urlencoded",
        authorization,
        body: Bytes::from_owner(Zeroizing::new(body.into_bytes())),
    };
    tokio::time::timeout(REQUEST_TIMEOUT, request.send_to_url(url, dialer))
        .await
        .map_err(|_| anyhow!("no response within {REQUEST_TIMEOUT:?}"))?
}

/// A client that authenticates with HTTP Basic.
pub struct BasicClient<'a> {
    pub id: &'a str,
    pub secret: &'a Token,
}

impl BasicClient<'_> {
    /// Posts `form` to `url`. `is_raw` selects the encoding to try first, and is set to the one that
    /// the server accepted.
    ///
    /// RFC 6749, section 2.3.1, requires form encoding of the client's id and secret in HTTP Basic,
    /// but many servers don't decode them. A rejected client does not consume a refresh token, so
    /// both encodings are tried.
    pub async fn send_form(
        &self,
        url: &Url,
        form: &[(&str, &str)],
        is_raw: &mut bool,
        dialer: &Dialer,
    ) -> anyhow::Result<Response<Bytes>> {
        let [first, second] = [*is_raw, !*is_raw].map(|is_raw| self.encode_header(is_raw));
        let has_two_encodings = first != second;
        let response = send_form(url, form, Some(first), dialer).await?;
        if !has_two_encodings || !is_client_rejected(&response) {
            return Ok(response);
        }
        let response = send_form(url, form, Some(second), dialer).await?;
        if !is_client_rejected(&response) {
            *is_raw = !*is_raw;
        }
        Ok(response)
    }

    /// Returns the `Authorization` value, with both parts form-encoded unless `is_raw`.
    fn encode_header(&self, is_raw: bool) -> Zeroizing<String> {
        let parts = [self.id, self.secret.expose()].map(|part| {
            Zeroizing::new(if is_raw {
                part.to_owned()
            } else {
                form_urlencoded::byte_serialize(part.as_bytes()).collect()
            })
        });
        let pair = Zeroizing::new([&parts[0], ":", &parts[1]].concat());
        let mut value = Zeroizing::new("Basic ".to_owned());
        STANDARD.encode_string(pair.as_bytes(), &mut value);
        value
    }
}

/// Servers report an undecodable or wrong secret with various codes, all under 400 or 401.
fn is_client_rejected(response: &Response<Bytes>) -> bool {
    match ErrorResponse::parse(response).code.as_str() {
        "invalid_client" | "unauthorized_client" => true,
        "invalid_grant" | "invalid_scope" => false,
        _ => matches!(response.status().as_u16(), 400 | 401),
    }
}

/// The error fields of a response. They may contain a secret, so only known codes are quoted.
#[derive(Default, Deserialize)]
pub struct ErrorResponse {
    /// Empty if the response has no `error`.
    #[serde(rename = "error")]
    pub code: String,
    #[serde(default)]
    error_description: serde_json::Value,
}

impl ErrorResponse {
    /// Returns the error fields of `response`.
    pub fn parse(response: &Response<Bytes>) -> Self {
        parse_json(response.body()).unwrap_or_default()
    }

    /// Returns whether `error_description` contains `text`.
    pub fn has_description_with(&self, text: &str) -> bool {
        (self.error_description.as_str()).is_some_and(|description| description.contains(text))
    }
}

/// A successful response.
#[derive(Deserialize)]
pub struct TokenResponse {
    access_token: Option<SecretString>,
    pub refresh_token: Option<SecretString>,
    expires_in: Option<NumberOrString>,
}

impl TokenResponse {
    /// Parses `response`, or returns the error that it reports.
    pub fn parse(response: &Response<Bytes>) -> anyhow::Result<Self> {
        match ErrorResponse::parse(response).code.as_str() {
            code @ ("invalid_client" | "unauthorized_client") => {
                bail!("the server refused the client ({code}): check `client_id` and its secret")
            }
            "invalid_scope" => bail!("the server refused `scope` (invalid_scope)"),
            code @ ("invalid_request"
            | "invalid_grant"
            | "invalid_target"
            | "access_denied"
            | "unsupported_grant_type") => {
                bail!(
                    "the server returned status {} ({code})",
                    response.status().as_u16()
                )
            }
            _ if response.status().is_success() => parse_json(response.body()),
            _ => bail!("the server returned status {}", response.status().as_u16()),
        }
    }

    /// Returns the lease of the access token, which was requested at `issued_at`.
    pub fn create_lease(&self, issued_at: SystemTime) -> anyhow::Result<Lease> {
        let token = self
            .access_token
            .as_ref()
            .context("the response has no `access_token`")?;
        let token =
            Token::parse(token.expose_secret().as_bytes()).context("can't use `access_token`")?;
        let lifetime = (self.expires_in.as_ref())
            .and_then(NumberOrString::as_lifetime)
            .filter(|lifetime| !lifetime.is_zero())
            .unwrap_or(DEFAULT_LIFETIME);
        Ok(Lease {
            value: Arc::new(token.into()),
            validity: Validity::new(issued_at, lifetime, lifetime),
        })
    }
}
