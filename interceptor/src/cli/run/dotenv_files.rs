//! Finds the project's `.env` files, and replaces the engine's secrets in them with placeholders.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use zeroize::Zeroizing;

use super::git_index;
use crate::credential::{CredentialValue, read_source_keys};
use crate::dotenv::{self, Assignment};
use crate::isolation::{Protection, User};
use crate::secret_file;
use crate::supervisor::Sandbox;
use interceptor_proxy::base::aws_keys::AwsKeys;
use interceptor_proxy::policy::{Policy, Service, ServiceKind, TokenSource};

/// PEM lines have 64 characters. A last line shorter than this does not reveal the key.
const MIN_KEY_LINE_LENGTH: usize = 32;
/// A shorter secret is replaced only where it is a whole value, because it may be an ordinary word.
const MIN_SUBSTRING_LENGTH: usize = 8;
const SKIPPED_DIRECTORIES: [&str; 2] = [".git", "node_modules"];
/// These files mark build output and Python environments.
const SKIPPED_DIRECTORY_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
const TEMPLATE_SUFFIXES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
const SECRET_NAME_SUFFIXES: [&str; 9] = [
    "CREDENTIALS",
    "DSN",
    "KEY",
    "PASS",
    "PASSPHRASE",
    "PASSWORD",
    "PWD",
    "SECRET",
    "TOKEN",
];

/// A token of one service, or a secret with which the engine obtains it.
pub struct HeldSecret {
    /// `None` if the token was revoked after it was first fetched.
    value: Option<Zeroizing<String>>,
    variables: Vec<String>,
    /// The canonical path and the key of a `dotenv` source.
    source: Option<(PathBuf, String)>,
    placeholder: String,
}

/// The result of [`inspect_file`].
#[derive(Default)]
pub struct Inspection {
    /// `None` if the file contains no held secret.
    pub protection: Option<Protection>,
    /// The variables that look like secrets and stay readable.
    pub visible_secrets: BTreeSet<String>,
}

/// Returns the secrets that `sandbox` holds for the services of `policy`.
pub fn list_held_secrets(policy: &Policy, sandbox: &Sandbox) -> Vec<HeldSecret> {
    let tokens = sandbox.list_tokens();
    let mut secrets = Vec::new();
    for service in &policy.services {
        let Some((token, placeholder)) = tokens.get(&service.name) else {
            continue;
        };
        let mut values = vec![token.as_ref().map(|it| it.token.expose().to_owned().into())];
        let mut source = None;
        if let ServiceKind::Aws(_) = &service.kind {
            secrets.extend(list_aws_secrets(
                service,
                token.as_deref(),
                placeholder.as_str(),
            ));
            continue;
        }
        if let TokenSource::Dotenv { path, key } = &service.token {
            source = path.canonicalize().ok().map(|path| (path, key.clone()));
        } else {
            // Such as an OAuth client secret.
            for path in service.token.list_secret_files() {
                values.extend(secret_file::read_secret(path).ok().map(Some));
                if let Ok(content) = std::fs::read_to_string(path).map(Zeroizing::new) {
                    values.extend(list_key_fragments(&content).map(Some));
                }
            }
        }
        let first_index = secrets.len();
        secrets.extend(values.into_iter().map(|value| HeldSecret {
            value,
            variables: service.env.clone(),
            source: source.clone(),
            placeholder: placeholder.as_str().to_owned(),
        }));
        if let (ServiceKind::Postgres(settings), Some(token)) = (&service.kind, token)
            && let Ok(login) = settings.parse_token(token.token.expose())
            && let Some(encoded_password) = login.encoded_password
        {
            // A URL stays a URL. Its password may be in other variables too, such as a second URL.
            for secret in &mut secrets[first_index..] {
                secret.placeholder = login.target.format_url(placeholder.as_str());
            }
            secrets.extend([encoded_password, login.password].map(|value| HeldSecret {
                value: Some(value),
                variables: Vec::new(),
                source: None,
                placeholder: placeholder.to_string(),
            }));
        }
    }
    secrets
}

