//! Thousands of sandboxes on one engine.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use interceptor_tests::snowflake::{ACCOUNT, HOST};
use interceptor_tests::{Engine, NOBODY, Sandbox};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::cases::{self, Case};
use crate::harness::BenchHarness;
use crate::load::Load;
use crate::origin::TOKEN;
use crate::proxy::{MeteredEngine, ProxyUnderTest};
use crate::report::{Row, to_measurements};
use crate::samples::{Samples, to_micros, to_millis};
use crate::scenarios::measure_cpu_per_request;

/// A cost counts as independent of the sandbox count up to this ratio, which allows for noise.
const MAX_SCALING_RATIO: f64 = 1.2;
/// The engine has closed the upstream connections that it opened early by then.
const IDLE_DELAY: Duration = Duration::from_secs(42);
const IDLE_SAMPLE_DURATION: Duration = Duration::from_secs(15);
/// The number of sandboxes, at each end of the attach order, whose first call is measured.
const FIRST_CALL_COUNT: usize = 50;

fn get_sandbox_counts(harness: &BenchHarness) -> (usize, usize) {
    match harness.options.quick {
        true => (100, 200),
        false => (1000, 5000),
    }
}

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let (base_count, max_count) = get_sandbox_counts(harness);
    let mut rows = Vec::new();
    let baseline_proxy = attach(harness, harness.engine(), Sandbox::new(harness.env)).1;

    let mut metered = harness.start_engine(1);
    let first = attach(harness, &metered, Sandbox::new(harness.env)).1;
    let sandboxes: Vec<_> = (1..max_count).map(|_| Sandbox::new(harness.env)).collect();
    let before = (
        metered.engine.process().read_memory_bytes("RssAnon"),
        read_kernel_memory(),
    );
    let (times, idle_proxies): (Vec<_>, Vec<_>) = sandboxes
        .into_iter()
        .map(|sandbox| attach(harness, &metered, sandbox))
        .unzip();
    sleep(IDLE_DELAY);
    let after = (
        metered.engine.process().read_memory_bytes("RssAnon"),
        read_kernel_memory(),
    );
    let kib_per_sandbox = |before: u64, after: u64| {
        [after.saturating_sub(before) as f64 / 1024.0 / idle_proxies.len() as f64]
    };
    let (idle_cpu, ()) = first.measure_cpu(|| sleep(IDLE_SAMPLE_DURATION));
    let idle_cpu = to_micros(idle_cpu) / IDLE_SAMPLE_DURATION.as_secs_f64();

    rows.extend([
        Row::from_samples(
            format!("Engine memory per idle sandbox, of {max_count} (KiB)"),
            kib_per_sandbox(before.0, after.0),
        )
        .with_max_value(64.0),
        Row::from_samples(
            format!("Kernel memory per idle sandbox, of {max_count} (KiB)"),
            kib_per_sandbox(before.1, after.1),
        ),
        Row::from_samples(
            format!("CPU with {max_count} idle sandboxes (µs a second)"),
            [idle_cpu],
        )
        .with_max_value(0.0),
    ]);
    rows.extend(create_attach_rows(&times, base_count));
    rows.push(measure_first_calls(harness, &idle_proxies));

    let (case, time) = (cases::sql_call(1000), harness.run_duration() / 2);
    let costs = measure_cpu_per_request(harness, &[&baseline_proxy, &first], &case, time);
    let steps: Vec<_> = costs.into_iter().map(|cost| vec![cost]).collect();
    let title = format!("CPU per 1 KB call with 1 / {max_count} sandboxes (µs)");
    rows.push(Row::from_steps(title, &steps, MAX_SCALING_RATIO));
    // Skips the engine's cleanup of each sandbox.
    metered.engine.kill();
    rows
}

fn measure_first_calls(harness: &BenchHarness, proxies: &[ProxyUnderTest]) -> Row {
    let case = Case {
        connections: 1,
        ..cases::sql_call(1000)
    };
    let measure_first_call =
        |proxy| to_micros(Load::minimal(harness, proxy, &case).run().cpu_per_request);
    let (mut oldest_costs, mut newest_costs) = (Vec::new(), Vec::new());
    for (oldest, newest) in proxies
        .iter()
        .zip(proxies.iter().rev())
        .take(FIRST_CALL_COUNT)
    {
        oldest_costs.push(measure_first_call(oldest));
        newest_costs.push(measure_first_call(newest));
    }
    let title = "CPU for the first call of the oldest / newest sandboxes (µs)";
    let steps = [oldest_costs, newest_costs].map(to_measurements);
    Row::from_steps(title, &steps, MAX_SCALING_RATIO)
}

