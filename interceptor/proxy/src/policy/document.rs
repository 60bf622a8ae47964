//! The unvalidated policy: TOML in a file, or JSON of the same structure in the control API.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use toml::de::{DeTable, DeValue};

use super::allow::AllowTable;
use super::aws::read_env_keys;
use super::error::{KeyPathSegment, PolicyError};
use super::run::RunTable;
use super::service_table::ServiceTable;
use super::upstream::UpstreamTable;
use super::{Limits, PathBase, TokenSource, deserializer};

const MAX_FILE_BYTES: usize = 1024 * 1024;

/// A parsed policy. It may contain a token, so it does not implement `Serialize`: use
/// [`Self::to_api_json`] or [`Self::to_stored_json`].
#[derive(Clone, Debug, Default)]
pub struct Document {
    pub(super) raw_policy: RawPolicy,
    source_file: Option<SourceFile>,
}

/// The destinations that a sandbox may reach, and their credentials. An empty policy denies
/// everything.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct RawPolicy {
    /// The services that get a token, by name.
    pub service: BTreeMap<String, ServiceTable>,
    pub allow: AllowTable,
    pub upstream: UpstreamTable,
    pub limits: Limits,
    #[serde(skip_serializing)]
    pub run: RunTable,
}

impl Document {
    /// Reads a policy from `file`, which is at `path`. Relative paths in it are resolved against
    /// its directory, and `~` against `home`.
    pub fn read(file: impl Read, path: &Path, home: Option<&Path>) -> anyhow::Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        (file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("can't read the policy {name}"))?;
        ensure!(
            bytes.len() <= MAX_FILE_BYTES,
            "{name}: the policy file exceeds the limit of 1 MiB"
        );
        let text = String::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| {
            anyhow!("{name}: the policy file is not valid UTF-8; save it as UTF-8")
        })?;
        Ok(Self::parse_with_home(&text, path, home)?)
    }

    /// Parses `text` as the content of the file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, PolicyError> {
        Self::parse_with_home(text, path, None)
    }

    /// Like [`Self::parse`], and replaces a leading `~` in a path with `home`.
    pub fn parse_with_home(
        text: &str,
        path: &Path,
        home: Option<&Path>,
    ) -> Result<Self, PolicyError> {
        let source_file = SourceFile {
            path: path.to_owned(),
            text: text.trim_start_matches('\u{feff}').to_owned(),
        };
        let raw_policy = deserializer::deserialize(&source_file.parse_toml()?).and_then(
            |mut raw_policy: RawPolicy| {
                let path = std::path::absolute(path).map_err(PolicyError::new)?;
                let directory = path.parent().unwrap_or(&path);
                raw_policy.resolve_file_paths(&PathBase { directory, home })?;
                Ok(raw_policy)
            },
        );
        Ok(Self {
            raw_policy: raw_policy.map_err(|error| source_file.add_location(error))?,
            source_file: Some(source_file),
        })
    }

    /// Returns the text from which the document was parsed. It is empty for the control API's.
    pub fn source_text(&self) -> &str {
        self.source_file.as_ref().map_or("", |file| &file.text)
    }

    /// Returns the JSON form, with each `env` token source replaced by the variable's value.
    pub(super) fn to_json_with_env_values(&self) -> anyhow::Result<Value> {
        let mut json = self.raw_policy.to_json();
        for (name, token) in self.raw_policy.iter_token_sources() {
            let to_policy_error = |error| self.add_location(create_token_error(name, error));
            let token = match token {
                TokenSource::Env(variable) if self.raw_policy.service[name].is_aws(name) => {
                    read_env_keys(variable).map(|keys| json!({ "value": *keys }))
                }
                _ => token.to_api_json(),
            };
            json["service"][name]["token"] = token.map_err(to_policy_error)?;
        }
        Ok(json)
    }

    /// Returns the JSON form for a sandbox record. Unless `keep_values` is true, a `value` token is
    /// omitted and is restored as [`TokenSource::NotPersisted`].
    pub fn to_stored_json(&self, keep_values: bool) -> Value {
        let mut json = self.raw_policy.to_json();
        for (name, token) in self.raw_policy.iter_token_sources() {
            json["service"][name]["token"] = token.to_stored_json(keep_values);
        }
        json
    }

    /// Adds the file name and line number to `error`, if the document was read from a file.
    pub(super) fn add_location(&self, error: PolicyError) -> PolicyError {
        match &self.source_file {
            Some(source_file) => source_file.add_location(error),
            None => error,
        }
    }
}

impl RawPolicy {
    fn iter_token_sources(&self) -> impl Iterator<Item = (&String, &TokenSource)> {
        let services = self.service.iter();
        services.filter_map(|(name, service)| Some((name, service.token.as_ref()?)))
    }

