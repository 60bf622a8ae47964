//! Reads the token of a `dotenv` source.

use anyhow::{Context, bail, ensure};
use zeroize::Zeroizing;

use super::Token;
use crate::dotenv;
use crate::secret_file::{self, Inode};
use interceptor_proxy::policy::may_be_token;

/// The file does not assign the variable, which is a revocation. Holds the variable's description.
#[derive(Debug, thiserror::Error)]
#[error("the file does not set {0}")]
pub struct MissingVariable(String);

/// Returns the value of the last assignment to `key` in `file`. It blocks.
pub fn read_token(file: &Inode, key: &str) -> anyhow::Result<Token> {
    parse_variable(&read_text(file)?, key, |value| {
        Token::parse(value.as_bytes())
    })
}

/// Returns the content of `file` in UTF-8. It blocks.
pub fn read_text(file: &Inode) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let bytes = secret_file::read_bytes(file, dotenv::MAX_FILE_BYTES)?;
    // `command > .env` leaves the file empty while the command runs, which is no revocation.
    ensure!(!bytes.is_empty(), "the file is empty");
    secret_file::convert_utf16(&bytes)
}

/// Returns the result of `parse` for the value of the last assignment to `key` in `text`.
pub fn parse_variable(
    text: &[u8],
    key: &str,
    parse: impl FnOnce(&str) -> anyhow::Result<Token>,
) -> anyhow::Result<Token> {
    let variable = if may_be_token(key) {
        "the variable that `key` names"
    } else {
        key
    };
    let assignments = dotenv::parse(text);
    let Some(assignment) = assignments.iter().rfind(|it| it.name == key) else {
        bail!(MissingVariable(variable.to_owned()));
    };
    (assignment.decode_value())
        .and_then(|value| parse(&value))
        .with_context(|| format!("can't use {variable}"))
}
