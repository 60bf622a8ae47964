//! Measures each scenario and returns its rows of the report.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use flate2::bufread::GzDecoder;
use interceptor_tests::{CommandExt, Sandbox};
use nix::sys::resource::UsageWho;

use crate::cases::{self, BULK_BYTES, Case};
use crate::harness::BenchHarness;
use crate::load::{Load, Outcome};
use crate::proxy::{ProxyKind, ProxyUnderTest};
use crate::report::{MAX_LINEAR_GROWTH, Measurements, Row, find_samples};
use crate::samples::{Samples, read_own_cpu_time, to_micros, to_millis};
use crate::time_slice::run_time_sliced;

/// Returns each proxy's CPU time per request, in microseconds.
pub fn measure_cpu_per_request(
    harness: &BenchHarness,
    proxies: &[&ProxyUnderTest],
    case: &Case,
    time: Duration,
) -> Measurements {
    let loads: Vec<_> = (proxies.iter())
        .map(|proxy| Load::with_duration(time, harness, proxy, case))
        .collect();
    // New connections come on a timer, and after a pause they would come in a burst.
    let outcomes = if case.reconnects {
        harness.interleave(&loads, Load::run)
    } else {
        run_time_sliced(&loads, harness.rounds())
    };
    let costs = |runs: Vec<Outcome>| {
        runs.iter()
            .map(|run| to_micros(run.cpu_per_request))
            .collect()
    };
    let kinds = proxies.iter().map(|proxy| proxy.kind);
    kinds.zip(outcomes.into_iter().map(costs)).collect()
}

fn measure_all_proxies(harness: &BenchHarness, case: &Case) -> Measurements {
    measure_cpu_per_request(
        harness,
        &harness.select_proxies(&ProxyKind::PEERS),
        case,
        harness.run_duration(),
    )
}

fn measure_beside_nginx(harness: &BenchHarness, case: &Case) -> Measurements {
    let proxies = harness.select_proxies(&[ProxyKind::Nginx]);
    measure_cpu_per_request(harness, &proxies, case, harness.run_duration())
}

fn measure_engines(harness: &BenchHarness, case: &Case) -> Measurements {
    let proxies = harness.select_proxies(&[]);
    measure_cpu_per_request(harness, &proxies, case, harness.run_duration() / 4)
}

pub fn measure_keep_alive(harness: &BenchHarness) -> Vec<Row> {
    let measurements = measure_all_proxies(harness, &cases::sql_call(1000));
    let title = "CPU per 1 KB call, HTTP/1.1, kept alive (µs)";
    Row::compare_with_peers(title, &measurements, Some([1.25, 1.5]))
}

pub fn measure_http2(harness: &BenchHarness) -> Vec<Row> {
    let measurements = measure_beside_nginx(harness, &cases::http2(1000));
    let title = "CPU per 1 KB call, HTTP/2 (µs)";
    Row::compare_with_peers(title, &measurements, Some([1.7, 2.0]))
}

pub fn measure_handshake(harness: &BenchHarness) -> Vec<Row> {
    let case = Case {
        reconnects: true,
        connections: 1,
        ..cases::sql_call(1000)
    };
    let title = "CPU per new TLS connection and call (µs)";
    Row::compare_with_peers(
        title,
        &measure_all_proxies(harness, &case),
        Some([2.0, 2.0]),
    )
}

pub fn measure_download(harness: &BenchHarness) -> Vec<Row> {
    measure_bulk(harness, "CPU per GiB, download (ms)", &cases::download())
}

pub fn measure_upload(harness: &BenchHarness) -> Vec<Row> {
    measure_bulk(harness, "CPU per GiB, upload (ms)", &cases::upload())
}

fn measure_bulk(harness: &BenchHarness, title: &str, case: &Case) -> Vec<Row> {
    let per_gib = f64::from(1 << 30) / BULK_BYTES as f64 / 1000.0;
    let measurements = measure_all_proxies(harness, case).into_iter();
    let measurements = measurements
        .map(|(kind, samples)| (kind, samples.scale_by(per_gib)))
        .collect();
    Row::compare_with_peers(title, &measurements, Some([1.1, 1.2]))
}

pub fn measure_statement(harness: &BenchHarness) -> Vec<Row> {
    let small = measure_beside_nginx(harness, &cases::sql_call(1_000_000));
    let title = "CPU per 1 MB statement (µs)";
    let mut rows = Row::compare_with_peers(title, &small, Some([1.0, 1.1]));
    let steps = [
        small,
        measure_engines(harness, &cases::sql_call(10_000_000)),
    ];
    let title = "CPU per statement of 1 / 10 MB (µs)";
    rows.push(Row::from_steps(title, &steps, MAX_LINEAR_GROWTH));
    rows
}

