//! curl and Node under each fault.

use std::thread;
use std::time::Duration;

use interceptor_tests::faults::{Fault, KEEP_ALIVE_TIMEOUT};
use interceptor_tests::{CommandExt, TestEnv, wait_until};

use crate::comparison::{
    Observation, Outcome, Route, assert_no_regression, resample_direct_route, run_on_both_routes,
};
use crate::http_clients::HttpClient::{CurlHttp1, CurlHttp2, NodeFetch, NodeHttp2};
use crate::http_clients::{ClientSettings, HttpClient, HttpFixture};

const CLIENTS: [HttpClient; 4] = [CurlHttp1, CurlHttp2, NodeFetch, NodeHttp2];
const SMALL_POST: Option<usize> = Some(100);
/// Larger than an HTTP/2 stream's initial window.
const LARGE_POST: Option<usize> = Some(512 << 10);
/// Larger than all socket buffers between the client and the server.
const UNBUFFERABLE_POST: Option<usize> = Some(32 << 20);

/// How the request that meets the fault relates to other requests. One more always follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reuse {
    /// It is the first request of its process.
    NewConnection,
    /// It follows another request of the same process.
    ReusedConnection,
    /// It follows another request, and each has its own process. Only the engine can reuse a
    /// connection.
    ProcessPerRequest,
}

type Case = (ClientSettings, Reuse);

/// Returns a case for each client that can meet `fault`, each of `bodies` and each kind of reuse.
/// A GET is sent only on a reused connection, where clients may treat it differently.
fn list_cases(fault: Fault, bodies: &[Option<usize>]) -> Vec<Case> {
    let mut cases = Vec::new();
    for client in CLIENTS {
        if fault.requires_http2() && !client.is_http2() {
            continue;
        }
        for &body_bytes in bodies {
            let settings = ClientSettings::new(client, body_bytes);
            if body_bytes.is_some() {
                cases.push((settings, Reuse::NewConnection));
            }
            cases.push((settings, Reuse::ReusedConnection));
            // Node starts slowly, and the engine can't distinguish it from curl here.
            if !client.is_node() && body_bytes.is_some() {
                cases.push((settings, Reuse::ProcessPerRequest));
            }
        }
    }
    cases
}

/// Returns the observations of a case's requests, of which the last two are the one that meets
/// `fault` and its successor.
fn run_case(fixture: &mut HttpFixture, fault: Fault, (settings, reuse): Case) -> Vec<Observation> {
    let method = (settings.body_bytes).map_or("GET".to_owned(), |size| format!("POST{size}"));
    let label = format!("{fault:?}-{:?}-{method}-{reuse:?}", settings.client);
    let paths = ["before", "fault", "after"].map(|step| format!("/{label}-{step}"));
    fixture.injector.schedule_fault(fault, &paths[1]);
    let observations = match reuse {
        Reuse::NewConnection => fixture.send_requests(settings, &paths[1..]),
        Reuse::ReusedConnection => fixture.send_requests(settings, &paths),
        Reuse::ProcessPerRequest => {
            let mut observations = fixture.send_requests(settings, &paths[..1]);
            observations.extend(fixture.send_requests(settings, &paths[1..2]));
            thread::sleep(settings.interval);
            observations.extend(fixture.send_requests(settings, &paths[2..]));
            observations
        }
    };
    assert!(
        !fixture.injector.has_pending_fault(),
        "{label}: the fault did not occur: {observations:?}"
    );
    fixture
        .environment
        .assert_baseline(&fixture.injector, &label);
    observations
}

/// Runs each case under its fault on both routes, and compares the routes.
fn compare_cases(cases: &[(Fault, Case)]) {
    let run_cases = |env: &TestEnv, route| {
        let mut fixture = HttpFixture::start(env, route, "");
        let observations = (cases.iter()).map(|&(fault, case)| run_case(&mut fixture, fault, case));
        observations.flatten().collect::<Vec<_>>()
    };
    let [mut direct, engine] = run_on_both_routes(run_cases);
    resample_direct_route(&mut direct, &engine, || {
        run_cases(&TestEnv::new(), Route::Direct)
    });
    // The control: without it, a broken direct route would make every comparison pass.
    for observation in direct
        .iter()
        .filter(|observation| observation.label.ends_with("-after"))
    {
        assert_eq!(observation.outcome, Outcome::Completed, "{observation:?}");
    }
    assert_no_regression(&direct, &engine);
}

fn compare_all_clients(fault: Fault, bodies: &[Option<usize>]) {
    let cases = list_cases(fault, bodies).into_iter();
    compare_cases(&cases.map(|case| (fault, case)).collect::<Vec<_>>());
}

macro_rules! define_fault_tests {
    ($($name:ident: $fault:ident, $bodies:expr;)*) => {$(
        #[test]
        fn $name() {
            compare_all_clients(Fault::$fault, &$bodies);
        }
    )*};
}

