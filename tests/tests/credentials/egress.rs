//! The engine's upstream connections: certificate validation, the address guard and a corporate
//! proxy.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use interceptor_tests::snowflake::TOKEN;
use interceptor_tests::*;
use serde_json::json;

use crate::{API, assert_never_logged, call_api, format_api_service, get_last_bearer};

const PROXY: &str = "127.0.0.1:3128";
const PASSWORD: &str = "p@ss:w0rd-of-the-proxy";

fn write_file_service(env: &TestEnv) -> String {
    env.write("token", TOKEN);
    format_api_service("{ file = 'token' }")
}

fn start_server_on_port_443(env: &TestEnv, hosts: &[&str]) -> MockServer {
    let reply = json!({ "token": TOKEN, "access_token": TOKEN, "expires_in": 3600 });
    let server = MockServer::tls(env, hosts).bind_to((Ipv4Addr::UNSPECIFIED, 443).into());
    server.respond_with(move |request| match request.path() {
        "/token" => interceptor_tests::json(200, &reply),
        _ => text(200, "hello"),
    })
}

/// Requests `host` with no name lookup, since the sandbox would read the engine's `/etc/hosts` too.
fn get_without_lookup(sandbox: &Sandbox, host: &str) -> BufferedResponse {
    sandbox.curl(&["--connect-to", "::192.0.2.1:", &format!("https://{host}/")])
}

/// Adds an address that the guard classifies as public to the test's loopback, and returns it.
fn add_public_address(env: &TestEnv) -> &'static str {
    let address = "203.0.113.7";
    env.command("ip")
        .args(["address", "add", address, "dev", "lo"])
        .assert_success();
    address
}

#[test]
fn upstream_with_invalid_certificate_receives_no_token() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    for (certificate, trusted) in [
        (env.ca().tls_server(&[API]), true),
        (env.ca().tls_server(&["other.example.com"]), false),
        (Ca::generate().tls_server(&[API]), false),
    ] {
        let api = MockServer::tls(&env, &[API])
            .tls_config(certificate)
            .respond_with(|_| text(200, ""));
        let reply =
            call_api(&engine.create_sandbox(&env.write_policy(&write_file_service(&env), &[&api])));
        assert_eq!(api.requests().len(), usize::from(trusted));
        if !trusted {
            reply.assert_refused("upstream_unreachable");
            assert!(reply.text().contains("certificate"), "{reply:?}");
        }
    }
}

#[test]
fn loopback_upstream_requires_private_opt_in() {
    let env = TestEnv::new();
    env.replace_file("/etc/hosts", &format!("127.0.0.1 {API}\n"));
    let api = start_server_on_port_443(&env, &[API]);
    let engine = Engine::start(&env);
    let policy = env.write_policy(&write_file_service(&env), &[]);
    let reply = get_without_lookup(&engine.create_sandbox(&policy), API);
    reply.assert_refused("upstream_unreachable");
    assert!(!reply.text().contains("127.0.0.1"), "{reply:?}");
    assert_eq!(api.connection_count(), 0);

    let opted_in = fs::read_to_string(policy).unwrap() + &format!("private = ['{API}']");
    let reply = get_without_lookup(
        &engine.create_sandbox(&env.write("opted-in.toml", opted_in)),
        API,
    );
    assert_eq!(reply.text(), "hello");
}

#[test]
fn dialer_selects_reachable_public_address() {
    let env = TestEnv::new();
    let public = add_public_address(&env);
    let hosts = format!("127.0.0.1 {API}\n203.0.113.8 {API}\n{public} {API}\n");
    env.replace_file("/etc/hosts", &hosts);
    let [loopback_server, public_server] = ["127.0.0.1", public].map(|address| {
        let server =
            MockServer::tls(&env, &[API]).bind_to(format!("{address}:443").parse().unwrap());
        server.respond_with(|_| text(200, "hello"))
    });
    let engine = Engine::start_with(&env, |serve| {
        serve.env("RESOLV_MULTI", "on");
    });
    get_without_lookup(
        &engine.create_sandbox(&env.write_policy(&write_file_service(&env), &[])),
        API,
    );
    assert_eq!(
        (
            loopback_server.connection_count(),
            public_server.requests().len()
        ),
        (0, 1)
    );
}

/// A proxy that requires a password. Its private hosts file maps `hosts` to the test's loopback.
struct Squid {
    access_log: PathBuf,
    _process: Process,
}

