//! Repeated faults leak no descriptor, memory or quota.

use interceptor_tests::TestEnv;
use interceptor_tests::faults::Fault;

use crate::comparison::{Outcome, Route};
use crate::http_clients::{ClientSettings, HttpClient, HttpFixture};

const FAULTS: [Fault; 10] = [
    Fault::ResetAfterHead,
    Fault::ResetDuringBody,
    Fault::ResetAfterRequest,
    Fault::CloseAfterRequest,
    Fault::ResetDuringResponse,
    Fault::CloseDuringResponse,
    Fault::GoawayBeforeRequest,
    Fault::GoawayAfterRequest,
    Fault::RefuseStream,
    Fault::ResetStreamAfterRequest,
];
const WARM_UP_REPETITION_COUNT: usize = 5;
const REPETITION_COUNT: usize = 40;
const BODY_BYTES: usize = 60 << 10;
/// Less than the bodies of one fault's repetitions.
const MEMORY_TOLERANCE_BYTES: u64 = 2 << 20;
/// Less than `REPETITION_COUNT`, so that a leaked slot makes the last request fail.
const LIMITS: &str = "[limits]\nconnections = 16\nstreams = 16";

/// Applies each fault to `repetition_count` requests, in each HTTP version.
fn repeat_faults(fixture: &mut HttpFixture, repetition_count: usize) {
    for client in [HttpClient::CurlHttp1, HttpClient::CurlHttp2] {
        let settings = ClientSettings::new(client, Some(BODY_BYTES));
        for fault in FAULTS {
            if fault.requires_http2() && !client.is_http2() {
                continue;
            }
            let label = format!("{fault:?}-{client:?}-{repetition_count}");
            let paths: Vec<_> = (0..repetition_count)
                .map(|index| format!("/{label}-{index}"))
                .collect();
            for path in &paths {
                fixture.injector.schedule_fault(fault, path);
            }
            let observations = fixture.send_requests(settings, &paths);
            assert!(!fixture.injector.has_pending_fault(), "{observations:#?}");
            fixture
                .environment
                .assert_baseline(&fixture.injector, &label);
            let last = fixture.send_requests(settings, &[format!("/{label}-after")]);
            assert_eq!(last[0].outcome, Outcome::Completed, "{label}");
        }
    }
}

#[test]
fn repeated_faults_leak_no_resource() {
    let env = TestEnv::new();
    let mut fixture = HttpFixture::start(&env, Route::Engine, LIMITS);
    repeat_faults(&mut fixture, WARM_UP_REPETITION_COUNT);
    let baseline_bytes = fixture.environment.measure_memory().unwrap();
    repeat_faults(&mut fixture, REPETITION_COUNT);
    let memory_bytes = fixture.environment.measure_memory().unwrap();
    println!("resident memory: {baseline_bytes} bytes before, {memory_bytes} bytes after");
    assert!(memory_bytes <= baseline_bytes + MEMORY_TOLERANCE_BYTES);
}
