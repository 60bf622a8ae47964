//! The approval of a project's policy, which may have been written by a stranger or by a sandbox.

mod requests;
mod store;

use std::io::{BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use requests::list_host_requests;
pub use store::{ApprovalStatus, ApprovalStore};

use super::repository::Repository;
use crate::isolation::ResolvedPath;
use crate::supervisor::ValidatedPolicy;
use interceptor_proxy::audit::escape_for_terminal;

/// Larger than any line of a policy file, so that no request is cut short.
const MAX_LINE_CHARS: usize = 1 << 21;

/// A validated policy, with the exact text from which it was parsed.
pub struct PolicyFile {
    /// The absolute path. Its directory is canonical, because relative paths in the file depend on it.
    pub path: PathBuf,
    /// The content that an approval covers.
    pub text: String,
    pub validated: ValidatedPolicy,
    resolved_path: ResolvedPath,
}

impl PolicyFile {
    /// Reads and validates the policy at `path`.
    pub fn load(path: &Path) -> Result<Self> {
        let document = crate::policy_file::read_document(path)?;
        Ok(Self {
            validated: ValidatedPolicy::new(&document)?,
            text: document.source_text().to_owned(),
            resolved_path: ResolvedPath::resolve(path)?,
            path: store::normalize_path(path)?,
        })
    }

    /// Returns what the policy asks for, as indented lines that are safe to print.
    pub fn format_requests(&self) -> String {
        let mut lines =
            requests::list_host_requests(&self.validated.policy, &self.find_project(&[]));
        lines.extend(requests::list_destinations(&self.validated.policy));
        let format_line =
            |line: &String| format!("  {}\n", escape_for_terminal(line, MAX_LINE_CHARS));
        lines.iter().map(format_line).collect()
    }

    /// Returns the directory in which the policy may name files without approval.
    fn find_project(&self, writable_directories: &[PathBuf]) -> PathBuf {
        let directory = self.path.parent().unwrap_or(&self.path);
        let working_directory = std::env::current_dir().ok();
        let working_directory = working_directory
            .filter(|it| directory.starts_with(it) && writable_directories.contains(it));
        (self.find_work_tree().or(working_directory)).unwrap_or_else(|| directory.into())
    }

    /// Returns the git work tree that contains the policy, unless it holds the user's or the
    /// system's own configuration.
    fn find_work_tree(&self) -> Option<PathBuf> {
        let work_tree = Repository::find(self.path.parent()?)?.work_tree;
        let home = crate::invoking_user::find_home_directory();
        let is_configuration = work_tree.starts_with("/etc")
            || (home.and_then(|home| home.canonicalize().ok())).is_some_and(|home| {
                home.starts_with(&work_tree) || work_tree.starts_with(home.join(".config"))
            });
        (!is_configuration).then_some(work_tree)
    }

    /// Fails unless the policy is approved, needs no approval, or the user approves it on the
    /// terminal. `writable_directories` are the canonical paths that the sandbox can write to.
    /// A token in one of the canonical `hidden_paths` needs approval, like one outside the project.
    /// With `is_always_required`, every policy needs approval.
    pub fn ensure_approved(
        &self,
        writable_directories: &[PathBuf],
        hidden_paths: &std::collections::BTreeSet<PathBuf>,
        is_always_required: bool,
    ) -> Result<()> {
        let is_writable = (self.resolved_path.paths()).any(|path| {
            writable_directories
                .iter()
                .any(|it| path.starts_with(it) && (path != it || path.is_file()))
        });
        if !is_always_required && !is_writable && self.find_work_tree().is_none() {
            return Ok(());
        }
        let store = ApprovalStore::open()?;
        let project = self.find_project(writable_directories);
        let is_hidden = |path: &Path| {
            (path.canonicalize())
                .is_ok_and(|path| path.ancestors().any(|it| hidden_paths.contains(it)))
        };
        let is_required = is_always_required
            || self
                .validated
                .policy
                .list_secret_files()
                .into_iter()
                .any(is_hidden)
            || !requests::list_host_requests(&self.validated.policy, &project).is_empty();
        let reason = match store.get_status(&self.path, &self.text)? {
            ApprovalStatus::Revoked => "may have been changed by a sandbox",
            // A change could send a token to another host.
            ApprovalStatus::Changed
                if is_required || !self.validated.policy.services.is_empty() =>
            {
                "has changed since it was approved"
            }
            ApprovalStatus::Unknown if is_required => "is not approved",
            _ => return Ok(()),
        };
        let path = self.path.to_string_lossy();
        let path = escape_for_terminal(&path, MAX_LINE_CHARS);
        let summary = format!(
            "the policy {path} {reason}. It asks to:\n{}",
            self.format_requests()
        );
        ensure!(
            std::io::stdin().is_terminal() && std::io::stderr().is_terminal(),
            "{summary}Review the file, then run `interceptor approve --policy FILE`"
        );
        ensure!(
            prompt_for_approval(&summary).context("cannot read the answer")?,
            "the policy was not approved"
        );
        store.record_approval(&self.path, &self.text)
    }
}

fn prompt_for_approval(summary: &str) -> std::io::Result<bool> {
    let stdin = std::io::stdin();
    // Input that was typed before the question is not an answer to it.
    rustix::termios::tcflush(&stdin, rustix::termios::QueueSelector::IFlush)?;
    write!(
        std::io::stderr(),
        "interceptor: {summary}Approve it? [y/N] "
    )?;
    let mut answer = String::new();
    stdin.lock().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