define_fault_tests! {
    reset_before_handshake_matches_direct: ResetBeforeHandshake, [SMALL_POST];
    reset_after_handshake_matches_direct: ResetAfterHandshake, [SMALL_POST];
    reset_after_head_matches_direct: ResetAfterHead, [None, SMALL_POST];
    reset_after_request_matches_direct: ResetAfterRequest, [None, SMALL_POST];
    close_after_request_matches_direct: CloseAfterRequest, [None, SMALL_POST];
    reset_during_response_matches_direct: ResetDuringResponse, [SMALL_POST];
    close_during_response_matches_direct: CloseDuringResponse, [SMALL_POST];
    goaway_before_request_matches_direct: GoawayBeforeRequest, [None, SMALL_POST, LARGE_POST];
    goaway_after_request_matches_direct: GoawayAfterRequest, [None, SMALL_POST];
    refused_stream_matches_direct: RefuseStream, [None, SMALL_POST, LARGE_POST];
    stream_reset_after_request_matches_direct: ResetStreamAfterRequest, [None, SMALL_POST];
}

/// On a reused connection, curl repeats a request if `recv` reports the reset, but not if `send`
/// does. Which comes first is a race on both routes, so those cases have no result to compare.
#[test]
fn reset_during_body_matches_direct() {
    let cases = list_cases(Fault::ResetDuringBody, &[LARGE_POST]).into_iter();
    let cases = cases
        .filter(|(settings, reuse)| settings.client.is_node() || *reuse != Reuse::ReusedConnection)
        .map(|case| (Fault::ResetDuringBody, case));
    compare_cases(&cases.collect::<Vec<_>>());
}

/// The engine may send a new client's GET on a connection that an earlier client left idle.
#[test]
fn delivered_get_is_not_repeated_for_new_client() {
    let cases = [
        (Fault::ResetAfterRequest, CurlHttp1),
        (Fault::ResetAfterRequest, CurlHttp2),
        (Fault::CloseAfterRequest, CurlHttp1),
        (Fault::CloseAfterRequest, CurlHttp2),
        (Fault::GoawayAfterRequest, CurlHttp2),
        (Fault::ResetStreamAfterRequest, CurlHttp2),
    ];
    compare_cases(&cases.map(|(fault, client)| {
        let settings = ClientSettings::new(client, None);
        (fault, (settings, Reuse::ProcessPerRequest))
    }));
}

/// `curl --retry` repeats a request after a 502, but not after a reset.
#[test]
fn curl_retry_duplicates_no_delivered_post() {
    let cases = [
        (Fault::ResetAfterRequest, CurlHttp1),
        (Fault::ResetAfterRequest, CurlHttp2),
        (Fault::ResetDuringResponse, CurlHttp1),
        (Fault::ResetStreamAfterRequest, CurlHttp2),
    ];
    compare_cases(&cases.map(|(fault, client)| {
        let settings = ClientSettings {
            curl_options: &["--retry", "1"],
            ..ClientSettings::new(client, SMALL_POST)
        };
        (fault, (settings, Reuse::NewConnection))
    }));
}

fn compare_idle_clients(fault: Fault, interval: Duration, cases: &[(HttpClient, Reuse)]) {
    let build_case = |&(client, reuse)| {
        let settings = ClientSettings {
            interval,
            ..ClientSettings::new(client, SMALL_POST)
        };
        (fault, (settings, reuse))
    };
    compare_cases(&cases.iter().map(build_case).collect::<Vec<_>>());
}

#[test]
fn idle_close_loses_no_request() {
    let cases = [
        (CurlHttp1, Reuse::NewConnection),
        (CurlHttp2, Reuse::NewConnection),
        (NodeHttp2, Reuse::NewConnection),
        (NodeFetch, Reuse::NewConnection),
        (CurlHttp1, Reuse::ProcessPerRequest),
        (CurlHttp2, Reuse::ProcessPerRequest),
    ];
    let interval = Duration::from_millis(500);
    compare_idle_clients(Fault::CloseAfterResponse, interval, &cases);
}

#[test]
fn keep_alive_timeout_loses_no_request() {
    let cases = [
        (CurlHttp1, Reuse::NewConnection),
        (NodeFetch, Reuse::NewConnection),
        (CurlHttp1, Reuse::ProcessPerRequest),
    ];
    let interval = KEEP_ALIVE_TIMEOUT + Duration::from_millis(200);
    compare_idle_clients(Fault::KeepAliveTimeout, interval, &cases);
}

