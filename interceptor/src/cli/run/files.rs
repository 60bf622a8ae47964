//! Builds the mount plan of `run`: which host files are shared, hidden or write-protected.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::args::Args;
use super::shared_directories::SharedDirectories;
use super::{credential_files, dotenv_files, notices};
use crate::cli::approval::{ApprovalStore, PolicyFile};
use crate::cli::output::format_path;
use crate::isolation::{FileViolation, MountPlan, ProtectedPath, Protection, User, validate_stdio};
use crate::supervisor::Sandbox;
use interceptor_proxy::policy::{Policy, TokenCommand, TokenSource};

const REPLACEMENT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Fails unless `policy_file` is approved or needs no approval. See [`PolicyFile::ensure_approved`].
pub fn ensure_policy_approved(
    policy_file: &PolicyFile,
    args: &Args,
    caller: Option<&User>,
    is_always_required: bool,
) -> Result<()> {
    let user = User::select_account(args.user.as_deref(), caller)?;
    let mount_plan = SharedDirectories::plan(args, &user)?.mount_plan;
    let mounts = mount_plan.bind_mounts().iter();
    let writable_paths = mounts.filter(|it| *it.1).map(|(path, _)| path.clone());
    // A token may otherwise come from the project only because the command could read it anyway.
    let mount_paths = Vec::from_iter(mount_plan.bind_mounts().keys().cloned());
    let mut hidden_paths = credential_files::find_credential_paths(&mount_paths, &user.host_home);
    hidden_paths.extend((args.hidden_paths.iter()).filter_map(|path| path.canonicalize().ok()));
    let writable_paths = Vec::from_iter(writable_paths);
    policy_file.ensure_approved(&writable_paths, &hidden_paths, is_always_required)
}

/// Makes the policy at `path` need approval, if `error` says that a protected file may be changed.
pub fn revoke_approval_on_violation(path: &Path, error: &anyhow::Error) {
    if error.is::<FileViolation>()
        && let Err(error) = ApprovalStore::open().and_then(|store| store.revoke_approval(path))
    {
        notices::print_notice(format_args!("{error:#}"));
    }
}

/// Returns the command's directories, with the token files hidden. Call it before a token is fetched,
/// because it refuses a token command that the sandbox could have changed.
pub fn plan_directories(args: &Args, policy: &Policy, user: &User) -> Result<SharedDirectories> {
    let SharedDirectories {
        mut mount_plan,
        mut working_directory,
        project,
    } = SharedDirectories::plan(args, user)?;
    if !mount_plan.is_visible(&working_directory) && working_directory != Path::new("/") {
        notices::print_notice(format_args!(
            "{} is not shared, so the command starts in a private home directory; \
             run it from a project directory, or pass one with --mount",
            working_directory.display()
        ));
        working_directory = user.home();
    }
    protect_approvals(&mut mount_plan)?;
    hide_token_files(args, policy, &mut mount_plan)?;
    if let Some(audit_log) = &args.audit_log {
        mount_plan.protect_file(audit_log).with_context(|| {
            format!(
                "cannot prevent the command from modifying {}",
                audit_log.display()
            )
        })?;
    }
    Ok(SharedDirectories {
        mount_plan,
        working_directory,
        project,
    })
}

/// Protects the policy at `policy_path`, hides credential files, and masks the tokens of `sandbox` in
/// `.env` files. Call it after all other mounts are planned.
pub fn protect_shared_files(
    directories: &mut SharedDirectories,
    args: &Args,
    policy_path: &Path,
    policy: &Policy,
    sandbox: &Sandbox,
    user: &User,
) -> Result<()> {
    let mount_plan = &mut directories.mount_plan;
    let mut hidden_paths = list_hidden_paths(args, mount_plan, user)?;
    let trusted_files = std::iter::once(policy_path).chain(policy.upstream.ca_file.as_deref());
    let mut paths =
        Vec::from_iter(trusted_files.map(|it| ProtectedPath::new(it, Protection::ReadOnly)));
    paths.extend(mask_dotenv_files(
        policy,
        sandbox,
        mount_plan,
        directories.project.as_deref(),
        &mut hidden_paths,
        user,
    )?);
    paths.extend(hidden_paths.into_iter().map(create_hidden_path));
    validate_stdio(paths.iter().map(|protected| protected.path.as_path()))?;
    mount_plan.protect_paths(&mut paths)?;
    for protected in &paths {
        let protection = match protected.protection {
            Protection::ReadOnly => "read-only",
            _ => "hidden",
        };
        print_snapshot_notice(&protected.path, protection, &protected.snapshotted);
    }
    Ok(())
}

