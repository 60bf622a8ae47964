//! Keeps files read-only or masked in directories that the sandbox can write to.
//!
//! A mount over a file disappears when the host renames another file over it, and does not cover
//! the temporary file before that rename. The guard runs in `sandbox-init`, and maintains this:
//!
//! - Each `open` through the directory's mount waits until the guard has seen all earlier changes
//!   to the directory. The sandbox cannot create another mount: see the seccomp filter.
//! - A file that has had a guarded name is covered again, and is never opened under any name.
//! - A file that the host has just created is not opened while it could be such a temporary file.
//! - The kernel has no permission event for a rename. If the sandbox changes a guarded name before
//!   it is covered again, or a file that it has opened gets that name, the sandbox is killed.

mod state;

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::CapabilitySet;

use self::state::{NEW_FILE_DELAY, NewFile, State};
use super::fanotify::{DirectoryEvent, DirectoryWatcher, FileId, OpenGate};
use super::guarded_path::{Cover, GuardedPath};
use super::host::open_host_path;
use crate::privileges;

const RETRY_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 20_000_000,
};
/// Each delayed `open` holds a descriptor. Further ones are denied.
const MAX_DELAYED_OPENS: usize = 256;
/// The local file systems whose changes fanotify reports with stable file handles: ext4, XFS,
/// Btrfs, tmpfs, F2FS and ZFS.
const FILE_SYSTEM_TYPES: [u32; 6] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0xf2f5_2010,
    0x2fc1_2fc1,
];

/// Returns true if the kernel and the file systems support a guard in each of `directories`.
pub(super) fn is_supported(directories: &[&Path]) -> bool {
    let probe = || -> Result<()> {
        let (watcher, gate) = (DirectoryWatcher::new()?, OpenGate::new()?);
        for path in directories {
            let directory = open_host_path(path)?;
            let fs_type = rustix::fs::fstatfs(&directory)?.f_type as u32;
            ensure!(FILE_SYSTEM_TYPES.contains(&fs_type));
            FileId::from_descriptor(&directory)?;
            watcher.add_directory(&directory)?;
            gate.probe(&directory)?;
        }
        Ok(())
    };
    probe().is_ok()
}

/// The guard of one sandbox. It is never dropped, because every `open` would then be allowed.
pub(super) struct FileGuard {
    watcher: DirectoryWatcher,
    gate: OpenGate,
    paths: Vec<GuardedPath>,
    state: Mutex<State>,
}

enum Decision {
    Allow,
    Deny,
    Delay,
}

