//! The hook adds the sandbox's CA to a container's trust stores.

use std::path::{Path, PathBuf};

use interceptor_tests::*;

use super::podman::{Podman, create_rootfs};
use super::{SANDBOX_OPTIONS, prepare_sandbox, run_shell};

/// Shell commands that create each layout in the working directory, from the bundle `$ROOTS`.
const DEBIAN: &str = "mkdir -p etc/ssl/certs; cp $ROOTS etc/ssl/certs/ca-certificates.crt";
const ALPINE: &str = "mkdir -p etc/ssl/certs; cp $ROOTS etc/ssl/certs/ca-certificates.crt
    ln -s certs/ca-certificates.crt etc/ssl/cert.pem";
const RED_HAT: &str = "mkdir -p etc/ssl etc/pki/tls/certs etc/pki/ca-trust/source/anchors
    bundle=/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
    install -D -m 444 $ROOTS .$bundle
    ln -s $bundle etc/pki/tls/certs/ca-bundle.crt; ln -s $bundle etc/pki/tls/cert.pem
    ln -s ../pki/tls/certs etc/ssl/certs";
const DEBIAN_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const CURL: &str = "env -i curl -sS https://api.example.com/";
/// The mock server's response to a request without the token.
const RESPONSE: &str = "who?\n";

struct Fixture<'e> {
    env: &'e TestEnv,
    podman: Podman<'e>,
    _server: MockServer,
    _engine: Engine<'e>,
}

impl<'e> Fixture<'e> {
    fn new(env: &'e TestEnv) -> Self {
        let engine = Engine::start(env);
        Self {
            env,
            podman: Podman::new(env),
            _server: prepare_sandbox(env, &engine, "").0,
            _engine: engine,
        }
    }

    /// Returns a new root directory, in which the shell commands `setup` have run.
    fn create_image(&self, setup: &str) -> PathBuf {
        let rootfs = create_rootfs(self.env);
        let roots = self.env.path("test-ca.pem");
        let script = format!("ROOTS={roots:?}; cd {rootfs:?}; {setup}");
        let output = run_shell(self.env, &script);
        assert!(output.status.success(), "{output:?}");
        rootfs
    }

    /// Runs `script` in the sandbox, and returns its stdout.
    fn run(&self, rootfs: &Path, options: &[&str], script: &str) -> String {
        let options = [&SANDBOX_OPTIONS, options].concat();
        let mut command = self.podman.run_in_rootfs(rootfs, &options, script);
        command.assert_success().stdout
    }

    /// Returns the names under the host's directory `path`, and the content of its files.
    fn dump_directory(&self, path: &Path) -> String {
        let script = format!("cd {path:?}; find . | sort; find . -type f -exec cat {{}} +");
        run_shell(self.env, &script).stdout
    }
}

#[test]
fn each_layout_trusts_ca_with_writable_and_read_only_root() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let red_hat_bundles = [
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/pki/tls/cert.pem",
        "/etc/pki/ca-trust/source/anchors/interceptor.crt",
    ];
    for (setup, bundles) in [
        (DEBIAN, &[DEBIAN_BUNDLE][..]),
        (ALPINE, &[DEBIAN_BUNDLE, "/etc/ssl/cert.pem"]),
        (RED_HAT, &red_hat_bundles),
        ("true", &[DEBIAN_BUNDLE, "/etc/ssl/cert.pem"]),
    ] {
        // The control uses a bundle without the CA, and must exit with curl's certificate error.
        let mut script = format!(
            "{CURL} --capath /nonexistent --cacert /roots.pem; test $? = 60 || exit
            {CURL} --capath /etc/ssl/certs --cacert /roots.pem"
        );
        for bundle in bundles {
            script += &format!(" && {CURL} --capath /nonexistent --cacert {bundle}");
        }
        for option in ["--read-only=false", "--read-only"] {
            let rootfs = fixture.create_image(&format!("cp $ROOTS roots.pem; {setup}"));
            let output = fixture.run(&rootfs, &[option, "--user=1000"], &script);
            assert_eq!(output, RESPONSE.repeat(bundles.len() + 1), "{setup}");
        }
    }
}

#[test]
fn writable_bundle_keeps_roots_and_can_be_regenerated() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let rootfs = fixture.create_image(&format!("{DEBIAN}; touch etc/ca-certificates.conf"));
    // An image's `/usr/local` is on its root mount, but here `/usr` is a read-only volume.
    let options = ["--tmpfs=/usr/local/share", "--tmpfs=/tmp"];
    let count_roots = format!("grep -c BEGIN {DEBIAN_BUNDLE}");
    assert_eq!(fixture.run(&rootfs, &options, &count_roots), "2\n");
    let script = format!(
        "{count_roots}; update-ca-certificates --fresh >&2 && {CURL} --capath /nonexistent"
    );
    assert_eq!(
        fixture.run(&rootfs, &options, &script),
        format!("2\n{RESPONSE}")
    );
}

