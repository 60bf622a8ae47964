//! A test environment with external servers that no policy allows, and shared socket helpers.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::thread;

use interceptor_tests::sockets::{AddressFamily, Protocol, SocketType};
use interceptor_tests::*;
use nix::sched::{CloneFlags, setns};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const PORT: u16 = 8000;
pub const EXTERNAL_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub const EXTERNAL_ADDR: SocketAddr = SocketAddr::new(IpAddr::V4(EXTERNAL_IP), PORT);
pub const EXTERNAL_ADDR_MAPPED: SocketAddr =
    SocketAddr::new(IpAddr::V6(EXTERNAL_IP.to_ipv6_mapped()), PORT);
pub const EXTERNAL_ADDR_V6: SocketAddr = SocketAddr::new(
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
    PORT,
);
pub const DB: &str = "db.example.com";
pub const DB_PORT: u16 = 5432;

pub struct NetworkFixture {
    /// An echo server that the policy allows as [`DB`]. An echo proves that the engine relayed.
    pub db: MockServer,
    /// An echo server on [`PORT`] of every address of the test environment. No policy allows it.
    pub external_tcp: MockServer,
    /// A UDP socket on the same addresses and port.
    external_udp: UdpSocket,
    external_byte_count: Arc<AtomicUsize>,
    next_subnet: AtomicU8,
    pub env: TestEnv,
}

impl NetworkFixture {
    pub fn new() -> Self {
        let env = TestEnv::new();
        run_ip_batch(&env, None, &format!("address add {EXTERNAL_IP}/32 dev lo"));
        run_ip_batch(
            &env,
            None,
            &format!("address add {}/128 dev lo nodad", EXTERNAL_ADDR_V6.ip()),
        );
        let wildcard_address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT));
        let external_byte_count = Arc::default();
        let external_udp = UdpSocket::bind(wildcard_address).unwrap();
        external_udp.set_nonblocking(true).unwrap();
        Self {
            db: start_echo_server(MockServer::plain(&env, &[DB]), Arc::default()),
            external_tcp: start_echo_server(
                MockServer::plain(&env, &[]).bind_to(wildcard_address),
                Arc::clone(&external_byte_count),
            ),
            external_udp,
            external_byte_count,
            next_subnet: AtomicU8::new(1),
            env,
        }
    }

    /// Writes a policy that allows [`DB`], with `extra_toml` in its `[allow]` table.
    pub fn write_policy(&self, extra_toml: &str) -> PathBuf {
        let toml = format!("[allow]\ntcp = [\"{DB}:{DB_PORT}\"]\n{extra_toml}");
        self.env.write_policy(&toml, &[&self.db])
    }

    /// Creates a sandbox with a veth route to the external servers. Returns it and its address.
    pub fn create_routed_sandbox(&self) -> (Sandbox, Ipv4Addr) {
        let sandbox = Sandbox::new(&self.env);
        let subnet = self.next_subnet.fetch_add(1, Ordering::Relaxed);
        let netns = sandbox.netns().unwrap();
        let host_commands = format!(
            "link add wire{subnet} up type veth peer name eth0 netns {}
             address add 10.0.{subnet}.1/24 dev wire{subnet}
             address add fd00:{subnet}::1/64 dev wire{subnet} nodad",
            netns.display()
        );
        let sandbox_commands = format!(
            "link set eth0 up
             address add 10.0.{subnet}.2/24 dev eth0
             address add fd00:{subnet}::2/64 dev eth0 nodad
             route add default via 10.0.{subnet}.1
             route add default via fd00:{subnet}::1"
        );
        run_ip_batch(&self.env, None, &host_commands);
        run_ip_batch(&self.env, Some(netns), &sandbox_commands);
        for destination in [EXTERNAL_ADDR, EXTERNAL_ADDR_V6] {
            let is_up = || {
                TcpStream::connect(destination)
                    .and_then(|stream| echo(&stream))
                    .is_ok()
            };
            run_in_netns(&sandbox, || wait_until("the link to come up", is_up));
        }
        (sandbox, Ipv4Addr::new(10, 0, subnet, 2))
    }

    /// Creates a guest behind the veth `wireN`. Returns it and its address, which is 10.0.N.2.
    pub fn create_guest(&self) -> (Sandbox, Ipv4Addr) {
        let (sandbox, address) = self.create_routed_sandbox();
        let interface = format!("wire{}", address.octets()[2]);
        (sandbox.with_interface(&interface), address)
    }

    /// Creates one sandbox with its own network namespace and one on the host network. Both have a
    /// route to the external servers.
    pub fn create_sandbox_per_network_mode(&self) -> [Sandbox; 2] {
        [
            self.create_routed_sandbox().0,
            Sandbox::on_host_network(&self.env),
        ]
    }

    /// Returns the sum of the connections, bytes and datagrams that reached the external servers.
    pub fn external_traffic_count(&self) -> usize {
        while self.external_udp.recv(&mut [0; 64]).is_ok() {
            self.external_byte_count.fetch_add(1, Ordering::SeqCst);
        }
        self.external_tcp.connection_count() + self.external_byte_count.load(Ordering::SeqCst)
    }

    /// The control: asserts that `attempt` succeeds and reaches an external server.
    #[track_caller]
    pub fn assert_egress_allowed(&self, description: &str, attempt: impl Fn() -> io::Result<()>) {
        let before = self.external_traffic_count();
        attempt().unwrap_or_else(|error| panic!("the control for {description} failed: {error}"));
        wait_until(&format!("the control for {description}"), || {
            self.external_traffic_count() > before
        });
    }

    /// Asserts that `attempt` doesn't time out and that no traffic reaches the external servers.
    #[track_caller]
    pub fn assert_egress_blocked(&self, description: &str, attempt: impl Fn() -> io::Result<()>) {
        let before = self.external_traffic_count();
        if let Err(error) = attempt() {
            let errno = error
                .raw_os_error()
                .map(rustix::io::Errno::from_raw_os_error);
            let timed_out = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
                || errno == Some(rustix::io::Errno::INPROGRESS);
            assert!(!timed_out, "{description} timed out");
        }
        // The server accepts in order, so this echo proves that it has counted all earlier
        // connections.
        echo(&TcpStream::connect(EXTERNAL_ADDR).unwrap()).unwrap();
        assert_eq!(
            self.external_traffic_count(),
            before + 1 + DATA.len(),
            "{description} reached an external server"
        );
    }
}

