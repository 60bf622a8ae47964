use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::policy::TokenSource;

fn parse_source(table: &Value, is_snowflake: bool) -> Result<TokenSource, String> {
    let source = TokenSource::deserialize(table).map_err(|error| error.to_string())?;
    source.validate(is_snowflake)?;
    Ok(source)
}

#[test]
fn source_round_trips_and_lists_its_secret_files() {
    let client = json!({
        "token_url": "https://login.test/", "client_id": "app", "client_secret_file": "/key",
        "auth_method": "client_secret_post", "scope": "a", "audience": "b", "resource": "c",
    });
    let app = json!({
        "app_id": "Iv23li", "installation_id": 2, "key_file": "/key", "repositories": ["app"],
        "permissions": { "issues": "write" }, "api_url": "https://ghe.test/api/v3",
    });
    for (table, secret_files) in [
        (json!({ "dotenv": "/key", "key": "A" }), &["/key"][..]),
        (json!({ "client_credentials": client }), &["/key"]),
        (json!({ "github_app": app }), &["/key"]),
        (
            json!({ "google_service_account": { "key_file": "/key", "scopes": ["a"] } }),
            &["/key"],
        ),
        (
            json!({ "key_pair": "/key", "passphrase_file": "/pass" }),
            &["/key", "/pass"],
        ),
    ] {
        let source = parse_source(&table, table.get("key_pair").is_some()).unwrap();
        assert_eq!(source.to_stored_json(false), table);
        assert_eq!(
            source.list_secret_files(),
            secret_files.iter().map(PathBuf::from).collect::<Vec<_>>()
        );
    }
}

#[test]
fn invalid_source_error_names_key() {
    let create_app = |key: &str, value: Value| json!({ "github_app": { "app_id": 1, "installation_id": 2, "key_file": "/key", key: value } });
    for (table, cause) in [
        (
            create_app("repositories", json!([])),
            "`repositories` is empty",
        ),
        (
            create_app("repositories", json!(["acme/app"])),
            "without the owner",
        ),
        (
            create_app("permissions", json!({})),
            "`permissions` is empty",
        ),
        (create_app("api_url", json!("http://ghe.test")), "https://"),
        (create_app("key_file", json!("app.pem")), "must be absolute"),
        (json!({ "key_pair": "/key" }), "only for Snowflake"),
        (
            json!({ "file": "/key", "passphrase_file": "/pass" }),
            "only with `key_pair`",
        ),
        (json!({ "dotenv": "/key" }), "needs `key`"),
    ] {
        let message = parse_source(&table, false).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
