//! `attach` refuses a configuration in which it can't enforce the policy.

use std::fs;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use interceptor_tests::*;

use crate::fixture::*;

fn build_attach_command(engine: &Engine, policy: &Path, cgroup: &Path) -> Command {
    let mut command = engine.cli(&["attach", "--host-network"]);
    command
        .arg("--policy")
        .arg(policy)
        .arg("--cgroup")
        .arg(cgroup);
    command
}

#[track_caller]
fn assert_refused(mut command: Command, expected_fragments: &[&str]) {
    let output = command.assert_failure();
    assert!(
        expected_fragments
            .iter()
            .all(|fragment| output.stderr.contains(fragment)),
        "{output:?}"
    );
}

#[test]
fn attach_refuses_invalid_cgroup_or_netns() {
    let fixture = NetworkFixture::new();
    let (env, policy) = (&fixture.env, fixture.write_policy(""));
    let engine = Engine::start(env);
    let assert_cgroup_refused = |cgroup: &Path, expected_fragments: &[&str]| {
        assert_refused(
            build_attach_command(&engine, &policy, cgroup),
            expected_fragments,
        )
    };

    let sandbox = Sandbox::on_host_network(env);
    // The test environment's cgroup, which contains this engine and no process outside the test.
    assert_cgroup_refused(
        sandbox.cgroup().path().parent().unwrap(),
        &["contains the engine"],
    );
    assert_cgroup_refused(&env.path("work"), &["not a cgroup v2"]);
    assert_cgroup_refused(
        &sandbox.cgroup().path().join("missing"),
        &["create it first"],
    );
    let mut mount_v1 = env.command("mount");
    mount_v1.args(["-t", "cgroup", "-o", "none,name=systemd", "cgroup"]);
    mount_v1
        .arg(env.create_unprivileged_dir("v1"))
        .assert_success();
    assert_cgroup_refused(&env.path("v1"), &["cgroup v1", "findmnt"]);

    let host_netns = format!("/proc/{}/ns/net", nix::unistd::gettid());
    let mut attach = engine.cli(&["attach", "--netns", &host_netns]);
    attach
        .arg("--policy")
        .arg(&policy)
        .arg("--cgroup")
        .arg(sandbox.cgroup().path());
    assert_refused(attach, &["--host-network"]);
    fixture.assert_egress_allowed("the refused cgroup", || {
        echo(&sandbox.connect(EXTERNAL_ADDR)?)
    });
}

#[test]
fn attach_refuses_nested_cgroups_across_engines() {
    let fixture = NetworkFixture::new();
    let (env, policy) = (&fixture.env, fixture.write_policy(""));
    let (engine, other_engine) = (Engine::start(env), Engine::start(env));
    let outer = env.create_cgroup("outer");
    let (middle, sibling) = (outer.child("middle"), outer.child("sibling"));
    let inner = middle.child("inner");
    build_attach_command(&engine, &policy, middle.path()).assert_success();
    for engine in [&engine, &other_engine] {
        assert_refused(
            build_attach_command(engine, &policy, inner.path()),
            &["can't be nested"],
        );
        assert_refused(
            build_attach_command(engine, &policy, outer.path()),
            &["can't be nested"],
        );
    }
    assert_refused(
        build_attach_command(&other_engine, &policy, middle.path()),
        &["another engine"],
    );
    build_attach_command(&other_engine, &policy, sibling.path()).assert_success();
}

#[test]
fn attach_refuses_process_able_to_bypass_enforcement() {
    let fixture = NetworkFixture::new();
    let (env, policy) = (&fixture.env, fixture.write_policy(""));
    let engine = Engine::start(env);
    let escape = programs::find_workspace_binary("escape");
    let hold_descriptor = |resource: &str| format!("{} hold {resource}", escape.display());
    let as_user = |options: &str| format!("setpriv {options} sh -c 'echo holding; exec sleep 600'");
    let nobody = "--reuid=65534 --regid=65534 --clear-groups";
    let with_capability = |name: &str| {
        as_user(&format!(
            "{nobody} --inh-caps=+{name} --ambient-caps=+{name}"
        ))
    };
    let cases: [(String, &[&str]); 9] = [
        (with_capability("sys_ptrace"), &["drop", "SYS_PTRACE"]),
        (with_capability("sys_boot"), &["drop", "SYS_BOOT"]),
        (with_capability("sys_time"), &["drop", "SYS_TIME"]),
        (with_capability("perfmon"), &["drop", "PERFMON"]),
        (as_user("--reuid=0"), &["drop", "NET_RAW", "SYS_ADMIN"]),
        (
            with_capability("net_raw"),
            &["raw frames", "drop", "NET_RAW"],
        ),
        (
            as_user("--bounding-set=-all"),
            &["leave its cgroup", "read-only"],
        ),
        (hold_descriptor("packet"), &["packet socket", "close it"]),
        (
            hold_descriptor(env.path("tun").to_str().unwrap()),
            &["TUN", "close it"],
        ),
    ];
    // Not every machine has the node in /dev.
    let (kind, mode) = (
        nix::sys::stat::SFlag::S_IFCHR,
        nix::sys::stat::Mode::S_IRUSR,
    );
    nix::sys::stat::mknod(
        &env.path("tun"),
        kind,
        mode,
        nix::sys::stat::makedev(10, 200),
    )
    .unwrap();

    let start = |cgroup: &Cgroup, script: &str| {
        let mut process = cgroup
            .command("sh")
            .args(["-c", &format!("exec {script}")])
            .spawn_captured();
        process.wait_for_output("holding");
        process
    };
    for (script, expected_fragments) in cases {
        let cgroup = env.create_cgroup(&env.unique_name("workload"));
        let child = cgroup.child("child");
        let _process = start(&child, &script);
        assert_refused(
            build_attach_command(&engine, &policy, cgroup.path()),
            expected_fragments,
        );
    }
    assert_eq!(
        fs::read_dir(engine.pin_dir().join("cgroups"))
            .unwrap()
            .count(),
        0
    );

    let cgroup = env.create_cgroup("harmless");
    let _process = start(&cgroup, &as_user(nobody));
    build_attach_command(&engine, &policy, cgroup.path()).assert_success();
}

