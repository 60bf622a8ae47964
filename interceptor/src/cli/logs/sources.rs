//! Merges the audit logs of the engine and of each live run.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::reader::LogReader;
use crate::cli::live_runs::LiveRun;
use crate::registry::state_directory::AUDIT_LINK;
use crate::supervisor::JournalSet;
use interceptor_proxy::audit::Record;

/// The logs that `logs` reads.
pub struct LogSources {
    sources: Vec<Source>,
    includes_runs: bool,
}

struct Source {
    path: PathBuf,
    reader: LogReader,
    journals: JournalSet,
    /// A line that was read and not returned yet.
    next_line: Option<Vec<u8>>,
    /// Whether the log is in the directory of a run, which is removed when the run ends.
    is_temporary: bool,
    has_ended: bool,
}

impl LogSources {
    /// Opens the log at `path` only.
    pub fn open_file(path: &Path) -> Result<Self> {
        Ok(Self {
            sources: vec![Source::open(path, JournalSet::for_run(path)?)?],
            includes_runs: false,
        })
    }

    /// Opens the log of the engine with `state_directory`, and those of the runs. One must exist.
    pub fn open_all(state_directory: &Path) -> Result<Self> {
        let mut all = Self {
            sources: Vec::new(),
            includes_runs: true,
        };
        let path = state_directory.join(AUDIT_LINK);
        let engine = Source::open(&path, JournalSet::for_engine(state_directory));
        match engine {
            Ok(engine) => all.sources.push(engine),
            Err(error) if path.is_symlink() || LiveRun::list(None)?.is_empty() => {
                return Err(error);
            }
            Err(_) => {}
        }
        all.update_runs();
        Ok(all)
    }

    /// Opens the logs of new runs. Closes those that had ended at the previous call.
    pub fn update_runs(&mut self) {
        self.sources.retain(|source| !source.has_ended);
        for source in self.sources.iter_mut().filter(|it| it.is_temporary) {
            source.has_ended = !source.path.parent().is_some_and(Path::exists);
        }
        let runs = self.includes_runs.then(|| LiveRun::list(None).ok());
        for run in runs.flatten().unwrap_or_default() {
            if let Ok((path, journals)) = run.locate_audit_log()
                && self.sources.iter().all(|source| source.path != path)
                && let Ok(mut source) = Source::open(&path, journals)
            {
                source.is_temporary = run.contains(&path);
                self.sources.push(source);
            }
        }
    }

    /// Returns the earliest of each log's next line, or `None` if there is none yet.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let [source] = &mut self.sources[..]
            && source.next_line.is_none()
        {
            return source.reader.next_line();
        }
        for source in self.sources.iter_mut().filter(|it| it.next_line.is_none()) {
            source.next_line = source.reader.next_line()?;
        }
        let sources = self.sources.iter_mut().filter(|it| it.next_line.is_some());
        let earliest = sources.min_by_key(|source| parse_time(source.next_line.as_deref()?));
        Ok(earliest.and_then(|source| source.next_line.take()))
    }

    /// Opens the journals of all logs. A user who may read a copy of a log gets none.
    pub fn open_journals(&self) -> Vec<File> {
        let journals = self.sources.iter().map(|it| it.journals.open_journals());
        journals.flatten().flatten().collect()
    }
}

impl Source {
    fn open(path: &Path, journals: JournalSet) -> Result<Self> {
        let reader = LogReader::open(path).with_context(|| {
            format!(
                "cannot read the audit log {}; run as root, and give the engine's --state-dir or an --audit-log",
                path.display()
            )
        })?;
        Ok(Self {
            path: path.canonicalize().unwrap_or_else(|_| path.into()),
            reader,
            journals,
            next_line: None,
            is_temporary: false,
            has_ended: false,
        })
    }
}

fn parse_time(line: &[u8]) -> Option<SystemTime> {
    Some(serde_json::from_slice::<Record<'_>>(line).ok()?.time)
}
