//! The state of a PostgreSQL service in the proxy.

use std::sync::OnceLock;

use super::scram::ScramVerifier;
use crate::policy::{PostgresSettings, PostgresTarget};
use crate::service::context::ServiceContext;

/// One PostgreSQL service of one sandbox.
pub(crate) struct Postgres {
    pub context: ServiceContext,
    pub settings: PostgresSettings,
    /// `None` if the supervisor has not read the token. The service then has no server.
    pub(in crate::service) target: Option<PostgresTarget>,
    /// Derived on first use, because that takes a millisecond.
    verifier: OnceLock<ScramVerifier>,
}

impl Postgres {
    pub(in crate::service) fn new(
        context: ServiceContext,
        settings: PostgresSettings,
        target: Option<PostgresTarget>,
    ) -> Self {
        Self {
            context,
            settings,
            target,
            verifier: OnceLock::new(),
        }
    }

    /// Returns the verifier for the client's password, which is the placeholder.
    pub fn get_verifier(&self) -> &ScramVerifier {
        (self.verifier).get_or_init(|| ScramVerifier::new(self.context.placeholder.as_str()))
    }
}
