//! A machine with one user, who has a git project in their home directory and can use sudo.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

const UID: u32 = 4321;
const HOME: &str = "/home/alice";
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The engine connects only to public addresses. This one is on the test namespace's loopback.
const SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);

pub struct Workstation {
    pub env: TestEnv,
}

impl Workstation {
    pub fn new() -> Self {
        let env = TestEnv::new();
        let passwd = format!("root:*:0:0::/root:/bin/sh\nalice:*:{UID}:{UID}::{HOME}:/bin/bash\n");
        env.replace_file("/etc/passwd", &passwd);
        let binary = env.write("bin/interceptor", "");
        let secure_path = format!("{}:{SYSTEM_PATH}", env.path("bin").display());
        env.replace_file(
            "/etc/sudoers",
            &format!(
                "Defaults env_reset, use_pty, !fqdn, !syslog, secure_path=\"{secure_path}\"\n\
                 Defaults env_keep += SSL_CERT_FILE\nalice ALL=(ALL) NOPASSWD: ALL\n"
            ),
        );
        let workstation = Self { env };
        workstation.set_host_names(&[]);
        workstation.bind_mount(&programs::interceptor(), &binary);
        workstation.run_as_root(&format!(
            "mount -t tmpfs -o mode=755 tmpfs /home && install -d -o {UID} -g {UID} {HOME} {HOME}/app"
        ));
        workstation.shell("git init -q").assert_success();
        workstation
    }

    pub fn run_as_root(&self, script: &str) -> Output {
        self.env.command("sh").args(["-c", script]).assert_success()
    }

    pub fn bind_mount(&self, source: &Path, target: &Path) {
        let mut mount = self.env.command("mount");
        mount.arg("--bind").args([source, target]).assert_success();
    }

    /// Returns the path of `name` in the user's home directory.
    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(HOME).join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes the user's file `name`, which is executable if `contents` starts with `#!`.
    pub fn write(&self, name: &str, contents: &str) {
        let source = self.env.write(self.env.unique_name("file"), contents);
        let mode = if contents.starts_with("#!") { 755 } else { 644 };
        let script = format!("install -D -m {mode} {} ~/{name}", source.display());
        self.shell(&script).assert_success();
    }

    /// Returns a command that runs `script` as the user in `~/app`, with `~/.local/bin` on `PATH`.
    pub fn shell(&self, script: &str) -> Command {
        let bin = self.env.path("bin");
        let mut command = self.env.command("setpriv");
        command
            .args([format!("--reuid={UID}"), format!("--regid={UID}")])
            .args(["--clear-groups", "bash", "-c", script])
            .env("HOME", HOME)
            .env(
                "PATH",
                format!("{HOME}/.local/bin:{}:{SYSTEM_PATH}", bin.display()),
            )
            .env("SSL_CERT_FILE", self.env.path("test-ca.pem"))
            .current_dir(self.path("app"));
        command
    }

    /// Returns a command that runs `script` in a sandbox, with `options` and `~/policy.toml`.
    pub fn sandboxed_shell(&self, options: &str, script: &str) -> Command {
        let mut command = self.shell(&format!(
            r#"sudo interceptor run --policy ~/policy.toml {options} -- sh -c "$SCRIPT""#
        ));
        command.env("SCRIPT", script);
        command
    }

    /// Starts a server that the engine reaches for `hosts` with no `[upstream]` table.
    pub fn start_server(
        &self,
        hosts: &[&str],
        handler: impl Fn(RecordedRequest) -> Response<Body> + Send + Sync + 'static,
    ) -> MockServer {
        self.run_as_root(&format!("ip address add {SERVER_ADDRESS} dev lo"));
        self.set_host_names(hosts);
        let address = SocketAddr::from((SERVER_ADDRESS, 443));
        let server = MockServer::tls(&self.env, hosts).bind_to(address);
        server.respond_with(handler)
    }

    fn set_host_names(&self, server_names: &[&str]) {
        let hostname = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let names = server_names.join(" ");
        let hosts = format!("127.0.0.1 localhost {hostname}{SERVER_ADDRESS} {names}\n");
        self.env.replace_file("/etc/hosts", &hosts);
    }
}
