//! Answers a PostgreSQL server's password request. This is the only code that reads that password.

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use postgres_protocol::message::frontend;
use zeroize::Zeroizing;

use super::permit::{InjectionTarget, Permit};
use super::secret::Secrets;
use crate::base::host::Endpoint;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{ConnectionOptions, PostgresCredential, PostgresSettings};

/// A password, bound to the one server that a permit names.
pub(crate) struct PostgresLogin(PostgresCredential);

impl PostgresLogin {
    /// Returns the login in the secret that `permit` names. Fails if that is now for another server
    /// than the permit's, or for another database than `database`. Its user may have changed,
    /// because a source can issue a role with each password.
    pub fn open(
        permit: &Permit,
        secrets: &Secrets,
        settings: &PostgresSettings,
        database: &str,
    ) -> Result<Self, Refusal> {
        let refuse = |cause: &str| {
            let message = format!("the database credential {cause}");
            (Reason::CredentialUnavailable.with_message(message)).permanent()
        };
        let token = (permit.injections.iter())
            .filter(|injection| injection.target == InjectionTarget::DatabasePassword)
            .find_map(|injection| secrets.iter().find_map(|it| it.expose_to(injection.secret)));
        let token = token.ok_or_else(|| refuse("is not permitted for this connection"))?;
        let credential = settings.parse_token(token);
        let credential = credential.map_err(|error| refuse(&format!("is invalid: {error}")))?;
        if credential.target.endpoint != permit.upstream || credential.target.database != database {
            return Err(refuse(
                "is now for another server or database than this sandbox's",
            ));
        }
        Ok(Self(credential))
    }

    /// Returns the only server that may get the password.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.target.endpoint
    }

    /// Returns the role to log in as.
    pub fn user(&self) -> &str {
        &self.0.target.user
    }

    /// Returns the database to open.
    pub fn database(&self) -> &str {
        &self.0.target.database
    }

    /// Returns the token's settings for the connection.
    pub fn connection(&self) -> &ConnectionOptions {
        &self.0.connection
    }

    /// Returns the `PasswordMessage`: hashed if the server sent `md5_salt`, or else in clear text.
    pub fn encode_password(&self, md5_salt: Option<[u8; 4]>) -> Zeroizing<Vec<u8>> {
        let (user, password) = (self.user().as_bytes(), self.0.password.as_bytes());
        let hash = md5_salt.map(|salt| Zeroizing::new(md5_hash(user, password, salt)));
        let text = hash.as_ref().map_or(password, |hash| hash.as_bytes());
        // A reallocation would leave a copy that is never zeroed.
        let mut message = BytesMut::with_capacity(text.len() + 6);
        frontend::password_message(text, &mut message).expect("a password has no NUL");
        Zeroizing::new(message.into())
    }

    /// Begins a SCRAM exchange with `channel_binding`.
    pub fn start_scram(&self, channel_binding: ChannelBinding) -> ScramSha256 {
        ScramSha256::new(self.0.password.as_bytes(), channel_binding)
    }
}