/// Removes the token files from `mount_plan`, except the visible `.env` files, which are masked.
fn hide_token_files(args: &Args, policy: &Policy, mount_plan: &mut MountPlan) -> Result<()> {
    let mut secrets = Vec::from_iter(args.proxy.proxy_auth_file.as_deref());
    for service in &policy.services {
        match &service.token {
            TokenSource::Dotenv { path, .. } if mount_plan.is_visible(path) => {}
            TokenSource::Command(command) => {
                ensure_not_writable(command, mount_plan)?;
                // A data file among the arguments, as in `cat alice.token`, may contain the token.
                let arguments = service.token.list_trusted_files().into_iter();
                secrets
                    .extend(arguments.filter(|path| {
                        is_non_executable_file(path) && mount_plan.is_visible(path)
                    }));
            }
            source => secrets.extend(source.list_secret_files()),
        }
    }
    for secret in &secrets {
        let snapshotted = mount_plan.hide_secret(secret).with_context(|| {
            format!(
                "cannot hide the secret file {} from the command",
                secret.display()
            )
        })?;
        print_snapshot_notice(secret, "hidden", &snapshotted);
    }
    validate_stdio(secrets)
}

/// Makes the stored approvals read-only, if they are in a writable mount.
fn protect_approvals(mount_plan: &mut MountPlan) -> Result<()> {
    // Without a home directory, no policy can be approved.
    let Ok(store) = ApprovalStore::open() else {
        return Ok(());
    };
    let directory = store.directory();
    if mount_plan.find_writable_bind_mount(&directory)?.is_some() {
        store.create_directory()?;
        mount_plan.protect_file(&directory)?;
        if mount_plan.is_visible(&directory) {
            mount_plan.add_bind_mount(&directory, false)?;
        }
    }
    Ok(())
}

/// Returns the canonical paths of the `--hide` arguments and of the visible credential files.
fn list_hidden_paths(
    args: &Args,
    mount_plan: &MountPlan,
    user: &User,
) -> Result<BTreeSet<PathBuf>> {
    let mounts = Vec::from_iter(mount_plan.bind_mounts().keys().cloned());
    let mut paths = credential_files::find_credential_paths(&mounts, &user.host_home);
    paths.retain(|path| mount_plan.is_visible(path));
    for path in &paths {
        notices::print_notice(format_args!(
            "{} is hidden, because it holds credentials; pass it to --mount to share it",
            format_path(path)
        ));
    }
    for path in &args.hidden_paths {
        let canonical_path = path.canonicalize();
        paths.insert(canonical_path.with_context(|| format!("cannot hide {}", path.display()))?);
    }
    Ok(paths)
}

fn create_hidden_path(path: PathBuf) -> ProtectedPath {
    // An empty file is not valid JSON.
    let is_json = path
        .extension()
        .is_some_and(|extension| extension == "json");
    let protection = if path.is_dir() {
        Protection::EmptyDirectory
    } else {
        Protection::Masked {
            text: if is_json { "{}\n" } else { "" }.into(),
            variables: Vec::new(),
        }
    };
    ProtectedPath::new(path, protection)
}

