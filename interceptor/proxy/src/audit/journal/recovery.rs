//! Reads the journals of other processes, and logs what a dead process left in its journal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use super::format::{JournalFile, Slot, State, measure_used_bytes};
use crate::audit::file::{LogFile, Position};

/// A line that is in a journal and not in the log.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct UnloggedLine {
    pub line: Vec<u8>,
    /// False if the journal's owner is dead, in which case recovery will log `line` as it is.
    pub is_in_progress: bool,
}

/// Returns the operations in progress in the journal `file`, or, if its owner is dead, the lines
/// that it had not begun to write.
pub fn read_unlogged_lines(file: &File) -> io::Result<Vec<UnloggedLine>> {
    let is_in_progress = file.try_lock_shared().is_err();
    let entries =
        JournalFile::open(file).map(|journal| journal.map(|journal| journal.read_entries()));
    file.unlock()?;
    let unlogged = entries?
        .into_iter()
        .flatten()
        .filter(|entry| match entry.state {
            State::Open => true,
            State::Finished => !is_in_progress,
            State::Writing => false,
        });
    let lines = unlogged.map(|entry| UnloggedLine {
        line: entry.line,
        is_in_progress,
    });
    Ok(lines.collect())
}

/// Frees the unused space of the journal `file`, which the caller has locked. Returns false if
/// it has no entry.
pub fn shrink_journal(file: &File) -> io::Result<bool> {
    let used_bytes = measure_used_bytes(file)?;
    file.set_len(used_bytes.unwrap_or(0))?;
    Ok(used_bytes.is_some())
}

/// Appends to `log` each line of the journal `file` that is not in it. The caller has locked `file`.
/// It uses the same protocol as the writer, so it can be repeated after an error or a kill.
pub fn recover(file: &File, log: &mut LogFile) -> io::Result<()> {
    let journal = match JournalFile::open(file) {
        Ok(Some(journal)) => journal,
        Ok(None) => return Ok(()),
        Err(error) => {
            tracing::error!("cannot recover the events of an audit journal: {error}");
            return Ok(());
        }
    };
    let mut batch = BTreeMap::<_, Vec<_>>::new();
    for entry in journal.read_entries() {
        if entry.state == State::Writing {
            batch.entry(entry.line).or_default().push(entry.slot);
        }
    }
    let logged_slots = match journal.get_unfinished_write() {
        Some(position) => find_logged_slots(log, position, batch)?,
        None => batch.into_values().flatten().collect(),
    };
    for slot in logged_slots {
        journal.clear(slot);
    }

    let entries = journal.read_entries();
    if !entries.is_empty() {
        journal.begin_write(log.get_end()?, entries.iter().map(|entry| entry.slot));
        let lines = entries.iter().flat_map(|entry| &entry.line);
        log.append(&mut lines.copied().collect())?;
        journal.end_write();
        for entry in &entries {
            journal.clear(entry.slot);
        }
        tracing::warn!(
            "recovered {} audit events from a process that ended without logging them",
            entries.len()
        );
    }
    Ok(())
}

/// Returns the slots of `batch` whose lines are in `log` after `position`. If the log ends with
/// the first part of one of them, that line is completed.
fn find_logged_slots(
    log: &mut LogFile,
    position: Position,
    mut batch: BTreeMap<Vec<u8>, Vec<Slot>>,
) -> io::Result<Vec<Slot>> {
    let mut logged_slots = Vec::new();
    let mut last_line = Vec::new();
    for line in log.read_lines_from(position)? {
        logged_slots.extend(batch.get_mut(&line).and_then(Vec::pop));
        last_line = line;
    }
    if last_line.last().is_some_and(|&byte| byte != b'\n') {
        let mut candidates = batch
            .iter()
            .filter(|(line, _)| line.starts_with(&last_line));
        if let Some((line, slot)) = candidates.find_map(|(line, slots)| Some((line, slots.last()?)))
        {
            log.append_verbatim(&mut line[last_line.len()..].to_vec())?;
            logged_slots.push(*slot);
        }
    }
    Ok(logged_slots)
}
