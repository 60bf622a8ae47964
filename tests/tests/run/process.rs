//! The sandboxed command's user, privileges, environment and inherited descriptors.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use interceptor_tests::sockets::{AddressFamily, SocketType};

use super::*;

#[test]
fn command_user_defaults_to_sudo_caller_then_nobody() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    let get_user_name = |options: &[&str], caller: &str| {
        sandboxed_command(&env, &policy, options, "id -un")
            .env("SUDO_UID", caller)
            .run_to_exit()
    };
    assert_eq!(get_user_name(&["--user", "bin"], "1").stdout, "bin\n");
    assert_eq!(get_user_name(&[], "1").stdout, "daemon\n");
    assert_eq!(get_user_name(&[], "0").stdout, "nobody\n");
    assert_contains(
        &get_user_name(&["--user", "root"], "1").stderr,
        "cannot run as root",
    );
    assert_contains(
        &get_user_name(&["--user", "no-such"], "1").stderr,
        "there is no user no-such",
    );
}

#[test]
fn command_has_transparent_huge_page_setting_of_host() {
    let env = TestEnv::new();
    let script = "grep THP_enabled /proc/self/status";
    let expected = env
        .command("sh")
        .args(["-c", script])
        .assert_success()
        .stdout;
    let output = sandboxed_command(&env, &write_empty_policy(&env), &[], script).assert_success();
    assert_eq!(output.stdout, expected);
}

#[test]
fn command_cannot_gain_privileges() {
    let env = TestEnv::new();
    env.command("install")
        .args(["-m", "4755", "/usr/bin/id", "work/id"])
        .assert_success();
    assert_eq!(
        unsandboxed_command(&env, "./id -u").assert_success().stdout,
        "0\n"
    );
    let script = "./id -u; id -G; grep -E '^(Cap|NoNewPrivs)' /proc/self/status | cut -f2 | uniq";
    let output = sandboxed_command(&env, &write_empty_policy(&env), &[], script).assert_success();
    assert_eq!(output.stdout, "65534\n65534\n0000000000000000\n1\n");
}

#[test]
fn command_has_private_namespaces_and_no_cgroup_mount() {
    let env = TestEnv::new();
    let script = "cd /proc/self/ns; readlink cgroup ipc mnt net pid; grep -c cgroup2 /proc/mounts";
    let inside = sandboxed_command(&env, &write_empty_policy(&env), &[], script)
        .run_to_exit()
        .stdout;
    let outside = unsandboxed_command(&env, script).run_to_exit().stdout;
    assert_eq!(inside.lines().nth(5), Some("0"));
    for (inside, outside) in inside.lines().zip(outside.lines()) {
        assert_ne!(inside, outside);
    }
}