/// Returns the visible `.env` files that contain a token of `policy`, and prints the secrets that
/// stay readable. A token's source is moved from `hidden_paths` to the result.
fn mask_dotenv_files(
    policy: &Policy,
    sandbox: &Sandbox,
    mount_plan: &MountPlan,
    project: Option<&Path>,
    hidden_paths: &mut BTreeSet<PathBuf>,
    user: &User,
) -> Result<Vec<ProtectedPath>> {
    let mut files = BTreeSet::new();
    for mount in mount_plan.bind_mounts().keys() {
        files.extend(dotenv_files::find_files(mount, project == Some(mount)));
    }
    if let Some(project) = project.filter(|it| !mount_plan.bind_mounts().contains_key(*it)) {
        files.extend(dotenv_files::find_files(project, true));
    }
    files.retain(|file| !hidden_paths.iter().any(|hidden| file.starts_with(hidden)));
    files.extend(
        policy
            .services
            .iter()
            .filter_map(|service| match &service.token {
                TokenSource::Dotenv { path, .. } => Some(path.clone()),
                _ => None,
            }),
    );
    files.retain(|file| mount_plan.is_visible(file));
    let secrets = dotenv_files::list_held_secrets(policy, sandbox);
    let (mut masked_files, mut reports) = (Vec::new(), BTreeSet::new());
    let hidden_files = hidden_paths.clone();
    for file in files {
        let target = file.canonicalize()?;
        let mut inspection = dotenv_files::inspect_file(&target, &secrets, user)
            .with_context(|| format!("cannot hide the tokens in {}", format_path(&file)))?;
        if hidden_files.iter().any(|hidden| target.starts_with(hidden)) {
            hidden_paths.remove(&target);
            if let Some(Protection::Masked { text, .. }) = &mut inspection.protection {
                text.clear();
            }
        } else if !inspection.visible_secrets.is_empty() {
            let names = Vec::from_iter(inspection.visible_secrets).join(", ");
            reports.insert(format!(
                "the command can read {names} in {}",
                format_path(&target)
            ));
        }
        masked_files.extend(inspection.protection.map(|it| ProtectedPath::new(file, it)));
    }
    for report in reports {
        notices::print_notice(format_args!(
            "{report}; give each a service in the policy, or pass the file to --hide"
        ));
    }
    Ok(masked_files)
}

fn print_snapshot_notice(file: &Path, protection: &str, snapshotted: &[PathBuf]) {
    if let Some(outermost_directory) = snapshotted.first() {
        notices::print_notice(format_args!(
            "{} is {protection}, so the command can't add, rename or remove entries \
             in {}; move the file out of that directory to allow that",
            format_path(file),
            format_path(outermost_directory)
        ));
    }
}

/// Calls [`check_protected_files`] periodically until it fails. Returns at once if no file is protected.
pub async fn watch_protected_files(mount_plan: &MountPlan) -> Result<()> {
    while mount_plan.has_protected_files() {
        tokio::time::sleep(REPLACEMENT_CHECK_INTERVAL).await;
        check_protected_files(mount_plan)?;
    }
    Ok(())
}

/// Fails if the host has replaced a protected file, such as the audit log, because the command
/// could then write to it.
pub fn check_protected_files(mount_plan: &MountPlan) -> Result<()> {
    if let Some(file) = mount_plan.find_replaced_file() {
        bail!(
            "{} was replaced and is no longer write-protected, so the run was terminated; \
             check its content, and keep it outside the shared directories to \
             rotate it during a run",
            file.display()
        );
    }
    Ok(())
}

/// Fails if the sandbox can write to the program or to an absolute path argument of `command`.
///
/// A token command runs outside the sandbox. Making only its script read-only would not be
/// sufficient, because the script can load other files from its directory.
fn ensure_not_writable(command: &TokenCommand, mount_plan: &MountPlan) -> Result<()> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut files = Vec::new();
    // Check the earlier `PATH` entries too: a program created in one would run instead.
    for candidate in
        std::env::split_paths(&search_path).map(|directory| directory.join(&command.program))
    {
        let exists = candidate.is_file();
        files.push(candidate);
        if exists {
            break;
        }
    }
    files.extend(command.arguments.iter().map(PathBuf::from));
    for file in files.iter().filter(|file| file.is_absolute()) {
        if let Some(mount_path) = mount_plan.find_writable_bind_mount(file)? {
            bail!(
                "the token command runs outside the sandbox, but relies on {}, and the sandbox \
                 can write to {}; move it out of that directory, or give the program's full path",
                file.display(),
                mount_path.display()
            );
        }
    }
    Ok(())
}

fn is_non_executable_file(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 == 0)
}
