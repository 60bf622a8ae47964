//! `cargo xtask test --vm`: the containment tests on Debian's kernel, under emulation.
//!
//! The machine has no disk and no network device. Its initramfs holds the tests, the programs
//! that they run, and those programs' libraries.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::install;

const WORKSPACE_BINARIES: [&str; 4] = [
    "interceptor",
    "interceptor-kubernetes",
    "socket-helper",
    "escape",
];
const SYSTEM_PROGRAMS: [&str; 12] = [
    "umount", "install", "sh", "ip", "nsenter", "setpriv", "unshare", "mount", "sleep", "env",
    "tc", "runc",
];
/// They are loaded in this order.
const MODULES: [&str; 10] = [
    "net/llc/llc.ko",
    "net/802/stp.ko",
    "net/bridge/bridge.ko",
    "drivers/net/tun.ko",
    "drivers/net/veth.ko",
    "net/ipv4/inet_diag.ko",
    "net/ipv4/tcp_diag.ko",
    "net/ipv4/udp_diag.ko",
    "net/sched/cls_bpf.ko",
    "net/sched/sch_ingress.ko",
];
const SUCCESS_MARKER: &str = "the tests passed";

const INIT_SCRIPT: &str = r#"#!/bin/busybox sh
export PATH=/usr/bin
b=/bin/busybox
# runc and runsc call pivot_root, which fails on the initramfs itself.
if [ ! -e /copied ]; then
    $b touch /copied
    paths=$($b ls -d /*)
    $b mkdir /tmpfs && $b mount -t tmpfs -o mode=755 tmpfs /tmpfs && $b cp -a $paths /tmpfs
    exec $b switch_root /tmpfs /init
fi
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
$b chmod 1777 /tmp
for module in /modules/*; do $b insmod "$module"; done
$b uname -srm
/tests/containment --include-ignored --test-threads=2 --color=never $($b cat /arguments) && echo "the tests passed"
$b poweroff -f
"#;

pub fn run(sh: &Shell, filters: &[String]) -> Result<()> {
    install::install_programs(sh, &["base", "vm", "vm-kernel", "gvisor", "node-system"])?;
    let kernel = install::get_directory("vm-kernel");
    let temp_directory = sh.create_temp_dir()?;
    let initramfs = temp_directory.path().join("initramfs");
    let root = temp_directory.path().join("root");
    populate_rootfs(sh, &root, &kernel, filters)?;
    {
        let _directory_guard = sh.push_dir(&root);
        let files = cmd!(sh, "find .").read()?;
        let pack = cmd!(sh, "cpio --quiet --create --format=newc -O {initramfs}");
        pack.stdin(files).run()?;
    }

    let image = find_directory_entry(sh, &kernel.join("boot"), "vmlinuz")?;
    let qemu = cmd!(sh, "timeout --foreground 1500 qemu-system-x86_64")
        .args(["-accel", "tcg", "-smp", "2", "-m", "2048", "-nic", "none"])
        .args(["-cpu", "qemu64,+rdrand"])
        .args(["-display", "none", "-serial", "stdio", "-no-reboot"])
        .args(["-append", "console=ttyS0 quiet panic=-1", "-kernel"])
        .args([&image, Path::new("-initrd"), &initramfs]);
    let mut qemu = (Command::from(qemu)
        .stdin(Stdio::null())
        .stdout(Stdio::piped()))
    .spawn()?;
    let mut passed = false;
    for line in
        BufReader::new(qemu.stdout.take().context("qemu's stdout is not piped")?).split(b'\n')
    {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        println!("{line}");
        passed |= line == SUCCESS_MARKER;
    }
    qemu.wait()?;
    ensure!(passed, "the tests failed in the virtual machine");
    Ok(())
}

fn populate_rootfs(sh: &Shell, root: &Path, kernel: &Path, filters: &[String]) -> Result<()> {
    let copy = |from: &Path, to: &str| -> Result<()> {
        let to = root.join(to.trim_start_matches('/'));
        sh.create_dir(
            to.parent()
                .context("the target path has no parent directory")?,
        )?;
        Ok(sh.copy_file(from, to)?)
    };
    let copy_program = |from: &Path, to: &str| -> Result<()> {
        let libraries = cmd!(sh, "ldd {from}").read()?;
        for library in libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            copy(Path::new(library), library)?;
        }
        copy(from, to)
    };

    let tests = build_tests(sh)?;
    copy_program(&tests, "tests/containment")?;
    let built = tests
        .ancestors()
        .nth(2)
        .context("the test executable is not in a target directory")?;
    for name in WORKSPACE_BINARIES {
        copy_program(&built.join(name), &format!("tests/{name}"))?;
    }
    for name in SYSTEM_PROGRAMS {
        let path = cmd!(
            sh,
            "sh -c 'PATH=/usr/bin:/usr/sbin:/bin:/sbin command -v $0' {name}"
        )
        .read()?;
        copy_program(Path::new(&path), &format!("usr/bin/{name}"))?;
    }
    copy(Path::new("/bin/sh"), "bin/sh")?;
    copy(Path::new("/bin/busybox"), "bin/busybox")?;
    let runsc = install::get_directory("gvisor").join("usr/bin/runsc");
    copy(&runsc, "usr/bin/runsc")?;
    let roots = "/etc/ssl/certs/ca-certificates.crt";
    copy(Path::new(roots), roots)?;
    let modules = find_directory_entry(sh, &kernel.join("lib/modules"), "")?.join("kernel");
    for (index, module) in MODULES.iter().enumerate() {
        copy(&modules.join(module), &format!("modules/{index:02}.ko"))?;
    }

    for directory in ["dev", "proc", "run", "sys", "tmp"] {
        sh.create_dir(root.join(directory))?;
    }
    sh.write_file(root.join("etc/resolv.conf"), "")?;
    sh.write_file(root.join("arguments"), filters.join(" "))?;
    sh.write_file(root.join("init"), INIT_SCRIPT)?;
    Ok(cmd!(sh, "chmod -R a+rx {root}").quiet().run()?)
}

fn build_tests(sh: &Shell) -> Result<PathBuf> {
    let messages = cmd!(sh, "cargo build --locked --bins --test containment")
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let messages = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    messages
        .filter(|message| message["target"]["name"] == "containment")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no containment test")
}

fn find_directory_entry(sh: &Shell, dir: &Path, prefix: &str) -> Result<PathBuf> {
    let matches = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    };
    let found = sh.read_dir(dir)?.into_iter().find(matches);
    found.with_context(|| format!("no {prefix}* in {}", dir.display()))
}
