//! Installation: the .deb, its systemd unit, the tarball, the image, and `cargo install`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use interceptor_tests::snowflake::{Driver, HOST, Snowflake};
use interceptor_tests::*;
use serde_json::json;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const UNIT: &str = "/usr/lib/systemd/system/interceptor.service";

/// Packages the binary under test, and returns the .deb and the tarball.
fn build_packages(env: &TestEnv) -> [PathBuf; 2] {
    let output_directory = env.path("dist");
    let mut xtask = env.xtask(&["dist", "--binary"]);
    xtask.arg(programs::interceptor());
    // Compressing a debug build well takes long.
    xtask
        .env("DPKG_DEB_COMPRESSOR_TYPE", "none")
        .env("GZIP", "-1");
    xtask.arg("--out").arg(&output_directory).assert_success();
    ["deb", "gz"].map(|extension| {
        let mut files = fs::read_dir(&output_directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        files
            .find(|file| file.extension().unwrap() == extension)
            .unwrap()
    })
}

/// Mounts overlays on `/etc`, `/usr` and `/var`, so that the test's writes don't reach the host.
fn overlay_system(env: &TestEnv) {
    for directory in ["etc", "usr", "var"] {
        let [upper, work] =
            ["upper", "work"].map(|role| env.path(format!("overlay/{directory}-{role}")));
        fs::create_dir_all(&upper)
            .and(fs::create_dir(&work))
            .unwrap();
        let options = format!(
            "lowerdir=/{directory},upperdir={},workdir={}",
            upper.display(),
            work.display()
        );
        let target = format!("/{directory}");
        env.command("mount")
            .args(["-t", "overlay", "-o", &options, "overlay", &target])
            .assert_success();
    }
    // Container images configure dpkg to exclude manual pages.
    fs::remove_dir_all("/etc/dpkg/dpkg.cfg.d").unwrap();
}

fn run_shell(env: &TestEnv, script: &str) -> Output {
    env.command("sh").args(["-ec", script]).assert_success()
}

#[test]
fn deb_installs_runs_query_and_purges() {
    let env = TestEnv::new();
    let [deb, tarball] = build_packages(&env);
    overlay_system(&env);
    env.command("dpkg")
        .arg("--install")
        .arg(&deb)
        .assert_success();

    let snowflake = Snowflake::start(&env);
    let mut run = env.command("/usr/bin/interceptor");
    run.args(["run", "--policy"])
        .arg(snowflake.write_policy(&env, ""));
    run.arg("--mount").arg(programs::dir("python5"));
    run.arg("--")
        .args(Driver::Python5.argv(&env))
        .arg("SELECT CURRENT_USER()");
    let output = run.current_dir(env.path("work")).assert_success();
    assert!(output.stdout.contains("ALICE"), "{output:?}");

    let licences = fs::read_to_string("/usr/share/doc/interceptor/THIRD-PARTY-LICENSES").unwrap();
    for expected in ["rustls-", "aws-lc-sys-", "Copyright (c) 2021 Nugine"] {
        assert!(licences.contains(expected), "{expected}");
    }

    let verify = run_shell(&env, &format!("systemd-analyze verify {UNIT}"));
    assert!(!verify.stderr.contains("interceptor"), "{verify:?}");
    assert!(fs::exists("/etc/systemd/system/multi-user.target.wants/interceptor.service").unwrap());
    let page = run_shell(
        &env,
        "man --local-file /usr/share/man/man1/interceptor-run.1.gz",
    );
    assert!(page.stdout.contains("--policy"), "{page:?}");
    let complete = ". /usr/share/bash-completion/completions/interceptor
        COMP_WORDS=(interceptor att) COMP_CWORD=1; _interceptor interceptor att interceptor
        echo \"${COMPREPLY[@]}\"";
    assert_eq!(
        env.command("bash")
            .args(["-c", complete])
            .assert_success()
            .stdout,
        "attach\n"
    );

    let mut tar = env.command("tar");
    tar.args([
        "--extract",
        "--strip-components=1",
        "--one-top-level=tarball",
        "--file",
    ]);
    tar.arg(tarball).assert_success();
    let compared = run_shell(
        &env,
        "cd tarball; find . -type f -print | while read -r f; do cmp $f /$f; echo $f; done",
    );
    assert!(
        compared.stdout.contains("./usr/bin/interceptor\n"),
        "{compared:?}"
    );

    run_shell(&env, "dpkg --purge interceptor");
    assert_eq!(
        run_shell(
            &env,
            "find /etc /usr/bin /usr/share/doc -name 'interceptor*'"
        )
        .stdout,
        ""
    );
}

#[test]
fn image_has_licenses_of_crates_and_debian_packages() {
    let env = TestEnv::new();
    let agent = programs::find_workspace_binary("interceptor-kubernetes");
    env.xtask(&["image", "--out", "image.tar", "--binaries"])
        .arg(agent.parent().unwrap())
        .assert_success();
    run_shell(&env, "tar -xOf image.tar layer.tar | tar -x ./usr/share");
    for (file, expected) in [
        ("doc/interceptor/THIRD-PARTY-LICENSES", "rustls-"),
        (
            "doc/interceptor/THIRD-PARTY-LICENSES",
            "The kube-rs Authors",
        ),
        (
            "doc/interceptor/RUST-LIBRARY-LICENSES.html",
            "Rust Standard Library",
        ),
        (
            "doc/interceptor/LICENSE-MIT",
            "Permission is hereby granted",
        ),
        ("doc/interceptor/DEBIAN-PACKAGES", "source glibc="),
        ("doc/libc6/copyright", "Lesser General Public"),
        ("doc/libgcc-s1/copyright", "GCC"),
        ("doc/nftables/copyright", "GPL-2"),
        ("common-licenses/GPL-2", "GNU GENERAL PUBLIC LICENSE"),
    ] {
        let text = fs::read_to_string(env.path("usr/share").join(file)).unwrap();
        assert!(text.contains(expected), "{file} lacks {expected:?}");
    }
}

#[test]
fn training_workload_completes() {
    let env = TestEnv::new();
    let mut training = env.command(programs::find_workspace_binary("train"));
    training.env("INTERCEPTOR_BIN", programs::interceptor());
    training.arg("--percent=1").assert_success();
}

/// A systemd instance that is private to the test. As a user manager it doesn't modify the host,
/// and as root it still applies all of a unit's sandboxing options.
struct Systemd<'e> {
    env: &'e TestEnv,
    _process: Process,
    _cgroup: Cgroup,
}

