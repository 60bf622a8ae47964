//! The isolated namespaces, cgroup and temporary directory of one test.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{AuditLog, Ca, Cgroup, CommandExt, MockServer, TEST_TIMEOUT, programs};

/// The user and group that sandboxed commands run as.
pub const NOBODY: u32 = 65534;

const PERSISTENT_STATE_DIRECTORY: &str = "/var/lib/interceptor";
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Moves the calling thread, and the threads and processes that it starts from then on, into new
/// network and mount namespaces. They have only loopback, and their own `/run`, `/sys/fs/bpf`
/// and `/var/lib/interceptor`.
///
/// Create it first, so that it is dropped last: dropping it kills every process that it started.
pub struct TestEnv {
    ca: Ca,
    interceptor_binary: Mutex<Option<PathBuf>>,
    name_counter: AtomicUsize,
    runtime: Handle,
    owned_runtime: Option<Runtime>,
    host_cgroup: Cgroup,
    cgroup: Cgroup,
    dir: TempDir,
}

impl TestEnv {
    #[expect(clippy::new_without_default, reason = "it changes the calling thread")]
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
            .expect("the end-to-end tests need root");
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(None::<&str>, "/", None::<&str>, private, None::<&str>).unwrap();
        umask(Mode::from_bits_truncate(0o022));
        enable_loopback();

        let dir = TempDir::with_prefix_in("interceptor-test-", "/tmp").unwrap();
        let resolv_conf = fs::canonicalize("/etc/resolv.conf");
        mount_filesystem("tmpfs", dir.path());
        mount_filesystem("tmpfs", Path::new("/run"));
        fs::create_dir_all(PERSISTENT_STATE_DIRECTORY).unwrap();
        mount_filesystem("tmpfs", Path::new(PERSISTENT_STATE_DIRECTORY));
        mount_filesystem("bpf", Path::new("/sys/fs/bpf"));

