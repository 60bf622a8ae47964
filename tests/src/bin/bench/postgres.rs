//! pgbench through the engine and through PgBouncer, with TLS on both sides of each.

use std::path::PathBuf;

use interceptor_tests::postgres::{self, HOST, PGBOUNCER_PORT, PORT, Postgres};
use interceptor_tests::{CommandExt, Sandbox, TestEnv};
use serde_json::json;

use crate::harness::BenchHarness;
use crate::proxy::{ProxyKind, ProxyUnderTest};
use crate::report::Row;
use crate::samples::to_micros;

const CLIENT_COUNT: u32 = 8;

/// Writes a policy for the server that [`Postgres::start`] starts.
pub fn write_policy(env: &TestEnv) -> PathBuf {
    env.write("database.url", postgres::format_url("app"));
    let service = "[service.postgres]\ntoken.file = 'database.url'";
    env.write_policy_with_routes(service, &[(HOST, PORT)])
}

pub fn measure_transactions(harness: &BenchHarness) -> Vec<Row> {
    let env = harness.env;
    let _server = Postgres::start(env);
    let policy = write_policy(env);
    let engines = harness.engines().iter();
    let mut proxies: Vec<_> = engines.map(|engine| engine.create_proxy(&policy)).collect();
    proxies.push(start_pgbouncer(harness));
    run_pgbench(&proxies[0], "--initialize --quiet");

    // A script, its options, and each client's transactions. The logins are measured too.
    let workloads = [
        ("select-only", "--select-only --protocol=prepared", 4000),
        ("TPC-B", "--protocol=simple", 400),
    ];
    let rows = workloads.map(|(name, options, full_count)| {
        let count = full_count / if harness.options.quick { 10 } else { 1 };
        let options =
            format!("{options} --no-vacuum --client={CLIENT_COUNT} --transactions={count}");
        let measurements = harness.compare(&Vec::from_iter(&proxies), |proxy| {
            let (cpu_time, ()) = proxy.measure_cpu(|| run_pgbench(proxy, &options));
            to_micros(cpu_time) / f64::from(CLIENT_COUNT * count)
        });
        let title = format!("pgbench, {name}: CPU per transaction (µs)");
        Row::compare_with_peers(&title, &measurements, Some([1.0, 1.0]))
    });
    rows.into_iter().flatten().collect()
}

/// Session pooling is PgBouncer's default, and keeps one server connection for each client.
fn start_pgbouncer(harness: &BenchHarness) -> ProxyUnderTest {
    let env = harness.env;
    let cgroup = env.create_cgroup("pgbouncer");
    let start = || postgres::start_pgbouncer(env, cgroup.command("unshare"), "session");
    let process = harness.on_proxy_cores(1, start);
    let mut sandbox = Sandbox::on_host_network(env);
    sandbox.set_env(&json!({
        "PGHOST": HOST,
        "PGHOSTADDR": "127.0.0.1",
        "PGPORT": PGBOUNCER_PORT.to_string(),
        "PGUSER": "app",
        "PGPASSWORD": postgres::PASSWORD,
        "PGDATABASE": "shop",
        "PGSSLROOTCERT": env.path("test-ca.pem"),
    }));
    ProxyUnderTest::from_server(ProxyKind::Pgbouncer, sandbox, process, cgroup)
}

fn run_pgbench(proxy: &ProxyUnderTest, options: &str) {
    (proxy.sandbox.command(postgres::find_program("pgbench")))
        .args(options.split(' '))
        .env("PGSSLMODE", "verify-full")
        .assert_success();
}
