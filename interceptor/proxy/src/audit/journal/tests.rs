use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;
use crate::audit::file::Position;
use crate::audit::tests::{open_log_file, wait_until};
use crate::audit::{AuditLog, Event, LogFile, SandboxIdentity};
use crate::base::refusal::Reason;

/// A journal that a test drives step by step, and its log.
struct Fixture {
    _directory: TempDir,
    log_path: PathBuf,
    log: LogFile,
    file: File,
    journal: Journal,
    cache: BlockCache,
}

impl Fixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let log_path = directory.path().join("log");
        let file = tempfile::tempfile().unwrap();
        Self {
            _directory: directory,
            log: open_log_file(&log_path),
            log_path,
            journal: Journal::create(file.try_clone().unwrap(), 0).unwrap(),
            file,
            cache: BlockCache::default(),
        }
    }

    fn insert(&mut self, state: State, line: &str) -> Option<Slot> {
        self.journal.insert(&mut self.cache, state, line.as_bytes())
    }

    fn write_log(&self, text: &str) {
        let mut file = File::options().append(true).open(&self.log_path).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    /// Recovers twice, since a recovery may be repeated, and returns the log.
    fn recover_log(&mut self) -> String {
        recover(&self.file, &mut self.log).unwrap();
        recover(&self.file, &mut self.log).unwrap();
        assert!(self.journal.is_empty());
        fs::read_to_string(&self.log_path).unwrap()
    }
}

fn create_line(name: &str) -> String {
    format!("{{\"time\":\"{name}\"}}\n")
}

#[test]
fn recovery_logs_each_line_once_for_a_kill_at_any_byte_of_a_batch() {
    // Equal lines stand for different requests: before the batch, in it, and after it.
    let [equal, other, open] = ["1", "2", "3"].map(create_line);
    let batch = [&*equal, &equal, &other].concat();
    for written_length in 0..=batch.len() {
        let mut fixture = Fixture::new();
        fixture.write_log(&equal);
        let slots =
            [&equal, &equal, &other].map(|line| fixture.insert(State::Finished, line).unwrap());
        fixture
            .journal
            .begin_write(fixture.log.get_end().unwrap(), &slots);
        fixture.write_log(&batch[..written_length]);
        fixture.insert(State::Finished, &equal).unwrap();
        fixture.insert(State::Open, &open).unwrap();

        let log = fixture.recover_log();
        let mut lines: Vec<_> = log.split_inclusive('\n').collect();
        lines.sort();
        let expected = [&equal, &equal, &equal, &equal, &other, &open];
        assert_eq!(lines, expected, "after {written_length} bytes");
    }
}

#[test]
fn recovery_skips_a_written_batch_even_after_rotation() {
    let mut fixture = Fixture::new();
    let slot = fixture.insert(State::Finished, &create_line("1")).unwrap();
    fixture.journal.begin_write(Position::default(), &[slot]);
    fixture.journal.file.end_write();
    assert_eq!(fixture.recover_log(), "");
}

#[test]
fn full_journal_refuses_new_entries_and_finishes_open_ones() {
    let mut fixture = Fixture::new();
    let [open, finished] = ["open", &"finished".repeat(40)].map(create_line);
    for _ in 0..3 {
        let slots: Vec<_> = std::iter::from_fn(|| fixture.insert(State::Open, &open)).collect();
        assert!((700..1024).contains(&slots.len()), "{}", slots.len());
        fixture
            .journal
            .finish(&mut fixture.cache, slots[0], finished.as_bytes());
        assert_eq!(fixture.journal.read_line(slots[0]), finished.as_bytes());
        fixture.journal.end_write(&slots);
    }
}

