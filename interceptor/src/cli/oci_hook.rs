//! `interceptor oci-hook`: validates a container, and attaches a prepared sandbox to it.

use std::process::ExitCode;

use anyhow::Result;

use crate::capture::cgroup::Cgroup;
use crate::container::StartingContainer;
use crate::registry::id::SandboxId;
use crate::registry::state_directory::KITS_DIRECTORY;
use crate::registry::types::Placement;

/// Attach a prepared sandbox to a container. The runtime calls this, as a createRuntime hook.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    engine: super::options::StateDir,

    /// The id of the prepared sandbox [default: the one whose kit the container mounts]
    #[arg(long)]
    id: Option<SandboxId>,
}

/// Validates the container's bundle, requests that the engine attach its cgroup, and adds the
/// sandbox's CA to its trust stores.
pub fn run(args: Args) -> Result<ExitCode> {
    let container = StartingContainer::read_from_stdin()?;
    container.validate(&args.engine.state_dir)?;
    let kits_directory = args.engine.state_dir.join(KITS_DIRECTORY);
    let id = match args.id {
        Some(id) => id,
        None => (container.bundle.find_mounted_kit(&kits_directory)?).parse()?,
    };
    let placement = Placement {
        cgroup: Some(Cgroup::from_pid(container.pid)?.path().to_owned()),
        netns: Some(container.get_netns_path()),
        ..Placement::default()
    };
    let status = super::block_on(args.engine.client().attach_prepared(&id, &placement))?;
    if let Some(kit) = status.kit {
        container.install_trust_anchor(&kit);
    }
    Ok(ExitCode::SUCCESS)
}
