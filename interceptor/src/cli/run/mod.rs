//! `interceptor run`: the engine around one confined command, with no daemon.

mod advice;
mod args;
mod control;
mod credential_files;
mod dotenv_files;
mod environment;
mod files;
mod git_identity;
mod git_index;
mod notices;
mod search_path;
mod shared_directories;
mod state;

use std::panic::resume_unwind;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

pub use self::args::Args;
use super::approval::PolicyFile;
use super::live_runs::RunDirectory;
use crate::capture::cgroup::{CgroupBackend, DeniedTraffic, Network};
use crate::credential::{CredentialManager, CredentialOptions};
use crate::isolation::{CommandExit, Job, KIT_DIRECTORY, NamespaceSandbox, User};
use crate::privileges;
use crate::privileges::RUN_CAPABILITIES;
use crate::process::ProxyLauncher;
use crate::registry::id::SandboxId;
use crate::supervisor::{AuditFiles, JournalSet, KeySource, Supervisor, SupervisorSettings};
use interceptor_proxy::audit::SandboxIdentity;

/// The command has gone by then, so this only lets its last requests be audited.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);

/// The identity and the policy of one run.
struct Run<'r> {
    id: String,
    /// The path as the user gave it, which may contain links.
    policy_path: &'r Path,
    policy_file: &'r mut PolicyFile,
    directory: Option<&'r RunDirectory>,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let policy_path = args.find_policy_path()?;
    let mut policy_file = PolicyFile::load(&policy_path)?;
    args.add_policy_settings(&policy_file.validated.policy.run);
    privileges::require_capabilities()?;
    privileges::disable_core_dumps()?;
    let caller = User::from_sudo_environment()?;
    // The user did not name a default file, and an earlier sandbox may have created it.
    let is_default_file = args.policy.is_none();
    files::ensure_policy_approved(&policy_file, &args, caller.as_ref(), is_default_file)?;
    let id = format!("run-{}", SandboxId::random());
    let run_directory = RunDirectory::create(&id, &policy_path).inspect_err(|error| {
        notices::print_notice(format_args!(
            "`allow`, `list` and `logs` can't reach this run: {error:#}"
        ));
    });
    let run_directory = run_directory.ok();
    let audit_files = match (&args.audit_log, &run_directory) {
        (Some(path), _) => Some(AuditFiles::new(path, JournalSet::for_run(path)?)?),
        (None, Some(directory)) => Some(directory.get_audit_files()?),
        (None, None) => None,
    };
    let refusals = Arc::new(notices::RefusalPrinter::default());
    let launcher = ProxyLauncher::new()?;
    let (supervisor, proxy_ready) = privileges::run_with_capabilities(RUN_CAPABILITIES, || {
        let refusals = refusals.clone();
        Supervisor::start(SupervisorSettings {
            launcher,
            credentials: CredentialManager::new(CredentialOptions {
                run_commands_as: caller.as_ref().map(|caller| (caller.uid, caller.gid)),
            }),
            audit_files,
            http_proxy: args.proxy.load()?,
            worker_count: None,
            max_buffered_bytes: None,
            on_refusal: Some(Box::new(move |report| refusals.print_refusal(report))),
        })
    })?;
    if let (Some(path), Some(directory)) = (&args.audit_log, &run_directory) {
        directory.link_audit_log(path)?;
    }
    let ending = super::block_on(async {
        let run = Run {
            id,
            policy_path: &policy_path,
            policy_file: &mut policy_file,
            directory: run_directory.as_ref(),
        };
        let ending = confine_and_serve(args, run, caller, &supervisor, proxy_ready).await;
        supervisor.stop(DRAIN_DEADLINE).await;
        ending.inspect_err(|error| files::revoke_approval_on_violation(&policy_file.path, error))
    });
    drop(run_directory);
    refusals.print_allow_command(&policy_file);
    crate::logging::flush();
    let ending = match ending {
        Err(error) if error.is::<search_path::InvisibleProgramError>() => {
            eprintln!("interceptor: {error}");
            return Ok(search_path::EXIT_NOT_FOUND.into());
        }
        result => result?,
    };
    Ok(ending.propagate())
}