#[test]
fn env_token_is_injected_but_hidden_from_command() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let policy = env.write_policy(&format_service_table(r#"{ env = "API_KEY" }"#), &[&api]);
    let variables = [
        ("API_KEY", TOKEN),
        ("COPY", TOKEN),
        ("ASKED", "yes"),
        ("UNASKED", "no"),
    ];
    let script = format!("{CALL_API}; env; cat /proc/*/environ /proc/*/cmdline /run/*/*; true");
    let run = |options: &[&str]| {
        sandboxed_command(&env, &policy, options, &script)
            .envs(variables)
            .run_to_exit()
    };

    let output = run(&["--env", "ASKED", "--env", "SET=a=b"]);
    assert_eq!(
        api.requests()[0].header("authorization").unwrap(),
        format!("Bearer {TOKEN}")
    );
    assert_contains(&output.stdout, "\nASKED=yes\n");
    assert_contains(&output.stdout, "\nSET=a=b\n");
    assert!(!output.stdout.contains(TOKEN) && !output.stdout.contains("UNASKED"));
    assert_eq!(env.run_audit_log().events()[0]["decision"], "injected");

    assert_contains(&run(&["--env", "API_KEY"]).stderr, "drop --env API_KEY");
    assert_contains(&run(&["--env", "COPY"]).stderr, "drop --env COPY");
    assert_contains(&run(&["--env", "UNSET"]).stderr, "--preserve-env=UNSET");
    assert_contains(&run(&["--env", "SSL_CERT_FILE=x"]).stderr, "needs its own");
}

#[test]
fn command_inherits_only_standard_streams() {
    let env = TestEnv::new();
    let with_descriptor = |command: Command| {
        let mut outer = env.command("sh");
        outer
            .args(["-c", r#"exec "$@" 7</etc/passwd"#, "sh"])
            .arg(command.get_program());
        outer
            .args(command.get_args())
            .current_dir(env.path("work"))
            .assert_success()
            .stdout
    };
    let script = "ls /proc/$$/fd; true";
    assert_contains(&with_descriptor(unsandboxed_command(&env, script)), "7\n");
    let policy = write_empty_policy(&env);
    assert_eq!(
        with_descriptor(sandboxed_command(&env, &policy, &[], script)),
        "0\n1\n2\n"
    );

    let directory = std::fs::File::open(env.path("")).unwrap();
    assert_contains(
        &sandboxed_command(&env, &policy, &[], "true")
            .stdin(directory)
            .assert_failure()
            .stderr,
        "a directory",
    );
}

#[test]
fn caller_descriptor_limit_applies_to_command_not_engine() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let policy = env.write_policy(
        &format_service_table(&format!("{{ command = ['echo', '{TOKEN}'] }}")),
        &[&api],
    );
    let open_connections =
        "import socket; held = [socket.create_connection(('192.0.2.1', 443)) for _ in range(50)]";
    let script = format!(
        r#"ulimit -Sn; python3 -c "{open_connections}; import os, sys; os.system(sys.argv[1])" "$0""#
    );
    let run = sandboxed_command(&env, &policy, &[], &script);
    let mut limited = env.command("prlimit");
    limited
        .arg("--nofile=100:")
        .arg(run.get_program())
        .args(run.get_args())
        .arg(CALL_API);
    assert_eq!(
        limited
            .current_dir(env.path("work"))
            .assert_success()
            .stdout,
        "100\nhello\n"
    );
}

#[test]
fn run_refuses_reconnectable_socket_as_standard_stream() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (first, second) = (listen(), listen());
    let connection = || OwnedFd::from(TcpStream::connect(first.local_addr().unwrap()).unwrap());
    let port = second.local_addr().unwrap().port();
    let reconnect = format!(
        r#"python3 -c 'import ctypes, socket
ctypes.CDLL(None).connect(0, bytes(16), 16)
socket.socket(fileno=0).connect(("127.0.0.1", {port}))'"#
    );
    unsandboxed_command(&env, &reconnect)
        .stdin(connection())
        .assert_success();

    let unconnected = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    let datagram_socket = UnixDatagram::pair().unwrap().0.into();
    for socket in [connection(), unconnected, datagram_socket] {
        let output = sandboxed_command(&env, &policy, &[], &reconnect)
            .stdin(socket)
            .assert_failure();
        assert_contains(&output.stderr, "put a pipe in between");
    }
    // Node and systemd pass connected Unix stream sockets as standard streams.
    let connected_pair = OwnedFd::from(UnixStream::pair().unwrap().0);
    sandboxed_command(&env, &policy, &[], "true")
        .stdin(connected_pair)
        .assert_success();
}

#[test]
fn run_drops_capabilities_after_command_starts() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    let source = format_service_table(&format!("{{ command = ['echo', '{TOKEN}'] }}"));
    let policy = env.write_policy(&format!("{source}\n[allow]\ninbound = [3000]"), &[&api]);
    let script = format!("{CALL_API}; {PAUSE} true");
    let process = start_paused(sandboxed_command(&env, &policy, &[], &script));

    // CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID, SETPCAP and SYS_CHROOT.
    let allowed_mask: u64 = [0, 1, 3, 5, 6, 7, 8, 18].iter().map(|bit| 1 << bit).sum();
    // This cgroup contains the threads of `run` and of the sandbox's init process.
    let threads = list_run_cgroups(&env)[0].with_file_name("cgroup.threads");
    wait_until("every thread to drop its capabilities", || {
        let threads = std::fs::read_to_string(&threads).unwrap();
        let status = |id| std::fs::read_to_string(format!("/proc/{id}/status")).ok();
        let statuses: String = threads.lines().filter_map(status).collect();
        assert_contains(&statuses, "sandbox-init");
        let sets = statuses
            .lines()
            .filter_map(|line| line.strip_prefix("Cap")?.split_once(":\t"));
        sets.map(|(_, bits)| u64::from_str_radix(bits, 16).unwrap())
            .all(|capabilities| capabilities & !allowed_mask == 0)
    });
    assert_eq!(resume(process).stdout, "hello\npaused\n");
}

#[test]
fn run_propagates_command_exit_status() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    let output =
        sandboxed_command(&env, &policy, &[], "echo out; echo err >&2; exit 42").run_to_exit();
    assert_eq!(
        (output.status.code(), &*output.stdout, &*output.stderr),
        (Some(42), "out\n", "err\n")
    );
    for signal in [9, 15] {
        let killed =
            sandboxed_command(&env, &policy, &[], &format!("kill -{signal} $$")).run_to_exit();
        assert_eq!(killed.status.signal(), Some(signal));
    }
    let missing = env
        .run_command(&policy, &[])
        .arg("no-such-program")
        .run_to_exit();
    assert_eq!(missing.status.code(), Some(127));
    assert_contains(&missing.stderr, "--mount");
    assert_eq!(
        env.run_command(&policy, &[])
            .arg("/etc/passwd")
            .run_to_exit()
            .status
            .code(),
        Some(126)
    );
}

#[test]
fn pipe_close_propagates_in_both_directions() {
    let env = TestEnv::new();
    let policy = write_empty_policy(&env);
    let spawn = |script| {
        let mut command = sandboxed_command(&env, &policy, &[], script);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut closing_writer = spawn("echo bye >/dev/stdout; exec >&-; read -r line; exit 0");
    assert_eq!(
        std::io::read_to_string(closing_writer.stdout.take().unwrap()).unwrap(),
        "bye\n"
    );
    assert!(closing_writer.wait().unwrap().success());

    let mut infinite_writer = spawn("exec yes");
    assert_eq!(
        BufReader::new(infinite_writer.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap(),
        "y"
    );
    assert_eq!(infinite_writer.wait().unwrap().signal(), Some(13));
}
