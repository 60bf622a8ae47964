//! The settings that a client may send when it connects.
//!
//! A hosted pooler can select its tenant by a start-up parameter, and that tenant would get the
//! password. Each pooler has its own name for it, so the names are an allowlist.

use crate::base::refusal::{Reason, Refusal};

/// In lower case. A name with a `.`, which is an extension's or an application's, is allowed too.
const ALLOWED_SETTINGS: [&str; 38] = [
    "application_name",
    "bytea_output",
    "check_function_bodies",
    "client_connection_check_interval",
    "client_encoding",
    "client_min_messages",
    "datestyle",
    "default_table_access_method",
    "default_tablespace",
    "default_text_search_config",
    "default_transaction_deferrable",
    "default_transaction_isolation",
    "default_transaction_read_only",
    "extra_float_digits",
    "geqo",
    "idle_in_transaction_session_timeout",
    "idle_session_timeout",
    "intervalstyle",
    "jit",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "lock_timeout",
    "maintenance_work_mem",
    "max_parallel_workers_per_gather",
    "plan_cache_mode",
    "random_page_cost",
    "row_security",
    "search_path",
    "standard_conforming_strings",
    "statement_timeout",
    "synchronous_commit",
    "tcp_keepalives_count",
    "tcp_keepalives_idle",
    "tcp_keepalives_interval",
    "timezone",
    "transaction_timeout",
    "work_mem",
];
const MAX_QUOTED_BYTES: usize = 64;

/// Refuses the start-up parameter `name` unless it only configures the session.
pub(super) fn check_parameter(name: &[u8], value: &[u8]) -> Result<(), Refusal> {
    match name {
        b"options" => check_options(value),
        b"replication" if matches!(value, b"false" | b"off" | b"no" | b"0") => Ok(()),
        b"replication" => {
            Err(Reason::RouteNotAllowed.with_message("replication connections are not allowed"))
        }
        _ => check_setting_name(name),
    }
}

fn check_setting_name(name: &[u8]) -> Result<(), Refusal> {
    let is_custom = name.contains(&b'.')
        && (name.iter()).all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(byte));
    let mut allowed = ALLOWED_SETTINGS.iter();
    if is_custom || allowed.any(|it| name.eq_ignore_ascii_case(it.as_bytes())) {
        return Ok(());
    }
    let name = name[..name.len().min(MAX_QUOTED_BYTES)].escape_ascii();
    Err(Reason::RouteNotAllowed.with_message(format!(
        "the setting \"{name}\" is not allowed at start-up; run SET after connecting"
    )))
}

/// Accepts only `-c NAME=VALUE`, `-cNAME=VALUE` and `--NAME=VALUE`.
fn check_options(options: &[u8]) -> Result<(), Refusal> {
    let refuse = || {
        Reason::RouteNotAllowed.with_message(
            "`options` may hold only `-c NAME=VALUE` and `--NAME=VALUE`, with no `=` or `%` in a \
             value; the policy selects the server, the user and the database",
        )
    };
    let mut words = split_words(options).ok_or_else(refuse)?.into_iter();
    while let Some(word) = words.next() {
        let assignment = match &word[..] {
            b"-c" => words.next().ok_or_else(refuse)?,
            [b'-', b'c' | b'-', assignment @ ..] => assignment.to_vec(),
            _ => return Err(refuse()),
        };
        // A pooler that splits or decodes differently must not find a second assignment.
        let [name, value] = assignment.split(|it| *it == b'=').collect::<Vec<_>>()[..] else {
            return Err(refuse());
        };
        if value.contains(&b'%') {
            return Err(refuse());
        }
        let normalize = |byte: &u8| if *byte == b'-' { b'_' } else { *byte };
        check_setting_name(&Vec::from_iter(name.iter().map(normalize)))?;
    }
    Ok(())
}

/// Splits at white space that no backslash escapes. Returns `None` if the last byte is an escaping
/// backslash, which would join the text that the engine appends.
fn split_words(options: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (mut words, mut word) = (Vec::new(), Vec::new());
    let mut bytes = options.iter();
    while let Some(&byte) = bytes.next() {
        match byte {
            b'\\' => word.push(*bytes.next()?),
            b' ' | b'\t'..=b'\r' => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    Some(words)
}
