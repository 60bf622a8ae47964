//! The `oauth` source: exchanges a refresh token for access tokens (RFC 6749, section 6).
//!
//! With single-use refresh tokens, each refresh invalidates the previous access token, and reuse
//! revokes the grant. Refreshes are therefore serialized across sandboxes and processes, which
//! share each result.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::Response;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::task::TaskTracker;
use url::Url;

use super::lease::Lease;
use super::token_endpoint::{
    BasicClient, ErrorResponse, REQUEST_TIMEOUT, TokenResponse, send_form,
};
use super::token_store::{self, TokenStore};
use super::{CredentialError, Token};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{OAuth, Service, ServiceKind, SnowflakeSettings};

/// The in-process state of one grant. Its mutex serializes refreshes.
#[derive(Default)]
struct RefreshState {
    /// A rotated refresh token that could not be written yet. No other copy exists.
    unsaved_rotation: Option<Rotation>,
    last_failure: Option<(Instant, CredentialError)>,
    /// Whether the server last accepted the client's id and secret without form encoding.
    sends_raw_client_secret: bool,
}

struct Rotation {
    previous: Token,
    next: Token,
}

/// Shares one [`RefreshState`] among all credentials with the same `refresh_token_file`.
#[derive(Default)]
pub struct RefreshCoordinator {
    states_by_file: parking_lot::Mutex<HashMap<PathBuf, Arc<Mutex<RefreshState>>>>,
    refreshes: TaskTracker,
}

impl RefreshCoordinator {
    /// Returns a refresher for `oauth`. Fails if no token URL can be determined.
    pub fn create_refresher(
        &self,
        oauth: &OAuth,
        service: &Service,
        dialer: &Dialer,
    ) -> anyhow::Result<Arc<Refresher>> {
        let url = match (&oauth.token_url, &service.kind) {
            (Some(url), _) => url.0.clone(),
            (
                None,
                ServiceKind::Snowflake(SnowflakeSettings {
                    account: Some(account),
                    ..
                }),
            ) => format!("https://{}/oauth/token-request", account.host()).parse()?,
            (None, _) => bail!("`oauth` needs `token_url`, or a Snowflake `account`"),
        };
        let mut states_by_file = self.states_by_file.lock();
        states_by_file.retain(|_, state| {
            Arc::strong_count(state) > 1
                || state
                    .try_lock()
                    .is_ok_and(|state| state.unsaved_rotation.is_some())
        });
        let entry = states_by_file.entry(oauth.refresh_token_file.clone());
        Ok(Arc::new(Refresher {
            state: entry.or_default().clone(),
            refreshes: self.refreshes.clone(),
            oauth: oauth.clone(),
            url,
            dialer: dialer.with_new_resolver(),
        }))
    }

    /// Returns whether a rotated refresh token could not be written to its file.
    pub fn has_unsaved_rotation(&self) -> bool {
        let states_by_file = self.states_by_file.lock();
        let mut states = states_by_file.values().flat_map(|state| state.try_lock());
        states.any(|state| state.unsaved_rotation.is_some())
    }

    /// Waits until no refresh is in progress.
    pub async fn wait_for_refreshes(&self) {
        self.refreshes.close();
        self.refreshes.wait().await;
    }
}

/// Fetches the access tokens of one credential.
pub struct Refresher {
    oauth: OAuth,
    url: Url,
    dialer: Dialer,
    state: Arc<Mutex<RefreshState>>,
    refreshes: TaskTracker,
}

impl Refresher {
    /// Returns the shared access token, or refreshes it if it is due. Callers that waited for a
    /// refresh that failed get its error.
    pub async fn fetch(self: &Arc<Self>) -> Result<Lease, CredentialError> {
        let requested_at = Instant::now();
        let state = self.state.clone().lock_owned().await;
        if let Some((failed_at, failure)) = &state.last_failure
            && *failed_at > requested_at
        {
            return Err(failure.clone());
        }
        // Runs in its own task: a rotated token must be stored even if the caller is cancelled.
        let refresh = self.refreshes.spawn(self.clone().refresh_locked(state));
        refresh
            .await
            .context("the refresh task was cancelled or panicked")?
    }

