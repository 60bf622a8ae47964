//! Creates a sandbox, and attaches it to a cgroup.

use std::sync::Arc;

use anyhow::Result;

use super::active::ActiveSandbox;
use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::placement::{ResolvedPlacement, Target};
use super::record::RecordWriter;
use super::spec::SandboxSpec;
use super::table::{Entry, SandboxTable};
use super::types::{NewSandbox, Placement, Setup, State, Status};
use super::update::stage_policy;
use super::{Registry, warn_on_error};
use crate::capture::cgroup::CaptureSockets;
use crate::container::CdiDevice;
use crate::supervisor::{KeySource, Sandbox};
use interceptor_proxy::audit::LifecycleEvent;
use interceptor_proxy::policy::Policy;

impl Registry {
    /// Creates the sandbox `id`. Repeating the call with the same `request` replaces its tokens.
    pub async fn create(
        self: &Arc<Self>,
        id: SandboxId,
        request: NewSandbox,
    ) -> Result<Setup, ApiError> {
        let (spec, policy) = SandboxSpec::from_request(&id, request, &self.state_directory)?;
        loop {
            let existing = self.check_conflicts(&mut self.table.lock(), &id, &spec)?;
            if let Some(sandbox) = existing {
                // This is also how a token that a restart lost is passed again.
                let (identity, stored) = (spec.identity.clone(), spec.policy.clone());
                let staged = stage_policy(&sandbox, identity, policy.clone(), stored).await?;
                // A concurrent call may have bound it.
                let is_current = |live: &ActiveSandbox| live.spec.unbound == spec.unbound;
                match self.commit_policy(&id, staged, is_current)? {
                    Some(setup) => return Ok(setup),
                    None => continue,
                }
            }
            let record = RecordWriter::new(
                self.state_directory.record_path(&id),
                &self.boot,
                self.durability,
            );
            let (identity, writer) = (spec.identity.clone(), record.create_state_writer());
            let key_source = match self.load_template_for(&spec, &policy.policy)? {
                Some(template) => KeySource::Template(template),
                None => KeySource::Generated(Default::default()),
            };
            let creation =
                (self.supervisor).create_sandbox(identity, policy.clone(), key_source, writer);
            let sandbox = creation.await.with_code(ErrorCode::CredentialUnavailable)?;
            if let Some(placement) = &spec.placement {
                let validation = self.validate_processes(&id, placement);
                validation.await.with_code(ErrorCode::CannotEnforce)?;
            }

            let mut table = self.table.lock();
            // A concurrent identical call may have created it first.
            if self.check_conflicts(&mut table, &id, &spec)?.is_none() {
                let live = self.build_entry(sandbox, Arc::new(spec), record, &policy.policy);
                return self.activate(&mut table, &id, live);
            }
        }
    }

    /// Fails if a process at `placement` could bypass the engine. The workload controls how long
    /// that takes, so it runs on another thread, and without the table's lock.
    async fn validate_processes(
        &self,
        id: &SandboxId,
        placement: &ResolvedPlacement,
    ) -> Result<()> {
        let Target::Cgroup(cgroup) = &placement.target else {
            return Ok(());
        };
        let (kernel, id, cgroup) = (self.kernel.cgroups.clone(), id.clone(), cgroup.open()?);
        tokio::task::spawn_blocking(move || kernel.validate_processes(id.as_str(), &cgroup)).await?
    }

