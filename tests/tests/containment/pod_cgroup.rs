//! The Kubernetes hook under runc, in a pure cgroup v2 hierarchy with the names of kubelet's systemd
//! driver. Only `cargo xtask test --vm` is sure to have such a hierarchy.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::*;
use crate::guest_lifecycle::list_sandboxes;

const BASE_SPEC: &str = include_str!("../../../interceptor/kubernetes/src/base_spec.json");
const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The state directory that the hook uses.
const STATE_DIRECTORY: &str = "/run/interceptor";

/// A pod as kubelet and containerd create it, and its prepared sandbox.
struct Pod<'f> {
    env: &'f TestEnv,
    uid: String,
    cgroup: PathBuf,
    /// Only its network namespace is used.
    network: Sandbox,
}

impl<'f> Pod<'f> {
    /// `parent` is the path of its QoS class's slice, without `.slice`.
    fn create(fixture: &'f NetworkFixture, engine: &Engine, parent: &Path, index: u8) -> Self {
        let uid = format!("7f0c52de-3b1a-4c9e-9d57-{index:012}");
        let mut prepare = engine.cli(&["prepare", "--id", &format!("pod-{uid}")]);
        prepare
            .arg("--policy")
            .arg(fixture.write_policy(""))
            .assert_success();
        let prefix = parent.file_name().unwrap().display();
        let name = format!("{prefix}-pod{}.slice", uid.replace('-', "_"));
        Self {
            env: &fixture.env,
            uid,
            cgroup: parent.with_extension("slice").join(name),
            network: fixture.create_routed_sandbox().0,
        }
    }

    /// Runs a container in a scope below `parent_cgroup`. It prints `external` if it reaches the
    /// external server, and `allowed` if it reaches [`DB`].
    fn run_container(&self, parent_cgroup: &Path, has_hook: bool) -> Output {
        let (env, name) = (self.env, self.env.unique_name("container"));
        let resolv_conf = "nameserver 127.0.0.53\n";
        env.write(format!("{name}/rootfs/etc/resolv.conf"), resolv_conf);
        fs::copy("/bin/busybox", env.path(&name).join("rootfs/busybox")).unwrap();
        let script = format!(
            "echo external | /busybox nc {EXTERNAL_IP} {PORT}
            echo allowed | /busybox nc {DB} {DB_PORT}"
        );
        let scope = (parent_cgroup.strip_prefix(CGROUP_ROOT).unwrap())
            .join(format!("cri-containerd-{name}.scope"));
        let kit = format!("{STATE_DIRECTORY}/kits/pod-{}", self.uid);

        let mut config: Value = serde_json::from_str(BASE_SPEC).unwrap();
        config["process"]["args"] = json!(["/busybox", "sh", "-c", script]);
        config["process"]["capabilities"] = json!({});
        config["annotations"] = json!({ "io.kubernetes.cri.sandbox-uid": self.uid });
        config["linux"]["cgroupsPath"] = json!(Path::new("/").join(scope));
        // With cgroup v2, containerd gives each container a cgroup namespace.
        config["linux"]["namespaces"] = json!([
            { "type": "pid" }, { "type": "ipc" }, { "type": "mount" }, { "type": "cgroup" },
            { "type": "network", "path": self.network.netns() },
        ]);
        config["mounts"].as_array_mut().unwrap().extend([
            json!({ "destination": "/sys/fs/cgroup", "type": "cgroup", "options": ["ro"] }),
            json!({ "destination": "/run/interceptor-kit", "source": kit, "options": ["bind", "ro"] }),
        ]);
        if has_hook {
            let path = programs::find_workspace_binary("interceptor-kubernetes");
            let hook = json!({ "path": path, "args": ["interceptor-kubernetes", "hook"] });
            config["hooks"] = json!({ "createRuntime": [hook] });
        }
        env.write(format!("{name}/config.json"), config.to_string());
        (env.command("runc").args(["run", "--bundle", &name, &name])).run_to_exit()
    }

    #[track_caller]
    fn assert_container_output(&self, has_hook: bool, expected: &str) {
        let output = self.run_container(&self.cgroup, has_hook);
        assert_eq!(output.stdout, expected, "{output:?}");
    }
}

#[test]
#[ignore = "needs pure cgroup v2: run `cargo xtask test --vm pod_cgroup`"]
fn hook_attaches_only_the_pods_systemd_slice() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    symlink(engine.state_dir(), STATE_DIRECTORY).unwrap();
    let node = fixture.env.create_cgroup("node");
    let guaranteed = node.path().join("kubepods");
    let burstable = node.path().join("kubepods.slice/kubepods-burstable");
    let parents = [(1, &burstable), (2, &burstable), (3, &guaranteed)];
    let pods = parents.map(|(index, parent)| Pod::create(&fixture, &engine, parent, index));

    // containerd's cgroupfs driver puts a container outside the pod's slice.
    let output = pods[0].run_container(&node.path().join("system.slice"), true);
    let is_refused = output.stderr.contains("use one cgroup driver") && output.stdout.is_empty();
    assert!(is_refused, "{output:?}");

    for (index, pod) in pods.iter().enumerate() {
        // The control also shows that the earlier pods' attachments don't cover this one.
        pod.assert_container_output(false, "external\n");
        fixture.assert_egress_blocked("a pod's containers", || {
            // The first scope is gone when the second is created, as after an init container.
            for has_hook in [true, true, false] {
                pod.assert_container_output(has_hook, "allowed\n");
            }
            Ok(())
        });
        let status = &list_sandboxes(&engine)[index];
        assert_eq!(status["state"], "attached");
        assert_eq!(status["cgroup"], json!(pod.cgroup), "{status}");
    }

    engine.kill();
    fixture.assert_egress_blocked("a pod with no engine", || {
        pods[0].assert_container_output(false, "");
        Ok(())
    });
    engine.restart();
    pods[0].assert_container_output(true, "allowed\n");
}
