//! `interceptor allow`: extends a policy file, and each run that uses it.

mod file;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::file::LockedFile;
use super::approval::{ApprovalStatus, ApprovalStore, list_host_requests};
use super::check::ineffective::list_warnings;
use super::live_runs::{LiveRun, Reply, Request};
use super::options::find_default_policy;
use super::output::format_path;
use super::policy_edit::{Addition, edit_policy};
use super::print;
use interceptor_proxy::base::host::Endpoint;

/// Exceeds the timeout of a credential source, which the run waits for.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// Add destinations to a policy file, and to each `run` that is using it.
///
/// The file keeps its comments. A run gets these arguments, and no other change to the file.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("entries").required(true).multiple(true)))]
pub struct Args {
    /// The policy, a TOML file [default: interceptor.toml, here or higher in this git repository].
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,

    /// An HTTP or HTTPS host to allow, such as example.com, example.com:8080 or *.example.com.
    #[arg(value_name = "HOST", group = "entries")]
    hosts: Vec<String>,

    /// Allow a TCP tunnel. May be repeated.
    #[arg(long = "tcp", value_name = "HOST:PORT", group = "entries")]
    endpoints: Vec<String>,

    /// Allow downloads from a package registry, such as npm or pypi. May be repeated.
    #[arg(long = "preset", value_name = "NAME", group = "entries")]
    presets: Vec<String>,

    /// Add a line that a refusal suggests, in the form `[table] key = [entries]`. May be repeated.
    #[arg(long = "line", value_name = "LINE", group = "entries")]
    lines: Vec<String>,
}

/// Edits the policy file, then sends the same entries to its runs.
pub fn run(args: Args) -> Result<ExitCode> {
    let is_default_file = args.policy.is_none();
    let path = args.policy.map_or_else(find_default_policy, Ok)?;
    // A sandbox can create that name, as a link to another project's policy.
    ensure!(
        !(is_default_file && path.is_symlink()),
        "{} is a symbolic link; pass its target to --policy",
        format_path(&path)
    );
    let mut additions = Vec::from_iter(args.hosts.into_iter().map(Addition::for_host));
    additions.extend(args.endpoints.into_iter().map(Addition::Tcp));
    additions.extend(args.presets.into_iter().map(Addition::Preset));
    for line in &args.lines {
        additions.extend(Addition::parse_line(line).context("--line")?);
    }
    let context = || format!("cannot edit {}", format_path(&path));
    let file = LockedFile::open(&path).with_context(context)?;
    edit_file(&file, &path, &additions).with_context(context)?;
    update_runs(&file.target, additions)?;
    Ok(ExitCode::SUCCESS)
}

fn edit_file(file: &LockedFile, path: &Path, additions: &[Addition]) -> Result<()> {
    let target = format_path(&file.target);
    let (_, earlier) = edit_policy(file.text(), path, &[])?;
    let (edited, validated) = edit_policy(file.text(), path, additions)?;
    if edited == file.text() {
        return print(&format!("{target} already allows that")).map(drop);
    }
    file.replace_text(&edited)?;
    print(&format!("updated {target}"))?;
    let earlier_warnings = list_warnings(&earlier.policy);
    for warning in list_warnings(&validated.policy) {
        if !earlier_warnings.contains(&warning) {
            print(&format!("warning: {warning}"))?;
        }
    }
    // The arguments may be pasted from a command that the sandbox has influenced.
    let list_requests = |policy| list_host_requests(policy, path);
    if list_requests(&validated.policy) != list_requests(&earlier.policy) {
        return print("the new entries reach an address, so `run` may ask for approval").map(drop);
    }
    // Without a home directory, no policy is approved.
    if let Ok(store) = ApprovalStore::open()
        && let ApprovalStatus::Changed | ApprovalStatus::Revoked =
            store.transfer_approval(path, file.text(), &edited)?
    {
        print("its other changes are not approved: review it, then run `interceptor approve`")?;
    }
    Ok(())
}

fn update_runs(path: &Path, additions: Vec<Addition>) -> Result<()> {
    let runs = LiveRun::list(Some(path)).context("cannot update a run that uses the policy")?;
    // A run binds its listeners for the host's ports before it drops its capabilities.
    let (deferred, additions): (Vec<_>, _) = additions.into_iter().partition(|addition| {
        matches!(addition, Addition::Tcp(it) if it.parse().is_ok_and(|it: Endpoint| it.host.is_loopback()))
    });
    if !runs.is_empty() && !deferred.is_empty() {
        print("a port of localhost is reachable from the next run on")?;
    }
    if additions.is_empty() {
        return Ok(());
    }
    let (request, mut failures) = (Request::Allow(additions), Vec::new());
    for run in runs {
        let id = &run.id;
        match run.call(&request, CALL_TIMEOUT) {
            Ok(Reply::Complete(_)) => _ = print(&format!("updated {id}"))?,
            Ok(Reply::Suspended) => _ = print(&format!("{id} is updated when it resumes"))?,
            Ok(Reply::Ended) => {}
            Err(error) => failures.push(format!("cannot update {id}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
