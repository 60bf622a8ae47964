//! A node's cgroup in each of the host's hierarchies.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cgroup::remove_tree;
use crate::wait::{poll, wait_until};

/// Dropping it removes the cgroups and their descendants, once their processes have exited.
pub(super) struct NodeCgroups {
    v1_directories: Vec<PathBuf>,
    pub v2_directory: PathBuf,
}

impl NodeCgroups {
    /// Creates the cgroup `name` below the root of each hierarchy, where every controller is
    /// available.
    pub fn create(name: &OsStr) -> Self {
        let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        let list_directories = |filesystem_type: &str| -> Vec<PathBuf> {
            let mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
            mounts
                .filter(|fields| fields[2] == filesystem_type)
                .filter(|fields| fields[1].starts_with("/sys/fs/cgroup"))
                .map(|fields| Path::new(fields[1]).join(name))
                .collect()
        };
        let cgroups = Self {
            v1_directories: list_directories("cgroup"),
            v2_directory: list_directories("cgroup2").swap_remove(0),
        };
        fs::create_dir_all(cgroups.v2_directory.join("init")).unwrap();
        for directory in &cgroups.v1_directories {
            create_v1_cgroup(directory);
        }
        cgroups
    }

    /// Creates the child cgroup `name` in each hierarchy.
    pub fn create_child(&self, name: &str) {
        fs::create_dir(self.v2_directory.join(name)).unwrap();
        for directory in &self.v1_directories {
            create_v1_cgroup(&directory.join(name));
        }
    }

    /// Moves the v2 cgroup's processes to its child `init`, and enables its controllers for its
    /// children. A cgroup that has processes can't enable them.
    pub fn delegate_controllers(&self) {
        let read = |file: &str| fs::read_to_string(self.v2_directory.join(file)).unwrap();
        // A process can fork before it is moved.
        wait_until("the node's processes to move", || {
            for process_id in read("cgroup.procs").lines() {
                // The process may have exited.
                let _ = fs::write(self.v2_directory.join("init/cgroup.procs"), process_id);
            }
            read("cgroup.procs").is_empty()
        });
        for controller in read("cgroup.controllers").split_whitespace() {
            let file = self.v2_directory.join("cgroup.subtree_control");
            fs::write(file, format!("+{controller}")).unwrap();
        }
    }

    /// Appends to `shell` the arguments with which it joins the cgroups, and then executes the
    /// arguments that follow. `v2_child` is relative to the v2 cgroup.
    pub fn add_join_arguments(&self, shell: &mut Command, v2_child: &str) {
        let script = r#"while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done
            shift; exec "$@""#;
        shell.args(["-c", script, "sh"]).args(&self.v1_directories);
        shell.arg(self.v2_directory.join(v2_child)).arg("--");
    }
}

impl Drop for NodeCgroups {
    fn drop(&mut self) {
        let _ = fs::write(self.v2_directory.join("cgroup.kill"), "1");
        for directory in self.v1_directories.iter().chain([&self.v2_directory]) {
            if poll(|| (remove_tree(directory).is_ok() || !directory.exists()).then_some(()))
                .is_none()
            {
                eprintln!("can't remove {}", directory.display());
            }
        }
    }
}

fn create_v1_cgroup(directory: &Path) {
    fs::create_dir(directory).unwrap();
    // A v1 cpuset starts empty, and accepts no process until it is set.
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let Ok(value) = fs::read(directory.with_file_name(file)) {
            fs::write(directory.join(file), value).unwrap();
        }
    }
}
