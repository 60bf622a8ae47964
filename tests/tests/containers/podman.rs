//! Runs Podman with its state in the test directory, and a root file system that needs no image.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use interceptor_tests::*;

/// The directory of the host's programs, which `create_rootfs` links to.
pub const SYSTEM_DIRECTORY: &str = "/usr";

pub struct Podman<'e> {
    env: &'e TestEnv,
    parent_cgroup: ParentCgroup,
}

impl<'e> Podman<'e> {
    pub fn new(env: &'e TestEnv) -> Self {
        let engine = r#"[engine]
            runtime = "runc"
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            lock_type = "file"
            [containers]
            cgroups = "no-conmon"
            default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
            log_driver = "k8s-file"
            "#;
        let network = env.path("networks");
        env.write(
            "containers.conf",
            format!("{engine}[network]\nnetwork_config_dir = {network:?}"),
        );
        let (run, graph) = (env.path("podman-run"), env.path("podman"));
        env.write(
            "storage.conf",
            format!("[storage]\ndriver = 'vfs'\nrunroot = {run:?}\ngraphroot = {graph:?}"),
        );
        Self {
            env,
            parent_cgroup: ParentCgroup::new(env),
        }
    }

    pub fn environment(&self) -> [(&str, PathBuf); 2] {
        [
            ("CONTAINERS_CONF", self.env.path("containers.conf")),
            ("CONTAINERS_STORAGE_CONF", self.env.path("storage.conf")),
        ]
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.env.command("podman");
        command.envs(self.environment()).args(args);
        command
    }

    /// Returns the arguments that replace the image name in `podman run`.
    pub fn image_arguments(&self, rootfs: &Path) -> [String; 4] {
        [
            format!("--cgroup-parent={}", self.parent_cgroup.name),
            format!("--volume={SYSTEM_DIRECTORY}:{SYSTEM_DIRECTORY}:ro"),
            "--rootfs".into(),
            rootfs.display().to_string(),
        ]
    }

    pub fn run(&self, options: &[&str], script: &str) -> Command {
        self.run_in_rootfs(&create_rootfs(self.env), options, script)
    }

    pub fn run_in_rootfs(&self, rootfs: &Path, options: &[&str], script: &str) -> Command {
        let mut command = self.command(&["run"]);
        command
            .args(options)
            .args(self.image_arguments(rootfs))
            .args(["sh", "-c", script]);
        command
    }
}

impl Drop for Podman<'_> {
    fn drop(&mut self) {
        self.command(&["rm", "--all", "--force", "--time=0"])
            .run_to_exit();
    }
}

/// The parent of containers' cgroups. On a hybrid host, runc also creates it in each v1 hierarchy.
pub struct ParentCgroup {
    /// The cgroup's path relative to a hierarchy's root.
    pub name: String,
    _unified: Cgroup,
}

impl ParentCgroup {
    pub fn new(env: &TestEnv) -> Self {
        let unified = env.create_cgroup("containers");
        let membership = unified
            .command("sed")
            .args(["-n", "s/^0:://p", "/proc/self/cgroup"])
            .assert_success();
        Self {
            name: membership.stdout.trim().to_owned(),
            _unified: unified,
        }
    }
}

impl Drop for ParentCgroup {
    fn drop(&mut self) {
        let name = Path::new(self.name.trim_start_matches('/'));
        for hierarchy in fs::read_dir("/sys/fs/cgroup").unwrap().flatten() {
            // Removes this cgroup and the test environment's. Removal fails for a cgroup that is in
            // use.
            for cgroup in name.ancestors().take(2) {
                fs::remove_dir(hierarchy.path().join(cgroup)).ok();
            }
        }
    }
}

pub fn create_rootfs(env: &TestEnv) -> PathBuf {
    let root = env.path(env.unique_name("rootfs"));
    for directory in ["etc", "usr"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    for name in ["bin", "lib", "lib64", "sbin"] {
        symlink(Path::new(SYSTEM_DIRECTORY).join(name), root.join(name)).unwrap();
    }
    root
}