pub fn measure_escapes(harness: &BenchHarness) -> Vec<Row> {
    let small = measure_beside_nginx(harness, &cases::escapes(100_000));
    let title = "CPU per 100 KB of JSON dense with escapes (µs)";
    let mut rows = Row::compare_with_peers(title, &small, None);
    let steps = [small, measure_engines(harness, &cases::escapes(1_000_000))];
    let title = "CPU per 0.1 / 1 MB of JSON dense with escapes (µs)";
    rows.push(Row::from_steps(title, &steps, MAX_LINEAR_GROWTH));
    rows
}

pub fn measure_gzip(harness: &BenchHarness) -> Vec<Row> {
    let case = cases::gzip_result(1_000_000);
    let measurements = measure_beside_nginx(harness, &case);
    let row = Row::new("CPU per gzip result of 1 MB inflated (µs)", &measurements);
    let Some(nginx_costs) = find_samples(&measurements, ProxyKind::Nginx) else {
        return vec![row];
    };
    let measure_sum = |_| nginx_costs.median() + measure_inflation(harness, &case.reply);
    let baseline = (0..harness.rounds()).map(measure_sum).collect();
    vec![row.with_baseline("nginx plus one inflation", &baseline, 1.2)]
}

/// Returns the CPU time to inflate `compressed` once on the proxies' core, in microseconds.
fn measure_inflation(harness: &BenchHarness, compressed: &[u8]) -> f64 {
    const REPEAT_COUNT: u32 = 100;
    let mut buffer = vec![0; 64 * 1024];
    harness.on_proxy_cores(1, || {
        let start_time = read_own_cpu_time(UsageWho::RUSAGE_THREAD);
        for _ in 0..REPEAT_COUNT {
            let mut decoder = GzDecoder::new(compressed);
            while decoder.read(&mut buffer).unwrap() > 0 {}
        }
        to_micros((read_own_cpu_time(UsageWho::RUSAGE_THREAD) - start_time) / REPEAT_COUNT)
    })
}

/// No peer can put a token into a body, so this has no baseline.
pub fn measure_login(harness: &BenchHarness) -> Vec<Row> {
    let steps = [1_000, 10_000].map(|size| measure_engines(harness, &cases::login(size)));
    let title = "CPU per gzip login of 1 / 10 KB (µs)";
    vec![Row::from_steps(title, &steps, MAX_LINEAR_GROWTH)]
}

pub fn measure_latency(harness: &BenchHarness) -> Vec<Row> {
    let case = Case {
        connections: 1,
        ..cases::sql_call(1000)
    };
    let direct = ProxyUnderTest::direct(harness);
    let proxies = [&direct]
        .into_iter()
        .chain(harness.select_proxies(&ProxyKind::PEERS));
    let loads: Vec<_> = proxies
        .map(|proxy| Load::with_duration(harness.run_duration() / 2, harness, proxy, &case))
        .collect();
    let results = harness.interleave(&loads, Load::measure_latencies);
    let create_rows = |percent: u8, min_ratios| {
        let fraction = f64::from(percent) / 100.0;
        let added = |runs: &Vec<Samples>| {
            let pairs = runs.iter().zip(&results[0]);
            pairs
                .map(|(run, direct)| run.quantile(fraction) - direct.quantile(fraction))
                .collect()
        };
        let measurements = loads.iter().zip(&results).skip(1);
        let measurements = measurements
            .map(|(load, runs)| (load.proxy.kind, added(runs)))
            .collect();
        let title = format!("Added latency at one connection, p{percent} (µs)");
        Row::compare_with_peers(&title, &measurements, min_ratios)
    };
    let rows = [create_rows(50, Some([1.0, 1.2])), create_rows(99, None)];
    rows.into_iter().flatten().collect()
}

pub fn measure_cores(harness: &BenchHarness) -> Vec<Row> {
    let (case, two_core_engine) = (cases::sql_call(1000), harness.start_engine(2));
    let two_core_proxy = two_core_engine.create_proxy(&harness.write_policy(""));
    let loads = [harness.select_proxies(&[])[0], &two_core_proxy]
        .map(|proxy| Load::with_duration(harness.run_duration() / 2, harness, proxy, &case));
    let results = harness.interleave(&loads, Load::run);
    let rows = ["one core", "two cores"].into_iter().zip(results);
    let rows = rows.map(|(cores, runs)| {
        let rates = runs.iter().map(|run| run.per_second);
        Row::from_samples(format!("1 KB calls a second, {cores}"), rates)
    });
    rows.collect()
}

