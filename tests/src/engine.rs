//! Runs `interceptor serve` and its client commands.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use http::Request;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::audit::DumpOnPanic;
use crate::{
    AuditLog, BufferedResponse, Client, CommandExt, NOBODY, Output, Process, Sandbox, TestEnv, full,
};

/// A running engine with its own state directory, pin directory and audit log.
pub struct Engine<'e> {
    env: &'e TestEnv,
    dir: PathBuf,
    serve_command: Command,
    process: Process,
    audit: DumpOnPanic,
}

impl<'e> Engine<'e> {
    /// Starts the engine and waits until its control socket accepts connections.
    pub fn start(env: &'e TestEnv) -> Self {
        Self::start_with(env, |_| {})
    }

    /// Like [`Self::start`]; `configure` adds arguments or variables to the `serve` command.
    pub fn start_with(env: &'e TestEnv, configure: impl FnOnce(&mut Command)) -> Self {
        let name = env.unique_name("engine");
        let dir = env.path(&name);
        std::fs::create_dir(&dir).unwrap();
        let mut serve = env.interceptor(&["serve"]);
        serve.arg("--state-dir").arg(dir.join("state"));
        serve
            .arg("--pin-dir")
            .arg(Path::new("/sys/fs/bpf").join(name));
        let audit = AuditLog::new(dir.join("audit.jsonl"));
        serve.arg("--audit-log").arg(audit.path());
        configure(&mut serve);
        let process = serve.spawn_captured();
        let mut engine = Self {
            audit: DumpOnPanic(audit),
            env,
            dir,
            serve_command: serve,
            process,
        };
        engine.wait_until_ready();
        engine
    }

    fn wait_until_ready(&mut self) {
        let socket = self.socket();
        self.process.wait_until("the control socket", |_| {
            UnixStream::connect(&socket).is_ok()
        });
    }

    /// Sends SIGKILL and waits for the engine to exit.
    pub fn kill(&mut self) {
        self.process.kill_engine();
    }

    /// Waits until the proxy has applied every change that the supervisor has made. A health check
    /// is a round trip on their channel, which keeps its order.
    #[track_caller]
    pub fn wait_for_proxy_updates(&self) {
        assert_eq!(self.call_api("GET", "/health", None).status, 200);
    }

    /// Sends SIGTERM and waits for the engine to exit.
    pub fn stop(&mut self) -> Output {
        self.process.signal(Signal::SIGTERM);
        self.process.wait()
    }

    /// Kills the engine if it is running, starts it with the same state, and waits until it is
    /// ready.
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.serve_command.spawn_captured();
        self.wait_until_ready();
    }

    /// Returns the engine's `serve` command with `--replace`.
    pub fn replace_command(&self) -> Command {
        let mut command = self.env.interceptor(&[]);
        command.args(
            self.serve_command
                .get_args()
                .skip_while(|it| *it != "serve"),
        );
        let variables = self.serve_command.get_envs();
        command.envs(variables.filter_map(|(name, value)| Some((name, value?))));
        command.arg("--replace");
        command
    }

    /// Runs [`Self::replace_command`] until it is ready, and returns the old engine's process.
    pub fn start_replacement(&mut self) -> Process {
        let mut process = self.replace_command().spawn_captured();
        process.wait_for_output("ready on");
        std::mem::replace(&mut self.process, process)
    }

    /// Replaces the engine, and asserts that the old one exits with status 0.
    pub fn replace(&mut self) {
        let output = self.start_replacement().wait();
        assert!(output.status.success(), "{output:?}");
    }

    /// Returns the engine's process, for its id, output, memory and descriptors.
    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.join("state")
    }

    pub fn pin_dir(&self) -> PathBuf {
        Path::new("/sys/fs/bpf").join(self.dir.file_name().unwrap())
    }

    pub fn socket(&self) -> PathBuf {
        self.state_dir().join("control.sock")
    }

    pub fn audit(&self) -> AuditLog {
        self.audit.0.clone()
    }

    /// Returns the command `interceptor ARGS… --state-dir DIR`, such as `cli(&["list", "--json"])`.
    pub fn cli(&self, args: &[&str]) -> Command {
        let mut command = self.env.interceptor(args);
        command.arg("--state-dir").arg(self.state_dir());
        command
    }

    /// Returns the `attach` command for `sandbox`, with its id and a kit owned by [`NOBODY`].
    pub fn attach_command(&self, sandbox: &Sandbox, policy: &Path) -> Command {
        let owner = NOBODY.to_string();
        let mut command = self.cli(&["attach", "--id", sandbox.id(), "--kit-owner", &owner]);
        command.arg("--policy").arg(policy);
        command.arg("--kit").arg(sandbox.kit());
        if let Some(interface) = sandbox.interface() {
            command.args(["--interface", interface, "--host-network"]);
            return command;
        }
        command.arg("--cgroup").arg(sandbox.cgroup().path());
        match sandbox.netns() {
            Some(netns) => command.arg("--netns").arg(netns),
            None => command.arg("--host-network"),
        };
        command
    }

    /// Attaches `sandbox` and sets the kit's variables on it. Returns the JSON output of `attach`.
    #[track_caller]
    pub fn attach(&self, sandbox: &mut Sandbox, policy: &Path, options: &[&str]) -> Value {
        let attached = self
            .attach_command(sandbox, policy)
            .args(options)
            .assert_success()
            .json();
        sandbox.set_env(&attached["env"]);
        attached
    }

    /// Creates a sandbox with its own network namespace, and attaches it with `policy`.
    #[track_caller]
    pub fn create_sandbox(&self, policy: &Path) -> Sandbox {
        let mut sandbox = Sandbox::new(self.env);
        self.attach(&mut sandbox, policy, &[]);
        sandbox
    }

    /// Returns the `update` command that gives `sandbox` the policy file `policy`.
    pub fn update_command(&self, sandbox: &Sandbox, policy: &Path) -> Command {
        let mut command = self.cli(&["update", sandbox.id()]);
        command.arg("--policy").arg(policy);
        command
    }

    /// Runs [`Self::update_command`], and asserts that it succeeds.
    #[track_caller]
    pub fn update_policy(&self, sandbox: &Sandbox, policy: &Path) {
        self.update_command(sandbox, policy).assert_success();
    }

    #[track_caller]
    pub fn detach(&self, sandbox: &Sandbox, options: &[&str]) {
        self.cli(&["detach", sandbox.id()])
            .args(options)
            .assert_success();
    }

    /// Sends one request to the control API.
    #[track_caller]
    pub fn call_api(&self, method: &str, path: &str, body: Option<&Value>) -> BufferedResponse {
        self.call_api_with_text(method, path, body.map(Value::to_string).unwrap_or_default())
    }

    pub fn call_api_with_text(&self, method: &str, path: &str, body: String) -> BufferedResponse {
        let stream = self
            .env
            .block_on(tokio::net::UnixStream::connect(self.socket()));
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json")
            .body(full(body));
        Client::handshake(
            self.env.runtime(),
            stream.unwrap(),
            "http://localhost",
            false,
        )
        .send(request.unwrap())
    }
}
