//! `cargo xtask bench`: the engine beside other proxies, in a network with no route out.
//!
//! `docs/performance.md` gives the method.

mod cases;
mod density;
mod driver;
mod events;
mod harness;
mod load;
mod neighbor;
mod origin;
mod page;
mod postgres;
mod proxy;
mod report;
mod samples;
mod scaling;
mod scenarios;
mod time_slice;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use interceptor_tests::programs;

use harness::{BenchHarness, run_with_harness};
use proxy::ProxyKind;
use report::{Row, TABLE_HEADER};

const MIN_PUBLISHED_ROUNDS: u16 = 3;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// Fewer and shorter runs, and 200 sandboxes instead of 5,000
    #[arg(long)]
    quick: bool,
    /// The number of interleaved runs [default: 5, or 2 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: Option<u16>,
    /// The proxies to compare with
    #[arg(long, value_delimiter = ',', default_value = "nginx")]
    peers: Vec<ProxyKind>,
    /// The plain release build of `interceptor` [default: the one built with this program]
    #[arg(long)]
    engine: Option<PathBuf>,
    /// The packaged, profile-guided build of `interceptor`, to measure as well
    #[arg(long)]
    packaged_engine: Option<PathBuf>,
    /// Envoy's binary [default: the one on PATH, if any]
    #[arg(long)]
    envoy: Option<PathBuf>,
    /// Replace each scenario's rows in docs/performance.md when it finishes
    #[arg(long, conflicts_with = "quick")]
    write_docs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Scenario {
    /// 1 KB SQL API calls on kept-alive HTTP/1.1 connections
    KeepAlive,
    /// The same calls over HTTP/2
    Http2,
    /// A new TLS connection for each call
    Handshake,
    /// Server-sent events, paced as a model sends them
    Events,
    /// Responses of 32 MiB
    Download,
    /// Requests of 32 MiB
    Upload,
    /// Statements of 1 and 10 MB
    Statement,
    /// Added latency at one connection
    Latency,
    /// Compressed results
    Gzip,
    /// JSON bodies dense with escapes
    Escapes,
    /// WebSocket round trips
    Websocket,
    /// pgbench, beside PgBouncer
    Postgres,
    /// A driver's first connect, login and query, 40 ms from the upstream
    Driver,
    /// Gzip logins
    Login,
    /// Lookups among 100 and 1,000 allowed hosts
    Dns,
    /// Policies of 100 and 1,000 routes
    Routes,
    /// Two cores against one
    Cores,
    /// A guest behind a veth against a cgroup
    Guest,
    /// `interceptor run -- true`
    Run,
    /// Handles, signing, PostgreSQL, encodings, git pushes, guests and `run`, as inputs grow
    Scaling,
    /// A sandbox's latency while another floods the engine
    Neighbor,
    /// Restarts of the engine and of its proxy, and a replacement, with 1,000 sandboxes
    Restart,
    /// Attach, memory and idle CPU with thousands of sandboxes
    Density,
}

type MeasureFn = fn(&BenchHarness) -> Vec<Row>;

/// How a scenario measures the two builds.
enum Method {
    /// Both builds and the peers run in one harness.
    Interleaved(MeasureFn),
    /// Each build has a harness of its own, with no peer.
    Separate(MeasureFn),
}

impl Scenario {
    fn get_name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }

    fn get_method(self) -> Method {
        use Method::{Interleaved, Separate};
        match self {
            Self::KeepAlive => Interleaved(scenarios::measure_keep_alive),
            Self::Http2 => Interleaved(scenarios::measure_http2),
            Self::Handshake => Interleaved(scenarios::measure_handshake),
            Self::Events => Interleaved(events::measure),
            Self::Download => Interleaved(scenarios::measure_download),
            Self::Upload => Interleaved(scenarios::measure_upload),
            Self::Statement => Interleaved(scenarios::measure_statement),
            Self::Latency => Interleaved(scenarios::measure_latency),
            Self::Gzip => Interleaved(scenarios::measure_gzip),
            Self::Escapes => Interleaved(scenarios::measure_escapes),
            Self::Websocket => Interleaved(scenarios::measure_websocket),
            Self::Postgres => Interleaved(postgres::measure_transactions),
            Self::Driver => Interleaved(driver::measure_first_query),
            Self::Login => Interleaved(scenarios::measure_login),
            Self::Dns => Separate(scenarios::measure_dns),
            Self::Routes => Separate(scenarios::measure_routes),
            Self::Cores => Separate(scenarios::measure_cores),
            Self::Guest => Separate(scenarios::measure_guest),
            Self::Run => Separate(scenarios::measure_run),
            Self::Scaling => Separate(scaling::measure),
            Self::Neighbor => Separate(neighbor::measure),
            Self::Restart => Separate(density::measure_restart),
            Self::Density => Separate(density::measure),
        }
    }

    /// Measures the release build in `binaries`, and the packaged build if that follows it.
    /// Returns `None` if the scenario has panicked.
    fn measure(self, options: &Options, binaries: &[PathBuf]) -> Option<Vec<Row>> {
        match self.get_method() {
            Method::Interleaved(measure) => {
                run_with_harness(options, binaries, &options.peers, measure)
            }
            Method::Separate(measure) => {
                let (release, packaged) = binaries.split_at(1);
                let mut rows = run_with_harness(options, release, &[], measure)?;
                if !packaged.is_empty() {
                    let packaged_rows = run_with_harness(options, packaged, &[], measure)?;
                    for (row, packaged_row) in rows.iter_mut().zip(packaged_rows) {
                        row.set_packaged_result(packaged_row);
                    }
                }
                Some(rows)
            }
        }
    }
}

fn find_binaries(options: &Options) -> Result<Vec<PathBuf>> {
    let release = options.engine.clone().unwrap_or_else(programs::interceptor);
    let paths = [&release].into_iter().chain(&options.packaged_engine);
    paths
        .map(|path| (path.canonicalize()).with_context(|| format!("can't find {}", path.display())))
        .collect()
}

fn write_docs(machine: &str, lines: &[String]) -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs/performance.md");
    let names = Vec::from_iter(Scenario::value_variants().iter().map(|it| it.get_name()));
    let page = fs::read_to_string(&path)?;
    Ok(fs::write(
        &path,
        page::replace_rows(&page, machine, &names, lines)?,
    )?)
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(rounds) = options.rounds.filter(|_| options.write_docs) {
        ensure!(
            rounds >= MIN_PUBLISHED_ROUNDS,
            "--rounds is {rounds}, but --write-docs needs at least {MIN_PUBLISHED_ROUNDS}"
        );
    }
    let (binaries, machine) = (find_binaries(&options)?, harness::describe_machine());
    let scenarios = match &options.scenarios[..] {
        [] => Scenario::value_variants(),
        listed => listed,
    };

    print!("Measured on {machine}.\n\n{TABLE_HEADER}");
    let mut failed_names = Vec::new();
    for scenario in scenarios {
        let (name, start) = (scenario.get_name(), Instant::now());
        let Some(rows) = scenario.measure(&options, &binaries) else {
            failed_names.push(name);
            continue;
        };
        let lines: Vec<_> = rows.iter().map(|row| row.format_line(&name)).collect();
        println!("{}", lines.join("\n"));
        eprintln!("{name} took {} s", start.elapsed().as_secs());
        if options.write_docs {
            write_docs(&machine, &lines)?;
        }
    }
    ensure!(
        failed_names.is_empty(),
        "these scenarios failed: {}",
        failed_names.join(", ")
    );
    Ok(())
}
