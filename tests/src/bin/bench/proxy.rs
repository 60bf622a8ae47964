//! The proxies under test, each with a sandbox for its clients.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs};

use interceptor_tests::snowflake::HOST;
use interceptor_tests::{
    Cgroup, CommandExt, Engine, Process, Sandbox, TestEnv, TlsStream, programs, tls_client,
};
use rustls::{ClientConnection, StreamOwned};

use crate::cases::Case;
use crate::harness::BenchHarness;
use crate::origin::{API_HOST, TOKEN};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProxyKind {
    /// The plain release build, or the only engine of a scenario.
    #[value(skip)]
    Interceptor,
    /// The profile-guided build.
    #[value(skip)]
    Packaged,
    Nginx,
    Haproxy,
    Envoy,
    Mitmproxy,
    /// Only the `postgres` scenario starts it.
    #[value(skip)]
    Pgbouncer,
    /// No proxy at all.
    #[value(skip)]
    Direct,
}

impl ProxyKind {
    pub const PEERS: [Self; 4] = [Self::Nginx, Self::Haproxy, Self::Envoy, Self::Mitmproxy];
    pub const BUILDS: [Self; 2] = [Self::Interceptor, Self::Packaged];

    pub fn is_engine(self) -> bool {
        Self::BUILDS.contains(&self)
    }
}

impl fmt::Display for ProxyKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Interceptor => "interceptor",
            Self::Packaged => "packaged interceptor",
            Self::Nginx => "nginx",
            Self::Haproxy => "HAProxy",
            Self::Envoy => "Envoy",
            Self::Mitmproxy => "mitmproxy",
            Self::Pgbouncer => "PgBouncer",
            Self::Direct => "no proxy",
        })
    }
}

/// An engine, in a cgroup of its own so that its CPU time can be read.
pub struct MeteredEngine<'e> {
    pub engine: Engine<'e>,
    pub kind: ProxyKind,
    cgroup: Cgroup,
}

impl<'e> MeteredEngine<'e> {
    pub fn new(env: &TestEnv, mut engine: Engine<'e>) -> Self {
        let cgroup = env.create_cgroup(&env.unique_name("metered"));
        for id in engine.process().list_engine_ids() {
            fs::write(cgroup.path().join("cgroup.procs"), id.to_string()).unwrap();
        }
        Self {
            engine,
            kind: ProxyKind::Interceptor,
            cgroup,
        }
    }

    /// Returns the engine's CPU time so far, user and system.
    pub fn read_cpu_time(&self) -> Duration {
        read_cpu_time(self.cgroup.path())
    }

    pub fn create_proxy(&self, policy: &Path) -> ProxyUnderTest {
        self.create_proxy_for(self.engine.create_sandbox(policy))
    }

    pub fn create_proxy_for(&self, sandbox: Sandbox) -> ProxyUnderTest {
        ProxyUnderTest {
            kind: self.kind,
            address: None,
            metered_cgroup: Some(self.cgroup.path().to_owned()),
            sandbox,
            _server: None,
        }
    }
}

fn read_cpu_time(cgroup: &Path) -> Duration {
    let stat = fs::read_to_string(cgroup.join("cpu.stat")).unwrap();
    let usage = stat
        .lines()
        .find_map(|line| line.strip_prefix("usage_usec "));
    Duration::from_micros(usage.unwrap().parse().unwrap())
}

pub struct ProxyUnderTest {
    pub kind: ProxyKind,
    /// Where clients connect. If `None`, they look the host up and the kernel redirects them.
    pub address: Option<SocketAddr>,
    pub sandbox: Sandbox,
    metered_cgroup: Option<PathBuf>,
    _server: Option<(Process, Cgroup)>,
}

impl ProxyUnderTest {
    pub fn direct(harness: &BenchHarness) -> Self {
        Self {
            kind: ProxyKind::Direct,
            address: Some(harness.origin.server().address()),
            sandbox: Sandbox::on_host_network(harness.env),
            metered_cgroup: None,
            _server: None,
        }
    }

    /// Returns a peer that is `process`, alone in `cgroup`. `sandbox` is configured for it.
    pub fn from_server(
        kind: ProxyKind,
        sandbox: Sandbox,
        process: Process,
        cgroup: Cgroup,
    ) -> Self {
        Self {
            kind,
            address: None,
            sandbox,
            metered_cgroup: Some(cgroup.path().to_owned()),
            _server: Some((process, cgroup)),
        }
    }

