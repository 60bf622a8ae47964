//! No request is known to make the proxy panic. So this test runs one in its own process, with a
//! log writer that panics in the task of a connection whose upstream can't be resolved.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use interceptor::capture::cgroup::{Cgroup, CgroupBackend, Network};
use interceptor::policy_file::read_document;
use interceptor_proxy::audit::SandboxIdentity;
use interceptor_proxy::ipc::{self, Command, ProxySettings, Request, SandboxConfig, SandboxKey};
use interceptor_proxy::policy::Policy;
use interceptor_proxy::sandbox::authority::generate_authority;
use interceptor_proxy::server;
use interceptor_tests::*;

const HOST: &str = "api.example.com";
const CONNECTIONS: usize = 8;

static PANIC_COUNT: AtomicUsize = AtomicUsize::new(0);

struct PanickingWriter;

impl io::Write for PanickingWriter {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        // After a panic, the subscriber's buffer still has the earlier lines.
        let text = String::from_utf8_lossy(lines);
        if (text.lines().last()).is_some_and(|line| line.contains("db.invalid")) {
            PANIC_COUNT.fetch_add(1, Ordering::SeqCst);
            panic!("expected by the test");
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn panic_ends_one_connection_and_releases_its_quota() {
    let env = TestEnv::new();
    let subscriber = tracing_subscriber::fmt().with_writer(|| PanickingWriter);
    subscriber.with_max_level(tracing::Level::DEBUG).init();
    let api = MockServer::tls(&env, &[HOST]).respond_with(|_| text(200, "hello"));
    // The test's network namespace has no resolver, so the lookup of this name fails.
    let tunnel = "allow.tcp = ['db.invalid:9000']";
    let policy = format!("allow.hosts = ['{HOST}']\n{tunnel}\nlimits.connections = {CONNECTIONS}");
    let document = read_document(&env.write_policy(&policy, &[&api])).unwrap();
    let policy = Policy::new(&document).unwrap();
    let ca_file = policy.upstream.ca_file.as_ref().unwrap();

    let workload = Sandbox::new(&env);
    let authority = generate_authority(workload.id()).unwrap();
    let kit = interceptor::kit::Kit {
        ca_pem: &authority.certificate,
        policy: &policy,
        placeholders: &Default::default(),
        databases: &Default::default(),
        accounts: &Default::default(),
    };
    kit.write(workload.kit(), "/kit".as_ref(), None).unwrap();
    let kernel = CgroupBackend::load(None).unwrap();
    let cgroup = Cgroup::open(workload.cgroup().path()).unwrap();
    let network = Network::Namespace(workload.netns().unwrap().into());
    let capture = kernel
        .attach(workload.id(), &cgroup, &network, &[])
        .unwrap();

    let key = SandboxKey::derive_from(&authority.certificate);
    let config = SandboxConfig {
        key,
        identity: SandboxIdentity::default(),
        authority,
        policy_version: 0,
        policy: (serde_json::value::to_raw_value(&document.to_stored_json(false)).unwrap()).into(),
        upstream_ca_pem: Some(std::fs::read_to_string(ca_file).unwrap().into()),
        placeholders: Default::default(),
        handle_key: interceptor_proxy::base::cipher::Key::random(),
        bindings: Default::default(),
        credentials: Vec::new(),
    };
    let _caller = env.block_on(async {
        let (proxy_socket, socket) = UnixStream::pair().unwrap();
        proxy_socket.set_nonblocking(true).unwrap();
        socket.set_nonblocking(true).unwrap();
        tokio::spawn(server::serve(proxy_socket));
        let (caller, receiver) = ipc::open_channel(socket).unwrap();
        tokio::spawn(receiver.run(|_: Request, _, _| {}));
        caller.send(&Command::Start(ProxySettings::default()), Vec::new());
        caller.send(
            &Command::SetHandshakeMap,
            vec![kernel.open_handshake_map().unwrap()],
        );
        caller.send(&Command::Configure(Box::new(config)), Vec::new());
        let (capture_tag, sockets) = (capture.tag, vec![capture.tcp.into(), capture.dns.into()]);
        let listening = caller.call::<()>(&Command::Listen { key, capture_tag }, sockets);
        listening.await.unwrap();
        caller
    });

    let mut older = workload.http1(HOST);
    assert_eq!(older.get("/").text(), "hello");
    for _ in 0..2 * CONNECTIONS {
        let mut tunnel = workload.tcp("db.invalid", 9000).unwrap();
        let end = tunnel.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)));
    }
    assert_eq!(PANIC_COUNT.load(Ordering::SeqCst), 2 * CONNECTIONS);
    assert_eq!(older.get("/").text(), "hello");
    assert_eq!(workload.http1(HOST).get("/").text(), "hello");
}
