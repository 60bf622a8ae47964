//! While one sandbox floods the engine, its neighbor loses no request and memory stays bounded.
//!
//! `cargo xtask bench neighbor` measures the neighbor's latency under the same floods.

use std::thread;
use std::time::Duration;

use interceptor_tests::floods::{FLOODS, FloodServers};
use interceptor_tests::*;

use crate::{MIB, build_statement, get_cpu_seconds, post_statement};

/// The documented memory bound for these floods, with the default limits.
const MAX_MEMORY_BYTES: u64 = 384 * MIB as u64;
const FLOOD_DURATION: Duration = Duration::from_secs(1);

/// Sends queries until `is_finished` returns true, 20 on each connection. Returns their number.
fn send_queries(sandbox: &Sandbox, is_finished: impl Fn() -> bool) -> usize {
    let mut query_count = 0;
    while query_count == 0 || !is_finished() {
        let mut client = sandbox.http1(snowflake::HOST);
        for _ in 0..20 {
            let reply = post_statement(&mut client, sandbox, "identity", build_statement(1000));
            assert_eq!(reply.status, 200, "{reply:?}");
            query_count += 1;
            thread::sleep(Duration::from_millis(1));
        }
    }
    query_count
}

#[test]
fn flood_fails_no_neighbor_request_and_memory_is_bounded() {
    let env = TestEnv::new();
    let servers = FloodServers::start(&env);
    let mut engine = Engine::start_with(&env, |serve| {
        serve.args(["--workers", "2"]);
    });
    let neighbor = engine.create_sandbox(&servers.snowflake.write_policy(&env, ""));
    let policy = servers.write_policy(&env);
    let (flooder, idle) = (
        engine.create_sandbox(&policy),
        engine.create_sandbox(&policy),
    );

    // Each process maps the executable, which is several times as large in a debug build.
    let executable_bytes = engine.process().read_memory_bytes("RssFile");
    let mut query_count = 0;
    for flood in &FLOODS {
        let earlier_seconds = get_cpu_seconds(&engine, &flooder);
        thread::scope(|scope| {
            let flooding = scope.spawn(|| flood.run(&env, &flooder, FLOOD_DURATION));
            query_count += send_queries(&neighbor, || flooding.is_finished());
        });
        let (name, peak) = (
            flood.name,
            engine.process().read_peak_growth(executable_bytes),
        );
        assert!(
            peak < MAX_MEMORY_BYTES,
            "peak memory after {name} is {peak} bytes, limit {MAX_MEMORY_BYTES}"
        );
        assert!(
            get_cpu_seconds(&engine, &flooder) > earlier_seconds,
            "{name}"
        );
    }
    assert_eq!(servers.snowflake.server.requests().len(), query_count);
    assert!(get_cpu_seconds(&engine, &idle) < get_cpu_seconds(&engine, &flooder) / 10.0);
    wait_until("the flooder to be served again", || {
        let mut client = flooder.http1(snowflake::HOST);
        let reply = post_statement(&mut client, &flooder, "identity", build_statement(MIB));
        reply.header("proxy-status").is_none()
    });
}