    async fn refresh_locked(
        self: Arc<Self>,
        mut state: OwnedMutexGuard<RefreshState>,
    ) -> Result<Lease, CredentialError> {
        self.refresh(&mut state).await.map_err(|error| {
            let failure = match error.downcast::<CredentialError>() {
                Ok(revocation) => revocation,
                Err(error) => CredentialError::from(error).with_source("the OAuth refresh"),
            };
            state.last_failure = Some((Instant::now(), failure.clone()));
            failure
        })
    }

    async fn refresh(&self, state: &mut RefreshState) -> anyhow::Result<Lease> {
        let store = TokenStore::lock(&self.oauth.refresh_token_file, 2 * REQUEST_TIMEOUT).await?;
        let mut refresh_token = save_rotation(&store, state).await?;
        let fingerprint = self.compute_fingerprint(&refresh_token);
        let shared_lease = store.run(move |store| Ok(store.read_shared_lease(&fingerprint)));
        if let Some(lease) = shared_lease.await? {
            return Ok(lease);
        }
        store.run(TokenStore::check_writable).await?;

        let issued_at = SystemTime::now();
        let response = self.request_token(&refresh_token, state).await?;
        let response = parse_response(&response)?;
        let parse_token = |text: &SecretString| Token::parse(text.expose_secret().as_bytes());

        let rotated = response
            .refresh_token
            .as_ref()
            .map(parse_token)
            .and_then(Result::ok);
        if let Some(next) = rotated.filter(|next| next.expose() != refresh_token.expose()) {
            let previous = refresh_token;
            state.unsaved_rotation = Some(Rotation { previous, next });
            refresh_token = save_rotation(&store, state).await?;
        }

        let lease = response.create_lease(issued_at)?;
        let fingerprint = self.compute_fingerprint(&refresh_token);
        let write_lease = move |store: &TokenStore| {
            store.write_shared_lease(fingerprint, &lease);
            Ok(lease)
        };
        store.run(write_lease).await
    }

    /// Returns a digest of the parameters that determine the access token.
    fn compute_fingerprint(&self, refresh_token: &Token) -> String {
        let scope = self.oauth.scope.as_deref().unwrap_or_default();
        token_store::compute_fingerprint(&[
            self.url.as_str(),
            &self.oauth.client_id,
            scope,
            refresh_token.expose(),
        ])
    }

    async fn request_token(
        &self,
        refresh_token: &Token,
        state: &mut RefreshState,
    ) -> anyhow::Result<Response<Bytes>> {
        let OAuth {
            client_id, scope, ..
        } = &self.oauth;
        let mut form = vec![
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh_token.expose()),
        ];
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        let secret = Token::read_optional(self.oauth.client_secret_file.as_deref()).await?;
        let Some(secret) = &secret else {
            form.push(("client_id", client_id));
            return send_form(&self.url, &form, None, &self.dialer).await;
        };
        let client = BasicClient {
            id: client_id,
            secret,
        };
        let is_raw = &mut state.sends_raw_client_secret;
        client
            .send_form(&self.url, &form, is_raw, &self.dialer)
            .await
    }
}

/// Writes `state.unsaved_rotation`, unless a new sign-in has replaced the stored token. Returns the
/// current refresh token.
async fn save_rotation(store: &Arc<TokenStore>, state: &mut RefreshState) -> anyhow::Result<Token> {
    let stored = store.run(TokenStore::read_refresh_token).await?;
    let current = match &state.unsaved_rotation {
        Some(rotation) if rotation.previous.expose() == stored.expose() => {
            let next = rotation.next.duplicate();
            store
                .run(move |store| store.replace(&next).map(|()| next))
                .await?
        }
        _ => stored,
    };
    state.unsaved_rotation = None;
    Ok(current)
}

/// Parses a token response, in which a rejected refresh token is a revocation.
fn parse_response(response: &Response<Bytes>) -> anyhow::Result<TokenResponse> {
    match ErrorResponse::parse(response).code.as_str() {
        // GitHub's name for the same error is `bad_refresh_token`.
        "invalid_grant" | "bad_refresh_token" => bail!(CredentialError::Revoked(
            "the OAuth refresh token is expired or revoked (invalid_grant): sign in again and \
             replace `refresh_token_file`"
                .into()
        )),
        _ => TokenResponse::parse(response),
    }
}