/// Returns each of the AWS keys of `service`. With `role_arn`, `token` has only those of the
/// session, so the source is read too.
fn list_aws_secrets(
    service: &Service,
    token: Option<&CredentialValue>,
    placeholder: &str,
) -> Vec<HeldSecret> {
    let source_keys = read_source_keys(&service.token);
    let tokens = token.map(|it| &it.token).into_iter().chain(&source_keys);
    let keys = tokens.filter_map(|token| AwsKeys::from_token(token.expose()));
    let parts = keys.flat_map(|it| {
        [
            Some(it.access_key_id),
            Some(it.secret_access_key),
            it.session_token,
        ]
    });
    let mut secrets = Vec::from_iter(
        parts
            .flatten()
            .map(|part| (Some(part.to_owned().into()), None)),
    );
    if let TokenSource::Dotenv { path, key } = &service.token {
        secrets.push((
            None,
            path.canonicalize().ok().map(|path| (path, key.clone())),
        ));
    }
    let secrets = secrets.into_iter().map(|(value, source)| HeldSecret {
        value,
        variables: service.env.clone(),
        source,
        placeholder: placeholder.to_owned(),
    });
    secrets.collect()
}

/// Returns the forms in which `.env` files hold a private key, if the file `content` has one: its
/// PEM lines, whatever separates them there, and the whole file in base64.
fn list_key_fragments(content: &str) -> impl Iterator<Item = Zeroizing<String>> {
    let is_base64 =
        |character: char| character.is_ascii_alphanumeric() || "+/=".contains(character);
    // In a JSON key file, the line breaks are escaped.
    let lines = content
        .split("\\n")
        .flat_map(move |text| text.split(move |it| !is_base64(it)));
    let lines = lines
        .filter(|line| line.len() >= MIN_KEY_LINE_LENGTH)
        .map(str::to_owned);
    let encoded = [content, content.trim_end()].map(|text| BASE64_STANDARD.encode(text));
    let fragments = encoded.into_iter().chain(lines).map(Zeroizing::new);
    fragments.filter(|_| content.contains("PRIVATE KEY-----"))
}

/// Returns the canonical paths of the `.env` files in `directory`, with their backups and editors'
/// swap files. If `is_recursive`, also searches its subdirectories, except dependencies and caches.
pub fn find_files(directory: &Path, is_recursive: bool) -> BTreeSet<PathBuf> {
    let mut files = BTreeSet::new();
    if directory.is_file()
        && is_dotenv_name(&directory.file_name().unwrap_or_default().to_string_lossy())
    {
        files.insert(directory.to_owned());
    }
    let mut pending = vec![directory.to_owned()];
    while let Some(current) = pending.pop() {
        let entries = Vec::from_iter(current.read_dir().into_iter().flatten().flatten());
        let has_marker = entries.iter().any(|entry| {
            (SKIPPED_DIRECTORY_MARKERS.iter()).any(|marker| entry.file_name() == *marker)
        });
        let descends = is_recursive && (!has_marker || current == directory);
        for entry in entries {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                if descends && !SKIPPED_DIRECTORIES.contains(&&*name) {
                    pending.push(entry.path());
                }
            } else if is_dotenv_name(&name) {
                files.extend(entry.path().canonicalize().ok().filter(|it| it.is_file()));
            }
        }
    }
    files
}

fn is_dotenv_name(name: &str) -> bool {
    let mut suffixes = name.split(".env").skip(1);
    name.starts_with(".dev.vars")
        || suffixes
            .any(|suffix| suffix.starts_with("rc") || !suffix.starts_with(char::is_alphabetic))
}

