//! The arguments of `interceptor run`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::state::StatePart;
use crate::cli::options::find_default_policy;
use crate::cli::proxy_args::ProxyArgs;
use crate::isolation::PublishedPort;
use interceptor_proxy::policy::{Policy, RunMount, RunSettings};

/// Run one command in a sandbox of its own, and exit with its status.
///
/// The command sees its working directory and a read-only system. It holds placeholders in place of
/// the policy's tokens, and reaches only what the policy allows.
#[derive(clap::Args)]
pub struct Args {
    /// The policy, a TOML file [default: interceptor.toml, here or higher in this git repository].
    #[arg(long, value_name = "FILE")]
    pub(super) policy: Option<PathBuf>,

    /// Whom to run the command as [default: the user who called sudo, else nobody].
    #[arg(long, value_name = "NAME")]
    pub(super) user: Option<String>,

    /// Share a file or directory at its own path; read-only if ":ro" follows. May be repeated.
    #[arg(long = "mount", value_name = "PATH[:ro]")]
    pub(super) mounts: Vec<RunMount>,

    /// Show a shared file or directory as empty. May be repeated.
    #[arg(long = "hide", value_name = "PATH")]
    pub(super) hidden_paths: Vec<PathBuf>,

    /// Pass a variable on, or set one. May be repeated.
    #[arg(long = "env", value_name = "NAME[=VALUE]")]
    pub(super) variables: Vec<String>,

    /// Publish a port of the sandbox on the host's 127.0.0.1. May be repeated.
    #[arg(short = 'p', long = "publish", value_name = "[HOST_PORT:]PORT")]
    pub(super) published_ports: Vec<PublishedPort>,

    /// Discard state that earlier runs with this policy kept. May be repeated.
    #[arg(long, value_name = "PART")]
    pub(super) reset: Vec<StatePart>,

    /// Append one JSON line per request to this file.
    #[arg(long, value_name = "FILE")]
    pub(super) audit_log: Option<PathBuf>,

    #[command(flatten)]
    pub(super) proxy: ProxyArgs,

    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
}

impl Args {
    /// Returns the path of `--policy`, or else of the nearest default file in the project.
    pub(super) fn find_policy_path(&self) -> Result<PathBuf> {
        self.policy.clone().map_or_else(find_default_policy, Ok)
    }

    /// Inserts the policy's `[run]` `settings` before the flags, so that a flag takes precedence.
    pub(super) fn add_policy_settings(&mut self, settings: &RunSettings) {
        self.mounts.splice(..0, settings.mounts.iter().cloned());
        // A policy can list a file that only some checkouts have.
        let existing_paths = settings.hide.iter().filter(|path| path.exists());
        self.hidden_paths.extend(existing_paths.cloned());
        self.variables.splice(..0, settings.env.iter().cloned());
    }

    /// Returns the ports of `--publish`, and of `[run] publish` and `[allow] inbound` in `policy`.
    pub(super) fn list_published_ports(&self, policy: &Policy) -> Result<Vec<PublishedPort>> {
        let mut ports = self.published_ports.clone();
        for (index, entry) in policy.run.publish.iter().enumerate() {
            ports.push(
                entry
                    .parse::<PublishedPort>()
                    .with_context(|| format!("run.publish[{index}]"))?,
            );
        }
        // An explicit mapping replaces the default one, whose host port may be in use.
        for &port in &policy.allow.inbound {
            if !ports.iter().any(|published| published.sandbox_port == port) {
                ports.push(port.into());
            }
        }
        Ok(ports)
    }
}
