//! The engine as a system service: readiness, signals, health and metrics.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use interceptor_tests::*;
use nix::sys::signal::Signal;

use crate::fixture::*;

#[test]
fn sigterm_drains_in_flight_requests() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start_with(&env, |serve| _ = serve.args(["--drain-timeout", "1h"]));
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");
    let mut idle = sandbox.http1(HOST);
    idle.get("/");

    engine.process().signal(Signal::SIGTERM);
    wait_until("the control socket to be removed", || {
        !engine.socket().exists()
    });
    assert!(engine.process().is_running());
    fixture.finish_streams();
    assert!(stream.read_to_end().contains("last"));

    assert!(engine.process().wait().status.success());
    assert!(engine.audit().text().contains("/stream"));
    fixture.assert_blocked(&sandbox);
    engine.restart();
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn sigterm_serves_other_sandboxes_until_earlier_streams_end() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start_with(&env, |serve| _ = serve.args(["--drain-timeout", "1h"]));
    let [streaming, other] = [(); 2].map(|()| engine.create_sandbox(&fixture.write_policy()));
    let earlier_stream = StreamingRequest::open_stream(&streaming, "/stream");
    let mut idle_connection = other.tls(HOST, &[]).unwrap();
    idle_connection
        .conn
        .complete_io(&mut idle_connection.sock)
        .unwrap();

    engine.process().signal(Signal::SIGTERM);
    let closed = idle_connection.read(&mut [0]).map_err(|error| error.kind());
    assert!(
        matches!(closed, Ok(0) | Err(ErrorKind::UnexpectedEof)),
        "{closed:?}"
    );
    fixture.assert_served(&other, TOKEN);
    let later_stream = StreamingRequest::open_stream(&other, "/stream");
    drop(earlier_stream);

    assert!(engine.process().wait().status.success());
    assert!(!later_stream.read_to_end().contains("last"));
    assert_eq!(engine.audit().text().matches("/stream").count(), 2);
}

#[test]
fn sigterm_ends_streams_after_drain_timeout() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start_with(&env, |serve| _ = serve.args(["--drain-timeout", "100ms"]));
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let stream = StreamingRequest::open_stream(&sandbox, "/stream");

    assert!(engine.stop().status.success());
    assert!(!stream.read_to_end().contains("last"));
    assert!(engine.audit().text().contains("/stream"));
}

#[test]
fn sighup_reopens_audit_log_without_losing_events() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&fixture.write_policy());
    let (log, rotated) = (engine.audit(), AuditLog::new(env.path("audit.1")));

    get(&sandbox, "/before");
    fs::rename(log.path(), rotated.path()).unwrap();
    get(&sandbox, "/between");
    engine.process().signal(Signal::SIGHUP);
    wait_until("the new audit log", || log.path().exists());
    get(&sandbox, "/after");
    log.wait_for(|event| event["path"] == "/after");

    assert!(engine.stop().status.success());
    assert_eq!(rotated.events().len() + log.events().len(), 3);
}

#[test]
fn serve_notifies_service_manager_of_ready_and_stopping() {
    let env = TestEnv::new();
    let address = env.path("notify.sock");
    let manager = UnixDatagram::bind(&address).unwrap();
    manager.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let receive_notification = || {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length])
            .trim()
            .to_owned()
    };

    let mut serve = env
        .interceptor(&["serve"])
        .env("NOTIFY_SOCKET", &address)
        .spawn_captured();
    assert_eq!(receive_notification(), "READY=1");
    env.interceptor(&["list"]).assert_success();
    serve.signal(Signal::SIGTERM);
    assert_eq!(receive_notification(), "STOPPING=1");
    assert!(serve.wait().status.success());
}

#[test]
fn serve_refuses_shared_or_world_writable_directories() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);

    let same_state = engine.cli(&["serve"]).assert_failure();
    assert!(
        same_state.stderr.contains("another engine"),
        "{same_state:?}"
    );
    let same_pins = env
        .interceptor(&["serve", "--pin-dir"])
        .arg(engine.pin_dir())
        .assert_failure();
    assert!(same_pins.stderr.contains("--pin-dir"), "{same_pins:?}");
    let shared = env.path("shared");
    fs::create_dir(&shared).unwrap();
    fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
    let open_state = env
        .interceptor(&["serve", "--state-dir"])
        .arg(shared)
        .assert_failure();
    assert!(open_state.stderr.contains("chmod"), "{open_state:?}");

    assert_eq!(get_state(&engine, &sandbox).unwrap(), "attached");
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn metrics_listener_serves_only_metrics_and_health() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let disk = env.create_unprivileged_dir("disk");
    let mut mount = env.command("mount");
    mount
        .args(["-t", "tmpfs", "-o", "size=64k", "tmpfs"])
        .arg(&disk)
        .assert_success();
    let mut serve = env.interceptor(&["serve", "--metrics-listen", "127.0.0.1:9464"]);
    let mut serve = serve
        .arg("--audit-log")
        .arg(disk.join("audit.jsonl"))
        .spawn_captured();
    serve.wait_for_output("ready on");
    let mut sandbox = fixture.create_unattached_sandbox();
    let mut attach = env.interceptor(&["attach", "--host-network", "--policy"]);
    attach
        .arg(fixture.write_policy())
        .arg("--kit")
        .arg(sandbox.kit());
    let setup = attach
        .arg("--cgroup")
        .arg(sandbox.cgroup().path())
        .assert_success();
    sandbox.set_env(&setup.json()["env"]);

    let prometheus = Sandbox::on_host_network(&env);
    let fetch = |path: &str| prometheus.curl(&[&format!("http://127.0.0.1:9464{path}")]);
    assert_eq!(fetch("/health").status, 200);
    let metrics = fetch("/metrics").text();
    assert!(
        metrics.contains("interceptor_sandboxes{state=\"attached\"} 1\n"),
        "{metrics}"
    );
    assert_error(&fetch("/v1/sandboxes"), 403, "forbidden");

    assert!(fs::write(disk.join("padding"), [0; 64 << 11]).is_err());
    wait_until("the health check to fail", || {
        get(&sandbox, "/");
        fetch("/health").status == 503
    });
    assert_error(&fetch("/health"), 503, "unavailable");
    fs::remove_file(disk.join("padding")).unwrap();
    wait_until("the health check to pass", || {
        fetch("/health").status == 200
    });
}
