//! Application Default Credentials for Google's Python libraries.

use serde_json::json;

use super::builder::KitBuilder;
use interceptor_proxy::policy::{Placeholder, Service};

/// The service that sets this variable holds the sandbox's Google credential.
const TOKEN_VARIABLE: &str = "GOOGLE_OAUTH_ACCESS_TOKEN";
const FILE_NAME: &str = "google-credentials.json";

/// Adds a credentials file with `placeholder` as its access token, if `service` is Google's.
pub(super) fn add_credentials_file(
    builder: &mut KitBuilder,
    service: &Service,
    placeholder: &Placeholder,
) {
    if !service.env.iter().any(|name| name == TOKEN_VARIABLE) {
        return;
    }
    // google-auth requires the client's fields, but uses them only to refresh an expired `token`.
    let credentials = json!({
        "type": "authorized_user",
        "token": placeholder.as_str(),
        "expiry": "9999-01-01T00:00:00Z",
        "client_id": "unused",
        "client_secret": "unused",
        "refresh_token": "unused",
    });
    builder.add_file(FILE_NAME, credentials.to_string());
    builder.set_env(
        "GOOGLE_APPLICATION_CREDENTIALS",
        format!("{}/{FILE_NAME}", builder.mount),
    );
}