/// Returns the protection that the canonical `path` needs from `user`. Fails if git tracks a file
/// that contains one of `secrets`, because the repository's objects then contain it too.
pub fn inspect_file(path: &Path, secrets: &[HeldSecret], user: &User) -> Result<Inspection> {
    let (text, inode) = match read_file(path) {
        Err(_) if secrets.is_empty() => return Ok(Inspection::default()),
        result => result?,
    };
    let name = path.to_string_lossy();
    let is_template = TEMPLATE_SUFFIXES.iter().any(|it| name.ends_with(it));
    let mut masked = mask_text(&text, path, secrets);
    let is_source = secrets.iter().any(|it| it.get_source_key(path).is_some());
    if (masked.has_known_secret || is_source) && git_index::is_tracked(path)? {
        bail!(
            "git tracks this file, so the command could read its token from the repository; run \
             `git rm --cached` on it, add it to .gitignore, and replace the token if it was committed"
        );
    }
    let needs_mask = is_source || masked.text != *text;
    // The copy is world-readable.
    let is_readable = secret_file::is_permitted(user.uid, &inode, secret_file::READ);
    if !is_readable {
        masked.text.clear();
    }
    if !is_readable || is_template {
        masked.visible_secrets.clear();
    }
    Ok(Inspection {
        protection: needs_mask.then(|| Protection::Masked {
            text: String::from_utf8_lossy(&masked.text).into_owned(),
            variables: masked.variables,
        }),
        visible_secrets: masked.visible_secrets,
    })
}

fn read_file(path: &Path) -> Result<(Zeroizing<Vec<u8>>, std::sync::Arc<secret_file::Inode>)> {
    let file = secret_file::resolve(path, secret_file::READ, |_| {})?.file;
    let bytes = secret_file::read_bytes(&file, dotenv::MAX_FILE_BYTES)
        .context("pass it to --hide if the command does not need it")?;
    Ok((secret_file::convert_utf16(&bytes)?, file))
}

#[derive(Default)]
struct MaskedText {
    text: Vec<u8>,
    /// The variables whose values were replaced.
    variables: Vec<String>,
    visible_secrets: BTreeSet<String>,
    /// True if the original text contains the value of a secret.
    has_known_secret: bool,
}

/// Replaces `secrets` in `text`, the content of `path`.
fn mask_text(text: &[u8], path: &Path, secrets: &[HeldSecret]) -> MaskedText {
    let mut masked = MaskedText::default();
    let mut offset = 0;
    for assignment in dotenv::parse(text) {
        let range = assignment.value_range.clone();
        let value = assignment.decode_value().ok();
        let value = value.as_ref().map(|value| value.trim());
        let is_in_value = |secret: &&HeldSecret| secret.is_in_value(value, &text[range.clone()]);
        let is_named = |secret: &&HeldSecret| {
            let is_variable = secret.variables.iter().any(|name| name == assignment.name);
            secret.get_source_key(path) == Some(assignment.name)
                || (is_variable && is_in_value(secret))
        };
        let by_value = secrets.iter().find(is_in_value);
        masked.has_known_secret |= by_value.is_some();
        // Two services can share a token, so the name decides first.
        if let Some(secret) = secrets.iter().find(is_named).or(by_value) {
            masked.text.extend(&text[offset..range.start]);
            masked.text.extend(secret.placeholder.as_bytes());
            masked.variables.push(assignment.name.to_owned());
            offset = range.end;
        } else if (secrets.iter()).any(|secret| secret.is_substring_of(&text[range.clone()])) {
            masked.variables.push(assignment.name.to_owned());
        } else if looks_like_secret(&assignment, &text[range]) {
            masked.visible_secrets.insert(assignment.name.to_owned());
        }
    }
    masked.text.extend(&text[offset..]);
    // Comments, and values such as URLs of which a secret is a part.
    for secret in secrets {
        if let Some(value) = secret.get_long_value() {
            let replaced = replace_all(&masked.text, value, secret.placeholder.as_bytes());
            masked.has_known_secret |= replaced != masked.text;
            masked.text = replaced;
        }
    }
    masked
}

impl HeldSecret {
    fn get_source_key(&self, path: &Path) -> Option<&str> {
        let (source_path, key) = self.source.as_ref()?;
        (source_path == path).then_some(key)
    }

    fn get_long_value(&self) -> Option<&[u8]> {
        let value = self.value.as_ref()?.as_bytes();
        (value.len() >= MIN_SUBSTRING_LENGTH).then_some(value)
    }

    fn is_substring_of(&self, text: &[u8]) -> bool {
        (self.get_long_value()).is_some_and(|value| memchr::memmem::find(text, value).is_some())
    }

