//! The mock's tokens, sessions and OAuth grant.

use std::collections::HashMap;
use std::time::SystemTime;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::{RecordedRequest, RsaKey, are_claims_current};

pub const CLIENT_ID: &str = "test-client";
pub const CLIENT_SECRET: &str = "test-client-secret";
/// The prefix of each token in the login response that outlives a session.
pub const LONG_LIVED_TOKEN: &str = "long-lived-token";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    OAuth,
    Pat,
}

impl TokenKind {
    fn authenticator(self) -> &'static str {
        match self {
            Self::OAuth => "OAUTH",
            Self::Pat => "PROGRAMMATIC_ACCESS_TOKEN",
        }
    }
}

/// The user and role that a statement runs as.
#[derive(Clone, Debug)]
pub struct Caller {
    pub user: String,
    pub role: String,
    /// The `CLIENT_CAPABILITIES` of the driver's login request.
    pub(super) capabilities: Value,
}

#[derive(Clone, Debug)]
pub struct Session {
    pub caller: Caller,
    pub token: String,
    pub master_token: String,
    pub renewals: usize,
    pub is_open: bool,
    pub(super) needs_renewal: bool,
}

/// Snowflake's code and message.
pub(super) type Failure = (&'static str, &'static str);

const INVALID_TOKEN: Failure = ("390303", "Invalid OAuth access token.");
const INVALID_JWT: Failure = ("390144", "JWT token is invalid.");
const NO_SESSION: Failure = ("390104", "User must login again to access the service.");
const SESSION_EXPIRED: Failure = ("390112", "Your session has expired. Please login again.");

/// The public key of one user.
pub(super) struct KeyPair {
    pub key: RsaKey,
    pub account: String,
    pub user: String,
}

impl KeyPair {
    fn is_valid_jwt(&self, jwt: &str) -> bool {
        let subject = format!("{}.{}", self.account, self.user);
        self.key.verify_jwt(jwt).is_some_and(|claims| {
            claims["iss"] == format!("{subject}.{}", self.key.fingerprint)
                && claims["sub"] == subject
                && are_claims_current(&claims, SystemTime::now(), 3600)
        })
    }
}

struct Grant {
    seconds: u64,
    /// Every refresh token of the grant. Only the last one is valid.
    refresh_tokens: Vec<String>,
}

#[derive(Default)]
pub(super) struct Auth {
    users: HashMap<String, (TokenKind, String)>,
    pub(super) sessions: Vec<Session>,
    pub(super) key_pair: Option<KeyPair>,
    grant: Option<Grant>,
    pub(super) issued_tokens: Vec<String>,
    pub(super) is_renewal_required_for_logout: bool,
}

impl Auth {
    pub(super) fn accept(&mut self, token: &str, kind: TokenKind, user: &str) {
        self.users.insert(token.to_owned(), (kind, user.to_owned()));
    }

    pub(super) fn expire(&mut self, token: &str) {
        self.users.remove(token);
    }

    fn issue_token(&mut self, purpose: &str) -> String {
        let number = self.issued_tokens.len() + 1;
        let token = format!("ver:3-hint:{number:04}-ETMsDgAAA{purpose}+of/the+mock==");
        self.issued_tokens.push(token.clone());
        token
    }

    /// Validates `token`, and that `authenticator` matches its kind.
    pub(super) fn authenticate(
        &self,
        token: Option<&str>,
        authenticator: Option<&str>,
        role: Option<&str>,
    ) -> Result<Caller, Failure> {
        let (token, authenticator) = token.zip(authenticator).ok_or(INVALID_TOKEN)?;
        let user = if authenticator == "KEYPAIR_JWT" {
            let key_pair = self.key_pair.as_ref().filter(|it| it.is_valid_jwt(token));
            &key_pair.ok_or(INVALID_JWT)?.user
        } else {
            let (kind, user) = self.users.get(token).ok_or(INVALID_TOKEN)?;
            if !authenticator.eq_ignore_ascii_case(kind.authenticator()) {
                return Err(INVALID_TOKEN);
            }
            user
        };
        Ok(Caller {
            user: user.clone(),
            capabilities: Value::Null,
            role: role
                .filter(|role| !role.is_empty())
                .unwrap_or("PUBLIC")
                .to_owned(),
        })
    }