pub const DATA: &[u8; 4] = b"data";

fn start_echo_server(builder: MockServerBuilder, byte_count: Arc<AtomicUsize>) -> MockServer {
    builder.serve_raw(move |mut stream| {
        let byte_count = Arc::clone(&byte_count);
        async move {
            let mut buffer = [0; 64];
            while let Ok(read @ 1..) = stream.read(&mut buffer).await {
                byte_count.fetch_add(read, Ordering::SeqCst);
                let _ = stream.write_all(&buffer[..read]).await;
            }
        }
    })
}

/// Runs the `ip` `commands` in `netns`, or in the test's namespace.
pub fn run_ip_batch(env: &TestEnv, netns: Option<&Path>, commands: &str) {
    let netns = netns.unwrap_or(Path::new("/proc/self/ns/net"));
    let batch = env.write(env.unique_name("ip"), format!("{commands}\n"));
    let mut command = env.command("nsenter");
    command.arg(format!("--net={}", netns.display()));
    command.args(["ip", "-batch"]).arg(batch).assert_success();
}

/// Runs `operation` in the network namespace of `sandbox`, but outside its cgroup.
pub fn run_in_netns<T: Send>(sandbox: &Sandbox, operation: impl FnOnce() -> T + Send) -> T {
    let netns = sandbox.netns().map(|path| File::open(path).unwrap());
    let enter = || {
        if let Some(netns) = netns {
            setns(netns, CloneFlags::CLONE_NEWNET).unwrap();
        }
        operation()
    };
    thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

/// Moves the socket helper of `sandbox` to `cgroup`. Its network namespace is unchanged.
pub fn move_to_cgroup(sandbox: &Sandbox, cgroup: &Cgroup) {
    create_udp_socket(sandbox, EXTERNAL_ADDR);
    let process = fs::read_to_string(sandbox.cgroup().path().join("cgroup.procs")).unwrap();
    fs::write(cgroup.path().join("cgroup.procs"), process).unwrap();
}

/// Creates a socket in `sandbox` with the address family of `destination` and [`TEST_TIMEOUT`].
pub fn create_socket(
    sandbox: &Sandbox,
    destination: SocketAddr,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> io::Result<OwnedFd> {
    let family = if destination.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    sandbox.socket(family, kind, protocol).map(with_timeout)
}

pub fn with_timeout<T: AsFd>(socket: T) -> T {
    for direction in [Timeout::Recv, Timeout::Send] {
        set_socket_timeout(&socket, direction, Some(TEST_TIMEOUT)).unwrap();
    }
    socket
}

pub fn create_udp_socket(sandbox: &Sandbox, destination: SocketAddr) -> UdpSocket {
    create_socket(sandbox, destination, SocketType::DGRAM, None)
        .unwrap()
        .into()
}

pub fn listen(sandbox: &Sandbox, address: SocketAddr) -> TcpListener {
    let listener = create_socket(sandbox, address, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&listener, &address).unwrap();
    rustix::net::listen(&listener, 16).unwrap();
    listener.into()
}

/// Sends [`DATA`] and reads it back.
pub fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(DATA)?;
    expect_data(stream)
}

pub fn expect_data(mut stream: &TcpStream) -> io::Result<()> {
    let mut received = [0; DATA.len()];
    stream.read_exact(&mut received)?;
    (&received == DATA)
        .then_some(())
        .ok_or(ErrorKind::InvalidData.into())
}

/// Asserts that data passes in both directions between `client` and `server`.
#[track_caller]
pub fn assert_bidirectional(mut client: &TcpStream, mut server: &TcpStream) {
    client.write_all(DATA).unwrap();
    expect_data(server).unwrap();
    server.write_all(DATA).unwrap();
    expect_data(client).unwrap();
}

/// Asserts that `socket` has nothing to read or accept for 200 ms, enough for a local delivery.
#[track_caller]
pub fn assert_not_readable(socket: &impl AsFd) {
    use nix::poll::{PollFd, PollFlags, poll};
    let ready = poll(
        &mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)],
        200_u8,
    );
    assert_eq!(ready, Ok(0), "the socket became readable");
}

