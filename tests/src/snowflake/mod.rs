//! A mock Snowflake account over TLS, and the drivers that talk to it.
//!
//! It validates tokens, issues and renews sessions, serves the SQL API and OAuth refreshes, and
//! serves large results from a storage host. Like a database, it echoes the values that SQL
//! selects, so a token injected into a statement would be returned. [`sql`] lists the supported
//! statements.

mod auth;
mod drivers;
mod fakesnow;
mod raw;
mod routes;
pub mod sql;
mod stages;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

pub use auth::{CLIENT_ID, CLIENT_SECRET, Caller, LONG_LIVED_TOKEN, Session, TokenKind};
pub use drivers::{Driver, snow_sql};
pub use fakesnow::{FAKESNOW_ROUTE, start_fakesnow};
pub use raw::{RawDriver, login_body};
pub use routes::gzip;
pub use stages::{Cloud, start_object_store};

use crate::{Engine, MockServer, RecordedRequest, Sandbox, TestEnv};

pub const ACCOUNT: &str = "acme-analytics";
pub const HOST: &str = "acme-analytics.snowflakecomputing.com";
/// The host that serves the chunks of large results.
pub const STORAGE_HOST: &str = "sfc-results.s3.us-west-2.amazonaws.com";
/// An OAuth access token of the user `ALICE`. Every mock accepts it by default.
pub const TOKEN: &str = "ver:1-hint:4711-ETMsDgAAAalice+real/oauth+access/token==";
/// A programmatic access token of the user `ALICE`.
pub const PAT: &str = "eyJraWQiOiJhbGljZSJ9.alice-real-programmatic-access-token.c2ln";

/// The keys of a service from which the kit derives every variable that apps read.
pub const APP_SETTINGS: &str = r#"user = "ALICE"
role = "ANALYST"
warehouse = "APP_WH"
database = "SHOP"
schema = "PUBLIC"
"#;

/// Returns a `[service.snowflake]` table followed by `extra_toml`, and writes [`TOKEN`] to its
/// token file, `alice.token`.
pub fn format_service_table(env: &TestEnv, account: &str, extra_toml: &str) -> String {
    env.write("alice.token", TOKEN);
    format!(
        "[service.snowflake]\naccount = \"{account}\"\ntoken = {{ file = \"alice.token\" }}\n{extra_toml}"
    )
}

/// Starts a mock and an engine, and attaches a sandbox with [`Snowflake::write_policy`].
pub fn start_fixture<'e>(env: &'e TestEnv, extra_toml: &str) -> (Snowflake, Engine<'e>, Sandbox) {
    let (mock, engine) = (Snowflake::start(env), Engine::start(env));
    let sandbox = engine.create_sandbox(&mock.write_policy(env, extra_toml));
    (mock, engine, sandbox)
}

#[derive(Default)]
struct State {
    auth: auth::Auth,
    warehouse: sql::Warehouse,
    is_logout_unavailable: bool,
}

pub struct Snowflake {
    account: String,
    state: Arc<Mutex<State>>,
    /// The account host.
    pub server: MockServer,
    /// [`STORAGE_HOST`]
    pub storage: MockServer,
}

impl Snowflake {
    /// Starts a mock for [`ACCOUNT`].
    pub fn start(env: &TestEnv) -> Self {
        Self::for_account(env, ACCOUNT)
    }

    /// Starts a mock for `{account}.snowflakecomputing.com`.
    pub fn for_account(env: &TestEnv, account: &str) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let (shared, host) = (state.clone(), format!("{account}.snowflakecomputing.com"));
        let mock = Self {
            account: account.to_owned(),
            state,
            server: MockServer::tls(env, &[&host]).respond_with(move |request| {
                routes::handle_request(&mut shared.lock().unwrap(), &request)
            }),
            storage: MockServer::tls(env, &[STORAGE_HOST])
                .alpn(&["http/1.1"])
                .respond_with(|request| sql::serve_chunk(&request)),
        };
        mock.accept_token(TOKEN, TokenKind::OAuth, "ALICE");
        mock.accept_token(PAT, TokenKind::Pat, "ALICE");
        mock
    }

    /// Writes a policy with this account's [`format_service_table`] that routes to this mock.
    pub fn write_policy(&self, env: &TestEnv, extra_toml: &str) -> PathBuf {
        env.write_policy(
            &format_service_table(env, &self.account, extra_toml),
            &[&self.server, &self.storage],
        )
    }

    /// Like [`Self::write_policy`], where `service` specifies the token source.
    pub fn write_policy_with_service(&self, env: &TestEnv, service: &str) -> PathBuf {
        let account = &self.account;
        let toml = format!("[service.snowflake]\naccount = \"{account}\"\n{service}");
        env.write_policy(&toml, &[&self.server, &self.storage])
    }

    /// Starts accepting `token` as `user`'s.
    pub fn accept_token(&self, token: &str, kind: TokenKind, user: &str) {
        self.state().auth.accept(token, kind, user);
    }

    /// Makes `key` the only key pair that the account accepts, as `user`'s.
    pub fn accept_key(&self, key: &crate::RsaKey, user: &str) {
        self.state().auth.key_pair = Some(auth::KeyPair {
            key: key.clone(),
            account: self.account.to_uppercase(),
            user: user.to_owned(),
        });
    }

    /// Stops accepting `token`. Sessions that it opened stay open.
    pub fn expire_token(&self, token: &str) {
        self.state().auth.expire(token);
    }

    /// Creates an OAuth grant for `ALICE` whose access tokens have an `expires_in` of `seconds`,
    /// and returns its refresh token. Refresh tokens are single-use: reuse revokes the grant.
    pub fn create_oauth_grant(&self, seconds: u64) -> String {
        self.state().auth.create_grant(seconds)
    }

    /// Makes logouts fail with status 503 while `is_unavailable` is true.
    pub fn set_logout_unavailable(&self, is_unavailable: bool) {
        self.state().is_logout_unavailable = is_unavailable;
    }

    /// Makes a logout with an expired session token fail, as any other request does.
    pub fn require_renewal_for_logout(&self) {
        self.state().auth.is_renewal_required_for_logout = true;
    }

    /// Closes every session, as an administrator or an idle timeout would.
    pub fn close_all_sessions(&self) {
        for session in &mut self.state().auth.sessions {
            session.is_open = false;
        }
    }

    /// Returns all sessions, open or closed, oldest first.
    pub fn sessions(&self) -> Vec<Session> {
        self.state().auth.sessions.clone()
    }

    /// Returns each session, master and OAuth token that the account has issued, oldest first.
    pub fn list_issued_tokens(&self) -> Vec<String> {
        self.state().auth.issued_tokens.clone()
    }

    pub fn open_session_count(&self) -> usize {
        self.sessions()
            .iter()
            .filter(|session| session.is_open)
            .count()
    }

    /// Sets the `stageInfo` of later responses to PUT and GET statements.
    pub fn set_stage(&self, stage_info: serde_json::Value) {
        self.state().warehouse.stage_info = stage_info;
    }

    /// Returns the account host's requests for `path`, with their bodies decompressed.
    pub fn requests_to(&self, path: &str) -> Vec<RecordedRequest> {
        let mut requests = self.requests();
        requests.retain(|request| request.path() == path);
        requests
    }

    /// Returns all of the account host's requests, with their bodies decompressed.
    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.server
            .requests()
            .iter()
            .map(routes::decompress_request)
            .collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
