//! Builds the command's `PATH`, and reports each program that would differ from the user's own.

use std::collections::{BTreeSet, HashSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::notices;
use crate::cli::tool_lookup::{
    find_executable, format_mount_line, get_user_search_path, is_executable, list_required_files,
    suggest_mounts,
};
use crate::isolation::{MountPlan, User};
use interceptor_proxy::audit::escape_for_terminal;

/// The exit status for an [`InvisibleProgramError`], which shells use for a missing command.
pub const EXIT_NOT_FOUND: u8 = 127;
const MAX_LISTED_PROGRAMS: usize = 5;
const MAX_PATH_CHARS: usize = 4096;

/// The program to run, or its interpreter, exists on the host but not in the sandbox.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} is not visible in the sandbox; pass its directory with --mount, or add under [run] in the \
     policy: {mount_line}",
    escape_for_terminal(&file.to_string_lossy(), MAX_PATH_CHARS)
)]
pub struct InvisibleProgramError {
    file: PathBuf,
    mount_line: String,
}

/// Returns the `PATH` with which to run `program`: `explicit_path`, or else the directories of the
/// user's `PATH` that are visible. Fails with [`InvisibleProgramError`] if `program` needs a mount.
pub fn build_search_path(
    program: &OsStr,
    explicit_path: Option<&OsString>,
    user: &User,
    mount_plan: &MountPlan,
) -> Result<OsString> {
    let host_path = explicit_path.map_or_else(get_user_search_path, |path| {
        env::split_paths(path).collect()
    });
    let home = user.host_home();
    let home = home.canonicalize().unwrap_or_else(|_| home.into());
    let mut visible_path = Vec::new();
    for directory in &host_path {
        let Ok(canonical_path) = directory.canonicalize() else {
            continue;
        };
        if mount_plan.contains(&canonical_path)
            || mount_plan.contains(&canonical_path.join(program))
        {
            // A link on the way to a visible directory may be invisible itself.
            visible_path.extend([directory.clone(), canonical_path]);
        }
    }
    let mut seen_directories = HashSet::new();
    visible_path.retain(|directory| {
        !directory.as_os_str().as_encoded_bytes().contains(&b':')
            && seen_directories.insert(directory.clone())
    });

    let invisible_files = list_invisible_files(program, &host_path, mount_plan);
    if let Some(file) = invisible_files.first() {
        let error = InvisibleProgramError {
            file: file.clone(),
            mount_line: format_mount_line(&suggest_mounts(&invisible_files, &home), &home),
        };
        let has_alternative = find_executable(program, &visible_path).is_some()
            && list_invisible_files(program, &visible_path, mount_plan).is_empty();
        // Root's `PATH` can list directories that were never meant for the command's user.
        if !has_alternative || invisible_files.iter().any(|file| file.starts_with(&home)) {
            return Err(error.into());
        }
        notices::print_notice(format_args!("another version is used, because {error}"));
    }
    print_replaced_programs(&host_path, &visible_path, &home);
    Ok(match explicit_path {
        Some(path) => path.clone(),
        None => env::join_paths(visible_path)?,
    })
}

fn list_invisible_files(
    program: &OsStr,
    search_path: &[PathBuf],
    mount_plan: &MountPlan,
) -> Vec<PathBuf> {
    let executable = find_executable(program, search_path);
    let mut files = executable.map_or(Vec::new(), |it| list_required_files(&it, search_path));
    files.retain(|file| !mount_plan.contains(file));
    files
}

/// Prints the programs in `home` for which the command's child processes would find another
/// version in `visible_path`.
fn print_replaced_programs(host_path: &[PathBuf], visible_path: &[PathBuf], home: &Path) {
    let mut names = BTreeSet::new();
    let mut files = Vec::new();
    for directory in host_path.iter().filter(|it| !visible_path.contains(it)) {
        let canonical_path = directory.canonicalize().unwrap_or_default();
        if !canonical_path.starts_with(home) {
            continue;
        }
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            if is_executable(&path)
                && let Some(replacement) = find_executable(&name, visible_path)
                && find_executable(&name, host_path).as_ref() == Some(&path)
                && replacement.canonicalize().ok() != path.canonicalize().ok()
            {
                files.extend(list_required_files(&path, host_path));
                names.insert(name.to_string_lossy().into_owned());
            }
        }
    }
    if names.is_empty() {
        return;
    }
    files.retain(|file| file.starts_with(home));
    let mut list = Vec::from_iter(names.iter().take(MAX_LISTED_PROGRAMS).cloned()).join(", ");
    if names.len() > MAX_LISTED_PROGRAMS {
        list += &format!(" and {} more", names.len() - MAX_LISTED_PROGRAMS);
    }
    notices::print_notice(format_args!(
        "the sandbox has another version of {} than your PATH\n  to use yours, add under [run] in \
         the policy: {}",
        escape_for_terminal(&list, MAX_PATH_CHARS),
        format_mount_line(&suggest_mounts(&files, home), home)
    ));
}