    /// Returns true if the secret is the whole `decoded` value, or a part of it that is escaped in
    /// the `raw` value.
    fn is_in_value(&self, decoded: Option<&str>, raw: &[u8]) -> bool {
        decoded.is_some_and(|decoded| {
            self.value.as_ref().is_some_and(|value| **value == decoded)
                || (self.is_substring_of(decoded.as_bytes()) && !self.is_substring_of(raw))
        })
    }
}

fn replace_all(text: &[u8], pattern: &[u8], replacement: &[u8]) -> Vec<u8> {
    let (mut result, mut offset) = (Vec::new(), 0);
    for start in memchr::memmem::find_iter(text, pattern) {
        result.extend([&text[offset..start], replacement].concat());
        offset = start + pattern.len();
    }
    result.extend(&text[offset..]);
    result
}

fn looks_like_secret(assignment: &Assignment<'_>, value: &[u8]) -> bool {
    let name = assignment.name.to_ascii_uppercase();
    let has_secret_name =
        (name.split('_')).any(|word| SECRET_NAME_SUFFIXES.iter().any(|it| word.ends_with(it)));
    let url = url::Url::parse(&String::from_utf8_lossy(value));
    (has_secret_name && !value.is_empty()) || url.is_ok_and(|url| url.password().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(text: &str, value: Option<&str>) -> MaskedText {
        let secret = HeldSecret {
            value: value.map(|value| value.to_owned().into()),
            variables: vec!["API_KEY".into()],
            source: Some(("/app/.env".into(), "SOURCE".into())),
            placeholder: "P".into(),
        };
        mask_text(text.as_bytes(), Path::new("/app/.env"), &[secret])
    }

    #[test]
    fn mask_text_replaces_every_form_of_secret() {
        for (value, text, expected) in [
            (
                Some("long-secret"),
                "A='long-secret' # c\r\n",
                "A='P' # c\r\n",
            ),
            (Some("long-secret"), "# A=long-secret", "# A=P"),
            (Some("long-secret"), "A=x://u:long-secret@h", "A=x://u:P@h"),
            (
                Some("long-secret"),
                "SOURCE=old\nAPI_KEY=b",
                "SOURCE=P\nAPI_KEY=b",
            ),
            (Some("long\"secret"), r#"A="x long\"secret""#, r#"A="P""#),
            (Some("abc"), "A=abc\nB=abcd", "A=P\nB=abcd"),
            (None, "SOURCE=a\nB=a", "SOURCE=P\nB=a"),
        ] {
            assert_eq!(String::from_utf8(mask(text, value).text).unwrap(), expected);
        }
    }

    #[test]
    fn mask_text_replaces_private_key_in_every_form() {
        let lines = ["A+".repeat(32), "b/".repeat(32)];
        let pem = format!(
            "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n",
            lines.join("\n")
        );
        let json = serde_json::json!({ "private_key": pem }).to_string();
        for file in [&pem, &json] {
            let secrets = Vec::from_iter(list_key_fragments(file).map(|value| HeldSecret {
                value: Some(value),
                variables: Vec::new(),
                source: None,
                placeholder: "P".into(),
            }));
            let encoded = BASE64_STANDARD.encode(file);
            let text = format!("A=\"{pem}\"\nB={pem:?}\nC='{json}'\nD={encoded}\nPORT=1\n");
            let masked = mask_text(text.as_bytes(), Path::new("/app/.env"), &secrets).text;
            let masked = String::from_utf8(masked).unwrap();
            for secret in lines.iter().chain([&encoded]) {
                assert!(!masked.contains(secret), "{masked}");
            }
            assert!(masked.ends_with("PORT=1\n"));
        }
    }

    #[test]
    fn mask_text_reports_remaining_secrets() {
        let text = "SOURCE=a\nDB=pg://u:p@h\nPORT=1\nstripe_key=b\nEMPTY_TOKEN=\nHOME=https://h";
        let names = Vec::from_iter(mask(text, None).visible_secrets);
        assert_eq!(names, ["DB", "stripe_key"]);
    }

    #[test]
    fn dotenv_names_include_variants_and_backups() {
        for name in [
            ".env",
            ".env.local",
            "prod.env",
            ".envrc",
            ".env~",
            "#.env#",
        ] {
            assert!(is_dotenv_name(name), "{name}");
        }
        assert!(!is_dotenv_name("app.environment.ts"));
    }
}