pub fn measure_guest(harness: &BenchHarness) -> Vec<Row> {
    let (engine, policy) = (harness.engine(), harness.write_policy(""));
    let mut guest = Sandbox::behind_veth(harness.env);
    engine.engine.attach(&mut guest, &policy, &[]);
    let proxies = [
        &engine.create_proxy(&policy),
        &engine.create_proxy_for(guest),
    ];
    let case = cases::sql_call(1000);
    // Both sandboxes share one metered engine, so their runs must not overlap.
    let loads =
        proxies.map(|proxy| Load::with_duration(harness.run_duration() / 2, harness, proxy, &case));
    let results = harness.interleave(&loads, Load::run);
    let placements = ["a cgroup", "a guest behind a veth"];
    let rows = placements.iter().zip(results).map(|(placement, runs)| {
        Row::from_samples(
            format!("CPU per 1 KB call from {placement} (µs)"),
            runs.iter().map(|run| to_micros(run.cpu_per_request)),
        )
    });
    rows.collect()
}

pub fn measure_routes(harness: &BenchHarness) -> Vec<Row> {
    let steps = [100, 1000].map(|count| {
        let route = |number| format!("GET /repos/team-{number}/*/issues/**");
        let routes: Vec<_> = (0..count).rev().map(route).collect();
        let proxy = harness
            .engine()
            .create_proxy(&harness.write_policy(&format!("routes.allow = {routes:?}")));
        let case = cases::api_get("/repos/team-0/app/issues/1", "{}".into());
        measure_cpu_per_request(harness, &[&proxy], &case, harness.run_duration() / 4)
    });
    let title = "CPU per GET under a policy of 100 / 1,000 routes (µs)";
    vec![Row::from_steps(title, &steps, MAX_LINEAR_GROWTH)]
}

pub fn measure_dns(harness: &BenchHarness) -> Vec<Row> {
    // Each is two queries, and a sandbox may send 1,000 a second.
    const LOOKUPS: usize = 90;
    let steps = [100, 1000].map(|count| {
        let hosts: Vec<_> = (0..count)
            .map(|number| format!("host-{number}.example.com"))
            .collect();
        let proxy = harness
            .engine()
            .create_proxy(&harness.write_policy(&format!("[allow]\nhosts = {hosts:?}")));
        harness.compare(&[&proxy], |proxy| {
            let mut names = hosts.iter().step_by(count / 100).take(LOOKUPS);
            let (cpu, found) =
                proxy.measure_cpu(|| names.all(|name| proxy.sandbox.resolve(name).is_some()));
            assert!(found, "a permitted name has no address");
            to_micros(cpu) / LOOKUPS as f64
        })
    });
    let title = "CPU per `getaddrinfo` among 100 / 1,000 allowed hosts (µs)";
    vec![Row::from_steps(title, &steps, MAX_LINEAR_GROWTH)]
}

pub fn measure_websocket(harness: &BenchHarness) -> Vec<Row> {
    const ROUND_TRIPS: u32 = 2000;
    const UPGRADE_HEADERS: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: YmVuY2htYXJrLW5vbmNlLg==\r\n";
    let steps = [1000, 10_000].map(|size| {
        let case = cases::websocket(size);
        harness.origin.set_case(&case);
        harness.compare(&harness.select_proxies(&[ProxyKind::Nginx]), |proxy| {
            let (frame, mut reply) = (case.body("").unwrap(), vec![0; case.reply.len()]);
            let mut socket = proxy.send_head(harness.env, &case, UPGRADE_HEADERS, 101);
            let (cpu, ()) = proxy.measure_cpu(|| {
                for _ in 0..ROUND_TRIPS {
                    socket.get_mut().write_all(&frame).unwrap();
                    socket.read_exact(&mut reply).unwrap();
                    assert!(reply == case.reply, "{} corrupted a frame", proxy.kind);
                }
            });
            to_micros(cpu / ROUND_TRIPS)
        })
    });
    let title = "CPU per WebSocket round trip of 1 KB (µs)";
    let mut rows = Row::compare_with_peers(title, &steps[0], None);
    let title = "CPU per WebSocket round trip of 1 / 10 KB (µs)";
    rows.push(Row::from_steps(title, &steps, MAX_LINEAR_GROWTH));
    rows
}

pub fn measure_run(harness: &BenchHarness) -> Vec<Row> {
    let policy = harness.write_policy("");
    let times = (0..harness.rounds() * 2).map(|_| {
        let started = Instant::now();
        // Waiting directly is more exact than the harness's polling.
        let mut process = harness.on_proxy_cores(2, || {
            harness
                .env
                .run_command(&policy, &[])
                .arg("true")
                .spawn_captured()
        });
        process.child().wait().unwrap();
        let time = started.elapsed();
        let output = process.wait();
        assert!(output.status.success(), "{output:?}");
        to_millis(time)
    });
    let row = Row::from_samples("`interceptor run -- true` (ms)", times);
    vec![row.with_max_value(100.0)]
}
