//! The `[run]` table: the options of `interceptor run`, kept with the policy. Other commands ignore
//! it, and it is neither sent to the control API nor stored.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::PathBase;
use super::text::{NonEmptyString, OneOrMany};
use crate::base::value::{ValueError, impl_serde_via_str};

/// The validated `[run]` table.
#[derive(Clone, Debug, Default)]
pub struct RunSettings {
    /// The values of `--mount`.
    pub mounts: Vec<RunMount>,
    /// The values of `--env`: `NAME` or `NAME=VALUE`.
    pub env: Vec<String>,
    /// The values of `--publish`.
    pub publish: Vec<String>,
    /// The values of `--hide`.
    pub hide: Vec<PathBuf>,
    /// Whether the private home directory is kept between runs.
    pub persist_home: bool,
}

/// A host path to share with the command, written as `PATH`, `PATH:rw` or `PATH:ro`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunMount {
    /// The path, which is the same on the host and in the sandbox.
    pub path: PathBuf,
    /// False for a read-only mount.
    pub writable: bool,
}
impl_serde_via_str!(RunMount);

impl FromStr for RunMount {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let read_only = text.strip_suffix(":ro");
        match read_only.or(text.strip_suffix(":rw")).unwrap_or(text) {
            "" => Err(ValueError::new("expected a path, like \"~/data:ro\"")),
            path => Ok(Self {
                path: path.into(),
                writable: read_only.is_none(),
            }),
        }
    }
}

impl fmt::Display for RunMount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.writable { "rw" } else { "ro" };
        write!(formatter, "{}:{mode}", self.path.display())
    }
}

/// The options of `interceptor run`. Its flags add to them. Other commands ignore this table.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, like [run]")]
#[schemars(rename = "Run")]
pub(super) struct RunTable {
    /// Files and directories to share at their own paths; read-only if ":ro" follows.
    #[schemars(with = "OneOrMany<RunMount>")]
    mount: Vec<RunMount>,
    /// Variables to pass on ("NAME") or to set ("NAME=VALUE").
    #[schemars(with = "OneOrMany<NonEmptyString>")]
    env: Vec<NonEmptyString>,
    /// Ports to publish on the host, as `--publish` takes them.
    #[schemars(with = "OneOrMany<PortEntry>")]
    publish: Vec<PortEntry>,
    /// Files and directories that the command must not read.
    #[schemars(with = "OneOrMany<NonEmptyString>")]
    hide: Vec<NonEmptyString>,
    /// Keeps the command's private home directory between runs.
    persist_home: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a port, like 3000 or \"3000\"")]
#[schemars(inline)]
enum PortEntry {
    Number(u16),
    Text(NonEmptyString),
}

impl RunTable {
    /// Makes the paths in `mount` and `hide` absolute.
    pub fn make_absolute(&mut self, base: &PathBase<'_>) {
        for mount in &mut self.mount {
            mount.path = base.join(&mount.path);
        }
        for NonEmptyString(path) in &mut self.hide {
            *path = base.join(&*path).to_string_lossy().into_owned();
        }
    }

    /// Returns the settings.
    pub fn build(&self) -> RunSettings {
        let publish = self.publish.iter().map(|entry| match entry {
            PortEntry::Number(port) => port.to_string(),
            PortEntry::Text(text) => text.to_string(),
        });
        RunSettings {
            mounts: self.mount.clone(),
            env: self.env.iter().map(ToString::to_string).collect(),
            publish: publish.collect(),
            persist_home: self.persist_home,
            hide: self.hide.iter().map(|path| (&path.0).into()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::{Document, Policy};

    const POLICY: &str = r#"
        service.github.token = { file = "~/github.token" }
        [run]
        mount = ["~/.local/bin:ro", "../data", "~", "./~:rw"]
        env = "CI=1"
        publish = [3000, "8080:80"]
        hide = ["secrets"]"#;

    fn parse_policy() -> Document {
        let home = Some(Path::new("/home/alice"));
        Document::parse_with_home(POLICY, Path::new("/app/policy.toml"), home).unwrap()
    }

    #[test]
    fn paths_resolve_against_policy_directory_and_home() {
        let policy = Policy::new(&parse_policy()).unwrap();
        assert_eq!(
            Vec::from_iter(policy.run.mounts.iter().map(ToString::to_string)),
            [
                "/home/alice/.local/bin:ro",
                "/app/../data:rw",
                "/home/alice:rw",
                "/app/~:rw"
            ]
        );
        assert_eq!(policy.run.env, ["CI=1"]);
        assert_eq!(policy.run.publish, ["3000", "8080:80"]);
        assert_eq!(policy.run.hide, [Path::new("/app/secrets")]);
        let token_file = Path::new("/home/alice/github.token");
        assert_eq!(policy.list_secret_files(), [token_file]);
    }

    #[test]
    fn run_table_is_omitted_from_api_and_stored_json() {
        assert_eq!(parse_policy().to_stored_json(true).get("run"), None);
        assert_eq!(parse_policy().to_api_json().unwrap().get("run"), None);
    }
}
