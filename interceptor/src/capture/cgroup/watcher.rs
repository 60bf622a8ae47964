//! Detects the removal of sandboxes' cgroups and the entry of processes, with one inotify descriptor
//! for all of them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ffi::{OsStr, OsString},
    io,
    mem::{self, MaybeUninit},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::{io::unix::AsyncFd, sync::Notify};

use super::hierarchy::Cgroup;
use interceptor_proxy::base::async_fd::register_readable;

/// A process enters by a write to the first. The second changes when the cgroup or a descendant gets
/// its first process, also by `CLONE_INTO_CGROUP`.
const ENTRY_FILE_NAMES: [&str; 2] = ["cgroup.procs", "cgroup.events"];

/// A change of watched cgroups, with the ids of their sandboxes.
pub enum CgroupEvent {
    /// The cgroup was removed, and is no longer watched.
    Removed(String),
    /// A process may have entered each of the cgroups.
    Entered(HashSet<String>),
}

/// Watches the cgroups of sandboxes.
pub struct CgroupWatcher {
    inotify: AsyncFd<OwnedFd>,
    state: Mutex<WatchTable>,
    removal_queued: Notify,
}

#[derive(Default)]
struct WatchTable {
    /// Sandbox ids, by the watch descriptor of the cgroup's parent and then by directory name.
    /// inotify reports a removal on the parent directory.
    parents: HashMap<i32, HashMap<OsString, String>>,
    /// Sandbox ids, by the watch descriptors of the files in `ENTRY_FILE_NAMES`.
    entry_files: HashMap<i32, String>,
    cgroups: HashMap<String, Watch>,
    /// The sandbox ids that have not been returned to the caller yet.
    removed: VecDeque<String>,
    entered: HashSet<String>,
}

/// One sandbox's cgroup and watch descriptors.
struct Watch {
    cgroup: Cgroup,
    parent: i32,
    entry_files: Vec<i32>,
}

impl WatchTable {
    fn take_event(&mut self) -> Option<CgroupEvent> {
        match self.removed.pop_front() {
            Some(sandbox_id) => Some(CgroupEvent::Removed(sandbox_id)),
            None if self.entered.is_empty() => None,
            None => Some(CgroupEvent::Entered(mem::take(&mut self.entered))),
        }
    }
}

impl CgroupWatcher {
    /// Creates a watcher. Must be called within a Tokio runtime.
    pub fn new() -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("can't watch cgroups: raise fs.inotify.max_user_instances")?;
        Ok(Self {
            inotify: register_readable(inotify)?,
            state: Mutex::default(),
            removal_queued: Notify::new(),
        })
    }

    /// Watches `cgroup`, replacing any previous watch for `sandbox_id`.
    pub fn watch(&self, sandbox_id: &str, cgroup: &Cgroup) -> Result<()> {
        self.unwatch(sandbox_id);
        let mut state = self.state.lock();
        let mut result = self.insert_entry(&mut state, sandbox_id, cgroup);
        if !cgroup.exists() {
            self.remove_entry(&mut state, sandbox_id);
            state.removed.push_back(sandbox_id.to_owned());
            result = Ok(());
        }
        if !state.removed.is_empty() {
            self.removal_queued.notify_one();
        }
        result
    }

    fn insert_entry(
        &self,
        state: &mut WatchTable,
        sandbox_id: &str,
        cgroup: &Cgroup,
    ) -> Result<()> {
        let path = cgroup.path();
        let (parent, name) = (path.parent().zip(path.file_name()))
            .context("the cgroup's path has no parent directory")?;
        let add_watch = |path: &Path, flags| {
            inotify::add_watch(&self.inotify, path, flags)
                .context("can't watch the cgroup: raise fs.inotify.max_user_watches")
        };
        let parent = add_watch(parent, WatchFlags::DELETE)?;
        let siblings = state.parents.entry(parent).or_default();
        // Another sandbox had this cgroup, or a removed one whose event has not been read yet.
        if let Some(previous_id) = siblings.insert(name.to_owned(), sandbox_id.to_owned()) {
            self.take_watch(state, &previous_id);
            state.removed.push_back(previous_id);
        }
        let mut entry_files = Vec::new();
        let result = ENTRY_FILE_NAMES.iter().try_for_each(|name| {
            let descriptor = add_watch(&path.join(name), WatchFlags::MODIFY)?;
            state.entry_files.insert(descriptor, sandbox_id.to_owned());
            entry_files.push(descriptor);
            Ok(())
        });
        let watch = Watch {
            cgroup: cgroup.clone(),
            parent,
            entry_files,
        };
        state.cgroups.insert(sandbox_id.to_owned(), watch);
        result
    }

    /// Stops watching the cgroup of `sandbox_id`, and discards its queued removal.
    pub fn unwatch(&self, sandbox_id: &str) {
        let mut state = self.state.lock();
        self.remove_entry(&mut state, sandbox_id);
        state.removed.retain(|removed| removed != sandbox_id);
    }

    /// Waits for the next event. This method is cancel safe.
    pub async fn wait_for_event(&self) -> Result<CgroupEvent> {
        loop {
            if let Some(event) = self.state.lock().take_event() {
                return Ok(event);
            }
            tokio::select! {
                () = self.removal_queued.notified() => {}
                ready = self.inotify.readable() => {
                    if let Ok(Err(error)) = ready?.try_io(|_| self.read_events()) {
                        return Err(error.into());
                    }
                }
            }
        }
    }

    /// Processes the events of one read. A workload that owns its cgroup can cause any number.
    fn read_events(&self) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            self.process_event(&events.next()?);
            if events.is_buffer_empty() {
                return Ok(());
            }
        }
    }

    fn process_event(&self, event: &inotify::Event<'_>) {
        let state = &mut *self.state.lock();
        if let Some(sandbox_id) = state.entry_files.get(&event.wd()) {
            state.entered.insert(sandbox_id.clone());
            return;
        }
        let candidate_ids: Vec<String> = if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            state.entered.extend(state.cgroups.keys().cloned());
            state.cgroups.keys().cloned().collect()
        } else {
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            let siblings = state.parents.get(&event.wd());
            Vec::from_iter(siblings.and_then(|siblings| siblings.get(name)).cloned())
        };
        for sandbox_id in candidate_ids {
            if (state.cgroups.get(&sandbox_id)).is_some_and(|watch| !watch.cgroup.exists()) {
                self.remove_entry(state, &sandbox_id);
                state.removed.push_back(sandbox_id);
            }
        }
    }

    fn remove_entry(&self, state: &mut WatchTable, sandbox_id: &str) {
        if let Some(Watch { cgroup, parent, .. }) = self.take_watch(state, sandbox_id)
            && let Some(siblings) = state.parents.get_mut(&parent)
        {
            siblings.remove(cgroup.path().file_name().unwrap_or_default());
            if siblings.is_empty() {
                state.parents.remove(&parent);
                // This fails if the parent was removed too, which already removed the watch.
                let _ = inotify::remove_watch(&self.inotify, parent);
            }
        }
    }

    /// Removes and returns the watch of `sandbox_id`, but leaves its name in `parents`.
    fn take_watch(&self, state: &mut WatchTable, sandbox_id: &str) -> Option<Watch> {
        let watch = state.cgroups.remove(sandbox_id)?;
        for descriptor in &watch.entry_files {
            state.entry_files.remove(descriptor);
            let _ = inotify::remove_watch(&self.inotify, *descriptor);
        }
        Some(watch)
    }
}