#[test]
fn attach_refuses_process_with_socket_from_outside_cgroup() {
    let fixture = NetworkFixture::new();
    let (env, policy) = (&fixture.env, fixture.write_policy(""));
    let engine = Engine::start(env);
    let hold_descriptor = |sandbox: &Sandbox, socket: OwnedFd| {
        let mut command = sandbox.shell("echo holding; exec sleep 600");
        let mut process = command.stdin(socket).spawn_captured();
        process.wait_for_output("holding");
        process
    };
    let inherited: [OwnedFd; 3] = [
        TcpStream::connect(EXTERNAL_ADDR).unwrap().into(),
        TcpListener::bind("[::]:0").unwrap().into(),
        UdpSocket::bind("0.0.0.0:0").unwrap().into(),
    ];
    for socket in inherited {
        let sandbox = Sandbox::new(env);
        let _process = hold_descriptor(&sandbox, socket);
        assert_refused(
            build_attach_command(&engine, &policy, sandbox.cgroup().path()),
            &["descriptor 0", "made outside the cgroup", "close it"],
        );
    }

    let mut sandbox = Sandbox::on_host_network(env);
    let _process = hold_descriptor(&sandbox, sandbox.connect(EXTERNAL_ADDR).unwrap().into());
    engine.attach(&mut sandbox, &policy, &[]);
}

#[test]
fn serve_refuses_pin_directory_that_does_not_outlive_engine() {
    let env = TestEnv::new();
    let serve = |script: &str| {
        let mut command = env.command("unshare");
        command.args(["--mount", "sh", "-c"]);
        command.arg(format!(
            r#"{script} && exec "$0" serve --state-dir state --pin-dir /sys/fs/bpf/pins"#
        ));
        command.arg(programs::interceptor());
        command
    };
    assert_refused(
        serve("mount -t bpf bpf /sys/fs/bpf"),
        &["set free", "mount the bpffs on the host"],
    );
    // The engine's children end with it, so their mounts don't count.
    assert_refused(
        serve("mount -t bpf bpf /sys/fs/bpf && { sleep 5 >&- 2>&- & }"),
        &["set free"],
    );
    let mut serve_without_bpffs =
        env.interceptor(&["serve", "--state-dir", "state", "--pin-dir", "/run/pins"]);
    assert!(
        serve_without_bpffs
            .assert_failure()
            .stderr
            .contains("not on a bpffs")
    );

    // A private mount of the host's bpffs is accepted: systemd creates one for services.
    let mut engine = serve("true").spawn_captured();
    engine.wait_until("the control socket", |_| {
        env.path("state/control.sock").exists()
    });
}

#[test]
fn engine_drops_capabilities_and_disables_core_dumps() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let process = format!("/proc/{}", engine.process().id());
    // CHOWN, DAC_OVERRIDE, FOWNER, SETGID, SETUID, SETPCAP, NET_BROADCAST, NET_ADMIN, SYS_CHROOT,
    // SYS_PTRACE, SYS_ADMIN and BPF.
    let allowed_mask: u64 = [0, 1, 3, 6, 7, 8, 11, 12, 18, 19, 21, 39]
        .iter()
        .map(|bit| 1 << bit)
        .sum();
    for task in fs::read_dir(format!("{process}/task")).unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap_or_default();
        for (set, bits) in status
            .lines()
            .filter_map(|line| line.strip_prefix("Cap")?.split_once(":\t"))
        {
            assert_eq!(
                u64::from_str_radix(bits, 16).unwrap() & !allowed_mask,
                0,
                "{set}"
            );
        }
    }
    let limits = fs::read_to_string(format!("{process}/limits")).unwrap();
    let core = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max core file size"))
        .unwrap();
    assert!(core.split_whitespace().eq(["0", "0", "bytes"]), "{core}");
}

#[test]
fn doctor_verifies_enforcement_and_reports_remedy_on_failure() {
    let env = TestEnv::new();
    let healthy = env.interceptor(&["doctor"]).assert_success().stdout;
    assert!(
        healthy.contains("ok    with the engine gone, nothing gets out")
            && healthy.contains("ok    with the engine gone, a guest is blocked"),
        "{healthy}"
    );

    let run_doctor_after = |script: &str| {
        let mut command = env.command("unshare");
        command.args(["--mount", "sh", "-c", &format!(r#"{script} "$0" doctor"#)]);
        command.arg(programs::interceptor()).assert_failure().stdout
    };
    let unprivileged = run_doctor_after("exec setpriv --bounding-set=-all");
    assert!(unprivileged.contains("run it with sudo"), "{unprivileged}");
    let without_cgroup2 = run_doctor_after("umount --lazy --all --types cgroup2 && exec");
    assert!(
        without_cgroup2.contains("no cgroup v2 hierarchy"),
        "{without_cgroup2}"
    );
}
