//! Runs a scenario on both routes, and compares what happened to each request.

use std::fmt::Write;
use std::panic::resume_unwind;
use std::thread;

use interceptor_tests::TestEnv;

const MAX_DIRECT_RERUNS: usize = 4;

/// How a client reaches the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    Engine,
}

/// What the client reported for one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Success, with the server's complete response.
    Completed,
    /// Success, with this content instead of the server's response.
    Corrupted(String),
    /// This error or status.
    Failed(String),
}

/// What happened to one request, over all of the client's attempts.
#[derive(Clone, Debug)]
pub struct Observation {
    pub label: String,
    pub outcome: Outcome,
    /// How many times the server executed the request.
    pub delivery_count: usize,
}

/// Returns the results of `scenario` on the direct route and through the engine, in that order.
/// Each run has its own [`TestEnv`], and both run concurrently.
pub fn run_on_both_routes<T: Send>(scenario: impl Fn(&TestEnv, Route) -> T + Sync) -> [T; 2] {
    let scenario = &scenario;
    thread::scope(|scope| {
        [Route::Direct, Route::Engine]
            .map(|route| scope.spawn(move || scenario(&TestEnv::new(), route)))
            .map(|run| run.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

/// Replaces each observation in `direct` that is better than its counterpart in `engine` with that
/// of another `run_direct`, a few times at most.
///
/// A client's result can depend on a race, such as that between its own write and a reset. The
/// engine's result must be one that the client also gets alone. The engine has only one run.
pub fn resample_direct_route(
    direct: &mut [Observation],
    engine: &[Observation],
    run_direct: impl Fn() -> Vec<Observation>,
) {
    for _ in 0..MAX_DIRECT_RERUNS {
        let indexes = 0..direct.len();
        let indexes: Vec<_> = indexes
            .filter(|&index| find_regression(&direct[index], &engine[index]).is_some())
            .collect();
        if indexes.is_empty() {
            return;
        }
        let rerun = run_direct();
        for index in indexes {
            direct[index] = rerun[index].clone();
        }
    }
}

/// Asserts that no request had a worse result in `engine` than in `direct`.
#[track_caller]
pub fn assert_no_regression(direct: &[Observation], engine: &[Observation]) {
    assert_eq!(direct.len(), engine.len());
    let mut report = String::new();
    for (direct, engine) in direct.iter().zip(engine) {
        assert_eq!(direct.label, engine.label);
        let mut description = direct.label.clone();
        for (route, observation) in [("direct", direct), ("engine", engine)] {
            let (outcome, count) = (&observation.outcome, observation.delivery_count);
            write!(
                description,
                "\n    {route}: delivery_count={count}, {outcome:?}"
            )
            .unwrap();
        }
        match find_regression(direct, engine) {
            Some(regression) => writeln!(report, "{regression}: {description}").unwrap(),
            None if direct.outcome != Outcome::Completed => {
                println!("{description}")
            }
            None => {}
        }
    }
    assert!(report.is_empty(), "the routes differ:\n{report}");
}

fn find_regression(direct: &Observation, engine: &Observation) -> Option<&'static str> {
    // Some clients repeat a delivered request by themselves, with no proxy too.
    if engine.delivery_count > direct.delivery_count.max(1) {
        return Some("duplicated");
    }
    match (&direct.outcome, &engine.outcome) {
        (Outcome::Corrupted(_), _) => None,
        (_, Outcome::Corrupted(_)) => Some("corrupted"),
        (Outcome::Completed, Outcome::Failed(_)) => Some("lost"),
        _ => None,
    }
}
