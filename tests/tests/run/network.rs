//! Egress paths that the cgroup's eBPF programs don't cover, and inbound ports.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use super::*;

fn format_python_command(program: &str) -> String {
    format!("python3 -c \"import ctypes, socket; {program}\"")
}

fn bind_unix_listener(env: &TestEnv, name: &str) -> UnixListener {
    let listener = UnixListener::bind(env.path(name)).unwrap();
    fs::set_permissions(env.path(name), fs::Permissions::from_mode(0o777)).unwrap();
    listener
}

fn format_unix_connect_command(path: &str) -> String {
    format_python_command(&format!(
        "socket.socket(socket.AF_UNIX).connect('{path}'); print('connected')"
    ))
}

fn landlock_restricts_unix_sockets(env: &TestEnv) -> bool {
    let version =
        format_python_command("print(ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1))");
    unsandboxed_command(env, &version)
        .assert_success()
        .stdout
        .trim()
        .parse::<i32>()
        .unwrap()
        >= 9
}

#[test]
fn packet_vsock_and_io_uring_are_denied() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    // A user namespace grants any user `CAP_NET_RAW` in a new network namespace.
    let packet = format!(
        "unshare -rn {}",
        format_python_command("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)")
    );
    let vsock = format_python_command("socket.socket(socket.AF_VSOCK)");
    for attempt in [packet, vsock] {
        assert_contains(
            &sandboxed_command(&env, &policy, &[], &attempt)
                .assert_failure()
                .stderr,
            "PermissionError",
        );
        let control = unsandboxed_command(&env, &attempt).run_to_exit();
        assert!(!control.stderr.contains("PermissionError"), "{control:?}");
    }
    let io_uring_setup = format_python_command(
        "print(ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)))",
    );
    assert_eq!(
        sandboxed_command(&env, &policy, &[], &io_uring_setup)
            .assert_success()
            .stdout,
        "-1\n"
    );
    assert_ne!(
        unsandboxed_command(&env, &io_uring_setup)
            .assert_success()
            .stdout,
        "-1\n"
    );
}

#[test]
fn only_allowlisted_devices_can_be_opened() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    let devices = sandboxed_command(&env, &policy, &[], "echo $(ls /dev)")
        .assert_success()
        .stdout;
    assert_eq!(
        devices,
        "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n"
    );
    env.command("mknod")
        .args(["-m", "666", "work/device", "c", "1", "5"])
        .assert_success();
    unsandboxed_command(&env, "head -c1 device").assert_success();
    sandboxed_command(&env, &policy, &[], "head -c1 device").assert_failure();
}

#[test]
fn host_unix_sockets_are_blocked_in_shared_directories() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    env.create_unprivileged_dir("shelf");
    let _listeners =
        ["/run/a.sock", "work/b.sock", "shelf/c d.sock"].map(|name| bind_unix_listener(&env, name));
    let attempts = ["/run/a.sock", "b.sock", "../shelf/c d.sock", "late.sock"]
        .map(format_unix_connect_command);
    let script = format!("{PAUSE} {}", attempts.join("; "));
    let process = start_paused(sandboxed_command(
        &env,
        &policy,
        &["--mount", "../shelf:ro"],
        &script,
    ));
    let _late_listener = bind_unix_listener(&env, "work/late.sock");
    // Only Landlock can block a socket that is created in a shared directory after the start.
    let expected = if landlock_restricts_unix_sockets(&env) {
        "paused\n"
    } else {
        "paused\nconnected\n"
    };
    assert_eq!(resume(process).stdout, expected);
    assert_eq!(
        unsandboxed_command(&env, &script)
            .assert_success()
            .stdout
            .matches("connected")
            .count(),
        4
    );

    let self_connect = "s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen()";
    let self_connect = format_python_command(&format!(
        "{self_connect}; socket.socket(socket.AF_UNIX).connect('own')"
    ));
    sandboxed_command(&env, &policy, &[], &self_connect).assert_success();
}

#[test]
fn host_loopback_is_unreachable_under_run() {
    let env = TestEnv::new();
    let server = MockServer::plain(&env, &[]).respond_with(|_| text(200, "host"));
    let fetch = format!("curl -sS http://{}/", server.address());
    sandboxed_command(&env, &write_empty_policy(&env), &[], &fetch).assert_failure();
    assert_eq!(server.connection_count(), 0);
    assert_eq!(
        unsandboxed_command(&env, &fetch).assert_success().stdout,
        "host"
    );
}

#[test]
fn name_resolution_ignores_host_configuration() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    env.replace_file(
        "/etc/resolv.conf",
        "search example.com\noptions ndots:9\nnameserver ::1\n",
    );
    env.replace_file(
        "/etc/nsswitch.conf",
        "passwd: files\ngroup: files\nhosts: files resolve\n",
    );
    env.replace_file("/etc/hosts", "127.0.0.1 api.example.com\n");
    env.write("token", TOKEN);
    let policy = env.write_policy(&format_service_table(r#"{ file = "token" }"#), &[&api]);
    let script =
        format!("set -e; getent ahostsv4 api.example.com localhost $(uname -n) >&2; {CALL_API}");
    assert_eq!(
        sandboxed_command(&env, &policy, &[], &script)
            .assert_success()
            .stdout,
        "hello\n"
    );
}

#[test]
fn refusal_is_printed_once_with_suggested_policy_line() {
    let env = TestEnv::new();
    let script = "for try in 1 2; do curl -fs https://downloads.example.com/; done";
    let stderr = sandboxed_command(&env, &write_empty_policy(&env), &[], script)
        .assert_failure()
        .stderr;
    assert_eq!(
        stderr
            .matches("refused the lookup of downloads.example.com")
            .count(),
        1,
        "{stderr}"
    );
    assert!(!stderr.contains("refused GET"), "{stderr}");
    assert_contains(&stderr, r#"hosts = ["downloads.example.com"]"#);
}

#[test]
fn inbound_ports_are_published_on_host_loopback() {
    let env = TestEnv::new();
    env.write("work/page", "from the sandbox");
    let policy = env.write("policy.toml", "allow.inbound = [3000, 3001]");
    let script = "serve() { python3 -um http.server -b $1 $2 & }
        serve 127.0.0.1 3000; serve ::1 3001; serve 0.0.0.0 3002; wait";
    let mut process = sandboxed_command(&env, &policy, &[], script).spawn_captured();
    process.wait_until("three servers", |process| {
        process.stdout().matches("Serving HTTP").count() == 3
    });
    let fetch = |address: &str| {
        unsandboxed_command(&env, &format!("curl -sS {address}/page"))
            .run_to_exit()
            .stdout
    };
    assert_eq!(fetch("localhost:3000"), "from the sandbox");
    assert_eq!(fetch("localhost:3001"), "from the sandbox");
    assert_eq!(fetch("localhost:3002"), "");
    assert_eq!(fetch("127.0.0.2:3000"), "");
}

#[test]
fn run_fails_when_inbound_port_is_in_use() {
    let env = TestEnv::new();
    let _listener = TcpListener::bind("127.0.0.1:3000").unwrap();
    let policy = env.write("policy.toml", "allow.inbound = [3000]");
    assert_contains(
        &sandboxed_command(&env, &policy, &[], "true")
            .assert_failure()
            .stderr,
        "cannot publish port 3000",
    );
}
