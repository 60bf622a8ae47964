//! The pin directory on bpffs, which keeps the programs attached while no engine is running.
//!
//! ```text
//! maps-LAYOUT/NAME                shared by all builds with that layout
//! programs-HASH/NAME              the programs of this build
//! cgroups/CGROUP_ID/HOOK-PROGRAM  a BPF link
//! cgroups/CGROUP_ID/sandbox       a symlink whose target is the sandbox's id
//! ```

use std::{
    fs::{self, File},
    io,
    os::{
        fd::BorrowedFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use interceptor_common::LAYOUT_VERSION;

use super::{
    bpf::{self, Link, QueryScope},
    mounts,
    programs::{self, EGRESS_PROGRAM, Hook, Programs},
};

const SANDBOX_ID_SYMLINK: &str = "sandbox";

/// The pin directory, locked for exclusive use by this process.
pub struct PinDirectory {
    cgroups: PathBuf,
    lock: File,
}

impl PinDirectory {
    /// Creates and locks `dir`, loads or reuses the programs in it, and removes the program and map
    /// pins of other builds. `inherited_lock` is the [`Self::lock`] of an engine that is being replaced.
    pub fn open(dir: &Path, inherited_lock: Option<File>) -> Result<(Self, Programs)> {
        let dir = std::path::absolute(dir)?;
        mounts::create_pin_dir(&dir)?;
        let lock = match inherited_lock {
            Some(lock) => {
                let (locked, requested) = (lock.metadata()?, fs::metadata(&dir)?);
                ensure!(
                    (locked.dev(), locked.ino()) == (requested.dev(), requested.ino()),
                    "--pin-dir is {}, but the running engine uses another directory",
                    dir.display()
                );
                lock
            }
            None => File::open(&dir)?,
        };
        lock.try_lock().with_context(|| {
            format!(
                "another engine uses {}: stop it, or choose another --pin-dir",
                dir.display()
            )
        })?;

        let cgroups = dir.join("cgroups");
        let programs = dir.join(format!("programs-{}", programs::compute_object_hash()));
        let maps = dir.join(format!("maps-{LAYOUT_VERSION}"));
        for directory in [&cgroups, &programs, &maps] {
            fs::create_dir_all(directory)?;
        }
        let loaded = Programs::load_pinned(&programs, &maps)?;
        // A link holds references to its program and maps, so other builds' pins can be removed.
        for name in list_file_names(&dir)? {
            let directory = dir.join(&name);
            let is_versioned = name.starts_with("programs-") || name.starts_with("maps-");
            if is_versioned && directory != programs && directory != maps {
                fs::remove_dir_all(directory)?;
            }
        }
        Ok((Self { cgroups, lock }, loaded))
    }

    /// Returns the open directory that holds the lock.
    pub fn lock(&self) -> &File {
        &self.lock
    }

    /// Returns the cgroup id and sandbox id of each pinned cgroup. The sandbox id is empty if the
    /// engine was killed before it wrote the symlink.
    pub fn list_cgroups(&self) -> Result<Vec<(u64, String)>> {
        let mut cgroups = Vec::new();
        for name in list_file_names(&self.cgroups)? {
            let Ok(cgroup_id) = name.parse() else {
                continue;
            };
            let symlink_path = self.get_cgroup_pin_dir(cgroup_id).join(SANDBOX_ID_SYMLINK);
            let sandbox_id = fs::read_link(symlink_path).unwrap_or_default();
            cgroups.push((cgroup_id, sandbox_id.to_string_lossy().into_owned()));
        }
        Ok(cgroups)
    }

    /// Atomically records `sandbox_id` as the owner of `cgroup_id`.
    pub fn write_sandbox_id(&self, cgroup_id: u64, sandbox_id: &str) -> io::Result<()> {
        let directory = self.get_cgroup_pin_dir(cgroup_id);
        fs::create_dir_all(&directory)?;
        let temp_path = directory.join("staged");
        ignore_not_found(fs::remove_file(&temp_path))?;
        symlink(sandbox_id, &temp_path)?;
        fs::rename(temp_path, directory.join(SANDBOX_ID_SYMLINK))
    }

    /// Creates and pins a link for each of `hooks` that is not attached yet. Removes the links of
    /// other builds only afterwards, so that the cgroup is filtered throughout an upgrade.
    pub fn link_hooks(&self, cgroup_id: u64, cgroup_dir: BorrowedFd, hooks: &[Hook]) -> Result<()> {
        let directory = self.get_cgroup_pin_dir(cgroup_id);
        let mut stale_names = self.list_link_names(cgroup_id)?;
        for hook in hooks {
            let name = format!("{}-{}", hook.name, hook.program_id);
            if let Some(index) = stale_names
                .iter()
                .position(|pinned_name| *pinned_name == name)
            {
                stale_names.remove(index);
                let attached_ids =
                    bpf::query_program_ids(cgroup_dir, hook.attach_type, QueryScope::Direct)?;
                if attached_ids.contains(&hook.program_id) {
                    continue;
                }
                fs::remove_file(directory.join(&name))?;
            }
            Link::create(hook.program(), cgroup_dir, hook.attach_type)?
                .pin(&directory.join(name))?;
        }
        for name in stale_names {
            unpin_and_detach(&directory.join(name))?;
        }
        Ok(())
    }

    /// Returns true if a pinned link of `cgroup_id` is still attached to the cgroup.
    pub fn is_attached(&self, cgroup_id: u64) -> Result<bool> {
        for name in self.list_link_names(cgroup_id)?.iter().rev() {
            if Link::open(&self.get_cgroup_pin_dir(cgroup_id).join(name))?.has_cgroup()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Detaches the links of `cgroup_id`, the egress filter last, and removes its directory.
    pub fn remove_cgroup(&self, cgroup_id: u64) -> Result<()> {
        let directory = self.get_cgroup_pin_dir(cgroup_id);
        if directory.exists() {
            for name in self.list_link_names(cgroup_id)? {
                unpin_and_detach(&directory.join(name))?;
            }
            fs::remove_dir_all(directory)?;
        }
        Ok(())
    }

    /// Returns the file names of the pinned links of `cgroup_id`, with the egress filter's last.
    fn list_link_names(&self, cgroup_id: u64) -> io::Result<Vec<String>> {
        let mut links = list_file_names(&self.get_cgroup_pin_dir(cgroup_id))?;
        links.retain(|name| name.contains('-'));
        links.sort_by_key(|name| name.starts_with(EGRESS_PROGRAM.0));
        Ok(links)
    }

    fn get_cgroup_pin_dir(&self, cgroup_id: u64) -> PathBuf {
        self.cgroups.join(cgroup_id.to_string())
    }
}

/// Removes the pin before detaching, so that a crash between the steps cannot leave a pin whose
/// link is detached.
fn unpin_and_detach(pin_path: &Path) -> Result<()> {
    let link = Link::open(pin_path)?;
    fs::remove_file(pin_path)?;
    Ok(link.detach()?)
}

fn list_file_names(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
