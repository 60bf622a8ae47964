//! Runs several loads in round-robin time slices.
//!
//! A shared machine changes speed from one second to the next. Slices of milliseconds give
//! every load the same mix of fast and slow periods, and each still has exclusive use of the cores.

use std::time::Duration;
use std::{fs, thread};

use crate::load::{Load, Outcome};

const TIME_SLICE: Duration = Duration::from_millis(25);

/// Returns each load's outcome for each of `rounds`. No two `loads` may share a proxy.
pub fn run_time_sliced(loads: &[Load<'_>], rounds: usize) -> Vec<Vec<Outcome>> {
    let mut outcomes: Vec<_> = loads.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        let pairs = outcomes.iter_mut().zip(run_round(loads));
        pairs.for_each(|(load_outcomes, outcome)| load_outcomes.push(outcome));
    }
    outcomes
}

fn run_round(loads: &[Load<'_>]) -> Vec<Outcome> {
    let set_frozen = |load: &Load<'_>, state| {
        let client_cgroup = load.proxy.sandbox.cgroup().path();
        fs::write(client_cgroup.join("cgroup.freeze"), state).unwrap();
    };
    loads.iter().for_each(|load| set_frozen(load, "1"));
    thread::scope(|scope| {
        let runs: Vec<_> = (loads.iter())
            .map(|load| (load, scope.spawn(|| load.run())))
            .collect();
        while runs.iter().any(|(_, run)| !run.is_finished()) {
            for (load, _) in runs.iter().filter(|(_, run)| !run.is_finished()) {
                set_frozen(load, "0");
                thread::sleep(TIME_SLICE);
                set_frozen(load, "1");
            }
        }
        loads.iter().for_each(|load| set_frozen(load, "0"));
        let outcomes = runs.into_iter().map(|(_, run)| run.join().unwrap());
        outcomes.collect()
    })
}