        let cgroup =
            Cgroup::create_under_current(dir.path().file_name().unwrap().to_str().unwrap());
        let runtime = Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let env = Self {
            ca: Ca::generate(),
            interceptor_binary: Mutex::default(),
            name_counter: AtomicUsize::new(1),
            runtime: runtime.handle().clone(),
            owned_runtime: Some(runtime),
            host_cgroup: cgroup.child("host"),
            cgroup,
            dir,
        };
        env.write("test-ca.pem", env.ca.pem());
        env.create_unprivileged_dir("work");
        match resolv_conf {
            // `/etc/resolv.conf` is often a symlink into `/run`, which is now empty.
            Ok(file) if !file.exists() => write_with_parents(&file, b""),
            _ => {}
        }
        env.replace_file("/etc/resolv.conf", "nameserver 192.0.2.53\n");
        env
    }

    /// Returns the path of `name` in the test directory, a world-readable tmpfs.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes `contents` to `name` in the test directory, which also contains the policies.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        write_with_parents(&path, contents.as_ref());
        path
    }

    /// Creates the directory `name`, owned by [`NOBODY`] so that sandboxed commands can write to
    /// it.
    pub fn create_unprivileged_dir(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
        path
    }

    /// Writes the executable file `name` in the test directory.
    pub fn write_script(&self, name: &str, contents: &str) -> PathBuf {
        // Another process copies the file. If a concurrent test's fork inherited a writable
        // descriptor for it, `execve` would fail with ETXTBSY.
        let source = self.write(self.unique_name("script"), contents);
        let path = self.path(name);
        self.command("install")
            .arg("-D")
            .arg(source)
            .arg(&path)
            .assert_success();
        path
    }

    /// Bind-mounts a file with `contents` over `path`, such as `/etc/hosts`, in the test's mount
    /// namespace.
    pub fn replace_file(&self, path: &str, contents: &str) {
        bind_mount(
            &self.write(self.unique_name("replacement"), contents),
            Path::new(path),
        );
    }

    /// Returns `prefix` with a numeric suffix that is unique in this test environment.
    pub fn unique_name(&self, prefix: &str) -> String {
        format!(
            "{prefix}-{}",
            self.name_counter.fetch_add(1, Ordering::Relaxed)
        )
    }

    /// Returns the CA of the mock servers. Its certificate is at `path("test-ca.pem")`.
    pub fn ca(&self) -> &Ca {
        &self.ca
    }

    /// Writes a new policy file: `toml`, and an `[upstream]` table that routes to `upstreams`.
    pub fn write_policy(&self, toml: &str, upstreams: &[&MockServer]) -> PathBuf {
        let routes: Vec<_> = upstreams
            .iter()
            .flat_map(|server| server.routes())
            .collect();
        self.write_policy_with_routes(toml, &routes)
    }

    /// Like [`Self::write_policy`], for any server: each of `routes` is a host and a loopback port.
    pub fn write_policy_with_routes(&self, toml: &str, routes: &[(&str, u16)]) -> PathBuf {
        let routes: Vec<_> = routes
            .iter()
            .map(|(host_cgroup, port)| format!(r#""{host_cgroup}" = "127.0.0.1:{port}""#))
            .collect();
        let text = format!(
            "{toml}\n\n[upstream]\nca_file = {:?}\nconnect_to = {{ {} }}\n",
            self.path("test-ca.pem"),
            routes.join(", ")
        );
        self.write(self.unique_name("policy") + ".toml", text)
    }

    /// Creates an empty cgroup that contains neither the test nor the engine.
    pub fn create_cgroup(&self, name: &str) -> Cgroup {
        self.cgroup.child(name)
    }

    /// Returns a command that runs `program` as root outside any sandbox, with a clean environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        create_clean_command(&self.host_cgroup, program.as_ref(), self.dir.path())
    }

    /// Makes later commands and engines run `binary` instead of [`programs::interceptor`].
    pub fn set_interceptor_binary(&self, binary: &Path) {
        *self.interceptor_binary.lock().unwrap() = Some(binary.to_owned());
    }

    /// Returns the command `interceptor ARGS…`.
    pub fn interceptor(&self, args: &[&str]) -> Command {
        let binary = self.interceptor_binary.lock().unwrap().clone();
        let mut command = self.command(binary.unwrap_or_else(programs::interceptor));
        command.args(args);
        command
    }

    /// Returns the command `cargo xtask ARGS…`, with the variables that it needs to run Cargo.
    pub fn xtask(&self, args: &[&str]) -> Command {
        const VARIABLES: [&str; 5] = [
            "PATH",
            "HOME",
            "CARGO_HOME",
            "RUSTUP_HOME",
            "RUSTUP_TOOLCHAIN",
        ];
        let mut command = self.command(programs::find_workspace_binary("xtask"));
        command.envs(std::env::vars().filter(|(name, _)| VARIABLES.contains(&name.as_str())));
        command.args(args);
        command
    }

    /// Returns the command `interceptor run --policy POLICY OPTIONS… --`, to which the caller
    /// appends a program. It runs as nobody in `path("work")`, and logs to [`Self::run_audit_log`].
    pub fn run_command(&self, policy: &Path, options: &[&str]) -> Command {
        let mut command = self.interceptor(&["run", "--policy"]);
        command
            .arg(policy)
            .arg("--audit-log")
            .arg(self.run_audit_log().path())
            .args(options)
            .arg("--")
            .current_dir(self.path("work"));
        command
    }

    pub fn run_audit_log(&self) -> AuditLog {
        AuditLog::new(self.path("run-audit.jsonl"))
    }

    /// Returns the number of established TCP connections to `server`.
    pub fn count_connections_to(&self, server: &MockServer) -> usize {
        let filter = format!("dport = :{}", server.address().port());
        let mut ss = self.command("ss");
        ss.args(["-Htn", "state", "established", &filter]);
        ss.assert_success().stdout.lines().count()
    }

    /// Returns the runtime of the mock servers.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Runs `future` to completion. Panics after [`TEST_TIMEOUT`].
    #[track_caller]
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        block_on(&self.runtime, future)
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        self.cgroup.remove();
        if let Some(runtime) = self.owned_runtime.take() {
            // Doesn't wait for a blocked handler.
            runtime.shutdown_background();
        }
        for mount in [self.dir.path(), Path::new("/sys/fs/bpf")] {
            let _ = umount2(mount, MntFlags::MNT_DETACH);
        }
    }
}

#[track_caller]
pub(crate) fn block_on<T>(runtime: &Handle, future: impl Future<Output = T>) -> T {
    runtime
        .block_on(async { tokio::time::timeout(TEST_TIMEOUT, future).await })
        .expect("timed out")
}

/// Returns a command that runs `program` in `cgroup` and in the directory `home`. It inherits no
/// environment variable, and no ignored or blocked signal: a shell can't undo an inherited
/// `SIG_IGN`, which a test run gets as a background job or under `nohup`.
pub(crate) fn create_clean_command(cgroup: &Cgroup, program: &OsStr, home: &Path) -> Command {
    let mut command = cgroup.command("/usr/bin/env");
    command
        .arg("--default-signal")
        .arg(program)
        .env_clear()
        .env(
            "PATH",
            format!("{}:{SYSTEM_PATH}", programs::NODE_DIRECTORY),
        )
        .env("LANG", "C.UTF-8")
        .env("HOME", home)
        .current_dir(home);
    command
}

/// Brings up loopback in the calling thread's network namespace.
pub(crate) fn enable_loopback() {
    Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .env("PATH", SYSTEM_PATH)
        .assert_success();
}

pub(crate) fn bind_mount(source: &Path, target: &Path) {
    mount(
        Some(source),
        target,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap_or_else(|error| panic!("can't mount over {}: {error}", target.display()));
}

fn mount_filesystem(filesystem_type: &str, target: &Path) {
    mount(
        Some(filesystem_type),
        target,
        Some(filesystem_type),
        MsFlags::empty(),
        Some("mode=755"),
    )
    .unwrap_or_else(|error| {
        panic!(
            "can't mount {filesystem_type} on {}: {error}",
            target.display()
        )
    });
}

pub(crate) fn write_with_parents(path: &Path, contents: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
