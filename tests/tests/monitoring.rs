//! The audit log, `interceptor logs` and the metrics.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use interceptor_tests::api::{self, HOST, TOKEN};
use interceptor_tests::*;
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

fn get_example_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../examples/monitoring")
        .join(name)
}

fn send_misused_placeholder(sandbox: &Sandbox) {
    let reply = sandbox
        .http1(HOST)
        .call("POST", "/notes", &[], sandbox.env("API_KEY").to_owned());
    reply.assert_refused("placeholder_misuse");
}

fn filter_requests(log: &str) -> impl Iterator<Item = &str> {
    log.lines()
        .filter(|line| line.contains(r#""kind":"request""#))
}

fn fetch_metrics(engine: &Engine) -> String {
    engine.call_api("GET", "/metrics", None).text()
}

#[test]
fn request_logs_one_event_without_secret_or_query() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let options = ["--subject", "alice", "--label", "team=data"];
    engine.attach(
        &mut sandbox,
        &api::write_policy(&env, "", &[&server]),
        &options,
    );

    let bearer = [("authorization", &*api::bearer_header(&sandbox))];
    sandbox
        .http2(HOST)
        .call("PUT", "/orders?signature=private", &bearer, "abc");
    sandbox.http1(HOST).get("/public");
    send_misused_placeholder(&sandbox);
    let foreign = [("authorization", "Bearer someone-elses")];
    sandbox.http1(HOST).call("GET", "/foreign", &foreign, "");
    engine.audit().wait_for_count(4, |_| true);
    engine.stop();

    let mut events = engine.audit().events();
    events.sort_by_key(|event| event["path"].to_string());
    let outcomes: Vec<_> = events
        .iter()
        .map(|event| json!([event["path"], event["decision"], event["reason"]]))
        .collect();
    assert_eq!(
        outcomes,
        [
            json!(["/foreign", "rejected", "foreign_credential"]),
            json!(["/notes", "rejected", "placeholder_misuse"]),
            json!(["/orders", "injected", null]),
            json!(["/public", "forwarded", null]),
        ]
    );
    let expected = json!({
        "sandbox": sandbox.id(), "subject": "alice", "labels": { "team": "data" }, "service": "api",
        "host": HOST, "method": "PUT", "status": 200, "request_bytes": 3, "response_bytes": 5,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&events[2][field], value, "{field}");
    }
    assert!(events[2]["injected_at"].is_string());
    for sensitive_text in [TOKEN, "private", "someone-elses"] {
        assert!(
            !engine.audit().text().contains(sensitive_text),
            "{sensitive_text}"
        );
    }
}

#[test]
fn cancelled_request_is_logged() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST]).respond_with_async(|_| std::future::pending());
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));

    let mut stream = sandbox.tls(HOST, &[]).unwrap();
    let bearer = api::bearer_header(&sandbox);
    let request =
        format!("DELETE /all HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: {bearer}\r\n\r\n");
    raw_io::send(&mut stream, &request);
    wait_until("the request to arrive", || !server.requests().is_empty());
    drop(stream);
    let event = engine.audit().wait_for(|event| event["path"] == "/all");
    assert_eq!(event["decision"], "injected");
}

#[test]
fn full_audit_disk_blocks_requests_and_loses_no_event() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let disk = env.create_unprivileged_dir("disk");
    mount(
        Some("tmpfs"),
        &disk,
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=1m"),
    )
    .unwrap();
    let log = engine.audit();
    fs::remove_file(log.path()).unwrap();
    std::os::unix::fs::symlink(disk.join("audit.jsonl"), log.path()).unwrap();
    let mut sent_count = 1;
    api::get(&sandbox, "/");
    log.wait_for(|_| true);

    fs::write(disk.join("padding"), vec![0; 2 << 20]).unwrap_err();
    let refusal = wait_for("a refusal", || {
        sent_count += 1;
        Some(api::get(&sandbox, "/")).filter(|reply| reply.status != 200)
    });
    assert!(refusal.text().contains("audit log"), "{refusal:?}");
    let delivered_count = server.requests().len();
    assert_ne!(api::get(&sandbox, "/").status, 200);
    sent_count += 1;
    assert_eq!(server.requests().len(), delivered_count);
    assert!(fetch_metrics(&engine).contains("interceptor_audit_log_writable 0"));
    assert_eq!(engine.call_api("GET", "/health", None).status, 503);
    wait_until("only whole lines", || log.text().ends_with('\n'));

    fs::remove_file(disk.join("padding")).unwrap();
    wait_until("service to resume", || {
        sent_count += 1;
        api::get(&sandbox, "/").status == 200
    });
    engine.stop();
    let events = log.events();
    assert_eq!(sum_event_counts(&events), sent_count);
    let injected = events
        .iter()
        .filter(|event| event["decision"] == "injected");
    assert_eq!(injected.count(), server.requests().len());
}

