//! A Kubernetes cluster of one node.

use std::fs::File;
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::{CONTAINER_CGROUP, Node};
use crate::{CommandExt, MockServer, Output, Process, TestEnv, programs, wait_until};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/chart");
const SERVICE_RANGE: &str = "10.96.0.0/24";
const POD_RANGE: &str = "10.244.0.0/24";
const ADMIN_TOKEN: &str = "test-administrator";
/// Each poll starts a kubectl, which takes much CPU time.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// Stands in for a service manager.
const CONTAINERD_SCRIPT: &str =
    "while :; do containerd & echo $! >/run/containerd.pid; wait || :; done";
const CONTAINERD_RESTART_SCRIPT: &str = r#"old_id=$(cat /run/containerd.pid) && kill "$old_id"
    while [ "$(cat /run/containerd.pid)" = "$old_id" ]; do sleep 0.1; done"#;
/// The last part of each daemon's log that is printed after a failure.
const LOG_TAIL_LINES: &str = "--lines=15";

/// etcd, the control plane, containerd, kubelet and kube-proxy in a [`Node`]. It has no DNS server.
pub struct Cluster<'e> {
    daemons: Vec<Process>,
    node: Node<'e>,
}

impl<'e> Cluster<'e> {
    /// The address of the node.
    pub const NODE_ADDRESS: &'static str = "10.200.0.1";
    /// The namespace of the chart's release.
    pub const AGENT_NAMESPACE: &'static str = "interceptor";

    /// Starts the cluster, imports [`Node::CLIENT_IMAGE`], and waits until pods can be created.
    pub fn start(env: &'e TestEnv) -> Self {
        let mut cluster = Self {
            daemons: Vec::new(),
            node: Node::start(env),
        };
        cluster.write_configuration();
        let address = Self::NODE_ADDRESS;
        cluster.run_script(&format!(
            "ip link add node0 type bridge && ip address add {address}/24 dev node0
            ip link set node0 up && ip route add {SERVICE_RANGE} dev node0
            echo 1 >/proc/sys/net/ipv4/ip_forward
            openssl ecparam -name prime256v1 -genkey -noout -out accounts.key"
        ));
        cluster.spawn_daemon("containerd", CONTAINERD_SCRIPT);
        let etcd = programs::dir("etcd").join("usr/bin/etcd");
        let script = format!("{etcd:?} --data-dir=/var/lib/etcd --unsafe-no-fsync");
        cluster.spawn_daemon("etcd", &script);
        cluster.spawn_daemon(
            "apiserver",
            &format!(
                "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={address} \
                 --tls-cert-file=apiserver.pem --tls-private-key-file=apiserver.key \
                 --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged \
                 --service-cluster-ip-range={SERVICE_RANGE} --service-account-issuer=cluster \
                 --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
                 --kubelet-preferred-address-types=InternalIP"
            ),
        );
        cluster.import_image(&cluster.node.build_client_image().display().to_string());
        cluster.wait_for_kubectl("get --raw /readyz", "ok");

        let options = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        cluster.spawn_daemon("scheduler", &format!("kube-scheduler {options}"));
        cluster.spawn_daemon(
            "controllers",
            &format!(
                "kube-controller-manager {options} --root-ca-file=test-ca.pem --controllers=daemonset,\
                 endpointslice,nodelifecycle,root-ca-cert-publisher,serviceaccount"
            ),
        );
        cluster.spawn_daemon(
            "kubelet",
            &format!("kubelet --config=kubelet.json --kubeconfig=kubeconfig --node-ip={address}"),
        );
        cluster.spawn_daemon(
            "proxy",
            &format!(
                "kube-proxy --kubeconfig=kubeconfig --cluster-cidr={POD_RANGE} \
                 --conntrack-max-per-core=0 --oom-score-adj=0"
            ),
        );
        cluster.wait_for_kubectl("get serviceaccounts", "default");
        cluster
    }