    /// Starts a peer. Returns `None` for Envoy if it isn't installed.
    pub fn start_peer(harness: &BenchHarness, kind: ProxyKind) -> Option<Self> {
        let env = harness.env;
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let dir = env.create_unprivileged_dir(&kind.to_string());
        let (certificate, key) = env.ca().issue(&[HOST, API_HOST]);
        fs::write(dir.join("leaf.pem"), certificate + &key).unwrap();
        fs::write(dir.join("ca.pem"), env.ca().pem()).unwrap();

        let (program, arguments, file, template) = match kind {
            ProxyKind::Nginx => (
                programs::dir("nginx").join("sbin/nginx"),
                "-p . -e stderr -c nginx.conf",
                "nginx.conf",
                include_str!("peers/nginx.conf"),
            ),
            ProxyKind::Haproxy => (
                "haproxy".into(),
                "-db -f haproxy.cfg",
                "haproxy.cfg",
                include_str!("peers/haproxy.cfg"),
            ),
            ProxyKind::Envoy => (
                find_envoy(harness)?,
                "-c envoy.yaml --concurrency 1 --disable-hot-restart -l error",
                "envoy.yaml",
                include_str!("peers/envoy.yaml"),
            ),
            ProxyKind::Mitmproxy => (
                programs::bin("mitmproxy", "mitmdump"),
                "--set confdir=.",
                "config.yaml",
                include_str!("peers/mitmproxy.yaml"),
            ),
            _ => return None,
        };
        let config = template
            .replace("@PORT@", &address.port().to_string())
            .replace(
                "@UPSTREAM@",
                &harness.origin.server().address().port().to_string(),
            )
            .replace("@HOST@", HOST)
            .replace("@TOKEN@", TOKEN);
        fs::write(dir.join(file), config).unwrap();

        let cgroup = env.create_cgroup(&kind.to_string());
        let mut command = cgroup.command(&program);
        command.args(arguments.split(' ')).current_dir(&dir);
        let mut process = harness.on_proxy_cores(1, || command.spawn_captured());
        process.wait_until("the peer's port", |_| TcpStream::connect(address).is_ok());
        Some(Self {
            kind,
            address: Some(address),
            sandbox: Sandbox::on_host_network(env),
            metered_cgroup: Some(cgroup.path().to_owned()),
            _server: Some((process, cgroup)),
        })
    }

    /// Returns the credential that its clients send to `host`.
    pub fn credential(&self, host: &str) -> &str {
        match self.kind {
            kind if kind.is_engine() && host == HOST => self.sandbox.env("SNOWFLAKE_TOKEN"),
            kind if kind.is_engine() => self.sandbox.env("API_KEY"),
            ProxyKind::Direct => TOKEN,
            _ => "placeholder_0123456789abcdefghijklmnopqrstuvwxyz0123456789abcdefghijklmn",
        }
    }

    /// Sends a GET request for `case` on a new connection, and reads the head of the response.
    /// Each line of `extra_headers` ends with CRLF.
    pub fn send_head(
        &self,
        env: &TestEnv,
        case: &Case,
        extra_headers: &str,
        expected_status: u16,
    ) -> BufReader<TlsStream> {
        let mut socket = BufReader::new(self.connect(env, case.host));
        let request = format!(
            "GET {} HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {}\r\n{extra_headers}\r\n",
            case.path,
            case.host,
            self.credential(case.host),
        );
        socket.get_mut().write_all(request.as_bytes()).unwrap();
        let lines = socket.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status_line = format!("HTTP/1.1 {expected_status}");
        assert!(head[0].starts_with(&status_line), "{}: {head:?}", self.kind);
        socket
    }

    fn connect(&self, env: &TestEnv, host: &str) -> TlsStream {
        let Some(address) = self.address else {
            return self.sandbox.tls(host, &["http/1.1"]).unwrap();
        };
        let config = tls_client(&env.ca().pem(), &["http/1.1"]);
        let tls = ClientConnection::new(config, host.to_owned().try_into().unwrap()).unwrap();
        StreamOwned::new(tls, self.sandbox.connect(address).unwrap())
    }

    /// Returns the proxy's CPU time so far, user and system.
    pub fn read_cpu_time(&self) -> Duration {
        (self.metered_cgroup.as_deref()).map_or(Duration::ZERO, read_cpu_time)
    }

    /// Returns the proxy's CPU time while `work` ran, and `work`'s result.
    pub fn measure_cpu<T>(&self, work: impl FnOnce() -> T) -> (Duration, T) {
        let before = self.read_cpu_time();
        let result = work();
        (self.read_cpu_time() - before, result)
    }
}

fn find_envoy(harness: &BenchHarness) -> Option<PathBuf> {
    if let Some(path) = &harness.options.envoy {
        return Some(path.canonicalize().expect("can't find --envoy"));
    }
    let path = env::var_os("PATH")?;
    env::split_paths(&path)
        .map(|dir| dir.join("envoy"))
        .find(|file| file.is_file())
}
