//! Attaching, restoring and ending a guest's sandbox.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::*;
use crate::idle::wait_until_idle;

pub fn list_sandboxes(engine: &Engine) -> Value {
    engine.cli(&["list", "--json"]).assert_success().json()["sandboxes"].take()
}

/// Waits for the end of `sandbox` without an API call, which would make the engine check it.
#[track_caller]
pub fn wait_for_kit_removal(sandbox: &Sandbox) {
    wait_until("the kit's removal", || {
        !sandbox.kit().join("ca.pem").exists()
    });
}

#[track_caller]
fn assert_refused(fixture: &NetworkFixture, guest: &Sandbox, db_address: SocketAddr) {
    for destination in [db_address, EXTERNAL_ADDR] {
        fixture.assert_egress_blocked("TCP", || {
            let error = guest.connect(destination).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            Ok(())
        });
    }
    assert_eq!(guest.resolve(DB), None);
}

fn count_uplinks() -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    table.matches("icpt").count()
}

#[test]
fn guest_is_blocked_while_engine_is_dead_and_resumes() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut guest, _) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let db_address = resolve_db_address(&guest);

    engine.kill();
    wait_until("the uplink's removal", || count_uplinks() == 0);
    assert_refused(&fixture, &guest, db_address);
    engine.restart();
    assert_reaches_db(&guest);
    let status = &list_sandboxes(&engine)[0];
    assert_eq!(status["state"], "attached");
    assert_eq!(status["interface"], "wire1");
}

#[test]
fn guest_keeps_its_connection_across_replacement() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut guest, _) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let connection = guest.connect(resolve_db_address(&guest)).unwrap();
    echo(&connection).unwrap();

    let mut old_engine = engine.start_replacement();
    echo(&connection).unwrap();
    drop(connection);
    assert!(old_engine.wait().status.success());
    assert_reaches_db(&guest);
    assert_eq!(count_uplinks(), 1);
    engine.detach(&guest, &["--release"]);
    echo(&guest.connect(EXTERNAL_ADDR).unwrap()).unwrap();
}

#[test]
fn detached_guest_stays_blocked_until_released() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut guest, _) = fixture.create_guest();
    let policy = fixture.write_policy("");
    engine.attach(&mut guest, &policy, &[]);
    let db_address = resolve_db_address(&guest);
    let connection = guest.connect(db_address).unwrap();
    echo(&connection).unwrap();

    engine.detach(&guest, &[]);
    assert_ne!(echo(&connection).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_refused(&fixture, &guest, db_address);
    engine.restart();
    assert_eq!(list_sandboxes(&engine)[0]["state"], "detached");
    assert_refused(&fixture, &guest, db_address);

    // Another sandbox takes the interface over. Without `--id`, the command is idempotent.
    let mut attach = engine.cli(&["attach", "--interface", "wire1", "--host-network"]);
    let setup = attach.arg("--policy").arg(&policy).assert_success().json();
    assert_eq!(attach.assert_success().json(), setup);
    assert_eq!(list_sandboxes(&engine).as_array().unwrap().len(), 1);
    assert_reaches_db(&guest);
    let id = setup["id"].as_str().unwrap();
    engine.cli(&["detach", id, "--release"]).assert_success();
    echo(&guest.connect(EXTERNAL_ADDR).unwrap()).unwrap();
}

#[test]
fn guest_with_lost_record_stays_blocked_until_released() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let (mut guest, _) = fixture.create_guest();
    engine.attach(&mut guest, &fixture.write_policy(""), &[]);
    let db_address = resolve_db_address(&guest);
    engine.kill();
    std::fs::remove_dir_all(engine.state_dir()).unwrap();
    engine.restart();
    assert_eq!(list_sandboxes(&engine)[0]["state"], "damaged");
    assert_refused(&fixture, &guest, db_address);
    engine.detach(&guest, &["--release"]);
    echo(&guest.connect(EXTERNAL_ADDR).unwrap()).unwrap();
}

#[test]
fn sandbox_ends_with_its_interface_or_filter() {
    let fixture = NetworkFixture::new();
    let mut engine = Engine::start(&fixture.env);
    let [mut first, mut second] = [(); 2].map(|()| fixture.create_guest().0);
    for guest in [&mut first, &mut second] {
        engine.attach(guest, &fixture.write_policy(""), &[]);
    }
    wait_until_idle(&mut engine);
    run_ip_batch(&fixture.env, None, "link delete wire1");
    wait_for_kit_removal(&first);
    assert_reaches_db(&second);

    let mut tc = fixture.env.command("tc");
    (tc.args(["qdisc", "delete", "dev", "wire2", "clsact"])).assert_success();
    wait_for_kit_removal(&second);
    assert_eq!(list_sandboxes(&engine), json!([]));
}

