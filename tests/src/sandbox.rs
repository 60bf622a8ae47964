//! The cgroup and namespace of a workload, and commands and sockets that run as that workload.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use http::HeaderName;
use nix::mount::{MntFlags, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio_rustls::TlsConnector;

use crate::sockets::{AddressFamily, Protocol, SocketHelper, SocketType};
use crate::test_env::{bind_mount, block_on, create_clean_command, enable_loopback};
use crate::{
    BufferedResponse, Cgroup, Client, CommandExt, NOBODY, Output, TEST_TIMEOUT, TestEnv, programs,
    tls_client,
};

/// The address that the engine gives a name that the policy refuses.
pub const REFUSED_ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 18, 0, 255));

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A cgroup, a home directory and, usually, a network namespace. It is unrestricted until an
/// [`Engine`](crate::Engine) attaches it, so a new one also serves as a test's control.
pub struct Sandbox {
    id: String,
    home: PathBuf,
    kit: PathBuf,
    netns: Option<PathBuf>,
    interface: Option<String>,
    env: BTreeMap<String, String>,
    runtime: Handle,
    socket_helper: Mutex<Option<SocketHelper>>,
    cgroup: Cgroup,
}

impl Sandbox {
    /// Creates a sandbox with its own network namespace, which has only loopback.
    pub fn new(env: &TestEnv) -> Self {
        let mut sandbox = Self::on_host_network(env);
        let netns = env.write(format!("{}/netns", sandbox.id), "");
        thread::scope(|scope| {
            scope.spawn(|| {
                unshare(CloneFlags::CLONE_NEWNET).unwrap();
                bind_mount(Path::new("/proc/thread-self/ns/net"), &netns);
                enable_loopback();
            });
        });
        sandbox.netns = Some(netns);
        sandbox
    }

    /// Creates a sandbox in the test's network namespace, with the engine and the mock servers.
    pub fn on_host_network(env: &TestEnv) -> Self {
        let id = env.unique_name("sandbox");
        Self {
            home: env.create_unprivileged_dir(&format!("{id}/home")),
            kit: env.path(&id).join("kit"),
            netns: None,
            interface: None,
            env: BTreeMap::new(),
            runtime: env.runtime().clone(),
            socket_helper: Mutex::new(None),
            cgroup: env.create_cgroup(&id),
            id,
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn netns(&self) -> Option<&Path> {
        self.netns.as_deref()
    }

    /// Returns the interface that [`Self::with_interface`] has set.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// Makes it a guest: an engine attaches the test's interface `name`, and not the cgroup.
    pub fn with_interface(mut self, name: &str) -> Self {
        self.interface = Some(name.to_owned());
        self
    }

    /// Creates a guest behind a veth, with a default route through it.
    pub fn behind_veth(env: &TestEnv) -> Self {
        const SCRIPT: &str = r#"
            ip link add "$1" up type veth peer name eth0 netns "$2"
            nsenter --net="$2" sh -ec 'ip link set eth0 up
                ip address add 10.0.0.2/30 dev eth0
                ip route add default via 10.0.0.1'"#;
        let (sandbox, name) = (Self::new(env), env.unique_name("veth"));
        (env.command("sh").args(["-ec", SCRIPT, "sh", &name]))
            .args(sandbox.netns())
            .assert_success();
        sandbox.with_interface(&name)
    }

    /// Returns the home and working directory of the sandbox's commands.
    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn kit(&self) -> &Path {
        &self.kit
    }

    pub fn ca_pem(&self) -> String {
        fs::read_to_string(self.kit.join("ca.pem")).expect("the sandbox has no kit")
    }

    /// Returns the kit's environment variable `name`.
    #[track_caller]
    pub fn env(&self, name: &str) -> &str {
        let Some(value) = self.env.get(name) else {
            panic!("no {name} in {:?}", self.env);
        };
        value
    }

    /// Sets the environment from the `env` object in the output of `attach`.
    pub fn set_env(&mut self, env: &Value) {
        self.env = serde_json::from_value(env.clone()).unwrap();
    }

    /// Returns a command that runs `program` in the sandbox as [`NOBODY`], with a clean environment
    /// plus the kit's variables.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_as(NOBODY, program.as_ref())
    }

    /// Like [`Self::command`], with all of root's privileges.
    pub fn root_command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_as(0, program.as_ref())
    }

    fn command_as(&self, user: u32, program: &OsStr) -> Command {
        let mut command = create_clean_command(&self.cgroup, "nsenter".as_ref(), &self.home);
        command
            .args(
                self.netns()
                    .map(|netns| format!("--net={}", netns.display())),
            )
            .args([format!("--setuid={user}"), format!("--setgid={user}")])
            .arg("--")
            .arg(program)
            .envs(&self.env);
        command
    }

    /// Returns a command that runs `sh -c SCRIPT` in the sandbox.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    /// Runs curl in the sandbox and returns the last response that it received.
    #[track_caller]
    pub fn curl(&self, args: &[&str]) -> BufferedResponse {
        self.try_curl(args).unwrap()
    }

