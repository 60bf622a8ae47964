//! The variables of a PostgreSQL service: its URL, and those that libpq and its peers read.

use super::builder::KitBuilder;
use interceptor_proxy::policy::{Placeholder, PostgresSettings, PostgresTarget, Service};

/// Sets the `env` of `service`. A variable that is named as a password gets `placeholder`, and any
/// other gets the URL of `target`, which is `None` until a token has named the server.
pub(super) fn set_variables(
    builder: &mut KitBuilder,
    (service, settings): (&Service, &PostgresSettings),
    target: Option<&PostgresTarget>,
    placeholder: &Placeholder,
) {
    for variable in &service.env {
        let name = variable.to_ascii_uppercase();
        let value = match name.contains("PASS") || name.contains("PWD") {
            true => Some(placeholder.to_string()),
            false => target.map(|target| target.format_url(placeholder.as_str())),
        };
        (builder.env).extend(value.map(|value| (variable.clone(), value)));
    }
    let Some(target) = target.filter(|_| settings.is_default) else {
        return;
    };
    // These aren't reserved, so another service's `env` may list one, and takes precedence.
    for (variable, value) in [
        ("PGHOST", target.endpoint.host.to_string()),
        ("PGPORT", target.endpoint.port.to_string()),
        ("PGUSER", target.user.clone()),
        ("PGDATABASE", target.database.clone()),
        ("PGSSLROOTCERT", format!("{}/bundle.pem", builder.mount)),
    ] {
        builder.env.entry(variable.to_owned()).or_insert(value);
    }
}