/// The namespaces are clones: their interfaces have the same names, indexes and addresses.
#[test]
fn api_attaches_interfaces_in_other_namespaces() {
    let fixture = NetworkFixture::new();
    let (env, mut engine) = (&fixture.env, Engine::start(&fixture.env));
    let create_guest = |name: &str| {
        let (host_side, guest) = (Sandbox::new(env), Sandbox::new(env));
        let netns = guest.netns().unwrap().display();
        let commands = format!("link add wire up type veth peer name eth0 index 50 netns {netns}");
        run_ip_batch(env, host_side.netns(), &commands);
        let commands = "link set eth0 up
                        address add 10.0.0.2/30 dev eth0
                        route add default via 10.0.0.1";
        run_ip_batch(env, guest.netns(), commands);
        let body = json!({
            "policy": { "allow": { "hosts": [name] } },
            "placement": { "netns": host_side.netns(), "interface": "wire" },
        });
        let response = engine.call_api("PUT", &format!("/v1/sandboxes/{name}"), Some(&body));
        assert_eq!(response.status, 200, "{}", response.text());
        (host_side, guest)
    };
    let names = ["first.example.com", "second.example.com"];
    let guests = names.map(create_guest);
    engine.restart();
    for (name, (_, guest)) in names.iter().zip(&guests) {
        let target = format!("192.0.2.1:{PORT}");
        _ = guest.connect(target.parse().unwrap()).map(|it| echo(&it));
        (engine.audit())
            .wait_for(|event| event["sandbox"] == *name && event["decision"] == "rejected");
    }

    let [(first_host_side, _), (second_host_side, _)] = guests;
    wait_until_idle(&mut engine);
    let certificate = engine.state_dir().join(format!("kits/{}/ca.pem", names[0]));
    assert!(certificate.exists());
    drop(first_host_side);
    wait_until("the kit's removal", || !certificate.exists());
    let sandboxes = list_sandboxes(&engine);
    assert_eq!(sandboxes.as_array().unwrap().len(), 1);
    assert_eq!(sandboxes[0]["netns"], json!(second_host_side.netns()));
}

#[test]
fn failed_attach_leaves_filters_of_ended_sandbox() {
    let env = TestEnv::new();
    let (engine, host_side) = (Engine::start(&env), Sandbox::new(&env));
    run_ip_batch(&env, host_side.netns(), "tuntap add tap0 mode tap");
    let netns = std::fs::File::open(host_side.netns().unwrap()).unwrap();
    let other_path = format!("/proc/{}/fd/{}", std::process::id(), netns.as_raw_fd());
    let attach = |netns: Value, kit: Value| {
        let placement = json!({ "netns": netns, "interface": "tap0" });
        let body = json!({ "policy": {}, "placement": placement, "kit": kit });
        engine.call_api("PUT", "/v1/sandboxes/guest", Some(&body))
    };
    let has_filter = || {
        let mut tc = env.command("nsenter");
        tc.arg(format!("--net={other_path}"));
        tc.args(["tc", "filter", "show", "dev", "tap0", "ingress"]);
        tc.assert_success().stdout.contains("interceptor-")
    };
    let unwritable_kit = json!({ "dir": "/proc/kit" });
    assert_ne!(
        attach(json!(other_path), unwritable_kit.clone()).status,
        200
    );
    assert!(!has_filter());

    assert_eq!(attach(json!(host_side.netns()), json!({})).status, 200);
    drop(host_side);
    assert_eq!(list_sandboxes(&engine), json!([]));
    let response = attach(json!(other_path), unwritable_kit);
    assert!(response.text().contains("kit_unwritable"), "{response:?}");
    assert!(has_filter());
}

#[test]
fn attach_refuses_interface_that_would_not_contain_guest() {
    let fixture = NetworkFixture::new();
    let (env, policy) = (&fixture.env, fixture.write_policy(""));
    let (engine, other_engine) = (Engine::start(env), Engine::start(env));
    let (mut guest, _) = fixture.create_guest();
    let commands = "link add bridge0 type bridge
                    link add port0 master bridge0 type veth peer name peer0
                    tuntap add tun0 mode tun";
    run_ip_batch(env, None, commands);
    let mut tc = env.command("tc");
    (tc.args(["qdisc", "add", "dev", "peer0", "ingress"])).assert_success();
    engine.attach(&mut guest, &policy, &[]);

    let guest_netns = format!("--netns={}", guest.netns().unwrap().display());
    let host = "--host-network";
    for (engine, name, network, expected_message) in [
        (&engine, "missing", host, "has no interface \"missing\""),
        (&engine, "a-name-that-is-too-long", host, "1 to 15 bytes"),
        (
            &engine,
            "wire1",
            "--netns=/etc/resolv.conf",
            "not a network namespace",
        ),
        (&engine, "lo", host, "not a tap or a veth"),
        (&engine, "tun0", host, "not a tap or a veth"),
        (&engine, "port0", host, "port of a bridge"),
        (&engine, "peer0", host, "`ingress` qdisc"),
        (&engine, "eth0", &guest_netns, "default route"),
        (&engine, "wire1", host, "detach that sandbox first"),
        (&other_engine, "wire1", host, "of another engine"),
    ] {
        let mut attach = engine.cli(&["attach", "--interface", name, network]);
        let stderr = attach.arg("--policy").arg(&policy).assert_failure().stderr;
        assert!(stderr.contains(expected_message), "{name}: {stderr}");
    }
    assert_eq!(list_sandboxes(&engine).as_array().unwrap().len(), 1);
    assert_reaches_db(&guest);
}
