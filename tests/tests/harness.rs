//! Tests of the harness: other tests rely on its network isolation and its cleanup.

use std::io::ErrorKind;
use std::net::TcpStream;

use interceptor_tests::*;

#[test]
fn test_env_has_no_external_route() {
    let env = TestEnv::new();
    let routes = env.command("ip").args(["route", "show"]).assert_success();
    assert_eq!(routes.stdout, "");
    let error = TcpStream::connect("192.0.2.1:443").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn unattached_sandbox_reaches_only_its_namespace() {
    let env = TestEnv::new();
    let server =
        MockServer::tls(&env, &["127.0.0.1"]).respond_with(|request| text(201, request.body));
    let url = format!("https://{}/echo", server.address());
    let ca = env.path("test-ca.pem");

    let host_network_sandbox = Sandbox::on_host_network(&env);
    for version in ["--http1.1", "--http2"] {
        let reply = host_network_sandbox.curl(&[
            version,
            "--cacert",
            ca.to_str().unwrap(),
            "-d",
            "hi",
            &url,
        ]);
        assert_eq!((reply.status, reply.text().as_str()), (201, "hi"));
    }
    let versions: Vec<_> = server
        .requests()
        .iter()
        .map(|request| request.version)
        .collect();
    assert_eq!(versions, [http::Version::HTTP_11, http::Version::HTTP_2]);
    host_network_sandbox.connect(server.address()).unwrap();

    let isolated_sandbox = Sandbox::new(&env);
    let error = isolated_sandbox.connect(server.address()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(isolated_sandbox.resolve("example.com"), None);
}

#[test]
fn test_env_kills_processes_on_drop() {
    let env = TestEnv::new();
    let sandbox = Sandbox::new(&env);
    let mut sleeper = sandbox.shell("id -u; exec sleep 600").spawn_captured();
    sleeper.wait_for_output("65534");
    let dir = env.path("");
    drop(env);
    assert!(!sleeper.wait().status.success());
    assert!(!sandbox.cgroup().path().exists() && !dir.exists());
}

#[test]
fn node_hides_host_sysctls_and_removes_its_cgroups() {
    const SYSCTL: &str = "/proc/sys/kernel/panic_on_oops";
    let env = TestEnv::new();
    let node = Node::start(&env);
    let run_script = |script: &str| node.command("sh").args(["-c", script]).run_to_exit();
    let filesystem = run_script(&format!("stat --file-system --format %T {SYSCTL}"));
    assert_eq!(filesystem.stdout, "tmpfs\n");
    let options = run_script("findmnt -no VFS-OPTIONS --target /proc/sys/kernel/pid_max");
    assert!(options.stdout.starts_with("ro,"), "{options:?}");
    assert_eq!(run_script("ip route show").stdout, "");

    let _daemons = node.start_docker();
    let run_arguments = ["run", "--rm", "--init", Node::CLIENT_IMAGE];
    let output = (node.command("docker").args(run_arguments))
        .args(["curl", "--version"])
        .assert_success();
    assert!(output.stdout.starts_with("curl "), "{output:?}");
    assert!(!std::path::Path::new("/run/docker.sock").exists());

    let cgroup = node.cgroup_path().to_owned();
    assert!(cgroup.join("containers").exists());
    drop(node);
    assert!(!cgroup.exists());
}