impl Squid {
    fn start(env: &TestEnv, hosts: &[&str]) -> Self {
        Self::start_with_rules(env, hosts, "")
    }

    /// `rules` precede the rule that requires the password.
    fn start_with_rules(env: &TestEnv, hosts: &[&str], rules: &str) -> Self {
        // Squid leaks shared memory segments when it is killed.
        env.command("mount")
            .args(["-t", "tmpfs", "tmpfs", "/dev/shm"])
            .assert_success();
        let hash = env
            .command("openssl")
            .args(["passwd", "-apr1", PASSWORD])
            .assert_success();
        let directory = env.create_unprivileged_dir("squid");
        env.write("squid/users", format!("ann:{}", hash.stdout));
        env.write("squid/hosts", format!("127.0.0.1 {}\n", hosts.join(" ")));
        let settings = format!(
            "http_port {PROXY}
             visible_hostname proxy.example.com
             cache_effective_user nobody
             pid_filename none
             pinger_enable off
             max_filedescriptors 1024
             hosts_file {directory}/hosts
             cache_log {directory}/cache.log
             access_log stdio:{directory}/access.log
             auth_param basic program /usr/lib/squid/basic_ncsa_auth {directory}/users
             acl known proxy_auth REQUIRED
             {rules}
             http_access allow known
             http_access deny all\n",
            directory = directory.display()
        );
        let settings = env.write("squid/squid.conf", settings);
        let mut process = env
            .command("squid")
            .args(["-N", "-f"])
            .arg(settings)
            .spawn_captured();
        process.wait_until("Squid's port", |_| TcpStream::connect(PROXY).is_ok());
        Self {
            access_log: directory.join("access.log"),
            _process: process,
        }
    }

    /// Squid logs a tunnel when it closes.
    fn has_tunnelled(&self, target: &str) -> bool {
        let log = fs::read_to_string(&self.access_log).unwrap_or_default();
        let entry = format!("CONNECT {target} ann ");
        log.lines()
            .any(|line| line.contains("TCP_TUNNEL/200") && line.contains(&entry))
    }
}

#[test]
fn corporate_proxy_carries_upstream_broker_and_oauth_requests() {
    let env = TestEnv::new();
    let proxied_hosts = [API, "broker.example.com", "auth.example.com"];
    let direct_host = "wiki.corp.example";
    let hosts_file = format!(
        "{} {direct_host}\n127.0.0.1 inner.example.com\n",
        add_public_address(&env)
    );
    env.replace_file("/etc/hosts", &hosts_file);
    let server = start_server_on_port_443(
        &env,
        &[&proxied_hosts[..], &[direct_host, "inner.example.com"]].concat(),
    );
    let banner = MockServer::plain(&env, &[]).bind_to("127.0.0.1:22".parse().unwrap());
    let _banner = banner.serve_raw(|mut stream| async move {
        tokio::io::AsyncWriteExt::write_all(&mut stream, b"SSH-2.0-test\r\n")
            .await
            .unwrap();
    });
    let other_hosts = ["git.example.com", "inner.example.com", direct_host];
    let squid = Squid::start(&env, &[proxied_hosts, other_hosts].concat());
    let login = env.write("proxy.login", format!("\u{feff}ann:{PASSWORD}\r\n"));
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args([
            "--proxy",
            &format!("http://{PROXY}"),
            "--no-proxy",
            ".corp.example",
        ]);
        serve.arg("--proxy-auth-file").arg(&login);
    });

    env.write("refresh", "a-refresh-token");
    for token in [
        "{ broker = 'https://broker.example.com/token' }",
        "{ oauth = { token_url = 'https://auth.example.com/token', client_id = 'app', \
         refresh_token_file = 'refresh' } }",
    ] {
        let mut sandbox = Sandbox::new(&env);
        let policy = env.write_policy(&format_api_service(token), &[]);
        let attached = engine.attach(&mut sandbox, &policy, &["--subject", "alice"]);
        assert!(!attached.to_string().contains("3128"), "{attached}");
        assert_eq!(call_api(&sandbox).text(), "hello");
        assert_eq!(get_last_bearer(&server).unwrap(), TOKEN);
    }

    let allow = format!(
        "[allow]\nhosts = ['{direct_host}', 'inner.example.com']\ntcp = ['git.example.com:22']"
    );
    let sandbox = engine.create_sandbox(&env.write_policy(&allow, &[]));
    assert_eq!(get_without_lookup(&sandbox, direct_host).text(), "hello");
    get_without_lookup(&sandbox, "inner.example.com").assert_refused("upstream_unreachable");
    let greeting = std::io::read_to_string(sandbox.tcp("git.example.com", 22).unwrap());
    assert_eq!(greeting.unwrap(), "SSH-2.0-test\r\n");

    assert_never_logged(&mut engine, &[PASSWORD, TOKEN]);
    wait_until("Squid's log", || {
        proxied_hosts
            .iter()
            .all(|host| squid.has_tunnelled(&format!("{host}:443")))
    });
    assert!(!squid.has_tunnelled(&format!("{direct_host}:443")));
    let requests = server.requests();
    assert!(
        requests
            .iter()
            .all(|request| request.header("proxy-authorization").is_none())
    );
}