#[test]
fn logrotate_loses_no_event_in_file_or_logs_follow() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let log = engine.audit();
    let (path, pid) = (log.path().display(), engine.process().id());
    let config = format!("{path} {{\nrotate 9\ncreate\npostrotate\nkill -HUP {pid}\nendscript\n}}");
    let mut logrotate = env.command("logrotate");
    logrotate
        .args(["--force", "--state", "/dev/null"])
        .arg(env.write("logrotate.conf", config));
    let mut follower = engine.cli(&["logs", "--follow", "--json"]).spawn_captured();

    let mut client = sandbox.http1(HOST);
    let mut sent_count = 0;
    let mut send = || {
        assert_eq!(client.get(&format!("/{sent_count}")).status, 200);
        sent_count += 1;
        sent_count
    };
    for _ in 0..3 {
        wait_until("a line in the new file", || {
            send() > 0 && !log.text().is_empty()
        });
        let expected_count = send();
        follower.wait_until("`logs` to catch up", |process| {
            filter_requests(&process.stdout()).count() == expected_count
        });
        let mut rotation = logrotate.spawn_captured();
        wait_until("logrotate", || send() > 0 && !rotation.is_running());
        assert!(rotation.wait().status.success());
    }
    engine.stop();

    let paths = |text: &str| -> BTreeSet<_> {
        let events = filter_requests(text).map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.map(|event| event["path"].to_string()).collect()
    };
    let files = [".3", ".2", ".1", ""].map(|end| fs::read_to_string(format!("{path}{end}")));
    let written = files.map(Result::unwrap).concat();
    assert_eq!(
        (filter_requests(&written).count(), paths(&written).len()),
        (sent_count, sent_count)
    );
    follower.wait_until("`logs` to show every event", |process| {
        process.stdout() == written
    });
}

#[test]
fn logs_command_shows_refusal_reason() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let mut engine = Engine::start(&env);
    let policy = api::write_policy(&env, "", &[&server]);
    let (first, second) = (
        engine.create_sandbox(&policy),
        engine.create_sandbox(&policy),
    );
    api::get(&first, "/orders");
    send_misused_placeholder(&first);
    for _ in 0..20 {
        assert_eq!(
            second.resolve("elsewhere.example.com."),
            Some(REFUSED_ADDRESS)
        );
    }
    second
        .connect("192.0.2.9:22".parse().unwrap())
        .map(|mut stream| raw_io::read_to_close(&mut stream))
        .ok();
    engine
        .audit()
        .wait_for(|event| event["kind"] == "connection");
    engine.stop();
    let logs = |options: &[&str]| engine.cli(&["logs"]).args(options).assert_success().stdout;

    let refused = logs(&["--sandbox", first.id(), "--decision", "rejected"]);
    let line = format!(
        "Z {} rejected  POST {HOST}/notes placeholder_misuse: ",
        first.id()
    );
    assert!(
        refused.contains(&line) && refused.lines().count() == 1,
        "{refused}"
    );
    assert_eq!(logs(&["--reason", "placeholder_misuse"]), refused);
    assert!(logs(&["--decision", "injected"]).contains("GET api.example.com/orders 200 in "));
    assert_eq!(logs(&["--subject", "nobody"]), "");

    let blocked = logs(&["--sandbox", second.id()]);
    for expected_text in [
        "lookup elsewhere.example.com",
        " times)",
        "to allow it",
        "connection 192.0.2.9",
    ] {
        assert!(
            blocked.contains(expected_text),
            "no {expected_text:?} in:\n{blocked}"
        );
    }
    let log_text = engine.audit().text();
    assert_eq!(logs(&["--json"]), log_text);
    assert_eq!(
        logs(&["--json", "-n", "1"]).trim(),
        log_text.lines().last().unwrap()
    );

    let forged = log_text.replace("/orders", r"/\u001b[2J\n");
    let copy = env.write("copy.jsonl", format!("half a line\n{forged}"));
    let output = logs(&["--audit-log", copy.to_str().unwrap()]);
    assert_eq!(output.lines().count(), log_text.lines().count());
    assert!(!output.contains('\x1b'));
    let missing = env
        .interceptor(&["logs", "--state-dir", "missing"])
        .assert_failure();
    assert!(missing.stderr.contains("--state-dir"), "{missing:?}");
}

#[test]
fn promtool_accepts_metrics_and_example_alerts() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let engine = Engine::start_with(&env, |serve| {
        serve.args(["--metrics-listen", "127.0.0.1:9464"]);
    });
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    api::get(&sandbox, "/");
    send_misused_placeholder(&sandbox);
    engine.audit().wait_for_count(2, |_| true);

    let scrape = ["--silent", "--fail", "http://127.0.0.1:9464/metrics"];
    let page = env.command("curl").args(scrape).assert_success().stdout;
    for line in [
        r#"interceptor_events_total{kind="request",decision="injected"} 1"#,
        r#"interceptor_refusals_total{reason="placeholder_misuse"} 1"#,
        r#"interceptor_sandboxes{state="attached"} 1"#,
    ] {
        assert!(page.contains(line), "no {line} in:\n{page}");
    }
    let alerts = fs::read_to_string(get_example_path("alerts.yml")).unwrap();
    let series = alerts
        .split([' ', '(', '['])
        .filter(|word| word.starts_with("interceptor_"));
    for series in series {
        assert!(
            page.contains(&format!("\n{series} ")),
            "an alert uses {series}, which is not exported"
        );
    }

    let promtool = || env.command(programs::dir("prometheus").join("usr/bin/promtool"));
    let page = File::open(env.write("metrics.txt", page)).unwrap();
    promtool()
        .args(["check", "metrics"])
        .stdin(page)
        .assert_success();
    promtool()
        .args(["check", "rules"])
        .arg(get_example_path("alerts.yml"))
        .assert_success();
    promtool()
        .args(["test", "rules"])
        .arg(get_example_path("alerts.test.yml"))
        .assert_success();
}
