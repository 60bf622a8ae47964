//! Validates the table of a PostgreSQL service.

use super::super::error::PolicyError;
use super::super::postgres::{POSTGRES, PostgresSettings, check_host};
use super::super::postgres_url::DEFAULT_PORT;
use super::super::service::{Service, ServiceKind};
use super::super::text::NonEmptyString;
use super::ServiceTable;

/// The default service sets each of these, unless another service lists it.
const DEFAULT_VARIABLES: [&str; 2] = ["DATABASE_URL", "PGPASSWORD"];
const ACCEPTED_KEYS: [&str; 9] = [
    "database",
    "env",
    "host",
    "placeholder",
    "placeholder_prefix",
    "preset",
    "requests_per_minute",
    "token",
    "user",
];

impl ServiceTable {
    /// Returns the service `name` if it is a PostgreSQL service. An HTTP API may have that name too.
    pub(super) fn build_postgres(&self, name: &str) -> Result<Option<Service>, PolicyError> {
        let is_postgres = match &self.preset {
            Some(NonEmptyString(preset)) => preset.eq_ignore_ascii_case(POSTGRES),
            None => name.eq_ignore_ascii_case(POSTGRES) && self.inject.is_none(),
        };
        if !is_postgres {
            let message = "only a PostgreSQL service has this key; did you mean `hosts`?";
            return super::reject_keys(message, [("host", self.host.is_some())]).map(|()| None);
        }
        self.reject_other_keys()?;
        let endpoint = self.host.as_ref().map(|it| it.to_endpoint(DEFAULT_PORT));
        if let Some(endpoint) = &endpoint {
            check_host(&endpoint.host).map_err(|error| PolicyError::at_key("host", error))?;
        }
        let kind = ServiceKind::Postgres(PostgresSettings {
            endpoint,
            user: self.user.as_ref().map(NonEmptyString::to_string),
            database: self.database.as_ref().map(NonEmptyString::to_string),
            is_default: false,
        });
        let mut service = self.build_service(name, self.validate_token_source(false)?, kind)?;
        if self.env.as_ref().is_none_or(Vec::is_empty) {
            let prefix = name.to_ascii_uppercase().replace('-', "_");
            service.env = vec![format!("{prefix}_URL")];
        }
        Ok(Some(service))
    }

    fn reject_other_keys(&self) -> Result<(), PolicyError> {
        let (token, table) = (None, self.clone());
        let table = serde_json::to_value(Self { token, ..table }).unwrap_or_default();
        let mut entries = table.as_object().into_iter().flatten();
        match entries.find(|(key, value)| !value.is_null() && !ACCEPTED_KEYS.contains(&&***key)) {
            None => Ok(()),
            Some((key, _)) => Err(PolicyError::at_key(
                key,
                format!(
                    "a PostgreSQL service has only these keys: {}",
                    ACCEPTED_KEYS.join(", ")
                ),
            )),
        }
    }
}

/// Marks the PostgreSQL service named `postgres`, or else the first one, as the default, and adds
/// its variables.
pub(crate) fn configure_default_service(services: &mut [Service]) {
    let is_listed = |name: &&str| services.iter().flat_map(|it| &it.env).any(|it| it == name);
    let variables = Vec::from_iter(DEFAULT_VARIABLES.into_iter().filter(|it| !is_listed(it)));
    let candidates = services.iter_mut().filter_map(|it| match &mut it.kind {
        ServiceKind::Postgres(settings) => Some((&it.name, &mut it.env, settings)),
        _ => None,
    });
    let default = candidates.min_by_key(|(name, ..)| !name.eq_ignore_ascii_case(POSTGRES));
    if let Some((_, env, settings)) = default {
        settings.is_default = true;
        env.extend(variables.into_iter().map(str::to_owned));
    }
}
