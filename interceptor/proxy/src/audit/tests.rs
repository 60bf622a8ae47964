use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;
use crate::base::refusal::Reason;

struct Fixture {
    directory: TempDir,
    path: PathBuf,
    log: AuditLog,
    recorder: AuditRecorder,
}

fn create_identity() -> SandboxIdentity {
    SandboxIdentity {
        id: "box".into(),
        subject: Some("alice".into()),
        labels: [("team".into(), "data".into())].into(),
    }
}

impl Fixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("audit.log");
        let log = AuditLog::new(Some(open_log_file(&path)), None).unwrap();
        let recorder = log.create_recorder(&create_identity(), 5);
        Self {
            directory,
            path,
            log,
            recorder,
        }
    }

    fn record_refusal(&self, kind: EventKind, host: &str, reason: Reason) {
        let refusal = Some(&reason.with_message("no"));
        self.recorder.record(&Event {
            kind,
            host,
            refusal,
            ..Event::default()
        });
    }

    fn flush_and_read(&self) -> Vec<Record<'static>> {
        self.log.flush();
        read_records(&self.path)
    }
}

pub(super) fn open_log_file(path: &Path) -> LogFile {
    let (path, mut options) = (path.to_owned(), File::options());
    options.read(true).append(true).create(true);
    LogFile::new(move || options.open(&path)).unwrap()
}

fn read_records(path: &Path) -> Vec<Record<'static>> {
    let text = fs::read_to_string(path).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn create_request(path: &str) -> Event<'_> {
    Event {
        service: Some("billing"),
        host: "billing.example.com",
        method: "GET",
        path,
        decision: Decision::Injected,
        injected_at: Some("header X-Api-Key"),
        status: Some(200),
        duration: Duration::from_micros(1500),
        request_bytes: 3,
        response_bytes: 4,
        ..Event::default()
    }
}

fn count_events(records: &[Record<'_>]) -> u64 {
    records.iter().map(|record| record.count.unwrap_or(1)).sum()
}

pub(super) fn wait_until(description: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "timed out waiting for: {description}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn writer_flushes_without_request_then_parks() {
    let fixture = Fixture::new();
    fixture
        .recorder
        .record(&create_request("/invoices?signature=secret"));
    wait_until("a line", || {
        fs::read(&fixture.path).unwrap().ends_with(b"\n")
    });
    let line = fs::read_to_string(&fixture.path).unwrap();
    assert_eq!(
        line.split_once("Z\",").unwrap().1,
        concat!(
            r#""sandbox":"box","subject":"alice","labels":{"team":"data"},"kind":"request","#,
            r#""service":"billing","host":"billing.example.com","method":"GET","path":"/invoices","#,
            r#""decision":"injected","reason":null,"injected_at":"header X-Api-Key","status":200,"#,
            r#""duration_ms":1.5,"request_bytes":3,"response_bytes":4}"#,
            "\n"
        )
    );
    wait_until("the writer to park", || {
        !fixture
            .log
            .writer
            .shared
            .is_writer_awake
            .load(Ordering::SeqCst)
    });
    fixture.recorder.record(&create_request("/again"));
    wait_until("a second line", || {
        fs::read(&fixture.path).unwrap().len() > line.len()
    });
}

#[test]
fn events_are_ordered_across_threads() {
    let fixture = Fixture::new();
    let paths: Vec<_> = (0..200).map(|index| format!("/{index}")).collect();
    for pair in paths.chunks(2) {
        fixture.recorder.record(&create_request(&pair[0]));
        thread::scope(|scope| {
            drop(scope.spawn(|| fixture.recorder.record(&create_request(&pair[1]))))
        });
    }
    let logged_paths: Vec<_> = fixture
        .flush_and_read()
        .into_iter()
        .map(|record| record.path)
        .collect();
    assert_eq!(logged_paths, paths);
}

#[test]
fn rotation_under_load_preserves_all_lines() {
    let fixture = Fixture::new();
    let get_rotated_path = |index| fixture.directory.path().join(format!("audit.{index}"));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..3000).for_each(|_| fixture.recorder.record(&create_request("/"))));
        }
        for index in 0..5 {
            fs::rename(&fixture.path, get_rotated_path(index)).unwrap();
            fixture.log.reopen();
            wait_until("a new file", || fixture.path.exists());
        }
    });
    let current_line_count = fixture.flush_and_read().len();
    let rotated_line_count: usize = (0..5)
        .map(|index| read_records(&get_rotated_path(index)).len())
        .sum();
    assert_eq!(rotated_line_count + current_line_count, 9000);
    assert_eq!(fixture.recorder.counters().injected, 9000);
    assert_eq!(
        fixture
            .log
            .sum_counters()
            .events(EventKind::Request, Decision::Injected),
        9000
    );
}

