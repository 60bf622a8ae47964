//! Subscribes to the kernel's events for each sandbox, and schedules the checks that they cause.
//!
//! A guest can start in an attached cgroup only through a process that enters it, and gVisor and
//! VMMs also change the namespace's interfaces. Either event comes before the guest has its
//! descriptor, so the check is repeated, with a delay that doubles. An idle sandbox has no check.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::check_schedule::CheckSchedule;
use super::id::SandboxId;
use super::placement::{ResolvedPlacement, Target};
use crate::capture::LinkWatcher;
use crate::capture::bypass::SandboxNetns;
use crate::capture::cgroup::{CaptureSockets, CgroupWatcher, Network};

const FIRST_CHECK_DELAY: Duration = Duration::from_millis(125);
const LAST_CHECK_DELAY: Duration = Duration::from_secs(4);

/// What could end a sandbox's capture without a further event from the kernel.
#[derive(Clone, Copy)]
pub(super) enum CaptureState {
    /// Nothing: it is a guest, has no process, or has ended.
    Stable,
    /// One of its processes could be passed a packet socket or a tap.
    Unprivileged,
    /// One of its processes could open one.
    Privileged,
    /// The check failed.
    Unknown,
}

/// The subscriptions of all sandboxes, and the checks that their events have caused.
pub(super) struct Watchers {
    pub cgroups: CgroupWatcher,
    pub links: LinkWatcher,
    pub checks: CheckSchedule,
    /// The sandboxes whose subscription failed. They are polled.
    unwatched: Mutex<HashSet<SandboxId>>,
}

impl Watchers {
    pub fn new() -> Result<Self> {
        Ok(Self {
            cgroups: CgroupWatcher::new()?,
            links: LinkWatcher::new()?,
            checks: CheckSchedule::default(),
            unwatched: Mutex::default(),
        })
    }

    /// Watches the cgroup or the interface `target` of the sandbox `id`.
    pub fn watch_target(&self, id: &SandboxId, target: &Target) {
        let result = match target {
            Target::Cgroup(it) => self.cgroups.watch(id.as_str(), &it.to_cgroup()),
            Target::Interface(interface) => interface.open_other_netns().and_then(|netns| {
                let (netns, (_, ifindex)) = (netns.as_ref().map(AsFd::as_fd), interface.id());
                self.links.watch(id.as_str(), netns, Some(ifindex))
            }),
        };
        self.poll_on_error(id, result);
        // For what happened before the subscription, or while no engine ran.
        self.checks.insert(id.clone(), LAST_CHECK_DELAY);
    }

    /// Like [`Self::watch_target`]. Also watches a cgroup's own namespace, which has `sockets`.
    pub fn watch_placement(
        &self,
        id: &SandboxId,
        placement: &ResolvedPlacement,
        sockets: &CaptureSockets,
    ) {
        self.watch_target(id, &placement.target);
        if placement.network() != Network::Host {
            let result = SandboxNetns::open(&sockets.tcp)
                .and_then(|netns| self.links.watch(id.as_str(), Some(netns.as_fd()), None));
            self.poll_on_error(id, result);
        }
    }

    /// Ends the subscriptions of the sandbox `id`.
    pub fn unwatch(&self, id: &SandboxId) {
        self.cgroups.unwatch(id.as_str());
        self.links.unwatch(id.as_str());
        self.unwatched.lock().remove(id);
    }

    fn poll_on_error(&self, id: &SandboxId, result: Result<()>) {
        if let Err(error) = result {
            tracing::warn!(sandbox = %id, "cannot watch it, so it is polled: {error:#}");
            self.unwatched.lock().insert(id.clone());
        }
    }

    /// Starts the series of checks for each of `sandbox_ids`.
    pub fn schedule_first_checks(&self, sandbox_ids: HashSet<String>) -> Result<()> {
        for id in sandbox_ids {
            self.checks.insert(id.parse()?, FIRST_CHECK_DELAY);
        }
        Ok(())
    }

    /// Schedules the check that follows one after `delay`, which found `state`.
    pub fn schedule_next_check(&self, id: SandboxId, delay: Duration, state: CaptureState) {
        let needs_check = match state {
            CaptureState::Unprivileged if delay < LAST_CHECK_DELAY => true,
            CaptureState::Privileged | CaptureState::Unknown => true,
            CaptureState::Unprivileged | CaptureState::Stable => {
                self.unwatched.lock().contains(&id)
            }
        };
        if needs_check {
            self.checks.insert(id, LAST_CHECK_DELAY.min(delay * 2));
        }
    }
}