impl<'e> Systemd<'e> {
    fn start(env: &'e TestEnv) -> Self {
        // On a hybrid host systemd would create cgroups in the host's v1 hierarchies, so hide them.
        let only_v2 = "mkdir -p v2; mount -t tmpfs tmpfs v2; mkdir v2/unified
            mount --bind /sys/fs/cgroup/unified v2/unified; mount --move v2 /sys/fs/cgroup";
        if Path::new("/sys/fs/cgroup/unified").exists() {
            run_shell(env, only_v2);
        }
        // Shared propagation, as on a booted host, makes later mounts visible to services.
        run_shell(
            env,
            "mount --make-rshared /; mkdir -p /run/systemd/system /var/log/interceptor",
        );
        env.write("units/default.target", "[Unit]\n");
        env.write("units/basic.target", "[Unit]\n");
        env.write("units/interceptor.service", fs::read(UNIT).unwrap());
        let log = format!(
            "[Service]\nStandardOutput=append:{}\n",
            env.path("engine.log").display()
        );
        env.write("units/interceptor.service.d/log.conf", log);
        let cgroup = env.create_cgroup("systemd");
        let mut manager = cgroup.command("/usr/lib/systemd/systemd");
        manager.args(["--user", "--log-target=console"]).env_clear();
        manager
            .env("XDG_RUNTIME_DIR", "/run")
            .env("HOME", env.path("root-home"));
        let mut process = manager
            .env("SYSTEMD_UNIT_PATH", env.path("units"))
            .spawn_captured();
        process.wait_until("systemd's socket", |_| {
            Path::new("/run/systemd/private").exists()
        });
        Self {
            env,
            _process: process,
            _cgroup: cgroup,
        }
    }

