//! Decides whether two token sources yield the same user's token.

use serde_json::Value;

use crate::policy::TokenSource;

/// Keys of a `token` table that don't affect whose token it yields.
const NEUTRAL_SOURCE_KEYS: [&str; 4] = ["auth_file", "interval", "passphrase_file", "timeout"];

/// Returns a value that is equal for equal sources. All tokens passed by value are one source.
pub(super) fn identify_source(source: &TokenSource) -> Value {
    let mut table = source.to_stored_json(false);
    if let Some(table) = table.as_object_mut() {
        table.retain(|key, _| !NEUTRAL_SOURCE_KEYS.contains(&key.as_str()));
    }
    table
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    fn identify(table: Value) -> Value {
        identify_source(&TokenSource::deserialize(table).unwrap())
    }

    #[test]
    fn source_identity_ignores_values_and_timing() {
        assert_eq!(
            identify(json!({ "value": "first-token" })),
            identify_source(&TokenSource::NotPersisted)
        );
        assert_eq!(
            identify(json!({ "command": ["/bin/token", "alice"], "interval": "1s" })),
            identify(json!({ "command": ["/bin/token", "alice"], "timeout": "1s" }))
        );
        assert_ne!(
            identify(json!({ "command": ["/bin/token", "alice"] })),
            identify(json!({ "command": ["/bin/token", "bob"] }))
        );
    }
}