async fn confine_and_serve(
    args: Args,
    run: Run<'_>,
    caller: Option<User>,
    supervisor: &Arc<Supervisor>,
    proxy_ready: impl Future<Output = Result<()>>,
) -> Result<CommandExit> {
    let (id, policy_path) = (run.id, run.policy_path);
    let validated = run.policy_file.validated.clone();
    let policy = validated.policy.clone();
    // The slowest step, so it runs beside the others. A pooled thread would keep its capabilities.
    let loading = thread::Builder::new().spawn(|| CgroupBackend::load(None))?;
    let user = User::select_account(args.user.as_deref(), caller.as_ref())?;
    let state = state::RunState::new(policy_path, caller.as_ref(), &user, &args.reset);
    let key_source = KeySource::Generated(state.load_placeholders(&policy));
    let mut directories = files::plan_directories(&args, &policy, &user)?;
    let working_directory = directories.working_directory.clone();
    let mut environment =
        environment::build_environment(&args, &policy, &user, &directories.mount_plan)?;
    let inbound = policy.allow.inbound.clone();
    let published_ports = args.list_published_ports(&policy)?;
    let host_endpoints = Vec::from_iter(policy.allow.iter_loopback_tcp().cloned());
    let home = state.open_home(policy.run.persist_home, &working_directory, &user)?;
    if let Some(home) = &home {
        directories
            .mount_plan
            .set_persistent_home(&user, &home.path);
    }

    let identity = SandboxIdentity {
        id: id.clone(),
        subject: Some(caller.as_ref().unwrap_or(&user).name.clone()),
        ..SandboxIdentity::default()
    };
    // Nothing is saved: the sandbox ends with this process.
    let writer = Box::new(|_: &_| Ok(()));
    let sandbox =
        (supervisor.create_sandbox(identity.clone(), validated, key_source, writer)).await?;
    files::protect_shared_files(
        &mut directories,
        &args,
        policy_path,
        &policy,
        &sandbox,
        &user,
    )?;
    let mut confinement = NamespaceSandbox::create(&id, &directories.mount_plan, &user)?;
    // Only now, so that the command keeps its caller's limit.
    privileges::raise_open_file_limit()?;
    confinement.wait_until_ready().await?;
    sandbox.set_host_port_listeners(confinement.forward_ports(&published_ports, &host_endpoints)?);
    let kit = sandbox.write_kit(
        &confinement.kit_directory(),
        Path::new(KIT_DIRECTORY),
        Some(user.uid),
    )?;
    environment::add_kit_variables(&mut environment, kit, &args.variables)?;
    git_identity::add_git_identity(&mut environment, &confinement.kit_directory(), &user).await?;

    let kernel = loading
        .join()
        .unwrap_or_else(|panic| resume_unwind(panic))?;
    let network = Network::Namespace(confinement.network_namespace());
    let capture =
        kernel.attach_without_validation(&id, confinement.cgroup(), &network, &inbound)?;
    proxy_ready.await?;
    supervisor.set_handshake_map(kernel.open_handshake_map()?)?;
    supervisor.activate_sandbox(&sandbox);
    sandbox.listen(capture);

    let mut command = args.command.into_iter();
    let job = Job {
        program: command.next().context("name the command to run")?,
        arguments: command.collect(),
        environment: environment.into_iter().collect(),
        working_directory,
    };
    let note_blocked = |_: &str, blocked: DeniedTraffic| sandbox.record_denial(blocked.to_string());
    let controller = control::Controller {
        supervisor,
        sandbox: &sandbox,
        policy_file: run.policy_file,
        identity,
        cgroup: confinement.cgroup().path().into(),
    };
    crate::logging::share_terminal();
    let running = async {
        privileges::retain_capabilities(RUN_CAPABILITIES)?;
        job.run_in_sandbox(&mut confinement).await
    };
    let ending = tokio::select! {
        // The watch begins while it has the capabilities to. And what the kernel refused in the
        // command's last moment is told before the end.
        biased;
        Err(error) = kernel.watch_denials(note_blocked) => Err(error),
        Err(error) = files::watch_protected_files(&directories.mount_plan) => Err(error),
        ending = running => files::check_protected_files(&directories.mount_plan).and(ending),
        Err(error) = controller.serve(run.directory) => Err(error),
    };
    drop(confinement);
    supervisor.end_sandbox(&sandbox).await;
    sandbox.logouts().finish_before_exit().await;
    ending
}
