//! `interceptor logs`

mod reader;
mod sources;

use std::collections::{HashSet, VecDeque};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use self::sources::LogSources;
use super::StateDir;
use interceptor_proxy::audit::{
    Decision, EventKind, Record, RecordKind, UnloggedLine, escape_for_terminal, read_unlogged_lines,
};
use interceptor_proxy::base::refusal::Reason;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_OUTPUT_LINE_BYTES: usize = 4096;

/// Show the audit log: what each sandbox asked for, and why it was refused.
#[derive(clap::Args)]
pub struct Args {
    /// Keep showing new events, also after the log is rotated.
    #[arg(short, long)]
    follow: bool,

    /// Start with the last N events that match.
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,

    #[command(flatten)]
    filter: Filter,

    /// Print each event as the log has it, one JSON object a line.
    #[arg(long)]
    json: bool,

    /// Show only the requests that are in progress.
    #[arg(long)]
    in_progress: bool,

    /// Read this file, such as a rotated log [default: the logs of the engine and of each `run`]
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,

    #[command(flatten)]
    engine: StateDir,
}

#[derive(clap::Args)]
struct Filter {
    /// Only this sandbox's events.
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,

    /// Only the events of this user's sandboxes.
    #[arg(long, value_name = "NAME")]
    subject: Option<String>,

    /// Only events with this decision.
    #[arg(long)]
    #[arg(value_parser = create_decision_parser())]
    decision: Option<Decision>,

    /// Only refusals with this reason.
    #[arg(long, value_parser = PossibleValuesParser::new(Reason::ALL.map(Reason::as_str)).try_map(|name| serde_json::from_value::<Reason>(name.into())))]
    reason: Option<Reason>,
}

impl Filter {
    fn matches(&self, record: &Record<'_>) -> bool {
        self.sandbox
            .as_deref()
            .is_none_or(|id| id == record.sandbox)
            && (self.subject.is_none() || self.subject.as_deref() == record.subject.as_deref())
            && self
                .decision
                .is_none_or(|decision| Some(decision) == record.decision)
            && (self.reason.is_none() || self.reason == record.reason)
    }
}

fn create_decision_parser() -> impl TypedValueParser<Value = Decision> {
    PossibleValuesParser::new(Decision::ALL.map(Decision::as_str)).try_map(|name| {
        let mut decisions = Decision::ALL.into_iter();
        decisions
            .find(|it| it.as_str() == name)
            .ok_or("unknown decision")
    })
}

/// Prints the audit events that `args` selects.
pub fn run(args: Args) -> Result<ExitCode> {
    let mut sources = match &args.audit_log {
        Some(path) => LogSources::open_file(path)?,
        None => LogSources::open_all(&args.engine.state_dir)?,
    };
    match args.print_events(&mut sources, &mut BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

impl Args {
    fn print_events(&self, sources: &mut LogSources, output: &mut impl Write) -> io::Result<()> {
        let mut tail = VecDeque::new();
        let mut print_initial = |entry: Vec<u8>| match self.last {
            Some(last) => {
                tail.push_back(entry);
                tail.drain(..tail.len().saturating_sub(last));
                Ok(())
            }
            None => output.write_all(&entry),
        };
        while let Some(entry) = self.read_next_entry(sources)? {
            print_initial(entry)?;
        }
        let mut unlogged = self.read_journals(sources);
        for UnloggedLine {
            line,
            is_in_progress,
        } in &unlogged
        {
            self.format_line(line, *is_in_progress)
                .map_or(Ok(()), &mut print_initial)?;
        }
        tail.iter().try_for_each(|entry| output.write_all(entry))?;
        output.flush()?;
        if !self.follow {
            return Ok(());
        }

        let mut shown: HashSet<_> = unlogged.iter().cloned().collect();
        loop {
            std::thread::sleep(POLL_INTERVAL);
            sources.update_runs();
            while let Some(entry) = self.read_next_entry(sources)? {
                output.write_all(&entry)?;
            }
            // A request is shown in progress once, and only if it lasts for a whole interval.
            let previous: HashSet<_> = unlogged.into_iter().collect();
            unlogged = self.read_journals(sources);
            let persistent_lines = unlogged.iter().filter(|line| previous.contains(line));
            for line in persistent_lines
                .clone()
                .filter(|line| !shown.contains(line))
            {
                output.write_all(&self.format_line(&line.line, true).unwrap_or_default())?;
            }
            shown = persistent_lines.cloned().collect();
            output.flush()?;
        }
    }

    /// Returns the lines of the journals to show. `--json` prints each request once, so by default
    /// it omits those in progress. `--follow` omits those that it will get from the log.
    fn read_journals(&self, sources: &LogSources) -> Vec<UnloggedLine> {
        let files = sources.open_journals();
        let lines = files.iter().flat_map(read_unlogged_lines).flatten();
        let is_shown = |line: &UnloggedLine| match line.is_in_progress {
            true => self.in_progress || !self.json,
            false => !self.in_progress && !self.follow,
        };
        lines.filter(is_shown).collect()
    }

    fn read_next_entry(&self, sources: &mut LogSources) -> io::Result<Option<Vec<u8>>> {
        while !self.in_progress
            && let Some(line) = sources.next_line()?
        {
            if let Some(entry) = self.format_line(&line, false) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Returns the output for `line`, or `None` if the filter excludes it.
    fn format_line(&self, line: &[u8], is_in_progress: bool) -> Option<Vec<u8>> {
        match serde_json::from_slice(line) {
            Ok(record) if !self.filter.matches(&record) => None,
            Ok(_) if self.json => Some(line.to_vec()),
            Ok(record) => Some(format_record(&record, is_in_progress).into()),
            Err(_) => {
                tracing::warn!("skipped a line that is not an audit event");
                None
            }
        }
    }
}

fn format_record(record: &Record<'_>, is_in_progress: bool) -> String {
    let Record {
        sandbox,
        method,
        host,
        path,
        ..
    } = record;
    let time = humantime::format_rfc3339_seconds(record.time);
    let outcome = match (record.event, record.decision) {
        (Some(event), _) => event.as_str(),
        (None, decision) => decision.map_or("", Decision::as_str),
    };
    let mut line = format!("{time} {sandbox} {outcome:<9} ");
    line += &match record.kind {
        RecordKind::Traffic(EventKind::Request) => format!("{method} {host}{path}"),
        RecordKind::Traffic(kind) => format!("{} {host}", kind.as_str()),
        RecordKind::Lifecycle => match &record.service {
            Some(service) => format!("service {service}"),
            None => "sandbox".into(),
        },
    };
    if let Some(status) = record.status.filter(|_| record.reason.is_none()) {
        line += &format!(" {status} in {:.0} ms", record.duration_ms);
    }
    if let Some(field) = &record.injected_at {
        line += &format!(" (credential in {field})");
    }
    if is_in_progress {
        line += " (in progress)";
    } else if record.incomplete {
        line += " (outcome unknown)";
    }
    if let Some(count) = record.count.filter(|&count| count > 1) {
        line += &format!(" ({count} times)");
    }
    if let Some(reason) = record.reason {
        line += &format!(
            " {reason}: {}",
            record.message.as_deref().unwrap_or_default()
        );
    }
    if let Some(remedy) = &record.remedy {
        line += &format!(" (to allow it: {remedy})");
    }
    format!("{}\n", escape_for_terminal(&line, MAX_OUTPUT_LINE_BYTES))
}
