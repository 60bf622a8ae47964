//! One attempt to close a Snowflake session upstream, which invalidates its tokens.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::account::get_endpoint;
use super::reply::{LoginReply, ReplyStatus};
use super::session::Session;
use crate::base::http_call;
use crate::dial::{Alpn, Dialer};
use crate::policy::{Account, Document, Policy, Upstream};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 1 << 20;
/// Snowflake's code for a session that no longer exists.
const SESSION_GONE: [&str; 1] = ["390111"];
/// Snowflake's code for an expired session token, which the master token can renew.
const SESSION_EXPIRED: [&str; 1] = ["390112"];
/// Snowflake's codes for a token that is unknown, expired or invalid.
const TOKEN_REJECTED: [&str; 4] = ["390104", "390113", "390114", "390115"];

/// An account, and the `[upstream]` settings that reach it. It outlives the policy that had them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct LogoutRoute {
    pub account: Account,
    ca_file: Option<PathBuf>,
    connect_to: Option<String>,
    is_private: bool,
}

impl LogoutRoute {
    /// Returns the part of `upstream` that applies to `account`.
    pub fn new(account: &Account, upstream: &Upstream) -> Self {
        let redirect = upstream.find_connect_target(&get_endpoint(account));
        Self {
            account: account.clone(),
            ca_file: upstream.ca_file.clone(),
            connect_to: redirect.map(|endpoint| endpoint.to_string()),
            is_private: upstream.allows_private_address(account.host()),
        }
    }

    /// Returns `[upstream]` settings that have only this route.
    pub fn to_upstream(&self) -> Result<Upstream> {
        let host = self.account.host().as_str();
        let mut table = json!({ "private": Vec::from_iter(self.is_private.then_some(host)) });
        if let Some(target) = &self.connect_to {
            table["connect_to"] = json!({ host: target });
        }
        if let Some(path) = &self.ca_file {
            table["ca_file"] = serde_json::to_value(path)?;
        }
        Ok(Policy::new(&Document::deserialize(json!({ "upstream": table }))?)?.upstream)
    }
}

/// Sends logout requests to one account.
pub(super) struct LogoutClient<'a> {
    pub dialer: &'a Dialer,
    pub account: &'a Account,
}

impl LogoutClient<'_> {
    /// Returns `Ok` if Snowflake confirms that the tokens of `session` no longer work.
    ///
    /// Renewed tokens are added to `session`, also if the logout then fails.
    pub async fn close_session(&self, session: &mut Session) -> Result<()> {
        tokio::time::timeout(ATTEMPT_TIMEOUT, self.delete_or_renew(session))
            .await
            .unwrap_or_else(|_| Err(anyhow!("the logout timed out after {ATTEMPT_TIMEOUT:?}")))
    }

    async fn delete_or_renew(&self, session: &mut Session) -> Result<()> {
        let token = session.tokens.first().cloned();
        if let Some(token) = &token
            && self.try_delete(token).await?
        {
            return Ok(());
        }
        // The master token outlives the session token, and could be used to get another.
        let Some(master) = session.masters.first() else {
            return Ok(());
        };
        let renewal = json!({ "oldSessionToken": token, "requestType": "RENEW" });
        let reply = (self.post_json("/session/token-request", master, renewal.to_string())).await?;
        let status = ReplyStatus::parse(&reply);
        if status.has_code(&SESSION_GONE) || status.has_code(&TOKEN_REJECTED) {
            return Ok(());
        }
        let renewed = LoginReply::parse(&reply)
            .ok()
            .map(|reply| reply.get_session());
        let renewed = renewed.filter(|renewed| !renewed.tokens.is_empty());
        session.add_tokens(renewed.context("Snowflake did not renew the expired session token")?);
        ensure!(
            self.try_delete(&session.tokens[0]).await?,
            "Snowflake rejected the renewed session token"
        );
        Ok(())
    }

    /// Returns true if the session is closed, and false if Snowflake rejects `token`.
    async fn try_delete(&self, token: &str) -> Result<bool> {
        let reply = (self.post_json("/session?delete=true", token, String::new())).await?;
        let status = ReplyStatus::parse(&reply);
        if status.success || status.has_code(&SESSION_GONE) {
            Ok(true)
        } else if status.has_code(&SESSION_EXPIRED) || status.has_code(&TOKEN_REJECTED) {
            Ok(false)
        } else {
            bail!("Snowflake did not confirm the logout")
        }
    }

    async fn post_json(&self, target: &str, token: &str, body: String) -> Result<Bytes> {
        let request = Request::post(target)
            .header(HOST, self.account.host().as_str())
            .header(AUTHORIZATION, format!("Snowflake Token=\"{token}\""))
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, body.len())
            .body(body.into())?;
        let endpoint = get_endpoint(self.account);
        let stream = self.dialer.connect_tls(&endpoint, Alpn::Http1).await?;
        let response = http_call::send_request(stream, request, MAX_REPLY_BYTES).await?;
        let status = response.status();
        ensure!(
            !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS,
            "Snowflake returned status {}",
            status.as_u16()
        );
        Ok(response.into_body())
    }
}