    fn write_configuration(&self) {
        let (env, node) = (self.node.env, &self.node);
        let (certificate, key) = env.ca().issue(&[Self::NODE_ADDRESS, "10.96.0.1"]);
        env.write("apiserver.pem", certificate);
        env.write("apiserver.key", key);
        env.write(
            "tokens.csv",
            format!("{ADMIN_TOKEN},admin,1,system:masters\n"),
        );
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "users": [{ "name": "admin", "user": { "token": ADMIN_TOKEN } }],
            "clusters": [{ "name": "test", "cluster": {
                "server": format!("https://{}:6443", Self::NODE_ADDRESS),
                "certificate-authority": env.path("test-ca.pem"),
            } }],
        });
        env.write("kubeconfig", kubeconfig.to_string());
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": format!("/{CONTAINER_CGROUP}"),
            "failCgroupV1": false,
            "failSwapOn": false,
            // kubelet then writes no sysctl.
            "protectKernelDefaults": true,
            // Higher limits need CAP_SYS_RESOURCE.
            "oomScoreAdj": 0,
            "maxOpenFiles": 1024,
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
            "authorization": { "mode": "AlwaysAllow" },
            "clusterDNS": ["10.96.0.10"],
            "clusterDomain": "cluster.local",
            // The host's free disk space and memory must not evict a pod.
            "evictionHard": { "memory.available": "1Mi" },
            "imageGCHighThresholdPercent": 100,
        });
        env.write("kubelet.json", kubelet.to_string());
        let network = json!({ "cniVersion": "1.0.0", "name": "test", "plugins": [{
            "type": "bridge",
            "bridge": "pods0",
            "isDefaultGateway": true,
            "ipam": { "type": "host-local", "ranges": [[{ "subnet": POD_RANGE }]] },
        }] });
        node.write("/etc/cni/net.d/test.conflist", network.to_string());
        let containerd = format!(
            "version = 3
            [plugins.'io.containerd.cri.v1.images']
            pinned_images.sandbox = {:?}
            # After the default of 2 s a container fails, and an ephemeral one is not retried.
            [plugins.'io.containerd.nri.v1.nri']
            plugin_request_timeout = '10s'
            [plugins.'io.containerd.cri.v1.runtime']
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni.bin_dirs = [{:?}]\n",
            Node::CLIENT_IMAGE,
            programs::dir("node-tools").join("usr/lib/cni"),
        );
        node.write("/etc/containerd/config.toml", containerd);
    }

    /// Returns a command that runs the shell `script` in the node, with the cluster's programs.
    fn create_shell_command(&self, script: &str) -> Command {
        let mut command = self.node.command("sh");
        let directory = programs::dir("kubernetes").join("bin");
        command.args([
            "-ec",
            &format!("PATH=$PATH:{}\n{script}", directory.display()),
        ]);
        command.env("KUBECONFIG", self.node.env.path("kubeconfig"));
        command
    }

    /// Runs the shell `script` in the node, and asserts that it succeeds.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        self.create_shell_command(script).assert_success().stdout
    }

    fn spawn_daemon(&mut self, name: &str, script: &str) {
        let script = format!("exec >>/var/log/{name}.log 2>&1\n{script}");
        (self.daemons).push(self.create_shell_command(&script).spawn_captured());
    }

    fn import_image(&self, archive: &str) {
        let socket = self.node.get_host_path("/run/containerd/containerd.sock");
        wait_until("containerd's socket", || socket.exists());
        self.run_script(&format!(
            "ctr --connect-timeout=2m --namespace=k8s.io images import --local {archive}"
        ));
    }

    /// Builds the agent's image from the directory of [`programs::interceptor`], and installs the
    /// chart with `values` and with routes to `upstreams`. Returns when the agent is ready.
    pub fn install_chart(&self, mut values: Value, upstreams: &[&MockServer]) {
        let env = self.node.env;
        env.xtask(&["image", "--out", "agent-image.tar", "--binaries"])
            .arg(programs::interceptor().parent().unwrap())
            .assert_success();
        self.import_image("agent-image.tar");
        for (host, port) in upstreams.iter().flat_map(|server| server.routes()) {
            values["upstream"]["connect_to"][host] = format!("127.0.0.1:{port}").into();
        }
        values["secretNamespaces"] = json!(["default"]);
        values["caCertificates"] = env.ca().pem().into();
        values["containerd"]["restartCommand"] = json!(["sh", "-c", CONTAINERD_RESTART_SCRIPT]);
        env.write("values.json", values.to_string());
        (env.command("cp").args(["--recursive", CHART, "chart"])).assert_success();
        self.run_script(&format!(
            "helm install interceptor ./chart --namespace={} --create-namespace --values=values.json",
            Self::AGENT_NAMESPACE
        ));
        self.wait_for_agent();
    }

    /// Waits until the agent's DaemonSet has finished its rollout.
    pub fn wait_for_agent(&self) {
        let namespace = Self::AGENT_NAMESPACE;
        self.run_kubectl(&format!(
            "-n {namespace} rollout status daemonset/interceptor"
        ));
    }

    /// Stops containerd, and waits until another one is started.
    pub fn restart_containerd(&self) {
        self.run_script(CONTAINERD_RESTART_SCRIPT);
    }

    /// Returns a kubectl command with the whitespace-separated `arguments`.
    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = self.node.command(programs::bin("kubernetes", "kubectl"));
        command.arg("--kubeconfig=kubeconfig");
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs [`Self::kubectl`], asserts that it succeeds, and returns its standard output.
    #[track_caller]
    pub fn run_kubectl(&self, arguments: &str) -> String {
        self.kubectl(arguments).assert_success().stdout
    }

    /// Repeats [`Self::kubectl`] until it succeeds and its standard output contains `expected`.
    #[track_caller]
    pub fn wait_for_kubectl(&self, arguments: &str, expected: &str) {
        self.poll_until(&format!("{expected:?} from kubectl {arguments}"), || {
            let output = self.kubectl(arguments).run_to_exit();
            output.status.success() && output.stdout.contains(expected)
        });
    }

    /// Like [`wait_until`], for a `condition` that runs kubectl.
    #[track_caller]
    pub fn poll_until(&self, description: &str, mut condition: impl FnMut() -> bool) {
        wait_until(description, || {
            let is_satisfied = condition();
            if !is_satisfied {
                thread::sleep(POLL_INTERVAL);
            }
            is_satisfied
        });
    }

    /// Runs [`Self::kubectl`] with a manifest of `objects` as its file.
    pub fn send_objects(&self, arguments: &str, objects: &[Value]) -> Output {
        let env = self.node.env;
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
        let manifest = env.write(env.unique_name("manifest"), list.to_string());
        let mut command = self.kubectl(arguments);
        command
            .arg("--filename=-")
            .stdin(File::open(manifest).unwrap());
        command.run_to_exit()
    }

    /// Creates or updates `objects`.
    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        let output = self.send_objects("apply", objects);
        assert!(output.status.success(), "{output:?}");
    }

    /// Runs the shell `script` in the first container of `pod`.
    pub fn run_in_pod(&self, pod: &str, script: &str) -> Output {
        let mut command = self.kubectl(&format!("exec --quiet {pod} -- sh -c"));
        command.arg(script).run_to_exit()
    }

    /// Returns the node's audit log.
    pub fn audit(&self) -> crate::AuditLog {
        crate::AuditLog::new(self.node.get_host_path("/var/log/interceptor/audit.jsonl"))
    }

    /// Returns a pod of [`Node::CLIENT_IMAGE`]. With a `policy`, it is protected, and runs as the
    /// service account of the same name.
    pub fn create_pod(name: &str, policy: Option<&str>) -> Value {
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "labels": { "app": name } },
            "spec": {
                "terminationGracePeriodSeconds": 1,
                "containers": [{ "name": "app", "image": Node::CLIENT_IMAGE }],
            },
        });
        if let Some(policy) = policy {
            pod["metadata"]["annotations"] = json!({ "interceptor.local/policy": policy });
            pod["spec"]["runtimeClassName"] = "interceptor".into();
            pod["spec"]["serviceAccountName"] = policy.into();
        }
        pod
    }

    /// Returns a service account and a SandboxPolicy with `spec` for it, both called `name`.
    pub fn create_account_and_policy(name: &str, mut spec: Value) -> [Value; 2] {
        spec["serviceAccounts"] = json!([name]);
        let (version, metadata) = ("interceptor.local/v1alpha1", json!({ "name": name }));
        [
            json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata }),
            json!({ "apiVersion": version, "kind": "SandboxPolicy", "metadata": metadata, "spec": spec }),
        ]
    }

    /// Returns the Secret `name`, with `token` under the key `token`.
    pub fn create_secret(name: &str, token: &str) -> Value {
        let (metadata, data) = (json!({ "name": name }), json!({ "token": token }));
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data })
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let script = format!(
                "tail {LOG_TAIL_LINES} /var/log/*.log /var/log/interceptor/* /var/log/pods/*/*/* | cut -c -400
                kubectl --request-timeout=5s get pods,events --all-namespaces"
            );
            if let Ok(output) = self.create_shell_command(&script).output() {
                eprintln!("{}", String::from_utf8_lossy(&output.stdout));
            }
        }
    }
}
