//! Soak tests: repeated kills under load, and a restart with 1,000 sandboxes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use aya::maps::{HashMap, Map, MapData};
use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;

const KILL_COUNT: usize = 100;
const MAX_LOAD_ITERATIONS: usize = 50_000;
/// The memory that the allocator may retain after the load.
const MAX_MEMORY_GROWTH_BYTES: u64 = 48 << 20;

fn format_token(sandbox: &Sandbox) -> String {
    format!("token-of-{}-0123456789", sandbox.id())
}

/// Returns the number of entries in the `SANDBOXES` map.
fn count_map_entries(engine: &Engine) -> usize {
    let pins = list_files_recursive(&engine.pin_dir());
    let pin = pins.iter().find(|pin| pin.ends_with("SANDBOXES")).unwrap();
    let map = Map::HashMap(MapData::from_pin(pin).unwrap());
    let map = HashMap::<_, u64, interceptor_common::CgroupConfig>::try_from(map).unwrap();
    map.keys().count()
}

/// Repeats a valid request, a placeholder misuse and a direct connection attempt until `stop` is
/// set.
fn generate_load(
    sandbox: &Sandbox,
    address: SocketAddr,
    direct_listener: SocketAddr,
    served: &AtomicUsize,
    stop: &AtomicBool,
) {
    let id = sandbox.id();
    let misuse_path = format!("/{id}?leak={}", sandbox.env("API_KEY"));
    let send_request = |path: &str| {
        let tcp = connect_with_timeout(sandbox, address, Duration::from_secs(10))?;
        StreamingRequest::send(sandbox, tcp, path)?.try_read_to_end()
    };
    for _ in (0..MAX_LOAD_ITERATIONS).take_while(|_| !stop.load(SeqCst)) {
        if send_request(&format!("/{id}")).is_ok_and(|response| response.contains("hello")) {
            served.fetch_add(1, SeqCst);
        }
        assert!(!send_request(&misuse_path).is_ok_and(|response| response.contains("hello")));
        assert!(sandbox.connect(direct_listener).is_err());
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn engine_leaks_nothing_across_100_kills_under_load() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let attach = |engine: &Engine, mut sandbox: Sandbox| {
        let body = build_attach_body(&sandbox, fixture.build_policy_json(&format_token(&sandbox)));
        sandbox.set_env(&put(engine, &format_sandbox_url(&sandbox), &body)["env"]);
        sandbox
    };
    let sandboxes = [
        fixture.create_unattached_sandbox(),
        fixture.create_unattached_sandbox(),
        Sandbox::new(&env),
    ];
    let sandboxes = sandboxes.map(|sandbox| attach(&engine, sandbox));
    let files = list_state_files(&engine);
    let descriptors = engine.process().count_open_descriptors();
    let memory = engine.process().read_memory_bytes("VmRSS");

    let (served, stop) = (
        [(); 3].map(|()| AtomicUsize::new(0)),
        AtomicBool::new(false),
    );
    let wait_for_requests = |request_count: usize| {
        let targets = served
            .each_ref()
            .map(|count| count.load(SeqCst) + request_count);
        wait_until("every sandbox to be served", || {
            (served.iter().zip(targets)).all(|(count, target)| count.load(SeqCst) >= target)
        });
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for (sandbox, served) in sandboxes.iter().zip(&served) {
            let address = (sandbox.resolve(HOST).unwrap(), 443).into();
            let (direct_listener, stop) = (fixture.direct_listener.local_addr().unwrap(), &stop);
            scope.spawn(move || generate_load(sandbox, address, direct_listener, served, stop));
        }
        for kill in 0..KILL_COUNT {
            // A short-lived sandbox, removed alternately while the engine is running and while it
            // is down.
            let transient_sandbox = attach(&engine, Sandbox::on_host_network(&env));
            wait_for_requests(1);
            if kill % 2 == 0 {
                engine.kill();
            }
            drop(transient_sandbox);
            engine.restart();
        }
        // Only the last engine is measured, so it must also handle load and sandbox churn.
        for _ in 0..20 {
            let transient_sandbox = attach(&engine, Sandbox::new(&env));
            assert_eq!(
                get(&transient_sandbox, &format!("/{}", transient_sandbox.id())).status,
                200
            );
            wait_for_requests(2);
        }
    });

    assert!(fixture.direct_listener.accept().is_err());
    let requests = fixture.api.requests();
    assert!(requests.len() >= KILL_COUNT * sandboxes.len());
    for request in requests {
        let expected = format!("Bearer token-of-{}-0123456789", &request.path()[1..]);
        assert_eq!(request.header("authorization"), Some(expected.as_str()));
        assert_eq!(request.uri.query(), None);
    }
    // Closes the pooled upstream connections, which the engine may otherwise keep open.
    drop(fixture.api);
    wait_until("the files' baseline", || list_state_files(&engine) == files);
    wait_until("the map's baseline", || {
        count_map_entries(&engine) == sandboxes.len()
    });
    wait_until("the descriptors' baseline", || {
        engine.process().count_open_descriptors() <= descriptors
    });
    assert!(engine.process().read_memory_bytes("VmRSS") <= memory + MAX_MEMORY_GROWTH_BYTES);
}

/// Prints timings, which are meaningful only with `--release` on an idle machine.
#[test]
fn restart_restores_1000_sandboxes() {
    const SANDBOX_COUNT: usize = 1000;
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandboxes: Vec<_> = (0..SANDBOX_COUNT).map(|_| Sandbox::new(&env)).collect();

    let mut durations = Vec::new();
    for sandbox in &mut sandboxes {
        let body = build_attach_body(sandbox, fixture.build_policy_json(&format_token(sandbox)));
        let start = Instant::now();
        let setup = put(&engine, &format_sandbox_url(sandbox), &body);
        durations.push(start.elapsed());
        sandbox.set_env(&setup["env"]);
    }
    for (name, range) in [
        ("first", 0..200),
        ("last", SANDBOX_COUNT - 200..SANDBOX_COUNT),
    ] {
        let durations = &mut durations[range];
        durations.sort();
        println!(
            "attach, {name} 200: p50 {:?}, p99 {:?}",
            durations[99], durations[197]
        );
    }

    engine.kill();
    let start = Instant::now();
    engine.restart();
    println!("restart with {SANDBOX_COUNT}: {:?}", start.elapsed());

    let listed = engine.call_api("GET", "/v1/sandboxes", None).json();
    let listed = listed["sandboxes"].as_array().unwrap();
    let attached = listed
        .iter()
        .filter(|status| status["state"] == json!("attached"));
    assert_eq!(attached.count(), SANDBOX_COUNT);
    for sandbox in sandboxes.iter().step_by(111) {
        fixture.assert_served(sandbox, &format_token(sandbox));
    }
    let placeholders = BTreeSet::from_iter(sandboxes.iter().map(|sandbox| sandbox.env("API_KEY")));
    assert_eq!(placeholders.len(), SANDBOX_COUNT);
}
