//! The sandboxes by id, by cgroup or interface, by kit and by expiry.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::active::ActiveSandbox;
use super::error::{ApiError, ErrorCode};
use super::id::SandboxId;
use super::placement::Target;
use super::types::{State, Status};
use crate::capture::TargetId;
use crate::supervisor::SharedCounters;
use interceptor_proxy::audit::SandboxIdentity;

pub enum Entry {
    Live(ActiveSandbox),
    Blocked(Box<Blocked>),
}

/// An ended sandbox whose cgroup the eBPF programs still block.
pub struct Blocked {
    pub identity: SandboxIdentity,
    /// Unknown when the record is lost.
    pub target: Option<Target>,
    pub state: State,
    pub detail: Option<String>,
    pub counters: SharedCounters,
}

impl Entry {
    pub fn live(&self) -> Option<&ActiveSandbox> {
        match self {
            Self::Live(live) => Some(live),
            Self::Blocked(_) => None,
        }
    }

    pub fn identity(&self) -> &SandboxIdentity {
        match self {
            Self::Live(live) => &live.spec.identity,
            Self::Blocked(blocked) => &blocked.identity,
        }
    }

    pub fn target(&self) -> Option<&Target> {
        match self {
            Self::Live(live) => live
                .spec
                .placement
                .as_ref()
                .map(|placement| &placement.target),
            Self::Blocked(blocked) => blocked.target.as_ref(),
        }
    }

    fn kit(&self) -> Option<&Path> {
        self.live().map(|live| live.spec.kit.dir.as_path())
    }

    fn expires_at(&self) -> Option<SystemTime> {
        Some(self.live()?.spec.expiry?.expires_at)
    }

    pub fn counters(&self) -> &SharedCounters {
        match self {
            Self::Live(live) => live.sandbox.counters(),
            Self::Blocked(blocked) => &blocked.counters,
        }
    }

    pub fn state(&self) -> State {
        match self {
            Self::Live(live) if live.is_attached() => State::Attached,
            Self::Live(_) => State::Prepared,
            Self::Blocked(blocked) => blocked.state,
        }
    }

    pub fn is_unbound(&self) -> bool {
        self.live().is_some_and(|live| live.spec.unbound)
    }

    pub fn to_status(&self, id: &SandboxId) -> Status {
        let (expiry, detail, counters) = match self {
            Self::Live(live) => (live.spec.expiry, None, live.sandbox.counters().sum()),
            Self::Blocked(blocked) => (None, blocked.detail.clone(), blocked.counters.sum()),
        };
        let interface = self.target().and_then(Target::as_interface);
        Status {
            id: id.clone(),
            state: self.state(),
            detail,
            subject: self.identity().subject.clone(),
            unbound: self.is_unbound(),
            template: self.live().and_then(|live| live.spec.template.clone()),
            labels: self.identity().labels.clone(),
            cgroup: (self.target().and_then(Target::as_cgroup)).map(|cgroup| cgroup.path.clone()),
            interface: interface.map(|interface| interface.name.clone()),
            netns: interface.and_then(|interface| interface.netns.clone()),
            kit: self.kit().map(Path::to_owned),
            expires_at: expiry
                .map(|expiry| humantime::format_rfc3339_seconds(expiry.expires_at).to_string()),
            counters,
        }
    }
}

/// An entry is changed by removing and reinserting it, which keeps the indexes consistent.
#[derive(Default)]
pub struct SandboxTable {
    entries: BTreeMap<SandboxId, Entry>,
    by_target: HashMap<TargetId, SandboxId>,
    by_kit: HashMap<PathBuf, SandboxId>,
    by_expiry: BTreeSet<(SystemTime, SandboxId)>,
}

impl SandboxTable {
    pub fn insert(&mut self, id: &SandboxId, entry: Entry) {
        self.remove(id);
        if let Some(target) = entry.target() {
            self.by_target.insert(target.id(), id.clone());
        }
        if let Some(kit) = entry.kit() {
            self.by_kit.insert(kit.to_owned(), id.clone());
        }
        if let Some(expires_at) = entry.expires_at() {
            self.by_expiry.insert((expires_at, id.clone()));
        }
        self.entries.insert(id.clone(), entry);
    }

    pub fn remove(&mut self, id: &SandboxId) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        if let Some(target) = entry.target()
            && self.find_by_target(target) == Some(id)
        {
            self.by_target.remove(&target.id());
        }
        if let Some(kit) = entry.kit() {
            self.by_kit.remove(kit);
        }
        if let Some(expires_at) = entry.expires_at() {
            self.by_expiry.remove(&(expires_at, id.clone()));
        }
        Some(entry)
    }

    /// Calls `change` with the rest of the table and the live sandbox `id`.
    pub fn modify<T>(
        &mut self,
        id: &SandboxId,
        change: impl FnOnce(&mut Self, &mut ActiveSandbox) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        self.require_live(id)?;
        let Some(Entry::Live(mut live)) = self.remove(id) else {
            unreachable!("the sandbox was just found live");
        };
        let result = change(self, &mut live);
        self.insert(id, Entry::Live(live));
        result
    }

    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn live(&self, id: &str) -> Option<&ActiveSandbox> {
        self.get(id)?.live()
    }

    pub fn require(&self, id: &SandboxId) -> Result<&Entry, ApiError> {
        self.get(id.as_str()).ok_or_else(|| {
            ErrorCode::NotFound
                .with_message(format!("there is no sandbox {id}; see `interceptor list`"))
        })
    }

    pub fn require_live(&self, id: &SandboxId) -> Result<&ActiveSandbox, ApiError> {
        let entry = self.require(id)?;
        entry.live().ok_or_else(|| {
            let state = entry.state().as_str();
            ErrorCode::SandboxBlocked.with_message(format!(
                "sandbox {id} is {state}; attach or prepare it again"
            ))
        })
    }

    pub fn has_lost_cgroup(&self, id: &SandboxId) -> bool {
        matches!(self.get(id.as_str()), Some(Entry::Blocked(blocked)) if blocked.target.is_none())
    }

    pub fn find_by_target(&self, target: &Target) -> Option<&SandboxId> {
        self.by_target.get(&target.id())
    }

    pub fn find_by_kit(&self, dir: &Path) -> Option<&SandboxId> {
        self.by_kit.get(dir)
    }

    /// Returns the earliest expiry of a live sandbox, and that sandbox's id.
    pub fn get_first_expiry(&self) -> Option<&(SystemTime, SandboxId)> {
        self.by_expiry.first()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SandboxId, &Entry)> {
        self.entries.iter()
    }
}