#[test]
fn dropped_entry_is_logged_as_incomplete() {
    let directory = TempDir::new().unwrap();
    let log_path = directory.path().join("log");
    let journal = Journal::create(tempfile::tempfile().unwrap(), 0).unwrap();
    let log = AuditLog::new(Some(open_log_file(&log_path)), Some(journal)).unwrap();
    let recorder = log.create_recorder(&SandboxIdentity::default(), 1);
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let _entry = recorder.begin(&Event::default()).unwrap();
        panic!("expected by the test");
    }));
    assert!(panicked.is_err());
    log.flush();
    let text = fs::read_to_string(&log_path).unwrap();
    assert_eq!(text.lines().count(), 1);
    assert!(text.ends_with("\"incomplete\":true}\n"), "{text}");

    assert!(log.close(), "the journal is not empty");
    assert!(recorder.begin(&Event::default()).is_err());
}

#[test]
fn open_entries_of_one_sandbox_do_not_block_another() {
    let log_file = LogFile::new(tempfile::tempfile).unwrap();
    let journal = Journal::create(tempfile::tempfile().unwrap(), 0).unwrap();
    let log = AuditLog::new(Some(log_file), Some(journal)).unwrap();
    let [first, second] = [(); 2].map(|()| log.create_recorder(&SandboxIdentity::default(), 1));
    let event = Event::default();
    let entries: Vec<_> = std::iter::from_fn(|| first.begin(&event).ok()).collect();
    assert_eq!(
        first.begin(&event).err().unwrap().reason,
        Reason::LimitExceeded
    );
    assert!(second.begin(&event).is_ok());
    entries
        .into_iter()
        .for_each(|entry| first.finish(entry, &event));
    log.flush();
    assert!(first.begin(&event).is_ok());
}

#[test]
fn live_journal_is_recovered_only_after_its_owner_exits() {
    let directory = TempDir::new().unwrap();
    let journal_path = directory.path().join("journal");
    let old_file = File::create_new(&journal_path).unwrap();
    let old_journal = Journal::create(old_file, 0).unwrap();
    let line = create_line("1");
    old_journal
        .insert(&mut BlockCache::default(), State::Open, line.as_bytes())
        .unwrap();

    let log_path = directory.path().join("log");
    let log = AuditLog::new(Some(open_log_file(&log_path)), None).unwrap();
    let journal_file = File::options().read(true).write(true).open(&journal_path);
    log.recover_after_exit(journal_file.unwrap()).unwrap();
    log.flush();
    assert_eq!(fs::read_to_string(&log_path).unwrap(), "");
    drop(old_journal);
    wait_until("recovery", || {
        fs::read_to_string(&log_path).unwrap() == line
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn entries_read_back_and_release_every_block(lengths in prop::collection::vec((0..1500usize, 0..1500usize), 1..30)) {
        let mut fixture = Fixture::new();
        let free_block_count = fixture.journal.free_block_count.load(Relaxed);
        let mut entries = Vec::new();
        for (open_length, final_length) in lengths {
            let slot = fixture.insert(State::Open, &create_line(&"o".repeat(open_length))).unwrap();
            let line = create_line(&"f".repeat(final_length));
            fixture.journal.finish(&mut fixture.cache, slot, line.as_bytes());
            entries.push((slot, line));
        }
        for (slot, line) in entries {
            prop_assert_eq!(fixture.journal.read_line(slot), line.as_bytes());
            fixture.journal.end_write(&[slot]);
        }
        let cached_block_count = fixture.cache.0.len();
        prop_assert_eq!(fixture.journal.free_block_count.load(Relaxed) + cached_block_count, free_block_count);
    }

    #[test]
    fn corrupt_journal_yields_only_original_lines(corruptions in prop::collection::vec((8..10_000u64, any::<u8>()), 1..50)) {
        use std::os::unix::fs::FileExt;
        let mut fixture = Fixture::new();
        let line = create_line(&"x".repeat(600));
        (0..10).for_each(|_| _ = fixture.insert(State::Open, &line).unwrap());
        for (offset, byte) in corruptions {
            fixture.file.write_all_at(&[byte], offset).unwrap();
        }
        for entry in fixture.journal.file.read_entries() {
            prop_assert_eq!(entry.line, line.as_bytes());
        }
    }
}
