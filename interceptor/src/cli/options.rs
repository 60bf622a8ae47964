//! Options that several commands share.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::repository::Repository;
use super::{block_on, print_json};
use crate::container::DEFAULT_STATE_DIRECTORY;
use crate::control::Client;
use crate::registry::filter::SandboxFilter;
use crate::registry::id::SandboxId;
use crate::registry::types::{KitOptions, NewSandbox, Placement, State};

/// The policy file that `init` writes, and that `run` reads by default.
pub const DEFAULT_POLICY_FILE: &str = "interceptor.toml";

#[derive(clap::Args)]
pub struct StateDir {
    /// The engine's state directory, which contains its control socket.
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIRECTORY)]
    #[arg(env = "INTERCEPTOR_STATE_DIR", display_order = 99)]
    pub state_dir: PathBuf,
}

impl StateDir {
    /// Returns a client for the engine's control socket.
    pub fn client(&self) -> Client {
        Client::new(&self.state_dir)
    }
}

// Accepts and ignores `--state-dir`, so that a script can pass it to every subcommand.
// A doc comment on these structs would replace the help text of the subcommand.
#[derive(clap::Args)]
pub struct UnusedStateDir {
    #[arg(long = "state-dir", value_name = "DIR", hide = true)]
    _state_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct SandboxArgs {
    /// The policy file: allowed destinations and their credentials.
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,

    /// The sandbox's id [default: generated]
    #[arg(long)]
    id: Option<SandboxId>,

    /// The user's identifier, which is sent to the broker.
    #[arg(long, value_name = "NAME")]
    subject: Option<String>,

    /// Start with no subject and no credential, until `interceptor bind`.
    #[arg(long, conflicts_with = "subject")]
    unbound: bool,

    /// Use the CA and placeholders of this template, for a workload restored from a snapshot.
    #[arg(long, value_name = "NAME")]
    template: Option<SandboxId>,

    #[command(flatten)]
    labels: LabelArgs,

    /// Block the sandbox after this long, such as 90s or 8h.
    #[arg(long, value_name = "DURATION", value_parser = parse_seconds)]
    ttl: Option<NonZeroU32>,

    /// The directory to write the kit to [default: under the state directory]
    #[arg(long, value_name = "DIR")]
    kit: Option<PathBuf>,

    /// The kit's path inside the sandbox [default: the same; /run/interceptor-kit in a container]
    #[arg(long, value_name = "PATH")]
    kit_mount: Option<PathBuf>,

    /// The user id that owns the kit's files.
    #[arg(long, value_name = "UID")]
    kit_owner: Option<u32>,

    #[command(flatten)]
    engine: StateDir,
}

impl SandboxArgs {
    /// Creates the sandbox and prints its setup as JSON. `default_id` applies without `--id`.
    pub fn create(self, default_id: SandboxId, placement: Option<Placement>) -> Result<ExitCode> {
        let defaults = NewSandbox {
            placement,
            ..NewSandbox::default()
        };
        self.create_from(default_id, defaults)
    }

    /// Like [`Self::create`]. `defaults` has the fields that these options don't set.
    pub fn create_from(self, default_id: SandboxId, defaults: NewSandbox) -> Result<ExitCode> {
        let sandbox = NewSandbox {
            policy: read_policy_as_json(&self.policy)?,
            subject: self.subject,
            unbound: self.unbound,
            template: self.template,
            labels: self.labels.into_map()?,
            ttl_seconds: self.ttl,
            kit: KitOptions {
                dir: self.kit.map(absolute).transpose()?,
                mount: self.kit_mount,
                owner: self.kit_owner,
            },
            ..defaults
        };
        let id = self.id.unwrap_or(default_id);
        print_json(&block_on(self.engine.client().create(&id, &sandbox))?)
    }
}

#[derive(clap::Args)]
pub struct LabelArgs {
    /// Add a label to the sandbox's audit events. May be repeated.
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
}

impl LabelArgs {
    /// Returns the labels by key. Fails if a key is repeated.
    pub fn into_map(self) -> Result<BTreeMap<String, String>> {
        let mut labels = BTreeMap::new();
        for (key, value) in self.labels {
            ensure!(!labels.contains_key(&key), "--label {key} is given twice");
            labels.insert(key, value);
        }
        Ok(labels)
    }
}

#[derive(clap::Args)]
pub struct FilterArgs {
    /// Show only the sandboxes of this user.
    #[arg(long, value_name = "NAME")]
    subject: Option<String>,

    /// Show only the sandboxes with this label. If repeated, they must have each.
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,

    /// Show only the sandboxes in this state: prepared, attached, detached, expired or damaged.
    #[arg(long)]
    state: Option<State>,

    /// Show only the sandboxes that wait for `interceptor bind`.
    #[arg(long)]
    unbound: bool,
}

impl From<FilterArgs> for SandboxFilter {
    fn from(args: FilterArgs) -> Self {
        Self {
            subject: args.subject,
            labels: args.labels,
            state: args.state,
            unbound: args.unbound.then_some(true),
        }
    }
}

/// Returns the nearest [`DEFAULT_POLICY_FILE`] in the working directory or its git repository.
pub fn find_default_policy() -> Result<PathBuf> {
    let directory = std::env::current_dir().context("cannot determine the working directory")?;
    let repository = Repository::find(&directory).filter(|it| it.is_trusted_for(&directory));
    let root = repository.map_or(directory.clone(), |repository| repository.work_tree);
    let directories = directory.ancestors().take_while(|it| it.starts_with(&root));
    let mut paths = directories.map(|directory| directory.join(DEFAULT_POLICY_FILE));
    paths.find(|path| path.is_file()).with_context(|| {
        format!(
            "there is no {DEFAULT_POLICY_FILE} here; write one with `interceptor init`, or \
             name a file with --policy"
        )
    })
}

/// Reads the policy `file`, and returns it in the control API's format.
pub fn read_policy_as_json(file: &Path) -> Result<serde_json::Value> {
    crate::policy_file::read_document(file)?.to_api_json()
}

fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Parses a number of seconds, or a duration such as `8h`.
pub fn parse_seconds(text: &str) -> Result<NonZeroU32> {
    let seconds = match text.parse() {
        Ok(seconds) => seconds,
        Err(_) => humantime::parse_duration(text)?.as_secs(),
    };
    let seconds = u32::try_from(seconds).ok().and_then(NonZeroU32::new);
    seconds.context("the duration must be between one second and 136 years")
}