fn create_attach_rows(times: &[f64], base_count: usize) -> [Row; 2] {
    let windows = [0, base_count].map(|start| times[start..][..base_count / 2].to_vec());
    let late_p99 = Samples::from_iter(windows[1].clone()).quantile(0.99);
    let title = "`attach` through the API";
    [
        Row::from_steps(
            format!("{title} with 0 / {base_count} sandboxes, p50 (ms)"),
            &windows.map(to_measurements),
            MAX_SCALING_RATIO,
        ),
        Row::from_samples(
            format!("{title} with {base_count} sandboxes, p99 (ms)"),
            [late_p99],
        )
        .with_max_value(5.0),
    ]
}

/// Attaches `sandbox`, and returns the duration of the call in milliseconds.
fn attach(
    harness: &BenchHarness,
    metered: &MeteredEngine,
    mut sandbox: Sandbox,
) -> (f64, ProxyUnderTest) {
    let request = json!({
        "policy": {
            "service": { "snowflake": { "account": ACCOUNT, "token": { "value": TOKEN } } },
            "upstream": {
                "ca_file": harness.env.path("test-ca.pem"),
                "connect_to": { HOST: harness.origin.server().address() },
            },
        },
        "kit": { "dir": sandbox.kit(), "owner": NOBODY },
        "placement": { "cgroup": sandbox.cgroup().path(), "netns": sandbox.netns() },
    });
    let started = Instant::now();
    let reply = metered.engine.call_api(
        "PUT",
        &format!("/v1/sandboxes/{}", sandbox.id()),
        Some(&request),
    );
    let time = to_millis(started.elapsed());
    assert!(reply.status < 300, "{reply:?}");
    sandbox.set_env(&reply.json()["env"]);
    (time, metered.create_proxy_for(sandbox))
}

/// Measures how long sandboxes are blocked when the engine or its proxy ends, and a replacement.
pub fn measure_restart(harness: &BenchHarness) -> Vec<Row> {
    let (base_count, _) = get_sandbox_counts(harness);
    let (mut metered, mut live) = (harness.start_engine(1), Vec::new());
    let case = Case {
        connections: 1,
        ..cases::sql_call(1000)
    };
    let rows = [base_count / 10, base_count].map(|count| {
        live.resize_with(count, || {
            attach(harness, &metered, Sandbox::new(harness.env)).1
        });
        let times = (0..harness.rounds()).map(|_| {
            metered.engine.kill();
            let started = Instant::now();
            harness.on_proxy_cores(1, || metered.engine.restart());
            let time = to_millis(started.elapsed());
            Load::minimal(harness, &live[count - 1], &case).run();
            time
        });
        Row::from_samples(format!("Restart with {count} sandboxes (ms)"), times)
            .with_max_value(1000.0)
    });
    let mut measure_event = |title: &str, cause_event: fn(&mut Engine)| {
        let times = (0..harness.rounds()).map(|_| {
            let started = Instant::now();
            cause_event(&mut metered.engine);
            let time = to_millis(started.elapsed());
            Load::minimal(harness, &live[base_count - 1], &case).run();
            time
        });
        Row::from_samples(format!("{title} with {base_count} sandboxes (ms)"), times)
    };
    let mut rows = Vec::from(rows);
    rows.extend([
        measure_event("Proxy restart", restart_proxy).with_max_value(200.0),
        measure_event("Stop and start", |engine| {
            engine.stop();
            engine.restart();
        })
        .with_max_value(1000.0),
        measure_event("`serve --replace`", |engine| engine.replace()),
    ]);
    metered.engine.kill();
    rows
}

fn restart_proxy(engine: &mut Engine) {
    let old_ids = engine.process().list_proxy_ids();
    engine.process().signal_proxy(Signal::SIGKILL);
    let is_healthy = |engine: &Engine| engine.call_api("GET", "/health", None).status == 200;
    while engine.process().list_proxy_ids() == old_ids || !is_healthy(engine) {
        sleep(Duration::from_millis(1));
    }
    // Unlike the first reply, this one follows the state of every sandbox.
    assert!(is_healthy(engine));
}

/// Returns the bytes of the kernel's own allocations, for the whole host.
fn read_kernel_memory() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let kib =
        meminfo.lines().filter_map(
            |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Slab:" | "Percpu:" | "VmallocUsed:", kib, _] => kib.parse::<u64>().ok(),
                _ => None,
            },
        );
    kib.sum::<u64>() * 1024
}
