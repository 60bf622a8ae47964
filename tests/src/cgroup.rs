//! Cgroups that a test creates.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::wait::poll;

/// A v2 cgroup. Dropping it kills its processes and removes it, with its descendants.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Creates the cgroup `name` under the cgroup of the test process.
    pub(crate) fn create_under_current(name: &str) -> Self {
        let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
        let mount = mounts
            .lines()
            .find(|line| line.contains(" - cgroup2 "))
            .and_then(|line| line.split(' ').nth(4))
            .expect("the tests need a mounted cgroup v2 hierarchy");
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let current_path = memberships
            .lines()
            .find_map(|line| line.strip_prefix("0::/"));
        Self::create(
            Path::new(mount)
                .join(current_path.unwrap_or_default())
                .join(name),
        )
    }

    pub fn child(&self, name: &str) -> Self {
        Self::create(self.0.join(name))
    }

    fn create(path: PathBuf) -> Self {
        fs::create_dir(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns a command that joins this cgroup and then executes `program` with the same process
    /// id.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#])
            .arg(&self.0)
            .arg(program)
            .stdin(Stdio::null());
        command
    }

    /// Kills the cgroup's processes and removes it. Does nothing if it doesn't exist.
    pub fn remove(&self) {
        let removed = poll(|| {
            let _ = fs::write(self.0.join("cgroup.kill"), "1");
            (remove_tree(&self.0).is_ok() || !self.0.exists()).then_some(())
        });
        if removed.is_none() {
            eprintln!("can't remove {}", self.0.display());
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}

pub(crate) fn remove_tree(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}