    /// Attaches a prepared sandbox, at each start of its container.
    pub fn attach_prepared(
        &self,
        id: &SandboxId,
        requested: Placement,
    ) -> Result<Status, ApiError> {
        let placement = ResolvedPlacement::resolve(&requested)?;
        let mut table = self.table.lock();
        self.reconcile(&mut table, id);
        table.modify(id, |table, live| {
            if !live.spec.prepared {
                return Err(ErrorCode::Conflict
                    .with_message(format!("sandbox {id} was attached, not prepared")));
            }
            match &live.spec.placement {
                Some(old) if *old == placement && live.is_attached() => return Ok(()),
                Some(old) if old.target != placement.target && old.target.is_in_use() => {
                    return Err(ErrorCode::Conflict.with_message(format!(
                        "sandbox {id} is in use by the container in {}; prepare one sandbox for \
                         each container",
                        old.target
                    )));
                }
                Some(old) if old.target != placement.target => self.release_placement(id, live),
                _ => live.sandbox.stop_listening(),
            }
            let capture = self.attach_capture(id, &placement, &live.inbound)?;
            self.remove_previous_owner(table, id, &placement);
            // From here a failure leaves the cgroup blocked, and the hook stops its container.
            live.update_spec(|spec| spec.placement = Some(placement))
                .with_code(ErrorCode::Internal)?;
            live.sandbox.set_is_container(live.spec.is_container());
            live.sandbox.listen(capture);
            Ok(())
        })?;
        tracing::info!(sandbox = %id, "attached to its container");
        Ok(table.require(id)?.to_status(id))
    }

    /// Fails if `spec` conflicts with a sandbox. Returns the sandbox `id` if it has the same spec.
    fn check_conflicts(
        &self,
        table: &mut SandboxTable,
        id: &SandboxId,
        spec: &SandboxSpec,
    ) -> Result<Option<Arc<Sandbox>>, ApiError> {
        self.reconcile(table, id);
        let target = spec.placement.as_ref().map(|placement| &placement.target);
        match table.get(id.as_str()) {
            Some(Entry::Live(live)) => {
                return match live.spec.find_conflicting_setting(spec) {
                    None => Ok(Some(Arc::clone(&live.sandbox))),
                    Some(setting) => Err(ErrorCode::Conflict.with_message(format!(
                        "sandbox {id} exists with a different {setting}; detach it first, or \
                         change its policy with `interceptor update`"
                    ))),
                };
            }
            Some(Entry::Blocked(_)) => {
                let mut attached = self.kernel.get_target_ids(id.as_str()).into_iter();
                if attached.any(|attached| target.is_none_or(|target| target.id() != attached)) {
                    return Err(ErrorCode::Conflict.with_message(format!(
                        "sandbox {id} still blocks another cgroup or interface; remove that, run \
                         `interceptor detach {id} --release`, or use another id"
                    )));
                }
            }
            None => {}
        }
        if let Some(owner) = table.find_by_kit(&spec.kit.dir).cloned() {
            self.reconcile(table, &owner);
        }
        match table.find_by_kit(&spec.kit.dir) {
            Some(owner) => Err(ErrorCode::Conflict.with_message(format!(
                "{} is the kit of sandbox {owner}; give each sandbox its own directory",
                spec.kit.dir.display()
            ))),
            None => Ok(None),
        }
    }

    pub(super) fn build_entry(
        &self,
        sandbox: Arc<Sandbox>,
        spec: Arc<SandboxSpec>,
        record: Arc<RecordWriter>,
        policy: &Policy,
    ) -> ActiveSandbox {
        record.resume(Arc::clone(&spec), sandbox.export_state());
        sandbox.set_is_container(spec.is_container());
        self.supervisor.activate_sandbox(&sandbox);
        if spec.expiry.is_some() {
            self.expiry_changed.notify_one();
        }
        ActiveSandbox {
            inbound: policy.allow.inbound.clone(),
            is_created: false,
            sandbox,
            spec,
            record,
        }
    }

