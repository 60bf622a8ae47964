//! Parses AWS keys: the JSON of a `credential_process`, or assignments to the usual variables.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::Token;
use super::dotenv::{parse_variable, read_text};
use super::json::{NumberOrString, parse_json};
use crate::dotenv;
use crate::secret_file::{self, Inode};
use interceptor_proxy::base::aws_keys::{AwsKeys, KEY_VARIABLES};
use interceptor_proxy::policy::{AWS_SECRET_VARIABLE, TokenSource, read_env_keys};

const EXPIRATION_VARIABLE: &str = "AWS_CREDENTIAL_EXPIRATION";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KeyFields {
    access_key_id: Option<SecretString>,
    secret_access_key: Option<SecretString>,
    session_token: Option<SecretString>,
    expiration: Option<NumberOrString>,
    /// As `aws sts assume-role` prints them.
    credentials: Option<Box<KeyFields>>,
}

/// Returns the keys in `text` as one token, and how long they stay valid if `text` says so.
pub fn parse_keys(text: &[u8]) -> anyhow::Result<(Token, Option<Duration>)> {
    let text = secret_file::convert_utf16(text)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let mut fields = match text.trim_ascii_start().starts_with(b"{") {
        true => parse_json(text)?,
        false => parse_variables(text)?,
    };
    if let Some(nested) = fields.credentials.take() {
        fields = *nested;
    }
    let (Some(id), Some(secret)) = (&fields.access_key_id, &fields.secret_access_key) else {
        bail!(
            "expected JSON with AccessKeyId and SecretAccessKey, or assignments to \
             AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
    };
    let keys = AwsKeys {
        access_key_id: id.expose_secret().trim(),
        secret_access_key: secret.expose_secret().trim(),
        session_token: fields
            .session_token
            .as_ref()
            .map(|it| it.expose_secret().trim()),
    };
    ensure!(
        !keys.access_key_id.starts_with("ASIA")
            || keys.session_token.is_some_and(|it| !it.is_empty()),
        "the access key ID is a temporary one, and its session token is missing"
    );
    let token = keys
        .to_token()
        .context("an AWS key is empty, or is not visible ASCII")?;
    let lifetime = fields.expiration.map(|expiration| {
        let time = expiration
            .as_time()
            .context("the keys' expiration is not in RFC 3339")?;
        let lifetime = time.duration_since(SystemTime::now()).ok();
        lifetime.with_context(|| {
            format!(
                "the AWS keys expired at {}",
                humantime::format_rfc3339_seconds(time)
            )
        })
    });
    Ok((Token::parse(token.as_bytes())?, lifetime.transpose()?))
}

/// Also reads a shared credentials file with one profile, whose names are in lower case.
fn parse_variables(text: &[u8]) -> anyhow::Result<KeyFields> {
    let lines = text.split(|byte| *byte == b'\n');
    ensure!(
        lines
            .filter(|line| line.trim_ascii_start().starts_with(b"["))
            .count()
            <= 1,
        "the file has several profiles: use command = [\"aws\", \"configure\", \
         \"export-credentials\", \"--profile\", \"NAME\"]"
    );
    let assignments = dotenv::parse(text);
    let get_value = |name: &str| {
        let assignment = assignments
            .iter()
            .rfind(|it| it.name.eq_ignore_ascii_case(name));
        let value = assignment.map(|it| it.decode_value()).transpose();
        value.with_context(|| format!("can't use {name}"))
    };
    let get_secret = |name| anyhow::Ok(get_value(name)?.map(|value| value.as_str().into()));
    Ok(KeyFields {
        access_key_id: get_secret(KEY_VARIABLES[0])?,
        secret_access_key: get_secret(KEY_VARIABLES[1])?,
        session_token: get_secret(KEY_VARIABLES[2])?,
        expiration: get_value(EXPIRATION_VARIABLE)?
            .map(|it| NumberOrString::String(it.to_string())),
        credentials: None,
    })
}

/// Returns the keys in `file`. `variable` is the `key` of a `dotenv` source. It blocks.
pub fn read_keys(file: &Inode, variable: Option<&str>) -> anyhow::Result<Token> {
    let text = read_text(file)?;
    let parse = |text: &[u8]| Ok(parse_keys(text)?.0);
    match variable {
        None => parse(&text),
        Some(AWS_SECRET_VARIABLE) => parse_variable(&text, AWS_SECRET_VARIABLE, |_| parse(&text)),
        Some(variable) => parse_variable(&text, variable, |value| parse(value.as_bytes())),
    }
}

/// Returns the keys of `source`, if that is a file or a variable and is valid. It blocks.
pub fn read_source_keys(source: &TokenSource) -> Option<Token> {
    let (path, variable) = match source {
        TokenSource::File(path) => (path, None),
        TokenSource::Dotenv { path, key } => (path, Some(key.as_str())),
        TokenSource::Env(name) => {
            return Some(parse_keys(read_env_keys(name).ok()?.as_bytes()).ok()?.0);
        }
        _ => return None,
    };
    let resolved = secret_file::resolve(path, secret_file::READ, |_| {}).ok()?;
    read_keys(&resolved.file, variable).ok()
}
