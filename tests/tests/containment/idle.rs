//! An idle engine has no timer.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use interceptor_tests::*;
use nix::sys::signal::Signal;

use crate::fixture::*;

/// Longer than the longest delay between two checks of a sandbox, or before its counters are saved.
const IDLE_DURATION: Duration = Duration::from_millis(5500);

/// Returns the sum over all threads of the supervisor and the proxy.
fn count_context_switches(engine: &mut Engine) -> u64 {
    let process_ids = engine.process().list_engine_ids().into_iter();
    let threads = process_ids.flat_map(|id| fs::read_dir(format!("/proc/{id}/task")).unwrap());
    let statuses: String = threads
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
        .collect();
    let counts = (statuses.lines()).filter_map(|line| line.split_once("ctxt_switches:\t"));
    counts.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

/// Waits until no thread of `engine` has run for [`IDLE_DURATION`], so that it has no pending check.
#[track_caller]
pub fn wait_until_idle(engine: &mut Engine) {
    const SAMPLE_COUNT: u32 = 20;
    wait_until("a period without a context switch", || {
        let initial_count = count_context_switches(engine);
        (0..SAMPLE_COUNT).all(|_| {
            sleep(IDLE_DURATION / SAMPLE_COUNT);
            count_context_switches(engine) == initial_count
        })
    });
}

#[test]
fn idle_engine_makes_no_context_switch() {
    let fixture = NetworkFixture::new();
    let (mut engine, policy) = (Engine::start(&fixture.env), fixture.write_policy(""));
    let mut sandboxes = Vec::from(fixture.create_sandbox_per_network_mode());
    sandboxes.push(fixture.create_guest().0);
    for sandbox in &mut sandboxes {
        engine.attach(sandbox, &policy, &["--ttl", "1h"]);
        assert_reaches_db(sandbox);
    }
    wait_until_idle(&mut engine);

    let idle_count = count_context_switches(&mut engine);
    sandboxes.iter().for_each(assert_reaches_db);
    wait_until("a context switch", || {
        count_context_switches(&mut engine) != idle_count
    });
}

#[test]
fn revocation_kills_stalled_proxy_of_idle_engine() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let token_file = env.write("token", api::TOKEN);
    let service =
        "[service.api]\nhosts = ['api.example.com']\ninject = 'bearer'\ntoken.file = 'token'";
    let _sandbox = engine.create_sandbox(&env.write_policy(service, &[]));
    wait_until_idle(&mut engine);
    let proxy_id = engine.process().get_proxy_id();
    engine.process().signal_proxy(Signal::SIGSTOP);

    fs::remove_file(token_file).unwrap();
    wait_until("the proxy to die", || !is_process_running(proxy_id));
}
