//! A process that gets a packet socket or a tap in an attached cgroup ends its sandbox.

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::process::Stdio;

use interceptor_tests::*;

use crate::fixture::*;
use crate::guest_frames::open_packet_socket;
use crate::guest_lifecycle::{list_sandboxes, wait_for_kit_removal};
use crate::idle::wait_until_idle;

/// Creates the tap `name` in the calling thread's namespace.
#[expect(unsafe_code, reason = "`TUNSETIFF` has no safe wrapper")]
fn open_tap(name: &str) -> File {
    use nix::libc::{IFF_TAP, IFNAMSIZ, TUNSETIFF, ifreq, ioctl};
    let device = File::open("/dev/net/tun").unwrap();
    let mut request = [0; size_of::<ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[IFNAMSIZ..][..2].copy_from_slice(&(IFF_TAP as u16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`.
    let result = unsafe { ioctl(device.as_raw_fd(), TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0);
    device
}

/// Starts an unprivileged process in `sandbox` that has `descriptor` open.
fn start_holder(sandbox: &Sandbox, descriptor: impl Into<Stdio>) -> Process {
    let mut holder = sandbox.shell("echo started; exec sleep 600");
    let mut holder = holder.stdin(descriptor).spawn_captured();
    holder.wait_for_output("started");
    holder
}

#[track_caller]
fn assert_detached(engine: &Engine, sandbox: &Sandbox, expected_detail: &str) {
    let path = format!("/v1/sandboxes/{}", sandbox.id());
    let status = engine.call_api("GET", &path, None).json();
    assert_eq!(status["state"], "detached");
    let detail = status["detail"].as_str().unwrap();
    assert!(
        detail.contains(expected_detail) && detail.contains("--interface"),
        "{detail}"
    );
}

#[test]
fn cgroup_with_packet_socket_is_disconnected_and_not_reported_attached() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    let send_outside_cgroup =
        || run_in_netns(&sandbox, || echo(&TcpStream::connect(EXTERNAL_ADDR)?));

    // An operator's packet capture is outside the cgroup.
    let packet_socket = run_in_netns(&sandbox, || open_packet_socket("eth0"));
    assert_reaches_db(&sandbox);
    assert_eq!(list_sandboxes(&engine)[0]["state"], "attached");
    fixture.assert_egress_allowed("the namespace's link", send_outside_cgroup);

    let _runtime = start_holder(&sandbox, packet_socket);
    assert_detached(&engine, &sandbox, "set down");
    fixture.assert_egress_blocked("the namespace's link", send_outside_cgroup);
}

#[test]
fn cgroup_with_tap_is_not_reported_attached() {
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    for mut sandbox in fixture.create_sandbox_per_network_mode() {
        engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
        let tap = match sandbox.netns() {
            Some(_) => run_in_netns(&sandbox, || open_tap("tap0")),
            None => open_tap("tap0"),
        };
        // A tap in a namespace with no way out, as rootless containers have.
        let inner_tap = run_in_netns(&Sandbox::new(&fixture.env), || open_tap("inner"));
        let _control = start_holder(&sandbox, inner_tap);
        let path = format!("/v1/sandboxes/{}", sandbox.id());
        assert_eq!(
            engine.call_api("GET", &path, None).json()["state"],
            "attached"
        );

        let _vmm = start_holder(&sandbox, tap);
        assert_detached(&engine, &sandbox, "a tap");
    }
}

#[test]
fn idle_engine_detects_bypass_from_kernel_events() {
    let fixture = NetworkFixture::new();
    let (mut engine, policy) = (Engine::start(&fixture.env), fixture.write_policy(""));
    let [own_network, host_network] = fixture.create_sandbox_per_network_mode();
    let [with_child, control] = [(); 2].map(|()| fixture.create_routed_sandbox().0);
    let mut sandboxes = [own_network, host_network, with_child, control];
    for sandbox in &mut sandboxes {
        engine.attach(sandbox, &policy, &[]);
        assert_reaches_db(sandbox);
    }
    let [own_network, host_network, with_child, control] = &sandboxes;
    let child_cgroup = with_child.cgroup().child("child");
    let open_socket = |sandbox| run_in_netns(sandbox, || open_packet_socket("eth0"));
    wait_until_idle(&mut engine);

    let _runtime = start_holder(own_network, open_socket(own_network));
    wait_for_kit_removal(own_network);
    let _runtime = start_holder(host_network, open_packet_socket("lo"));
    wait_for_kit_removal(host_network);
    assert_detached(&engine, host_network, "until you stop it");

    // No watched file changes here, so the only event is gVisor's removal of the address.
    let mut runtime = child_cgroup.command("sh");
    runtime.args(["-c", "echo started; exec sleep 600"]);
    let mut runtime = runtime.stdin(open_socket(with_child)).spawn_captured();
    runtime.wait_for_output("started");
    run_ip_batch(&fixture.env, with_child.netns(), "address flush dev eth0");
    wait_for_kit_removal(with_child);

    assert_reaches_db(control);
}

#[test]
fn restarted_engine_detects_bypass_that_began_while_it_was_down() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut sandbox, _) = fixture.create_routed_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(""), &[]);
    engine.kill();
    let _runtime = start_holder(
        &sandbox,
        run_in_netns(&sandbox, || open_packet_socket("eth0")),
    );
    engine.restart();
    wait_for_kit_removal(&sandbox);
    assert_detached(&engine, &sandbox, "set down");
}

#[test]
fn process_with_net_raw_is_checked_until_it_opens_packet_socket() {
    /// Longer than the checks that follow the entry of an unprivileged process.
    const DELAY_SECONDS: &str = "10";
    let fixture = NetworkFixture::new();
    let engine = Engine::start(&fixture.env);
    let sandbox = engine.create_sandbox(&fixture.write_policy(""));
    let mut runtime = sandbox.root_command("sh");
    runtime.args(["-c", r#"sleep "$0"; exec "$1" hold packet"#, DELAY_SECONDS]);
    let _runtime = (runtime.arg(programs::find_workspace_binary("escape"))).spawn_captured();
    wait_for_kit_removal(&sandbox);
    assert_detached(&engine, &sandbox, "set down");
}
