//! Selects the service of a PostgreSQL session, and issues its permit.

use bytes::Bytes;

use super::authorizer::Authorizer;
use super::http_service::{Grant, HttpService};
use super::postgres::{Postgres, Startup};
use super::remedy;
use crate::authz::{InjectionTarget, Permit, Scope};
use crate::base::host::Endpoint;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::PostgresTarget;

impl Authorizer {
    /// Returns each PostgreSQL service that has a server, with its target.
    pub(crate) fn list_databases(&self) -> impl Iterator<Item = (&Postgres, &PostgresTarget)> {
        self.services().iter().filter_map(|service| match service {
            HttpService::Postgres(postgres) => Some((&**postgres, postgres.target.as_ref()?)),
            _ => None,
        })
    }

    /// Returns the first PostgreSQL service whose server is `endpoint`.
    pub(crate) fn find_database_at(&self, endpoint: &Endpoint) -> Option<&Postgres> {
        let mut databases = self.list_databases();
        databases.find_map(|(service, target)| (target.endpoint == *endpoint).then_some(service))
    }

    /// Returns whether a connection to `endpoint` is read as PostgreSQL's protocol.
    pub(crate) fn has_database(&self, endpoint: &Endpoint) -> bool {
        self.find_database_at(endpoint).is_some()
    }

    /// Authorizes the session that `startup` requests of `endpoint`.
    pub(crate) fn authorize_session(
        &self,
        endpoint: &Endpoint,
        startup: &Startup,
    ) -> Result<(&Postgres, Permit), Refusal> {
        // First, because the other refusals quote names.
        if self.placeholders().patterns().find(startup.raw()).is_some() {
            return Err(Reason::PlaceholderMisuse.with_message(
                "a credential's placeholder was found in a start-up parameter. It may be sent only \
                 as the password",
            ));
        }
        let candidates = || (self.list_databases()).filter(|(_, it)| it.endpoint == *endpoint);
        let is_requested = |target: &PostgresTarget| {
            target.user.as_bytes() == startup.user()
                && target.database.as_bytes() == startup.database()
        };
        let Some((service, _)) = candidates().find(|(_, target)| is_requested(target)) else {
            let logins = Vec::from_iter(candidates().map(|(_, target)| {
                format!("user {:?} with database {:?}", target.user, target.database)
            }));
            let address = remedy::format_address(endpoint, true);
            return Err(match logins.is_empty() {
                true => (Reason::HostNotAllowed)
                    .with_message(format!("the policy has no database at {address}")),
                false => Reason::RouteNotAllowed.with_message(format!(
                    "at {address}, the policy allows only {}",
                    logins.join(", or ")
                )),
            });
        };
        startup.check_settings()?;
        let context = &service.context;
        let mut permit = Permit::new(endpoint.clone(), Scope::Service(context.index));
        permit.injections.push(context.create_injection(
            InjectionTarget::DatabasePassword,
            "password",
            (Bytes::new(), Bytes::new()),
        ));
        Ok((service, permit))
    }

    /// Returns the permit to cancel a statement in a session that the service `name` has opened at
    /// `endpoint`. It names no secret.
    pub(crate) fn authorize_cancel(&self, name: &str, endpoint: &Endpoint) -> Option<Permit> {
        let (service, _) = (self.list_databases())
            .find(|(it, target)| *it.context.name == *name && target.endpoint == *endpoint)?;
        let scope = Scope::Service(service.context.index);
        Some(Permit::new(endpoint.clone(), scope))
    }

    /// Returns the scope under this policy of a session that `earlier` has given `grant`, or `None`
    /// if it must end. `user` is the role of its login, which a rotation can have made differ from
    /// its target's. Such a session lasts until an update finds another user in the token.
    pub(crate) fn reauthorize_session(
        &self,
        (earlier, grant): (&Self, &Grant),
        user: Option<&String>,
    ) -> Option<Scope> {
        let (opened, opened_target) = (earlier.list_databases())
            .find(|(it, _)| grant.scope == Scope::Service(it.context.index))?;
        let (service, target) =
            (self.list_databases()).find(|(it, _)| it.context.name == opened.context.name)?;
        let has_same_login = target.is_same_database(opened_target)
            && target.user == *user.unwrap_or(&opened_target.user);
        (has_same_login || target == opened_target).then_some(Scope::Service(service.context.index))
    }
}
