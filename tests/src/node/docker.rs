//! Docker in a node.

use super::{CONTAINER_CGROUP, Node};
use crate::{CommandExt, Process, programs};

const CONTAINERD_CONFIG: &str = r#"
version = 3
disabled_plugins = [
    "io.containerd.cri.v1.images",
    "io.containerd.cri.v1.runtime",
    "io.containerd.grpc.v1.cri",
    "io.containerd.nri.v1.nri",
]
"#;

impl Node<'_> {
    /// Starts containerd and dockerd, and loads [`Self::CLIENT_IMAGE`]. Returns the two daemons,
    /// which print their logs if they are dropped during a panic.
    pub fn start_docker(&self) -> [Process; 2] {
        self.write("/etc/containerd/config.toml", CONTAINERD_CONFIG);
        let mut containerd = self.command("containerd").spawn_captured();
        containerd.wait_for_output("containerd successfully booted");
        let mut dockerd = (self.command("dockerd"))
            .arg("--containerd=/run/containerd/containerd.sock")
            .arg(format!("--cgroup-parent=/{CONTAINER_CGROUP}"))
            .arg("--exec-opt=native.cgroupdriver=cgroupfs")
            .arg("--init-path")
            .arg(programs::dir("node-tools").join("usr/bin/tini-static"))
            .spawn_captured();
        let image = self.build_client_image();
        dockerd.wait_for_output("API listen on");
        (self.command("docker").args(["load", "--input"]).arg(image)).assert_success();
        [containerd, dockerd]
    }
}