#[test]
fn repeated_lookups_are_aggregated_and_flushed_periodically() {
    let fixture = Fixture::new();
    (0..500).for_each(|_| {
        fixture.record_refusal(EventKind::Lookup, "a.example", Reason::HostNotAllowed)
    });
    wait_until("a count", || {
        fs::read_to_string(&fixture.path).unwrap().contains("count")
    });
    let records = fixture.flush_and_read();
    assert_eq!(records[0].count, None);
    assert_eq!(count_events(&records), 500);
    assert!(records.len() < 100);
}

#[test]
fn refusal_flood_is_aggregated_without_hiding_security_events() {
    let fixture = Fixture::new();
    for index in 0..5000 {
        fixture.record_refusal(
            EventKind::Request,
            &format!("{index}.example"),
            Reason::HostNotAllowed,
        );
    }
    fixture.record_refusal(
        EventKind::Request,
        "misused.example",
        Reason::PlaceholderMisuse,
    );
    fixture.record_refusal(EventKind::Request, "echo.example", Reason::SecretReflected);
    let records = fixture.flush_and_read();
    assert_eq!(count_events(&records), 5002);
    assert!(records.len() < 1000);
    for host in ["misused.example", "echo.example"] {
        assert!(
            records
                .iter()
                .any(|record| record.host == host && record.count.is_none())
        );
    }
    assert_eq!(
        fixture.log.sum_counters().refusals(Reason::HostNotAllowed),
        5000
    );
}

#[test]
fn log_recovers_from_write_errors_without_losing_events() {
    let fixture = Fixture::new();
    fs::remove_file(&fixture.path).unwrap();
    fs::create_dir(&fixture.path).unwrap();
    fixture.recorder.record(&create_request("/before"));
    wait_until("unwritable", || !fixture.recorder.is_writable());
    fixture.recorder.record(&create_request("/in-flight"));
    (0..50).for_each(|_| {
        fixture.record_refusal(EventKind::Request, "a.example", Reason::LimitExceeded)
    });
    fs::remove_dir(&fixture.path).unwrap();
    wait_until("writable", || fixture.recorder.is_writable());
    let records = fixture.flush_and_read();
    assert_eq!(
        (&*records[0].path, &*records[1].path),
        ("/before", "/in-flight")
    );
    assert_eq!(count_events(&records), 52);
}

#[test]
fn buffer_is_bounded_while_writes_block() {
    let (reader, writer) = std::io::pipe().unwrap();
    let pipe = File::from(OwnedFd::from(writer));
    let log_file = LogFile::new(move || pipe.try_clone()).unwrap();
    let log = AuditLog::new(Some(log_file), None).unwrap();
    let recorder = log.create_recorder(&create_identity(), 5);
    let path = "/".repeat(1000);
    (0..30_000).for_each(|_| recorder.record(&create_request(&path)));
    wait_until("unwritable", || !recorder.is_writable());
    assert!(
        log.writer.shared.buffers.lock_local().lines.byte_count()
            < super::recorder::MAX_BUFFER_BYTES + 4096
    );

    let mut lines = BufReader::new(reader).lines();
    let mut event_count = 0;
    while event_count < 30_000 {
        event_count +=
            count_events(&[serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap()]);
    }
    assert_eq!(event_count, 30_000);
    wait_until("writable", || recorder.is_writable());
}

#[test]
fn partial_last_line_is_terminated_on_reopen() {
    let fixture = Fixture::new();
    fs::write(&fixture.path, "{\"time\":").unwrap();
    fixture.log.reopen();
    fixture.log.flush();
    assert_eq!(fs::read_to_string(&fixture.path).unwrap(), "{\"time\":\n");
}

#[test]
fn refusals_are_counted_and_observed_without_log_file() {
    let log = AuditLog::new(None, None).unwrap();
    let (sender, hosts) = mpsc::channel();
    log.set_refusal_observer(move |event| sender.send(event.host.to_owned()).unwrap());
    let recorder = log.create_recorder(&create_identity(), 5);
    recorder.record(&create_request("/"));
    let refusal = Some(&Reason::HostNotAllowed.with_message("no"));
    recorder.record(&Event {
        host: "a.example",
        refusal,
        ..Event::default()
    });
    assert_eq!(hosts.try_iter().collect::<Vec<_>>(), ["a.example"]);
    assert_eq!(
        (recorder.counters().injected, recorder.counters().rejected),
        (1, 1)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn record_round_trips_as_one_bounded_printable_line(text in "(?s).{0,3000}") {
        let refusal = Reason::MalformedRequest.with_message(text.clone()).with_remedy(&*text);
        let event = Event { host: &text, method: &text, refusal: Some(&refusal), ..create_request(&text) };
        let (identity, mut line) = (create_identity(), Vec::new());
        let record = Record { time: std::time::UNIX_EPOCH, count: Some(2), ..Record::new(&identity, &event) };
        record.write(&mut line).unwrap();
        prop_assert!(line.len() < 8192);
        prop_assert_eq!(line.pop(), Some(b'\n'));
        prop_assert!(line.iter().all(|byte| matches!(byte, b' '..=b'~')));
        prop_assert_eq!(serde_json::from_slice::<Record<'_>>(&line).unwrap(), record);
    }
}
