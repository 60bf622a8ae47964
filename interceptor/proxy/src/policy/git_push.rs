//! The `git_push` key: the refs that a push may update.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::routes::{Routes, RoutesTable};
use crate::base::value::{ValueError, impl_serde_via_str};

/// The limits of a service that has `git_push`.
#[derive(Clone, Debug)]
pub struct GitPush {
    /// The refs that a push may update.
    pub patterns: Arc<[RefPattern]>,
    /// The routes in `routes.allow` that have a method and no `**`. A wider route is written for
    /// reading or for a whole repository, so it doesn't permit a write that could move a ref.
    pub listed_writes: Routes,
}

impl GitPush {
    /// Returns the limits for `patterns`, in a service with `routes`.
    pub(super) fn new(patterns: &[RefPattern], routes: Option<&RoutesTable>) -> Self {
        let allowed = routes
            .iter()
            .flat_map(|routes| routes.allow.iter().flatten());
        // With a query, a push would pass as a listed write, and its commands wouldn't be checked.
        let push_route = "* /**/git-receive-pack*/**".parse();
        let listed_writes = RoutesTable {
            allow: Some(
                allowed
                    .filter(|it| it.is_single_endpoint())
                    .cloned()
                    .collect(),
            ),
            deny: vec![push_route.expect("the route is valid")],
        };
        Self {
            patterns: patterns.into(),
            listed_writes: listed_writes.build(),
        }
    }
}

/// A full ref name with at most one `*`. As in a refspec, `*` also matches `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefPattern(Box<str>);
impl_serde_via_str!(RefPattern);

impl RefPattern {
    /// Returns whether `name` is a valid ref name that matches the pattern.
    pub fn matches(&self, name: &str) -> bool {
        is_valid_ref_name(name)
            && match self.0.split_once('*') {
                None => *self.0 == *name,
                Some((prefix, suffix)) => {
                    (name.strip_prefix(prefix)).is_some_and(|rest| rest.ends_with(suffix))
                }
            }
    }
}

/// Returns whether `name` is under `refs/` and passes `git check-ref-format`.
fn is_valid_ref_name(name: &str) -> bool {
    let is_valid_component = |component: &str| {
        !component.is_empty() && !component.starts_with('.') && !component.ends_with(".lock")
    };
    name.starts_with("refs/")
        && name.split('/').all(is_valid_component)
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|it: char| it.is_ascii_control() || " ~^:?*[\\".contains(it))
}

impl FromStr for RefPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if !is_valid_ref_name(&text.replacen('*', "x", 1)) {
            return Err(ValueError::new(
                "expected a full ref name with at most one `*`, like \"refs/heads/agent/*\"",
            ));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for RefPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
