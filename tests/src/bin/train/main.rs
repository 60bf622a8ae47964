//! The training workload of the profile-guided build. It drives `$INTERCEPTOR_BIN` in a private
//! network, and panics at the first unexpected response.
//!
//! The compiler treats code that this workload never runs as cold, and weighs the rest by its
//! counts. So every protocol is covered, and small calls are the most frequent. The inputs must
//! differ from the benchmark's, which would otherwise overstate the gain.

mod api_calls;
mod catalog;
mod content;
mod credential;
mod exchange;
mod postgres;
mod relays;
mod round_trip;
mod sessions;

use std::time::Instant;

use clap::Parser;
use interceptor_tests::{CommandExt, Engine, MockServer, REFUSED_ADDRESS, TestEnv, text};

#[derive(Parser)]
struct Args {
    /// Run this percentage of the workload
    #[arg(long, default_value_t = 100)]
    percent: usize,
}

/// What each part of the workload runs on.
struct Training<'e> {
    env: &'e TestEnv,
    engine: Engine<'e>,
    percent: usize,
}

impl Training<'_> {
    /// Returns `--percent` of `full_count`, rounded up.
    fn scale_count(&self, full_count: usize) -> usize {
        (full_count * self.percent).div_ceil(100)
    }
}

fn main() {
    let Args { percent } = Args::parse();
    let env = &TestEnv::new();
    let mut training = Training {
        env,
        engine: Engine::start(env),
        percent,
    };
    let mut run_part = |name: &str, run: fn(&mut Training)| {
        let start = Instant::now();
        run(&mut training);
        println!("{name}: {:.1?}", start.elapsed());
    };
    run_part("API calls", api_calls::run_calls);
    run_part("Snowflake sessions", sessions::run_sessions);
    run_part("PostgreSQL", postgres::run_queries);
    run_part("WebSockets and tunnels", relays::run_relays);
    run_part("Sandbox lifecycle", run_lifecycle);
}

/// Attaches sandboxes, restarts and replaces the engine under them, and detaches them.
fn run_lifecycle(training: &mut Training) {
    let env = training.env;
    let server = MockServer::tls(env, &["pypi.org"]).respond_with(|_| text(200, "{}"));
    let policy = catalog::write_policy(env, &[&server]);
    let sandboxes: Vec<_> = (0..training.scale_count(24))
        .map(|_| training.engine.create_sandbox(&policy))
        .collect();
    training.engine.restart();
    training.engine.replace();
    for sandbox in &sandboxes {
        assert_eq!(sandbox.http1("pypi.org").get("/simple/numpy/").status, 200);
        for index in 0..25 {
            assert_ne!(sandbox.resolve("pypi.org").unwrap(), REFUSED_ADDRESS);
            let unlisted_host = format!("metrics-{index}.example.org");
            assert_eq!(sandbox.resolve(&unlisted_host), Some(REFUSED_ADDRESS));
        }
        let response = sandbox.http1("metrics.example.org").get("/collect");
        response.assert_refused("host_not_allowed");
        training.engine.detach(sandbox, &[]);
    }
    for _ in 0..training.scale_count(4) {
        env.run_command(&policy, &[]).arg("true").assert_success();
    }
}
