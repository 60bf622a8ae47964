//! Control groups of the v2 hierarchy.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::statfs;

use super::mounts;

const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// A cgroup that passed the checks of [`Cgroup::open`]. It holds no file descriptor.
#[derive(Clone, Debug)]
pub struct Cgroup {
    path: PathBuf,
    id: u64,
}

impl Cgroup {
    /// Validates the cgroup at `path`. Rejects a v1 cgroup, the root cgroup, a threaded cgroup, and
    /// a cgroup that contains this process.
    pub fn open(path: &Path) -> Result<Self> {
        let display_path = path.display();
        let path = fs::canonicalize(path)
            .with_context(|| format!("can't open the cgroup {display_path}; create it first"))?;
        match statfs(&path)?.f_type as libc::c_long {
            libc::CGROUP2_SUPER_MAGIC if path.is_dir() => {}
            libc::CGROUP_SUPER_MAGIC => bail!(
                "{display_path} is a cgroup v1 directory: use one of cgroup v2, \
                 whose mount `findmnt -t cgroup2` shows"
            ),
            _ => bail!(
                "{display_path} is not a cgroup v2 directory; `findmnt -t cgroup2` shows \
                 the mount point"
            ),
        }
        let Ok(cgroup_type) = fs::read_to_string(path.join("cgroup.type")) else {
            bail!(
                "{display_path} is the root cgroup, which contains every process: create a \
                 child cgroup"
            );
        };
        ensure!(
            cgroup_type.trim() != "threaded",
            "{display_path} is a threaded cgroup, so its processes can have threads outside \
             it: use its domain cgroup"
        );
        let id = fs::metadata(&path)?.ino();
        let cgroup = Self { path, id };
        ensure!(
            !cgroup.list_thread_ids()?.contains(&std::process::id()),
            "the cgroup {display_path} contains the engine itself: create a separate cgroup \
             for the sandbox"
        );
        Ok(cgroup)
    }

    /// Returns the cgroup with the `path` and the `id` that an earlier [`open`](Self::open) found.
    pub fn from_validated(path: PathBuf, id: u64) -> Self {
        Self { path, id }
    }

    /// Opens the cgroup of the process `pid`, with the checks of [`open`](Self::open).
    pub fn from_pid(pid: u32) -> Result<Self> {
        Self::open(&get_cgroup_path(pid)?)
    }

    /// Creates an empty cgroup `name` under this process's cgroup, whose limits it inherits.
    pub fn create_child(name: &str) -> Result<Self> {
        let path = get_cgroup_path(std::process::id())?.join(name);
        fs::create_dir(&path).with_context(|| {
            format!(
                "can't create the cgroup {}; this requires root and a writable cgroup2 mount",
                path.display()
            )
        })?;
        Self::open(&path)
    }

    /// Returns the kernel's cgroup id. A later cgroup at the same path has a different id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the canonical path of the cgroup's directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns true if the path still refers to this cgroup.
    pub fn exists(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.id)
    }

    /// Opens the cgroup's directory. Fails if the cgroup was removed or replaced.
    pub fn open_dir(&self) -> Result<OwnedFd> {
        match File::open(&self.path) {
            Ok(dir) if dir.metadata()?.ino() == self.id => Ok(dir.into()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => bail!("the cgroup {} was removed", self.path.display()),
        }
    }

    /// Kills all processes in the cgroup and its descendants, and removes those cgroups.
    pub fn destroy(&self) -> Result<()> {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while self.exists() {
            let result = fs::write(self.path.join("cgroup.kill"), "1").and_then(|()| {
                self.list_subtree_paths()?
                    .iter()
                    .rev()
                    .try_for_each(fs::remove_dir)
            });
            if let Err(error) = result {
                ensure!(
                    Instant::now() < deadline,
                    "can't remove {}: {error}",
                    self.path.display()
                );
                thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Returns the directories of the cgroup and its descendants, parents first.
    pub(crate) fn list_subtree_paths(&self) -> io::Result<Vec<PathBuf>> {
        let mut directories = vec![self.path.clone()];
        let mut next_index = 0;
        while let Some(directory) = directories.get(next_index) {
            next_index += 1;
            // A link count above 2 means that there are subdirectories. This avoids listing leaves.
            let has_children =
                ignore_gone(fs::metadata(directory))?.is_some_and(|metadata| metadata.nlink() > 2);
            if has_children && let Some(entries) = ignore_gone(fs::read_dir(directory))? {
                let children = entries
                    .flatten()
                    .filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()));
                directories.extend(children.map(|entry| entry.path()));
            }
        }
        Ok(directories)
    }

    /// Returns the ids of the cgroup and its descendants.
    pub(crate) fn list_subtree_ids(&self) -> io::Result<HashSet<u64>> {
        let mut cgroup_ids = HashSet::new();
        for directory in self.list_subtree_paths()? {
            if let Some(metadata) = ignore_gone(fs::metadata(directory))? {
                cgroup_ids.insert(metadata.ino());
            }
        }
        Ok(cgroup_ids)
    }

    /// Returns the ids of all threads in the cgroup and its descendants.
    pub(crate) fn list_thread_ids(&self) -> io::Result<Vec<u32>> {
        let mut threads = Vec::new();
        for directory in self.list_subtree_paths()? {
            if let Some(text) = ignore_gone(fs::read_to_string(directory.join("cgroup.threads")))? {
                threads.extend(text.lines().filter_map(|line| line.parse::<u32>().ok()));
            }
        }
        Ok(threads)
    }
}

/// Converts `ENOENT`, `ENODEV` and `ESRCH` to `Ok(None)`. Cgroups and processes can disappear while
/// they are being read.
pub(crate) fn ignore_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::ENOENT | libc::ENODEV | libc::ESRCH)
            ) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

fn get_cgroup_path(pid: u32) -> Result<PathBuf> {
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup"))
        .with_context(|| format!("can't read the cgroup of process {pid}"))?;
    let name = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::"));
    mounts::resolve_cgroup_path(Path::new(name.context(mounts::NO_CGROUP_V2_ERROR)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This does not go through `attach`, where a bug would disconnect the test machine.
    #[test]
    fn open_rejects_root_cgroup_and_own_cgroup() {
        let root = mounts::resolve_cgroup_path(Path::new("/")).unwrap();
        for result in [Cgroup::open(&root), Cgroup::from_pid(std::process::id())] {
            let error = result.unwrap_err().to_string();
            // In a container, the visible root is an ordinary cgroup.
            let has_expected_message =
                error.contains("root cgroup") || error.contains("contains the engine");
            assert!(has_expected_message, "{error}");
        }
    }
}