#[test]
fn plain_http_passes_corporate_proxy_that_tunnels_only_port_443() {
    const HOST: &str = "mirror.example.com";
    let env = TestEnv::new();
    let server = MockServer::plain(&env, &[HOST]).bind_to((Ipv4Addr::LOCALHOST, 80).into());
    let login = STANDARD.encode(format!("ann:{PASSWORD}"));
    let reflection = format!("Proxy-Authorization: Basic {login}");
    let server = server.respond_with(move |request| match request.path() {
        "/reflect" => text(200, reflection.clone()),
        _ => text(200, format!("hello{}", request.text())),
    });
    let rules = "acl SSL_ports port 443\nhttp_access deny CONNECT !SSL_ports";
    let _squid = Squid::start_with_rules(&env, &[HOST], rules);
    // Nothing listens on port 81, so Squid answers with an error page.
    let policy = env.write_policy(&format!("allow.hosts = ['{HOST}', '{HOST}:81']"), &[]);
    let run_curl = |password: &str, arguments: &str| {
        let url = format!("http://ann:{}@{PROXY}", password.replace('@', "%40"));
        let mut run = env.run_command(&policy, &[]);
        run.env("INTERCEPTOR_PROXY", url).args(["curl", "-sSi"]);
        let output = run.args(arguments.split(' ')).assert_success();
        assert!(!output.stdout.contains(&login[..20]), "{output:?}");
        output
    };

    let output = run_curl(
        PASSWORD,
        &format!("-d world http://{HOST}/a?b http://{HOST}/c"),
    );
    assert_eq!(output.stdout.matches("helloworld").count(), 2, "{output:?}");
    run_curl(
        PASSWORD,
        &format!("-XTRACE -HMax-Forwards:0 http://{HOST}/"),
    );
    run_curl(PASSWORD, &format!("http://{HOST}:81/"));
    let output = run_curl(PASSWORD, &format!("http://{HOST}/reflect"));
    assert!(output.stdout.contains("secret_reflected"), "{output:?}");
    let output = run_curl("wrong-password", &format!("http://{HOST}/"));
    assert!(output.stdout.contains("upstream_unreachable"), "{output:?}");
    assert!(output.stderr.contains("(407)"), "{output:?}");

    let requests = server.requests();
    let urls = Vec::from_iter(requests.iter().map(|request| request.uri.to_string()));
    assert_eq!(urls, ["/a?b", "/c", "/", "/reflect"]);
    assert!((requests.iter()).all(|request| request.header("proxy-authorization").is_none()));
}

#[test]
fn run_hides_corporate_proxy_from_workload() {
    let env = TestEnv::new();
    let api = start_server_on_port_443(&env, &[API]);
    let _squid = Squid::start(&env, &[API]);
    let policy = env.write_policy(&write_file_service(&env), &[]);
    let script = format!(
        "curl -sS -i -H \"Authorization: Bearer $API_KEY\" https://{API}/; env; \
         cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; true"
    );
    for (password, outcome) in [
        ("wrong-password", "upstream_unreachable"),
        (PASSWORD, "hello"),
    ] {
        assert!(api.requests().is_empty());
        let url = format!("http://ann:{}@{PROXY}", password.replace('@', "%40"));
        let mut run = env.run_command(&policy, &[]);
        let output = run
            .env("INTERCEPTOR_PROXY", url)
            .args(["sh", "-c", &script])
            .assert_success();
        assert!(output.stdout.contains(outcome), "{output:?}");
        assert!(!output.stdout.contains(PROXY), "{output:?}");
        assert_eq!(
            output.stderr.contains("(407)"),
            password != PASSWORD,
            "{output:?}"
        );
    }
}
