//! Connection settings for Snowflake's drivers and CLI.

use super::builder::KitBuilder;
use interceptor_proxy::policy::{Account, Placeholder, SnowflakeSettings, TokenKind};

/// Without this file, the CLI would try to create it and write logs in the read-only kit.
const CLI_CONFIG: &str = "\
default_connection_name = \"default\"

[cli]
ignore_new_version_warning = true

[cli.logs]
save_logs = false
";

/// One table of `connections.toml`.
#[derive(Clone, Copy)]
pub(super) struct Connection<'a> {
    pub name: &'a str,
    /// `None` if the broker has not supplied the account.
    pub account: Option<&'a Account>,
    pub token_kind: TokenKind,
    pub settings: &'a SnowflakeSettings,
    pub placeholder: &'a Placeholder,
}

impl Connection<'_> {
    /// Returns the key and value of each parameter that is set.
    fn list_parameters(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let authenticator = match self.token_kind {
            // For a key pair, drivers would ask for a private key. The engine converts the login.
            TokenKind::OAuth | TokenKind::KeyPairJwt => "oauth",
            TokenKind::Pat => "programmatic_access_token",
        };
        let parameters = [
            ("account", self.account.map(Account::identifier)),
            ("host", self.account.map(|account| account.host().as_str())),
            ("authenticator", Some(authenticator)),
            ("token", Some(self.placeholder.as_str())),
            ("user", self.settings.user.as_deref()),
            ("role", self.settings.role.as_deref()),
            ("warehouse", self.settings.warehouse.as_deref()),
            ("database", self.settings.database.as_deref()),
            ("schema", self.settings.schema.as_deref()),
        ];
        parameters
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
    }
}

/// Adds `connections.toml` and `config.toml`, unless `connections` is empty.
pub(super) fn add_config_files(
    builder: &mut KitBuilder,
    connections: &[Connection<'_>],
    has_owner: bool,
) {
    if connections.is_empty() {
        return;
    }
    let mut tables = Vec::new();
    for connection in connections {
        // A service name is always a valid bare TOML key.
        let mut table = format!("[{}]\n", connection.name);
        for (key, value) in connection.list_parameters() {
            table += &format!("{key} = {}\n", toml::Value::from(value));
        }
        tables.push(table);
    }
    // Clients require mode 0600, but fail on a file that they cannot read. If the workload's user
    // is unknown, the files are world-readable and `set_default_variables` disables the check.
    let mode = if has_owner { 0o600 } else { 0o644 };
    builder.add_file_with_mode("connections.toml", tables.join("\n"), mode);
    builder.add_file_with_mode("config.toml", CLI_CONFIG, mode);
}

/// Sets the `SNOWFLAKE_*` variables from the default `connection`, and the drivers' options.
pub(super) fn set_default_variables(
    builder: &mut KitBuilder,
    connection: &Connection<'_>,
    has_owner: bool,
) {
    for (key, value) in connection.list_parameters() {
        // `SNOWFLAKE_TOKEN` and `SNOWFLAKE_PASSWORD` are in the service's `env`.
        if key != "token" {
            builder.set_env(&format!("SNOWFLAKE_{}", key.to_uppercase()), value);
        }
    }
    if !has_owner {
        builder.set_env("SF_SKIP_TOKEN_FILE_PERMISSIONS_VERIFICATION", "true");
        builder.set_env(
            "SF_SKIP_WARNING_FOR_READ_PERMISSIONS_ON_CONFIG_FILE",
            "true",
        );
    }
    builder.set_env("SNOWFLAKE_HOME", builder.mount.clone());

    // The OCSP cache and cloud metadata services are unreachable, and probing them delays the first
    // connection.
    builder.set_env("SF_OCSP_RESPONSE_CACHE_SERVER_ENABLED", "false");
    builder.set_env("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true");
}
