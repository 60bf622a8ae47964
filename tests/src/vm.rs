//! A Linux guest under qemu, without KVM. It has BusyBox, curl and a shell on its serial console.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;

use serde_json::Value;

use crate::{CommandExt, Process, TestEnv, programs};

const BUILD_SCRIPT: &str = r#"
mkdir -p bin dev etc modules proc
cp /bin/busybox /usr/bin/curl bin
ldd /usr/bin/curl | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory .
for name in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci \
    failover net_failover virtio_net; do
    find "$KERNEL/lib/modules" -name "$name.ko" -exec cp {} modules \; -printf '%f\n' >> etc/modules
done
cp --parents --recursive "$KIT" .
echo nameserver 192.0.2.53 > etc/resolv.conf
chmod +x init
find . | cpio --quiet --create --format=newc > ../initramfs
"#;

const INIT_SCRIPT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in $(cat /etc/modules); do insmod "/modules/$module"; done
ip address add 10.0.0.2/30 dev eth0
ip link set eth0 up
ip route add default via 10.0.0.1
while read -r variable; do export "$variable"; done < /environment
stty -echo -onlcr
echo "<ready>"
while read -r command; do eval "$command" 2>&1 < /dev/null; echo "<done>"; done
"#;

/// A running guest. Dropping it kills qemu.
pub struct VirtualMachine(Process);

impl VirtualMachine {
    /// The guest's tap, in the test's network namespace.
    pub const TAP: &str = "tap0";
    /// The tap's address.
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

    /// Creates [`Self::TAP`], as an orchestrator does before it calls `attach`.
    pub fn create_tap(env: &TestEnv) {
        let (tap, gateway) = (Self::TAP, Self::GATEWAY);
        let script = format!(
            "ip tuntap add {tap} mode tap; ip address add {gateway}/30 dev {tap}; ip link set {tap} up"
        );
        env.command("sh").args(["-ec", &script]).assert_success();
    }

    /// Boots a guest with the kit and the variables in `setup`, which is the output of `attach`.
    pub fn boot(env: &TestEnv, setup: &Value) -> Self {
        let variables = setup["env"].as_object().unwrap().iter();
        let lines = variables.map(|(name, value)| format!("{name}={}\n", value.as_str().unwrap()));
        env.write("vm/root/environment", lines.collect::<String>());
        env.write("vm/root/init", INIT_SCRIPT);
        let kernel = programs::dir("vm-kernel");
        (env.command("sh").args(["-ec", BUILD_SCRIPT]))
            .env("KERNEL", &kernel)
            .env("KIT", setup["kit"].as_str().unwrap())
            .current_dir(env.path("vm/root"))
            .assert_success();

        let network = format!("tap,ifname={},script=no,model=virtio-net-pci", Self::TAP);
        let mut qemu = env.command("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-cpu", "qemu64,+rdrand", "-m", "256"])
            .args(["-display", "none", "-serial", "stdio", "-no-reboot"])
            // The timer check fails when the host's CPUs are busy.
            .args([
                "-append",
                "console=ttyS0 loglevel=1 no_timer_check panic=-1",
            ])
            .args(["-nic", &network, "-kernel"])
            .arg(find_kernel_image(&kernel))
            .arg("-initrd")
            .arg(env.path("vm/initramfs"))
            .stdin(Stdio::piped());
        let mut process = qemu.spawn_captured();
        process.wait_for_output("<ready>\n");
        Self(process)
    }

    /// Runs the one-line shell `command` as the guest's root, and returns its stdout and stderr.
    pub fn run_command(&mut self, command: &str) -> String {
        const END_MARKER: &str = "<done>\n";
        let start = self.0.stdout().len();
        writeln!(self.0.child().stdin.as_mut().unwrap(), "{command}").unwrap();
        (self.0).wait_until(command, |qemu| qemu.stdout()[start..].ends_with(END_MARKER));
        let output = self.0.stdout();
        output[start..output.len() - END_MARKER.len()].to_owned()
    }
}

fn find_kernel_image(package_directory: &Path) -> std::path::PathBuf {
    let mut entries = package_directory.join("boot").read_dir().unwrap().flatten();
    let image = entries.find(|entry| entry.file_name().to_string_lossy().starts_with("vmlinuz"));
    image.expect("the kernel's package has no image").path()
}