impl FileGuard {
    /// Covers each of `paths`. Returns `None` if there are none. From then on, an `open` in their
    /// mounts blocks until [`spawn`](Self::spawn) is called.
    pub fn create(paths: &[(OsString, Cover)]) -> Result<Option<&'static Self>> {
        if paths.is_empty() {
            return Ok(None);
        }
        let mut guard = Self {
            watcher: DirectoryWatcher::new()?,
            gate: OpenGate::new()?,
            paths: Vec::new(),
            state: Mutex::default(),
        };
        for (path, cover) in paths {
            (guard.add_path(Path::new(path), cover))
                .with_context(|| format!("cannot protect {}", path.display()))?;
        }
        Ok(Some(Box::leak(Box::new(guard))))
    }

    fn add_path(&mut self, path: &Path, cover: &Cover) -> Result<()> {
        let guarded = GuardedPath::open(path, cover.clone())?;
        self.watcher.add_directory(&guarded.directory)?;
        self.gate.add_mount(&guarded.directory)?;
        let state = self.state.get_mut();
        state.guarded_files.extend(guarded.mount_cover()?);
        self.paths.push(guarded);
        Ok(())
    }

    /// Starts the thread that answers each `open`. It calls `kill_sandbox` after a violation.
    pub fn spawn(&'static self, kill_sandbox: fn()) -> Result<()> {
        std::thread::Builder::new().spawn(move || {
            let capabilities =
                CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::KILL;
            let result = privileges::retain_capabilities(capabilities);
            if let Err(error) = result {
                self.state.lock().failure = Some(error);
            }
            self.answer_requests();
            kill_sandbox();
        })?;
        Ok(())
    }

    /// Returns the first violation. Call it after the sandbox's last process has exited.
    pub fn finish(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.process_changes(&mut state);
        state.check_backups();
        // The failure stays set, so that the other thread allows nothing more.
        match &state.failure {
            Some(error) => anyhow::bail!("{error:#}"),
            None => Ok(()),
        }
    }

    /// Returns after a violation, and leaves each later `open` blocked.
    fn answer_requests(&self) {
        let mut requests = Vec::new();
        loop {
            let mut descriptors = [
                PollFd::new(&self.gate, PollFlags::IN),
                PollFd::new(&self.watcher, PollFlags::IN),
            ];
            let timeout = (!requests.is_empty()).then_some(&RETRY_INTERVAL);
            poll(&mut descriptors, timeout).ok();
            requests.extend(self.gate.read_requests());
            let mut state = self.state.lock();
            self.process_changes(&mut state);
            if state.failure.is_some() {
                return;
            }
            for file in std::mem::take(&mut requests) {
                match self.decide_open(&mut state, &file) {
                    Decision::Delay if requests.len() < MAX_DELAYED_OPENS => requests.push(file),
                    decision => self.gate.respond(file, matches!(decision, Decision::Allow)),
                }
            }
        }
    }

    /// Applies every change that has taken effect, and stores the first violation in `state`.
    fn process_changes(&self, state: &mut State) {
        if state.failure.is_none() {
            state.failure = self.apply_events(state).err();
        }
    }

    fn apply_events(&self, state: &mut State) -> Result<()> {
        for guarded in &self.paths {
            guarded.wait_for_directory_lock();
        }
        while let Some(events) = (self.watcher.read_events())
            .context("cannot watch the protected files, so the run was terminated")?
        {
            for event in events {
                self.apply_event(state, event)?;
            }
        }
        Ok(())
    }

    fn list_paths_in(&self, directory: FileId) -> impl Iterator<Item = &GuardedPath> {
        let paths = self.paths.iter();
        paths.filter(move |guarded| guarded.directory_id == directory)
    }

    fn apply_event(&self, state: &mut State, event: DirectoryEvent) -> Result<()> {
        for guarded in self.list_paths_in(event.directory) {
            state.check_event(guarded, &event).with_context(|| {
                let advice = if guarded.is_secret() {
                    ", and replace its tokens"
                } else {
                    ""
                };
                let path = guarded.path.display();
                format!("the run was terminated; check the content of {path}{advice}")
            })?;
        }
        if event.is_from_sandbox {
            state.record_open(event.file);
        } else if event.mask & libc::FAN_ONDIR == 0 {
            self.track_host_file(state, event);
        }
        Ok(())
    }

    fn track_host_file(&self, state: &mut State, event: DirectoryEvent) {
        let has_event = |mask| event.mask & mask != 0;
        if has_event(libc::FAN_CREATE | libc::FAN_MOVED_TO) {
            // A file that replaces an ordinary one, such as a saved source file, is ordinary too.
            let is_ordinary = self.list_paths_in(event.directory).all(|guarded| {
                guarded.initial_names.contains(&event.name) && !guarded.is_part_of_name(&event.name)
            });
            let previous = state.new_files.remove(&event.file);
            if !is_ordinary {
                let new_file = NewFile {
                    directory: event.directory,
                    name: event.name,
                    created_at: Instant::now(),
                    is_being_written: has_event(libc::FAN_CREATE)
                        || previous.is_some_and(|file| file.is_being_written),
                };
                state.new_files.insert(event.file, new_file);
            }
        }
        if let Some(new_file) = state.new_files.get_mut(&event.file) {
            new_file.is_being_written &= !has_event(libc::FAN_CLOSE_WRITE);
        }
    }

    fn decide_open(&self, state: &mut State, file: &File) -> Decision {
        let Ok(id) = FileId::from_descriptor(file) else {
            return Decision::Deny;
        };
        if state.guarded_files.contains(&id) {
            return Decision::Deny;
        }
        if let Some(new_file) = state.new_files.get(&id) {
            if new_file.created_at.elapsed() < NEW_FILE_DELAY {
                return Decision::Delay;
            }
            let mut paths = self.list_paths_in(new_file.directory);
            if paths.any(|guarded| new_file.may_be_copy_of(guarded, file)) {
                return Decision::Deny;
            }
            state.new_files.remove(&id);
        }
        state.record_open(id);
        Decision::Allow
    }
}
