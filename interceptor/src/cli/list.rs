//! `interceptor list`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::live_runs::{LiveRun, Reply, Request, RunStatus};
use super::options::FilterArgs;
use super::{StateDir, block_on, print, print_json};
use crate::registry::filter::SandboxFilter;
use crate::registry::state_directory::SOCKET;
use crate::registry::types::{Sandboxes, Status};
use interceptor_proxy::audit::{SandboxIdentity, escape_for_terminal};

const RUN_TIMEOUT: Duration = Duration::from_secs(10);
const HEADINGS: [&str; 9] = [
    "ID",
    "STATE",
    "SUBJECT",
    "INJECTED",
    "FORWARDED",
    "REJECTED",
    "EXPIRES",
    "CGROUP",
    "CPU_SECONDS",
];

/// Show the state and counters of each sandbox, and of each `run`.
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object, with labels and byte counts too.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    filter: FilterArgs,

    #[command(flatten)]
    engine: StateDir,
}

/// The output of `--json`.
#[derive(serde::Serialize)]
struct Listing {
    #[serde(flatten)]
    engine: Sandboxes,
    /// Apart from `sandboxes`, each of which a script can pass to `update` or `detach`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    runs: Vec<RunStatus>,
}

/// Prints the matching sandboxes and runs as a table or as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    let filter = SandboxFilter::from(args.filter);
    let mut runs = Vec::from_iter(
        LiveRun::list(None)?
            .into_iter()
            .filter_map(fetch_run_status),
    );
    let engine = match runs.is_empty() || args.engine.state_dir.join(SOCKET).exists() {
        true => block_on(args.engine.client().list(&filter))?,
        false => Sandboxes {
            sandboxes: Vec::new(),
            pending_logouts: Vec::new(),
        },
    };
    runs.retain(|run| {
        let identity = SandboxIdentity {
            subject: run.subject.clone(),
            ..SandboxIdentity::default()
        };
        filter.matches(&identity, None, false)
    });
    if args.json {
        print_json(&Listing { engine, runs })
    } else {
        print(&format_table(&engine, &runs))
    }
}

/// Returns `None` if `run` has ended.
fn fetch_run_status(run: LiveRun) -> Option<RunStatus> {
    let state = match run.call(&Request::GetStatus, RUN_TIMEOUT) {
        Ok(Reply::Complete(status)) => return Some(*status),
        Ok(Reply::Ended) => return None,
        Ok(Reply::Suspended) => "suspended",
        Err(_) => "unresponsive",
    };
    Some(RunStatus {
        id: run.id,
        state: state.into(),
        ..RunStatus::default()
    })
}

fn format_table(response: &Sandboxes, runs: &[RunStatus]) -> String {
    let sandboxes = &response.sandboxes;
    let mut rows = vec![HEADINGS.map(str::to_owned)];
    rows.extend(sandboxes.iter().map(format_row));
    rows.extend(runs.iter().map(format_run_row));
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        lengths.max().unwrap_or_default()
    });
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        line.trim_end().to_owned()
    });
    let details = sandboxes.iter().filter_map(|sandbox| {
        let detail = escape_for_terminal(sandbox.detail.as_ref()?, usize::MAX);
        Some(format!("\n{}: {detail}", sandbox.id))
    });
    let logouts = (response.pending_logouts.iter()).map(|logouts| format!("\n{logouts}"));
    lines
        .chain(details)
        .chain(logouts)
        .collect::<Vec<_>>()
        .join("\n")
}

fn format_cell(text: Option<&str>) -> String {
    escape_for_terminal(text.unwrap_or("-"), usize::MAX).into_owned()
}

fn format_run_row(run: &RunStatus) -> [String; HEADINGS.len()] {
    [
        run.id.clone(),
        run.state.clone(),
        format_cell(run.subject.as_deref()),
        run.counters.injected.to_string(),
        run.counters.forwarded.to_string(),
        run.counters.rejected.to_string(),
        format_cell(None),
        format_cell(run.cgroup.as_ref().and_then(|path| path.to_str())),
        format!("{:.3}", run.counters.cpu_seconds),
    ]
}

fn format_row(sandbox: &Status) -> [String; HEADINGS.len()] {
    let cgroup = sandbox.cgroup.as_ref().and_then(|path| path.to_str());
    [
        sandbox.id.to_string(),
        sandbox.state.as_str().to_owned(),
        format_cell((sandbox.subject.as_deref()).or(sandbox.unbound.then_some("(unbound)"))),
        sandbox.counters.injected.to_string(),
        sandbox.counters.forwarded.to_string(),
        sandbox.counters.rejected.to_string(),
        format_cell(sandbox.expires_at.as_deref()),
        format_cell(cgroup.or(sandbox.interface.as_deref())),
        format!("{:.3}", sandbox.counters.cpu_seconds),
    ]
}
