//! Resolves a role as SQL does, for the fields that take its exact name.

use std::borrow::Cow;

/// Returns the name that Snowflake stores for `identifier`: an unquoted identifier in upper case,
/// a quoted one without its quotes, and any other text unchanged.
pub(super) fn resolve_name(identifier: &str) -> Cow<'_, str> {
    let quoted = identifier.strip_prefix('"');
    if let Some(name) = quoted.and_then(|rest| rest.strip_suffix('"')) {
        return name.replace("\"\"", "\"").into();
    }
    let is_unquoted = identifier.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && (identifier.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_$".contains(&byte));
    match is_unquoted {
        true => identifier.to_ascii_uppercase().into(),
        false => identifier.into(),
    }
}
