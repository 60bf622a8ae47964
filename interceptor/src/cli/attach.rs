//! `interceptor attach`

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::options::SandboxArgs;
use crate::capture::interface::Interface;
use crate::registry::id::SandboxId;
use crate::registry::types::Placement;

/// Apply a policy to a cgroup or to a guest's interface, and print the workload's kit and variables.
///
/// Returns once the policy is enforced. Call it before the workload starts.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("network").required(true))]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Args {
    #[command(flatten)]
    sandbox: SandboxArgs,

    /// The workload's directory in the cgroup v2 hierarchy.
    #[arg(long, value_name = "PATH", group = "target")]
    cgroup: Option<PathBuf>,

    /// The host's side of the tap or veth of a guest with its own network stack, such as a microVM
    /// or gVisor. --netns or --host-network says where the interface is.
    #[arg(long, value_name = "NAME", group = "target")]
    interface: Option<String>,

    /// The workload's own network namespace, such as /run/netns/NAME.
    #[arg(long, value_name = "PATH", group = "network")]
    netns: Option<PathBuf>,

    /// The workload shares the engine's network namespace. It cannot reach loopback services.
    #[arg(long, group = "network")]
    host_network: bool,
}

/// Creates a sandbox that is attached to the cgroup or the interface in `args`.
pub fn run(args: Args) -> Result<ExitCode> {
    let placement = Placement {
        cgroup: args.cgroup.map(absolute).transpose()?,
        interface: args.interface,
        netns: args.netns.map(absolute).transpose()?,
        host_network: args.host_network,
    };
    let default_id = derive_sandbox_id(&placement)?;
    args.sandbox.create(default_id, Some(placement))
}

/// Derives the default sandbox id from the boot id and the kernel's id of the cgroup or interface,
/// so that the command is idempotent without `--id`.
fn derive_sandbox_id(placement: &Placement) -> Result<SandboxId> {
    let target_id = match &placement.cgroup {
        Some(cgroup) => get_cgroup_id(cgroup)?.to_string(),
        None => {
            let name = placement.interface.as_deref().unwrap_or_default();
            let (netns_cookie, index) = Interface::resolve(placement.netns.as_deref(), name)?.id();
            format!("{netns_cookie} {index}")
        }
    };
    let seed = format!("{} {target_id}", crate::registry::placement::boot_id()?);
    Ok(SandboxId::derive_from(seed.as_bytes()))
}

fn get_cgroup_id(cgroup: &Path) -> Result<u64> {
    let metadata = fs::metadata(cgroup).with_context(|| {
        format!(
            "cannot find the cgroup {}; create it first",
            cgroup.display()
        )
    })?;
    Ok(metadata.ino())
}