    #[track_caller]
    fn run_systemctl(&self, arguments: &[&str]) -> String {
        let mut systemctl = self.env.command("systemctl");
        systemctl.env("XDG_RUNTIME_DIR", "/run").arg("--user");
        let output = systemctl
            .args(arguments)
            .arg("interceptor.service")
            .run_to_exit();
        let log = fs::read_to_string(self.env.path("engine.log")).unwrap_or_default();
        assert!(output.status.success(), "{output:?}\n{log}");
        output.stdout.trim().to_owned()
    }
}

#[test]
fn systemd_unit_confines_and_replaces_engine_and_blocks_sandboxes_between_restarts() {
    let env = TestEnv::new();
    let [deb, _] = build_packages(&env);
    overlay_system(&env);
    env.command("dpkg")
        .arg("--install")
        .arg(&deb)
        .assert_success();
    let systemd = Systemd::start(&env);
    systemd.run_systemctl(&["start"]);
    let engine = systemd.run_systemctl(&["show", "--value", "--property=MainPID"]);
    let status = fs::read_to_string(format!("/proc/{engine}/status")).unwrap();
    assert!(
        status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2"),
        "{status}"
    );
    assert!(fs::write(format!("/proc/{engine}/root/etc/planted"), "").is_err());

    let snowflake = Snowflake::start(&env);
    let external_server = MockServer::plain(&env, &[]).respond_with(|_| text(200, "direct"));
    let can_connect_directly = |sandbox: &Sandbox| {
        let reply = sandbox.try_curl(&[&format!("http://{}/", external_server.address())]);
        reply.is_ok_and(|reply| reply.text() == "direct")
    };
    let mut sandboxes = [Sandbox::on_host_network(&env), Sandbox::new(&env)];
    assert!(can_connect_directly(&sandboxes[0]));
    for sandbox in &mut sandboxes {
        sandbox.resolve("localhost").unwrap();
        let mut attach = env.command("/usr/bin/interceptor");
        attach
            .args(["attach", "--policy"])
            .arg(snowflake.write_policy(&env, ""));
        attach
            .arg("--kit")
            .arg(sandbox.kit())
            .arg("--cgroup")
            .arg(sandbox.cgroup().path());
        match sandbox.netns() {
            Some(netns) => attach.arg("--netns").arg(netns),
            None => attach.arg("--host-network"),
        };
        sandbox.set_env(&attach.assert_success().json()["env"]);
    }
    let query_in_each = || {
        for sandbox in &sandboxes {
            let bearer = format!("Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
            let body = json!({ "statement": "SELECT CURRENT_USER()" }).to_string();
            let headers = [
                ("authorization", &*bearer),
                ("content-type", "application/json"),
            ];
            let reply = sandbox
                .http1(HOST)
                .call("POST", "/api/v2/statements", &headers, body);
            assert_eq!(reply.json()["data"][0][0], "ALICE");
        }
    };
    query_in_each();

    let wrapper = "#!/bin/sh\nXDG_RUNTIME_DIR=/run exec /usr/bin/systemctl --user \"$@\"";
    env.write_script("/usr/local/bin/systemctl", wrapper);
    let get_property = |name| systemd.run_systemctl(&["show", "--value", "--property", name]);
    let mut open_connection = snowflake::RawDriver::logged_in(&sandboxes[1]);
    systemd.run_systemctl(&["reload"]);
    let reloaded_engine = get_property("MainPID");
    // Container images forbid packages to start services.
    fs::remove_file("/usr/sbin/policy-rc.d").ok();
    env.command("dpkg")
        .arg("--install")
        .arg(&deb)
        .assert_success();
    let upgraded_engine = get_property("MainPID");
    assert!(engine != reloaded_engine && reloaded_engine != upgraded_engine);
    assert_eq!(open_connection.select("SELECT CURRENT_USER()"), "ALICE");
    query_in_each();
    env.write(
        "/etc/default/interceptor",
        "INTERCEPTOR_OPTIONS=--pin-dir=/sys/fs/bpf/other",
    );
    let mut reload = env.command("systemctl");
    reload
        .args(["reload", "interceptor.service"])
        .assert_failure();
    env.write("/etc/default/interceptor", "");
    let get_state = || ["MainPID", "ActiveState", "NRestarts"].map(get_property);
    assert_eq!(get_state(), [upgraded_engine.as_str(), "active", "0"]);
    // An engine of the first release has no such socket, so it is stopped instead.
    fs::remove_file("/run/interceptor/replace.sock").unwrap();
    systemd.run_systemctl(&["reload"]);
    query_in_each();
    let [restarted_engine, state @ ..] = get_state();
    assert_ne!(restarted_engine, upgraded_engine);
    assert_eq!(state, ["active", "0"]);

    systemd.run_systemctl(&["stop"]);
    assert!(!fs::exists("/run/interceptor/control.sock").unwrap());
    assert!(!can_connect_directly(&sandboxes[0]));
    systemd.run_systemctl(&["start"]);
    query_in_each();

    systemd.run_systemctl(&["kill", "--signal=KILL"]);
    wait_until("systemd to restart the engine", || {
        systemd.run_systemctl(&["show", "--value", "--property=NRestarts"]) == "1"
            && systemd.run_systemctl(&["show", "--value", "--property=ActiveState"]) == "active"
    });
    run_shell(&env, "logrotate --force /etc/logrotate.d/interceptor");
    let log = |name: &str| AuditLog::new(Path::new("/var/log/interceptor").join(name));
    wait_until("a new log", || log("audit.jsonl").path().exists());
    query_in_each();
    log("audit.jsonl").wait_for_count(2, |event| event["decision"] == "injected");
    log("audit.jsonl.1").wait_for_count(2, |event| event["decision"] == "injected");
}

/// Installs outside a [`TestEnv`], since Cargo needs network access to its registry.
#[test]
fn cargo_install_succeeds_from_git_url() {
    let install_directory = tempfile::TempDir::with_prefix("interceptor-install-").unwrap();
    let temp_directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let repository = temp_directory.join("interceptor-snapshot");
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env("GIT_DIR", repository.join(".git"))
            .env("GIT_WORK_TREE", CHECKOUT);
        git.env("GIT_CONFIG_GLOBAL", "/dev/null")
            .current_dir(CHECKOUT);
        git.args(["-c", "user.name=Test", "-c", "user.email=test@example.com"]);
        git.args(arguments).assert_success();
    };
    fs::create_dir_all(&repository).unwrap();
    git(&["init"]);
    git(&["add", "--all"]);
    git(&[
        "commit",
        "--allow-empty",
        "--message",
        "Take a snapshot of the working tree",
    ]);

    // Reuse this build's dependencies, without overwriting its binaries.
    let build_dir = temp_directory.parent().unwrap();
    let install = Command::new(env!("CARGO"))
        .args([
            "install",
            "--locked",
            "--debug",
            "--root",
            ".",
            "--target-dir",
            "target",
            "--git",
        ])
        .arg(format!("file://{}", repository.display()))
        .arg("interceptor")
        .env("CARGO_BUILD_BUILD_DIR", build_dir)
        .env("CARGO_INCREMENTAL", "0")
        .current_dir(&install_directory)
        .output()
        .unwrap();
    assert!(
        install.status.success(),
        "{}",
        String::from_utf8_lossy(&install.stderr)
    );

    let env = TestEnv::new();
    env.command(install_directory.path().join("bin/interceptor"))
        .arg("doctor")
        .assert_success();
}