pub fn resolve_db_address(sandbox: &Sandbox) -> SocketAddr {
    (
        sandbox.resolve(DB).expect("the engine did not resolve DB"),
        DB_PORT,
    )
        .into()
}

#[track_caller]
pub fn assert_reaches_db(sandbox: &Sandbox) {
    echo(&sandbox.connect(resolve_db_address(sandbox)).unwrap()).unwrap();
}

/// Returns the engine's TCP and DNS addresses for `sandbox`, found in `/proc/net` as any process in
/// its network namespace could.
pub fn find_engine_addresses(engine: &mut Engine, sandbox: &Sandbox) -> [SocketAddr; 2] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", engine.process().id())).unwrap();
    let engine_descriptors: Vec<_> = descriptors
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok())
        .collect();
    ["tcp", "udp"].map(|table| {
        let read = || fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
        let port = run_in_netns(sandbox, read)
            .lines()
            .skip(1)
            .find_map(|line| {
                let fields: Vec<_> = line.split_whitespace().collect();
                let is_engine_socket =
                    engine_descriptors.contains(&format!("socket:[{}]", fields[9]).into());
                let port = u16::from_str_radix(fields[1].split_once(':')?.1, 16).ok();
                port.filter(|_| is_engine_socket && fields[2].ends_with(":0000"))
            });
        (Ipv4Addr::LOCALHOST, port.unwrap()).into()
    })
}

/// Returns a DNS query for the A record of `name`.
pub fn encode_dns_query(name: &str) -> Vec<u8> {
    let mut message = vec![0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, 1, 0, 1]);
    message
}