    pub(super) fn log_in(
        &mut self,
        request: &RecordedRequest,
        body: &Value,
    ) -> Result<Value, Failure> {
        // A login and the SQL API have different names for a key pair.
        let authenticator = match body["data"]["AUTHENTICATOR"].as_str() {
            Some("SNOWFLAKE_JWT") => Some("KEYPAIR_JWT"),
            Some("KEYPAIR_JWT") => None,
            other => other,
        };
        let mut caller = self.authenticate(
            body["data"]["TOKEN"].as_str(),
            authenticator,
            request.query("roleName").as_deref(),
        )?;
        let login_name = body["data"]["LOGIN_NAME"].as_str().unwrap_or_default();
        if authenticator == Some("KEYPAIR_JWT") && !login_name.eq_ignore_ascii_case(&caller.user) {
            return Err(INVALID_JWT);
        }
        caller.capabilities = body["data"]["CLIENT_CAPABILITIES"].clone();
        let (token, master_token) = (self.issue_token("session"), self.issue_token("master"));
        let data = json!({
            "token": token,
            "validityInSeconds": 3600,
            "masterToken": master_token,
            "masterValidityInSeconds": 14400,
            "idToken": format!("{LONG_LIVED_TOKEN}-id"),
            "idTokenValidityInSeconds": 86400,
            "mfaToken": format!("{LONG_LIVED_TOKEN}-mfa"),
            "remMeToken": format!("{LONG_LIVED_TOKEN}-remember-me"),
            "sessionId": self.sessions.len() + 1,
            "serverVersion": "9.0.0",
            "parameters": [
                {"name": "AUTOCOMMIT", "value": true},
                {"name": "TIMEZONE", "value": "Etc/UTC"},
                {"name": "CLIENT_PREFETCH_THREADS", "value": 4},
                {"name": "CLIENT_SESSION_KEEP_ALIVE_HEARTBEAT_FREQUENCY", "value": 3600},
                {"name": "CLIENT_STAGE_ARRAY_BINDING_THRESHOLD", "value": 1000},
            ],
            "sessionInfo": {"databaseName": "DB", "schemaName": "PUBLIC", "warehouseName": "WH",
                            "roleName": caller.role},
        });
        self.sessions.push(Session {
            caller,
            token,
            master_token,
            renewals: 0,
            is_open: true,
            needs_renewal: false,
        });
        Ok(data)
    }

    /// Returns the open, unexpired session whose token `request` carries.
    pub(super) fn find_valid_session(
        &mut self,
        request: &RecordedRequest,
    ) -> Result<&mut Session, Failure> {
        let session = self.find_session(request, |session| &session.token)?;
        if session.needs_renewal {
            return Err(SESSION_EXPIRED);
        }
        Ok(session)
    }

    /// Closes a session. Also accepts an expired session token, or the master token.
    pub(super) fn log_out(&mut self, request: &RecordedRequest) -> Result<Value, Failure> {
        if self.is_renewal_required_for_logout {
            self.find_valid_session(request)?;
        }
        match self.find_session(request, |session| &session.token) {
            Ok(session) => session.is_open = false,
            Err(_) => {
                self.find_session(request, |session| &session.master_token)?
                    .is_open = false
            }
        }
        Ok(Value::Null)
    }

    pub(super) fn renew(
        &mut self,
        request: &RecordedRequest,
        body: &Value,
    ) -> Result<Value, Failure> {
        let (token, master_token) = (self.issue_token("session"), self.issue_token("master"));
        let session = self.find_session(request, |session| &session.master_token)?;
        if body["requestType"] == "ISSUE" {
            return Ok(json!({"sessionToken": format!("{LONG_LIVED_TOKEN}-issued")}));
        }
        if body["oldSessionToken"] != session.token {
            return Err(NO_SESSION);
        }
        (session.token, session.master_token) = (token, master_token);
        session.renewals += 1;
        session.needs_renewal = false;
        Ok(json!({
            "sessionToken": session.token,
            "validityInSecondsST": 3600,
            "masterToken": session.master_token,
            "validityInSecondsMT": 14400,
            "sessionId": 1,
        }))
    }

    fn find_session(
        &mut self,
        request: &RecordedRequest,
        token: fn(&Session) -> &String,
    ) -> Result<&mut Session, Failure> {
        let header = request.header("authorization").unwrap_or_default();
        let mut open_sessions = self.sessions.iter_mut().filter(|session| session.is_open);
        open_sessions
            .find(|session| header == format!("Snowflake Token=\"{}\"", token(session)))
            .ok_or(NO_SESSION)
    }

    pub(super) fn create_grant(&mut self, seconds: u64) -> String {
        let refresh_token = self.issue_token("refresh");
        self.grant = Some(Grant {
            seconds,
            refresh_tokens: vec![refresh_token.clone()],
        });
        refresh_token
    }

    /// Handles an OAuth refresh request. The error is an OAuth error code.
    pub(super) fn refresh(&mut self, request: &RecordedRequest) -> Result<Value, &'static str> {
        let client = BASE64_STANDARD.encode(format!("{CLIENT_ID}:{CLIENT_SECRET}"));
        if request.header("authorization") != Some(&format!("Basic {client}")) {
            return Err("invalid_client");
        }
        if request.form("grant_type").as_deref() != Some("refresh_token") {
            return Err("unsupported_grant_type");
        }
        // A refresh invalidates the earlier access tokens. A reused refresh token revokes its own
        // grant, and not a later one.
        self.users.retain(|token, _| !token.contains("granted"));
        let used_token = request.form("refresh_token").unwrap_or_default();
        let is_own_grant = |grant: &mut Grant| grant.refresh_tokens.contains(&used_token);
        let mut grant = self.grant.take_if(is_own_grant).ok_or("invalid_grant")?;
        if grant.refresh_tokens.last() != Some(&used_token) {
            return Err("invalid_grant");
        }
        let access_token = self.issue_token("granted");
        let refresh_token = self.issue_token("refresh");
        grant.refresh_tokens.push(refresh_token.clone());
        let seconds = self.grant.insert(grant).seconds;
        self.accept(&access_token, TokenKind::OAuth, "ALICE");
        Ok(json!({
            "access_token": access_token,
            "token_type": "Bearer",
            "expires_in": seconds,
            "refresh_token": refresh_token,
        }))
    }
}