    /// Resolves relative paths against `base`, and rejects token sources that a file must not
    /// contain.
    fn resolve_file_paths(&mut self, base: &PathBase<'_>) -> Result<(), PolicyError> {
        self.run.make_absolute(base);
        if let Some(ca_file) = &mut self.upstream.ca_file {
            *ca_file = base.join(ca_file.to_string_lossy().trim());
        }
        for (name, service) in &mut self.service {
            match &mut service.token {
                Some(TokenSource::Value(_) | TokenSource::NotPersisted) => {
                    let message = "`value` is accepted only by the control API, not in a policy file; \
                                   use { file = \"…\" } or { env = \"…\" }";
                    return Err(create_token_error(name, message));
                }
                Some(token)
                    if base.home.is_none()
                        && token
                            .list_secret_files()
                            .iter()
                            .any(|path| path.starts_with("~")) =>
                {
                    let message = "`~` is not expanded, because the home directory is unknown; \
                                   use an absolute path";
                    return Err(create_token_error(name, message));
                }
                Some(token) => token.make_absolute(base),
                None => {}
            }
        }
        Ok(())
    }

    fn to_json(&self) -> Value {
        let mut json = serde_json::json!(self);
        remove_null_values(&mut json);
        json
    }
}

fn create_token_error(service: &str, message: impl std::fmt::Display) -> PolicyError {
    let error = PolicyError::at_key("token", message);
    error.prepend_key(service).prepend_key("service")
}

fn remove_null_values(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(remove_null_values),
        Value::Object(entries) => entries.retain(|key, value| {
            // `error_body` is user-defined JSON, in which null is significant.
            if key != "error_body" {
                remove_null_values(value);
            }
            !value.is_null()
        }),
        _ => {}
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let raw_policy = deserializer::deserialize(&Value::deserialize(input)?);
        Ok(Self {
            raw_policy: raw_policy.map_err(serde::de::Error::custom)?,
            source_file: None,
        })
    }
}

impl JsonSchema for Document {
    fn schema_name() -> Cow<'static, str> {
        "Policy".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        RawPolicy::json_schema(generator)
    }
}

/// The source of a document, retained to add line numbers to errors.
#[derive(Clone, Debug)]
struct SourceFile {
    path: PathBuf,
    text: String,
}

impl SourceFile {
    /// Parses the TOML. The `toml` crate's rendered error is not used, because it quotes the line.
    fn parse_toml(&self) -> Result<Value, PolicyError> {
        let get_offset = |error: &toml::de::Error| error.span().map(|span| span.start);
        let table = DeTable::parse(&self.text).map_err(|error| {
            let remaining_text = get_offset(&error).and_then(|offset| self.text.get(offset..));
            let line = remaining_text.and_then(|rest| rest.lines().next());
            let hint = match line.unwrap_or_default() {
                line if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
                line if line.contains('\u{a0}') => "; this line has a non-breaking space",
                line if line.starts_with('`') => "; remove the Markdown fence",
                _ => "",
            };
            let message = format!("not valid TOML: {}{hint}", error.message());
            self.set_location(PolicyError::new(message), get_offset(&error))
        })?;
        Value::deserialize(toml::de::Deserializer::from(table)).map_err(|error| {
            self.set_location(
                PolicyError::new("the number is too large"),
                get_offset(&error),
            )
        })
    }

    /// Sets the location of `error` to the line of its key, or of the nearest ancestor key in the
    /// file.
    fn add_location(&self, mut error: PolicyError) -> PolicyError {
        let Ok(root) = DeTable::parse(&self.text) else {
            return error;
        };
        let root = DeValue::Table(root.into_inner());
        let (mut node, mut offset) = (Some(&root), None);
        error.key_path.retain(|segment| {
            let child = match (segment, node) {
                (KeyPathSegment::Key(key), Some(DeValue::Table(table))) => table.get(key.as_str()),
                (KeyPathSegment::Index(index), Some(DeValue::Array(items))) => items.get(*index),
                // A scalar was deserialized as a one-element list.
                (KeyPathSegment::Index(_), _) => return false,
                _ => None,
            };
            offset = child.map(|child| child.span().start).or(offset);
            node = child.map(|child| child.get_ref());
            true
        });
        self.set_location(error, offset)
    }

    fn set_location(&self, mut error: PolicyError, offset: Option<usize>) -> PolicyError {
        let before = offset.and_then(|offset| self.text.get(..offset));
        let line = before.map(|before| format!(":{}", before.matches('\n').count() + 1));
        error.source_location = Some(format!(
            "{}{}",
            self.path.display(),
            line.unwrap_or_default()
        ));
        error
    }
}
