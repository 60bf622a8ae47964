//! The proxy process of a running engine: its confinement, and what survives its death.

use std::fs;

use interceptor_tests::snowflake::{RawDriver, Snowflake};
use interceptor_tests::*;
use nix::sys::signal::Signal;

use crate::fixture::*;

#[track_caller]
fn assert_confined(proxy_id: u32) {
    let user_id = 0x7000_0000 + proxy_id;
    let user_ids = format!("{user_id}\t").repeat(4);
    for thread in fs::read_dir(format!("/proc/{proxy_id}/task")).unwrap() {
        // A thread of the blocking pool may have ended.
        let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else {
            continue;
        };
        let get_field = |name: &str| {
            let mut lines = status.lines();
            lines.find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
        };
        for name in ["Uid", "Gid"] {
            assert_eq!(get_field(name), Some(user_ids.trim()), "{status}");
        }
        for name in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_eq!(get_field(name), Some("0000000000000000"), "{status}");
        }
        let fields = ["Groups", "NoNewPrivs", "Seccomp"].map(get_field);
        assert_eq!(fields, ["", "1", "2"].map(Some), "{status}");
    }
    assert!(fs::exists(format!("/proc/{proxy_id}/root/etc/nsswitch.conf")).unwrap());
    assert!(!fs::exists(format!("/proc/{proxy_id}/root/etc/passwd")).unwrap());
}

#[test]
fn proxy_restart_and_replacement_need_no_spare_descriptor_per_sandbox() {
    const SANDBOX_COUNT: usize = 30;
    let env = TestEnv::new();
    let (server, mut engine) = (api::start_server(&env), Engine::start(&env));
    let policy = api::write_policy(&env, "", &[&server]);
    let sandboxes = [(); SANDBOX_COUNT].map(|()| engine.create_sandbox(&policy));
    let assert_all_served = || {
        for sandbox in &sandboxes {
            assert_eq!(sandbox.http1(api::HOST).get("/").text(), "hello");
        }
    };
    let supervisor_id = engine.process().id();
    let open_count = fs::read_dir(format!("/proc/{supervisor_id}/fd"))
        .unwrap()
        .count();
    // Each sandbox has two sockets.
    let limit = format!("--nofile={}:", open_count + SANDBOX_COUNT);
    let mut prlimit = env.command("prlimit");
    (prlimit.args([format!("--pid={supervisor_id}"), limit])).assert_success();

    let proxy_id = engine.process().get_proxy_id();
    engine.process().signal_proxy(Signal::SIGKILL);
    wait_until("the proxy to die", || !is_process_running(proxy_id));
    assert_all_served();
    engine.replace();
    assert_all_served();
}

#[test]
fn proxy_of_serve_is_confined_and_dies_with_supervisor() {
    let env = TestEnv::new();
    let (fixture, mut engine) = (ControlFixture::new(&env), Engine::start(&env));
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let proxy_id = engine.process().get_proxy_id();
    assert_confined(proxy_id);

    // A stopped process can't notice that its channel has closed.
    engine.process().signal_proxy(Signal::SIGSTOP);
    engine.kill();
    wait_until("the proxy to die", || !is_process_running(proxy_id));
    assert!(!stream.read_to_end().contains("last"));
    fixture.assert_blocked(&sandbox);
}

#[test]
fn proxy_of_run_is_confined_and_dies_with_supervisor() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut run = env.run_command(&fixture.write_policy(), &[]);
    let script = format!("curl --silent https://{HOST}/; exec sleep 600");
    let mut run = run.args(["sh", "-c", &script]).spawn_captured();
    run.wait_until("the response", |run| run.stdout() == "hello");
    let proxy_id = run.get_proxy_id();
    assert_confined(proxy_id);

    run.signal(Signal::SIGKILL);
    wait_until("the proxy to die", || !is_process_running(proxy_id));
}

#[test]
fn sessions_revocations_counters_and_audit_events_survive_proxy_crash() {
    let env = TestEnv::new();
    let (fixture, account) = (ControlFixture::new(&env), Snowflake::start(&env));
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let analyst = engine.create_sandbox(&account.write_policy(&env, ""));
    let session = RawDriver::logged_in(&analyst).session;
    let token_file = env.write("revoked-token", TOKEN);
    let revoked =
        engine.create_sandbox(&fixture.write_policy_with(r#"token = { file = "revoked-token" }"#));
    fs::remove_file(token_file).unwrap();
    wait_for_revocation(|| try_get(&revoked, "/"));
    let count_injected = |engine: &Engine| {
        let status = engine.call_api("GET", &format_sandbox_url(&sandbox), None);
        status.json()["counters"]["injected"].clone()
    };
    fixture.assert_served(&sandbox, TOKEN);
    wait_until("the first count", || count_injected(&engine) == 1);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");

    let old_proxy_id = engine.process().get_proxy_id();
    engine.process().signal_proxy(Signal::SIGKILL);
    assert!(!fixture.can_connect_directly(&sandbox));
    assert!(!stream.read_to_end().contains("last"));
    wait_until("the proxy to die", || !is_process_running(old_proxy_id));

    fixture.assert_served(&sandbox, TOKEN);
    assert_confined(engine.process().get_proxy_id());
    let mut driver = RawDriver {
        session,
        ..RawDriver::connect(&analyst)
    };
    assert_eq!(driver.select("SELECT CURRENT_USER()"), "ALICE");
    get(&revoked, "/").assert_refused("credential_unavailable");
    engine.audit().wait_for(|event| event["path"] == "/stream");
    wait_until("the second count", || count_injected(&engine) == 2);
    engine.detach(&analyst, &[]);
    assert_eq!(account.open_session_count(), 0);
}
