//! An isolated host for containerd, dockerd and kubelet.
//!
//! These daemons write host-wide sysctls, such as `kernel.panic`. Start them only in a [`Node`].

mod cgroups;
mod cluster;
mod docker;
mod image;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::test_env::write_with_parents;
use crate::{CommandExt, Engine, Process, TestEnv, programs};
use cgroups::NodeCgroups;
pub use cluster::Cluster;

/// The cgroup, relative to the node's, below which the daemons create containers.
const CONTAINER_CGROUP: &str = "containers";

/// New mount, PID, UTS, IPC and cgroup namespaces, with their own `/etc`, `/opt`, `/run`,
/// `/var/lib`, `/var/log` and bpffs, and with read-only host-wide sysctls.
///
/// It shares the test's network namespace, which has no route out, and the test directory. Dropping
/// it kills all its processes.
pub struct Node<'e> {
    env: &'e TestEnv,
    /// The host's id of the node's PID 1.
    init_id: u32,
    _init: Process,
    cgroups: NodeCgroups,
    _data_directory: TempDir,
}

impl<'e> Node<'e> {
    /// Creates the namespaces. No daemon runs in them yet.
    pub fn start(env: &'e TestEnv) -> Self {
        // On a disk, because overlayfs needs extended attributes that a tmpfs may lack.
        let data_directory = TempDir::with_prefix_in("interceptor-node-", "/var/tmp").unwrap();
        let cgroups = NodeCgroups::create(data_directory.path().file_name().unwrap());
        cgroups.create_child(CONTAINER_CGROUP);

        let mut command = env.command("sh");
        cgroups.add_join_arguments(&mut command, "");
        let mut init = command
            .args(["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup"])
            .args(["--kill-child", "--mount-proc", "bash"])
            .arg(env.write("node-init.sh", include_str!("init.sh")))
            .arg(programs::dir("node-tools").join("usr/bin/tini-static"))
            .current_dir(data_directory.path())
            // The pipe closes even if the test is killed.
            .stdin(Stdio::piped())
            .spawn_captured();
        init.wait_for_output("ready\n");
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", init.id()));
        cgroups.delegate_controllers();
        Self {
            env,
            init_id: children.unwrap().trim().parse().unwrap(),
            _init: init,
            cgroups,
            _data_directory: data_directory,
        }
    }

    /// Returns a command that runs `program` in the node, as root, in the test directory. Its
    /// `PATH` has the container daemons and their clients.
    ///
    /// The spawned process is the parent of `program`, and does not forward signals to it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.env.command("sh");
        self.cgroups.add_join_arguments(&mut command, "init");
        let daemons = programs::dir("node-daemons");
        let search_path = format!(
            "{0}/usr/bin:{0}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin",
            daemons.display()
        );
        command
            .args(["nsenter", "--mount", "--pid", "--uts", "--ipc", "--cgroup"])
            .arg(format!("--target={}", self.init_id))
            .args(["env", "--chdir"])
            .arg(self.env.path(""))
            .arg(program)
            .env("PATH", search_path);
        command
    }

    /// Returns the host's path of the node's v2 cgroup.
    pub fn cgroup_path(&self) -> &Path {
        &self.cgroups.v2_directory
    }

    /// Returns the path at which the test can access the node's absolute `path`.
    pub fn get_host_path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init_id).into()
    }

    /// Writes `contents` to the node's absolute `path`, and creates its parent directories.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        write_with_parents(&self.get_host_path(path), contents.as_ref());
    }

    /// Starts an engine in the node. It ends with the node: [`Engine::kill`] does not reach it.
    pub fn start_engine(&self) -> Engine<'e> {
        Engine::start_with(self.env, |serve| {
            let mut command = self.command(programs::interceptor());
            command.args(serve.get_args().skip_while(|argument| *argument != "serve"));
            *serve = command;
        })
    }
}