    /// Activates a new sandbox. On an error, its cgroup stays as it was: unattached or blocked.
    fn activate(
        &self,
        table: &mut SandboxTable,
        id: &SandboxId,
        mut live: ActiveSandbox,
    ) -> Result<Setup, ApiError> {
        let spec = Arc::clone(&live.spec);
        let placement = spec.placement.as_ref();
        let was_blocked = table.get(id.as_str()).is_some()
            || placement.is_some_and(|placement| self.is_target_blocked(table, &placement.target));
        let capture = placement.map(|placement| self.attach_capture(id, placement, &live.inbound));
        let capture = capture.transpose()?;
        if let Some(placement) = placement {
            self.remove_previous_owner(table, id, placement);
        }
        if table.get(id.as_str()).map(Entry::state) == Some(State::Damaged) {
            warn_on_error(id, "retire its record", self.clean_up_damaged(table, id));
        }
        let result = self.write_kit_and_cdi_spec(id, &live).and_then(|setup| {
            live.record
                .save(Arc::clone(&spec))
                .with_code(ErrorCode::Internal)?;
            if let Some(capture) = capture {
                live.sandbox.listen(capture);
            }
            Ok(setup)
        });
        if result.is_ok() {
            live.is_created = true;
            (self.supervisor).record_lifecycle(&spec.identity, LifecycleEvent::Attached);
        }
        table.insert(id, Entry::Live(live));
        match &result {
            Ok(_) if spec.prepared => tracing::info!(sandbox = %id, "prepared"),
            Ok(_) => tracing::info!(sandbox = %id, "attached"),
            Err(_) => self.terminate_best_effort(table, id, was_blocked),
        }
        result
    }

    /// Returns whether the programs block `target` for another sandbox, which may have ended.
    fn is_target_blocked(&self, table: &SandboxTable, target: &Target) -> bool {
        let is_filtered = |it| self.kernel.interfaces.is_filtered(it).unwrap_or(true);
        table.find_by_target(target).is_some() || target.as_interface().is_some_and(is_filtered)
    }

    /// Attaches the eBPF programs. The cgroup is blocked until the proxy listens on the sockets.
    /// Its processes must have been validated: by [`Self::validate_processes`], by an earlier engine,
    /// or by the hook from the container's configuration.
    pub(super) fn attach_capture(
        &self,
        id: &SandboxId,
        placement: &ResolvedPlacement,
        inbound: &[u16],
    ) -> Result<CaptureSockets, ApiError> {
        let capture = match &placement.target {
            Target::Cgroup(cgroup) => cgroup.open().and_then(|cgroup| {
                let (cgroups, network) = (&self.kernel.cgroups, placement.network());
                cgroups.attach_without_validation(id.as_str(), &cgroup, &network, inbound)
            }),
            Target::Interface(it) => self.kernel.interfaces.attach(id.as_str(), it, inbound),
        };
        let capture = capture.with_code(ErrorCode::CannotEnforce)?;
        self.watchers.watch_placement(id, placement, &capture);
        Ok(capture)
    }

    /// The kernel lets a sandbox take over a cgroup that another only kept blocked.
    fn remove_previous_owner(
        &self,
        table: &mut SandboxTable,
        id: &SandboxId,
        placement: &ResolvedPlacement,
    ) {
        let owner = table.find_by_target(&placement.target).cloned();
        if let Some(owner) = owner.filter(|owner| owner != id) {
            self.terminate_best_effort(table, &owner, false);
        }
    }

    /// Writes the kit and, for a prepared sandbox, its device.
    pub(super) fn write_kit_and_cdi_spec(
        &self,
        id: &SandboxId,
        live: &ActiveSandbox,
    ) -> Result<Setup, ApiError> {
        let kit = &live.spec.kit;
        let env = live.sandbox.write_kit(&kit.dir, &kit.mount, kit.owner);
        let env = env.with_code(ErrorCode::KitUnwritable)?;
        let (mut name, mut edits) = (None, None);
        if live.spec.prepared {
            let device = CdiDevice {
                id: id.as_str(),
                kit_host_path: &kit.dir,
                kit_container_path: &kit.mount,
                env: &env,
                state_dir: self.state_directory.root(),
                is_shared: live.spec.shared_device,
            };
            device.write(&self.cdi_dir).with_code(ErrorCode::Internal)?;
            name = Some(device.format_name());
            edits = Some(device.build_edits().with_code(ErrorCode::Internal)?);
        }
        Ok(Setup {
            id: id.clone(),
            kit: kit.dir.clone(),
            env,
            device: name,
            edits,
        })
    }
}