#[test]
fn read_only_root_stays_unchanged_and_read_only() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let rootfs = fixture.create_image("mkdir etc/directory; echo original > etc/file");
    let script = format!(
        "{CURL}; cat /etc/file
        for path in /etc/new /etc/file /etc/directory/new {DEBIAN_BUNDLE}; do
            touch $path && echo $path is writable
        done; true"
    );
    let output = fixture.run(&rootfs, &["--read-only"], &script);
    assert_eq!(output, format!("{RESPONSE}original\n"));
    assert!(!rootfs.join("etc/ssl").exists());
}

#[test]
fn volumes_stay_unchanged_on_host() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let volume = fixture.create_image(DEBIAN).join("etc/ssl/certs");
    let path = volume.display();
    // Shared propagation requires that the source is a shared mount.
    let share = format!("mount --bind {path} {path}; mount --make-shared {path}");
    assert!(run_shell(&env, &share).status.success());
    let original = fixture.dump_directory(&volume);
    for (option, is_trusted) in [
        (format!("{path}:/etc/ssl/certs:ro"), true),
        (format!("{path}/ca-certificates.crt:{DEBIAN_BUNDLE}"), true),
        (format!("{path}:/etc/ssl/certs"), false),
        (format!("{path}:/etc/ssl/certs:ro,rshared"), false),
    ] {
        let rootfs = fixture.create_image(DEBIAN);
        let script = format!("{CURL} --capath /nonexistent; true");
        let output = fixture.run(&rootfs, &["--volume", &option], &script);
        assert_eq!(output == RESPONSE, is_trusted, "{option}");
        assert_eq!(fixture.dump_directory(&volume), original, "{option}");
    }
}

#[test]
fn symbolic_links_are_resolved_inside_container_root() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let outside = fixture.create_image(DEBIAN).join("etc/ssl");
    let original = fixture.dump_directory(&outside);
    let path = outside.display();
    for setup in [
        format!("ln -s {path} etc/ssl"),
        format!("ln -s ../../../../../..{path} etc/ssl"),
        format!("mkdir -p etc/ssl/certs; ln -s {path}/certs/ca-certificates.crt .{DEBIAN_BUNDLE}"),
    ] {
        for option in ["--read-only=false", "--read-only"] {
            let rootfs = fixture.create_image(&format!("mkdir tmp; {setup}"));
            let script = format!("{CURL}; grep -c BEGIN {DEBIAN_BUNDLE}");
            let output = fixture.run(&rootfs, &[option], &script);
            assert_eq!(output, format!("{RESPONSE}1\n"), "{setup}");
            assert_eq!(fixture.dump_directory(&outside), original, "{setup}");
        }
    }
}

#[test]
fn unusable_bundle_does_not_prevent_start() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    for command in [
        "mkfifo",
        "mkdir",
        "ln -s ca-certificates.crt",
        "truncate -s 1G",
    ] {
        let setup = format!("mkdir -p etc/ssl/certs; {command} .{DEBIAN_BUNDLE}");
        let output = fixture.run(&fixture.create_image(&setup), &[], super::CALL_API);
        assert_eq!(output, "hello\n", "{command}");
    }
}

#[test]
fn chromium_trusts_ca_in_home_directory_of_container_user() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let setup = "echo app:x:1000:1000::/home/app:/bin/sh > etc/passwd
        install -d -o 1000 -g 1000 home/app; install -d -m 1777 tmp; cp -rL /etc/fonts etc";
    let chromium = "chromium-headless-shell --no-sandbox --disable-gpu --dump-dom \
        https://api.example.com/ | grep -c who";
    let script = format!("{chromium}; HOME=/tmp {chromium}; true");
    for options in [
        &["--user=1000"][..],
        &[
            "--user=1000",
            "--read-only",
            "--env=HOME=/home/tmpfs",
            "--tmpfs=/home/tmpfs:mode=1777",
        ],
    ] {
        let output = fixture.run(&fixture.create_image(setup), options, &script);
        assert_eq!(output, "1\n0\n", "{options:?}");
    }
}

#[test]
fn container_in_user_namespace_trusts_ca() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    for option in ["--read-only=false", "--read-only"] {
        let rootfs = fixture.create_image(&format!("{DEBIAN}; chown -hR 100000:100000 ."));
        let options = [option, "--uidmap=0:100000:65536"];
        let script = format!("{CURL}; stat -c %u {DEBIAN_BUNDLE}");
        let output = fixture.run(&rootfs, &options, &script);
        assert_eq!(output, format!("{RESPONSE}0\n"), "{option}");
    }
}

#[test]
fn overlay_root_trusts_ca_and_image_stays_unchanged() {
    let env = TestEnv::new();
    let fixture = Fixture::new(&env);
    let image = fixture.create_image(DEBIAN);
    let original = fixture.dump_directory(&image);
    let overlay = PathBuf::from(format!("{}:O", image.display()));
    for option in ["--read-only=false", "--read-only"] {
        assert_eq!(fixture.run(&overlay, &[option], CURL), RESPONSE, "{option}");
        assert_eq!(fixture.dump_directory(&image), original, "{option}");
    }
}
