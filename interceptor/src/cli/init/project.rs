//! Inspects the project in the working directory. No result contains a secret's value.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use zeroize::Zeroizing;

use crate::cli::tool_lookup::get_user_search_path;
use crate::{dotenv, invoking_user, secret_file};

/// A later file takes precedence, as in the frameworks that read both.
const DOTENV_FILES: [&str; 2] = [".env", ".env.local"];
const MAX_VARIABLE_NAME_BYTES: usize = 64;
/// Each registry preset, and the files that show that a project uses it.
const REGISTRY_MARKERS: [(&str, &[&str]); 7] = [
    (
        "conda-forge",
        &["environment.yml", "environment.yaml", "pixi.toml"],
    ),
    ("crates", &["Cargo.toml"]),
    ("go", &["go.mod"]),
    ("maven", &["pom.xml", "build.gradle", "build.gradle.kts"]),
    ("npm", &["package.json"]),
    (
        "pypi",
        &["pyproject.toml", "requirements.txt", "setup.py", "Pipfile"],
    ),
    ("rubygems", &["Gemfile"]),
];

/// What `init` detected.
pub struct Project {
    /// The registry presets of its package managers.
    pub registries: Vec<&'static str>,
    /// The name of each `.env` variable that has a value, and the file that sets it.
    pub dotenv_variables: BTreeMap<String, &'static str>,
    /// The repository of the `origin` remote.
    pub remote: Option<Remote>,
    /// The directories of the user's `PATH`.
    pub search_path: Vec<PathBuf>,
    /// The user's home directory.
    pub home: Option<PathBuf>,
}

/// A repository on a host that has a service preset.
#[derive(Debug, PartialEq)]
pub struct Remote {
    /// The service preset's name.
    pub service: &'static str,
    /// The repository's path, such as `acme/app`.
    pub path: String,
}

impl Project {
    /// Inspects the working directory.
    pub fn inspect() -> Result<Self> {
        let markers = REGISTRY_MARKERS.iter();
        let markers = markers.filter(|(_, files)| files.iter().any(|it| Path::new(it).is_file()));
        let mut dotenv_variables = BTreeMap::new();
        for file in DOTENV_FILES
            .into_iter()
            .filter(|it| Path::new(it).is_file())
        {
            let names = read_variable_names(file).with_context(|| format!("cannot read {file}"))?;
            dotenv_variables.extend(names.into_iter().map(|name| (name, file)));
        }
        Ok(Self {
            registries: markers.map(|(preset, _)| *preset).collect(),
            dotenv_variables,
            remote: read_origin_url().and_then(|url| parse_remote(&url)),
            search_path: get_user_search_path(),
            home: invoking_user::find_home_directory(),
        })
    }
}

fn read_variable_names(path: &str) -> Result<Vec<String>> {
    let mut bytes = Zeroizing::new(Vec::new());
    let limit = dotenv::MAX_FILE_BYTES;
    let mut file = File::open(path)?.take(limit as u64 + 1);
    file.read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= limit,
        "it exceeds the limit of {limit} bytes"
    );
    let text = secret_file::convert_utf16(&bytes)?;
    let assignments = dotenv::parse(&text);
    let has_value_by_name = BTreeMap::from_iter(
        assignments
            .iter()
            .map(|assignment| (assignment.name, !assignment.value_range.is_empty())),
    );
    let names = has_value_by_name.into_iter();
    let names = names.filter(|(name, has_value)| *has_value && is_conventional_name(name));
    Ok(names.map(|(name, _)| name.to_owned()).collect())
}

/// Returns false for a line of an unquoted key that parses as an assignment, such as `c2VjcmV0==`.
fn is_conventional_name(name: &str) -> bool {
    let is_name_byte =
        |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_';
    name.len() <= MAX_VARIABLE_NAME_BYTES && name.bytes().all(is_name_byte)
}

fn read_origin_url() -> Option<Zeroizing<String>> {
    let output = Command::new("git")
        .args(["remote", "get-url", "origin"])
        .stdin(Stdio::null())
        .output();
    String::from_utf8(output.ok()?.stdout).ok().map(Into::into)
}

/// Parses an HTTPS, SSH or scp-style `url`. Its user name and password are discarded.
fn parse_remote(url: &str) -> Option<Remote> {
    let url = url.trim();
    let (authority, path) = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/')?,
        None => url.split_once(':')?,
    };
    let host = authority.rsplit('@').next()?.split(':').next()?;
    let path = path.trim_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path);
    let service = match (host.to_ascii_lowercase().as_str(), path.split('/').count()) {
        ("github.com", 2) => "github",
        ("gitlab.com", 2..) => "gitlab",
        _ => return None,
    };
    // The path becomes part of a route, in which other characters are syntax.
    let is_literal = |segment: &str| {
        let is_name_character = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        segment.chars().all(is_name_character) && segment.contains(|c| c != '.')
    };
    let path = path.split('/').all(is_literal).then(|| path.to_owned())?;
    Some(Remote { service, path })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_url_yields_service_and_path() {
        for (url, service, path) in [
            ("https://github.com/acme/app.git\n", "github", "acme/app"),
            ("https://me:secret@GitHub.com/a/b/", "github", "a/b"),
            ("git@github.com:acme/.github.git", "github", "acme/.github"),
            ("ssh://git@gitlab.com:22/a/b/c.git", "gitlab", "a/b/c"),
        ] {
            let path = path.to_owned();
            assert_eq!(parse_remote(url), Some(Remote { service, path }));
        }
    }

    #[test]
    fn unknown_or_malformed_remote_url_is_ignored() {
        for url in [
            "",
            "/srv/git/app.git",
            "https://github.com.example.com/acme/app",
            "https://github.com/acme",
            "https://github.com/acme/**",
            "https://github.com/acme/..",
            "https://github.com/acme/app?token=secret",
            "https://github.com/acme/app\"]\n[run]",
        ] {
            assert_eq!(parse_remote(url), None, "{url}");
        }
    }
}
