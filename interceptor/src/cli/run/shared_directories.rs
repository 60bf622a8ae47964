//! Selects the host directories that `run` shares: the working directory, its git repository and
//! the `--mount` arguments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::args::Args;
use crate::cli::repository::Repository;
use crate::isolation::{MountPlan, User};

/// A mount plan, and the directories for which it was made.
pub struct SharedDirectories {
    pub mount_plan: MountPlan,
    /// The command's working directory.
    pub working_directory: PathBuf,
    /// The shared work tree around the working directory, or else that directory if it is shared.
    pub project: Option<PathBuf>,
}

impl SharedDirectories {
    /// Plans the mounts of `args` for `user`.
    pub fn plan(args: &Args, user: &User) -> Result<Self> {
        let mut mount_plan = MountPlan::new(user)?;
        let working_directory =
            std::env::current_dir().context("cannot determine the working directory")?;
        let is_shared = !mount_plan.overlaps_private_mount(&working_directory, user);
        if is_shared {
            mount_plan.add_bind_mount(&working_directory, true)?;
        }
        for mount in &args.mounts {
            mount_plan.add_bind_mount(&mount.path, mount.writable)?;
        }
        let mut project = None;
        if is_shared {
            let work_tree = share_repository(&mut mount_plan, &working_directory, user)?;
            project = Some(work_tree.unwrap_or_else(|| working_directory.clone()));
        }
        Ok(Self {
            mount_plan,
            working_directory,
            project,
        })
    }
}

/// Shares the git directory around `directory`, and the rest of its work tree read-only, unless
/// they are already visible. Returns the work tree.
fn share_repository(
    mount_plan: &mut MountPlan,
    directory: &Path,
    user: &User,
) -> Result<Option<PathBuf>> {
    let Some(repository) = Repository::find(directory) else {
        return Ok(None);
    };
    let work_tree = &repository.work_tree;
    let homes = [
        Some(user.host_home.clone()),
        crate::invoking_user::find_home_directory(),
    ];
    let mut homes = homes.iter().flatten().flat_map(|home| home.canonicalize());
    let is_private = mount_plan.overlaps_private_mount(work_tree, user)
        || homes.any(|home| home.starts_with(work_tree) || home.join(".config") == *work_tree);
    let storage = repository.find_verified_storage();
    let Some(storage) = storage.filter(|_| !is_private && repository.is_trusted_for(directory))
    else {
        return Ok(None);
    };
    for (path, writable) in [(storage, true), (work_tree, false)] {
        if !mount_plan.is_visible(path) {
            mount_plan.add_bind_mount(path, writable)?;
        }
    }
    // `git worktree prune` would delete the index and `HEAD` of each work tree that is not shared.
    for entry in storage.join("worktrees").read_dir().into_iter().flatten() {
        let path = entry?.path();
        let is_link = path.canonicalize().ok().as_ref() != Some(&path);
        let linked_work_tree = Repository::find_linked_work_tree(&path);
        if !is_link && linked_work_tree.is_some_and(|it| !mount_plan.is_visible(&it)) {
            mount_plan.add_bind_mount(&path, false)?;
        }
    }
    Ok(Some(repository.work_tree))
}