    /// Like [`Self::curl`]; the error is curl's output when it fails.
    #[track_caller]
    pub fn try_curl(&self, args: &[&str]) -> Result<BufferedResponse, Output> {
        let dir = tempfile::tempdir_in(&self.home).unwrap();
        std::os::unix::fs::chown(&dir, Some(NOBODY), None).unwrap();
        let (head, body) = (dir.path().join("head"), dir.path().join("body"));
        let mut curl = self.command("curl");
        curl.args(["--silent", "--show-error", "--dump-header"])
            .arg(&head);
        let output = curl.arg("--output").arg(&body).args(args).run_to_exit();
        if !output.status.success() {
            return Err(output);
        }
        let mut response = BufferedResponse::default();
        for line in fs::read_to_string(head).unwrap().lines() {
            if line.starts_with("HTTP/") {
                response.status = line.split(' ').nth(1).unwrap().parse().unwrap();
                response.headers.clear();
            } else if let Some((name, value)) = line.split_once(':') {
                let name: HeaderName = name.parse().unwrap();
                response.headers.append(name, value.trim().parse().unwrap());
            }
        }
        response.body = fs::read(body).unwrap_or_default().into();
        Ok(response)
    }

    /// The first call starts an unprivileged process that remains in the cgroup.
    fn with_socket_helper<T>(&self, operation: impl FnOnce(&SocketHelper) -> T) -> T {
        let start = || {
            SocketHelper::start(self.root_command(programs::find_workspace_binary("socket-helper")))
        };
        operation(self.socket_helper.lock().unwrap().get_or_insert_with(start))
    }

    /// Returns a socket that an unprivileged process created in the sandbox.
    pub fn socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<Protocol>,
    ) -> io::Result<OwnedFd> {
        self.with_socket_helper(|helper| helper.create_socket(family, kind, protocol))
    }

    /// Returns the first address that `getaddrinfo` returns for `name` in the sandbox.
    pub fn resolve(&self, name: &str) -> Option<IpAddr> {
        self.with_socket_helper(|helper| helper.resolve(name))
            .first()
            .copied()
    }

    /// Opens a blocking TCP connection from the sandbox, with [`TEST_TIMEOUT`] on reads and writes.
    /// A reset after the handshake is never an error here, however early it arrives.
    pub fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let stream = TcpStream::from(self.socket(family, SocketType::STREAM, None)?);
        stream.set_read_timeout(Some(TEST_TIMEOUT))?;
        stream.set_write_timeout(Some(TEST_TIMEOUT))?;
        stream.set_nodelay(true)?;
        connect_ignoring_reset(&stream, address)?;
        Ok(stream)
    }

    /// Resolves `host` and connects to `port`, both from the sandbox.
    pub fn tcp(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let not_found =
            || io::Error::new(io::ErrorKind::NotFound, format!("{host} has no address"));
        self.connect((self.resolve(host).ok_or_else(not_found)?, port).into())
    }

    /// Opens a blocking TLS connection to port 443 of `host` that trusts the kit's CA. The
    /// handshake runs on the first read or write.
    pub fn tls(&self, host: &str, alpn: &[&str]) -> io::Result<TlsStream> {
        let name = host.to_owned().try_into().unwrap();
        let tls = ClientConnection::new(tls_client(&self.ca_pem(), alpn), name).unwrap();
        Ok(StreamOwned::new(tls, self.tcp(host, 443)?))
    }

    /// Like [`Self::tls`], but async, and completes the handshake.
    pub async fn tls_async(
        &self,
        host: &str,
        alpn: &[&str],
    ) -> io::Result<tokio_rustls::client::TlsStream<tokio::net::TcpStream>> {
        let tcp = self.tcp(host, 443)?;
        tcp.set_nonblocking(true)?;
        let (name, tcp) = (host.to_owned().try_into().unwrap(), tcp.try_into()?);
        TlsConnector::from(tls_client(&self.ca_pem(), alpn))
            .connect(name, tcp)
            .await
    }

    /// Opens an HTTP/1.1 connection to `https://HOST`.
    #[track_caller]
    pub fn http1(&self, host: &str) -> Client {
        self.https(host, "http/1.1")
    }

    /// Opens an HTTP/2 connection to `https://HOST`.
    #[track_caller]
    pub fn http2(&self, host: &str) -> Client {
        self.https(host, "h2")
    }

    #[track_caller]
    fn https(&self, host: &str, protocol: &str) -> Client {
        let tls = block_on(&self.runtime, self.tls_async(host, &[protocol])).unwrap();
        Client::handshake(
            &self.runtime,
            tls,
            &format!("https://{host}"),
            protocol == "h2",
        )
    }
}

/// Connects `stream` to `address`. A blocking `connect` would fail with `ECONNRESET` whenever the
/// peer accepts and resets before this thread runs again.
fn connect_ignoring_reset(stream: &TcpStream, address: SocketAddr) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    match rustix::net::connect(stream, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mut poll_fds = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
    if poll(&mut poll_fds, PollTimeout::try_from(TEST_TIMEOUT).unwrap())? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    match stream.take_error()? {
        // A reset in reply to the SYN is `ConnectionRefused`.
        Some(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(error),
        _ => stream.set_nonblocking(false),
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Some(netns) = &self.netns {
            let _ = umount2(netns, MntFlags::MNT_DETACH);
        }
    }
}