/// A new process is unaffected on the direct route, so through the engine its retries must
/// succeed: the stalled connection has to leave the pool.
fn compare_after_stall(client: HttpClient) {
    let settings = ClientSettings {
        curl_options: &["--max-time", "8", "--retry", "2", "--retry-delay", "1"],
        ..ClientSettings::new(client, SMALL_POST)
    };
    let case = (settings, Reuse::ProcessPerRequest);
    compare_cases(&[(Fault::StallAfterResponse, case)]);
}

#[test]
fn stalled_http1_connection_is_replaced() {
    compare_after_stall(CurlHttp1);
}

#[test]
fn stalled_http2_connection_is_replaced() {
    compare_after_stall(CurlHttp2);
}

#[test]
fn goaway_loses_no_concurrent_request() {
    let settings = ClientSettings {
        curl_options: &["--parallel", "--parallel-max", "20"],
        ..ClientSettings::new(CurlHttp2, SMALL_POST)
    };
    let paths: Vec<_> = (0..200).map(|index| format!("/{index}")).collect();
    let [direct, engine] = run_on_both_routes(|env, route| {
        let mut fixture = HttpFixture::start(env, route, "");
        for path in paths.iter().skip(30).step_by(50) {
            fixture
                .injector
                .schedule_fault(Fault::GoawayBeforeRequest, path);
        }
        let observations = fixture.send_requests(settings, &paths);
        // curl alone doesn't repeat every excluded request, so a path may never reach its fault.
        assert!(route == Route::Direct || !fixture.injector.has_pending_fault());
        fixture
            .environment
            .assert_baseline(&fixture.injector, "GOAWAY");
        observations
    });
    assert_no_regression(&direct, &engine);
    for observation in engine {
        assert_eq!(observation.outcome, Outcome::Completed, "{observation:?}");
    }
}

#[test]
fn paused_reader_receives_complete_upload() {
    let fault = Fault::PauseBeforeBody(Duration::from_millis(500));
    let [direct, engine] = run_on_both_routes(|env, route| {
        let mut fixture = HttpFixture::start(env, route, "");
        let observations = CLIENTS.map(|client| {
            let settings = ClientSettings::new(client, Some(8 << 20));
            let path = format!("/{client:?}");
            fixture.injector.schedule_fault(fault, &path);
            fixture.send_requests(settings, &[path])
        });
        fixture
            .environment
            .assert_baseline(&fixture.injector, "a paused upload");
        observations.concat()
    });
    assert!(
        direct
            .iter()
            .all(|observation| observation.outcome == Outcome::Completed)
    );
    assert_no_regression(&direct, &engine);
}

/// Kills `client` while `fault` blocks its POST of `body_bytes`. The engine must release the
/// request under `limits` without the server's help, and serve the next one.
fn compare_killed_client(
    client: HttpClient,
    fault: Fault,
    body_bytes: Option<usize>,
    limits: &str,
) {
    let expected_count = usize::from(fault == Fault::NoResponse);
    let path = format!("/{fault:?}-{client:?}");
    let [direct, engine] = run_on_both_routes(|env, route| {
        let mut fixture = HttpFixture::start(env, route, limits);
        fixture.injector.schedule_fault(fault, &path);
        let settings = ClientSettings::new(client, body_bytes);
        let paths = std::slice::from_ref(&path);
        let process = fixture.build_command(settings, paths).spawn_captured();
        wait_until("the fault", || {
            !fixture.injector.has_pending_fault()
                && fixture.count_deliveries(&path) >= expected_count
        });
        // Lets an upload fill the socket buffers, so that the client's FIN queues behind it.
        thread::sleep(Duration::from_millis(500));
        drop(process);
        // The client's exit must end the request, before the server closes any connection.
        fixture.environment.wait_for_event(&path);
        fixture
            .environment
            .assert_baseline(&fixture.injector, &path);

        let settings = ClientSettings::new(client, SMALL_POST);
        let observations = fixture.send_requests(settings, &[format!("{path}-after")]);
        assert_eq!(fixture.count_deliveries(&path), expected_count, "{path}");
        observations
    });
    assert_eq!(direct[0].outcome, Outcome::Completed, "{path}");
    assert_no_regression(&direct, &engine);
}

/// Runs [`compare_killed_client`] for all clients concurrently, since each waits for a timeout.
fn compare_killed_clients(fault: Fault, body_bytes: Option<usize>, limits: &str) {
    thread::scope(|scope| {
        for client in CLIENTS {
            scope.spawn(move || compare_killed_client(client, fault, body_bytes, limits));
        }
    });
}

#[test]
fn unanswered_request_is_released_when_client_exits() {
    compare_killed_clients(Fault::NoResponse, SMALL_POST, "");
}

#[test]
fn unread_upload_is_released_when_client_exits() {
    let limits = "[limits]\nbody_timeout = '2s'";
    compare_killed_clients(Fault::StallAfterHead, UNBUFFERABLE_POST, limits);
}
