//! Finds a program as the user's shell does, and the directories that a sandbox needs to run it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, iter};

const FALLBACK_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The kernel's limits on symbolic links, on nested interpreters and on the length of a `#!` line.
const MAX_SYMLINKS: usize = 40;
const MAX_INTERPRETER_DEPTH: usize = 4;
const MAX_SHEBANG_BYTES: u64 = 256;
/// Directories in a home that many programs share, and that can contain their credentials.
const SHARED_HOME_DIRECTORIES: [&str; 8] = [
    ".aws",
    ".cargo",
    ".claude",
    ".codex",
    ".config",
    ".local",
    ".local/share",
    ".ssh",
];

/// Returns the `PATH` of the user's shell. sudo replaces that variable, so under sudo this returns
/// the one that sudo was started with, followed by this process's own.
pub fn get_user_search_path() -> Vec<PathBuf> {
    let own_path = env::var_os("PATH").unwrap_or_else(|| FALLBACK_PATH.into());
    let paths = read_sudo_search_path().into_iter().chain([own_path]);
    paths
        .flat_map(|path| Vec::from_iter(env::split_paths(&path)))
        .collect()
}

fn read_sudo_search_path() -> Option<OsString> {
    env::var_os("SUDO_UID")?;
    let parent = PathBuf::from(format!("/proc/{}", nix::unistd::getppid()));
    if !fs::read(parent.join("comm")).ok()?.starts_with(b"sudo") {
        return None;
    }
    let environment = zeroize::Zeroizing::new(fs::read(parent.join("environ")).ok()?);
    let mut variables = environment.split(|&byte| byte == 0);
    let value = variables.find_map(|variable| variable.strip_prefix(b"PATH="))?;
    Some(OsStr::from_bytes(value).into())
}

/// Returns true if `path` is a regular file with an execute bit.
pub fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

/// Returns the file that `execvp` would run for `program` with `search_path`.
pub fn find_executable(program: &OsStr, search_path: &[PathBuf]) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(|path: &PathBuf| is_executable(path));
    }
    let mut candidates = search_path.iter().map(|directory| directory.join(program));
    candidates.find(|path| is_executable(path))
}

/// Returns the files that the execution of `executable` passes through: its symbolic links, their
/// target, and the same for its `#!` interpreter. Each path has a canonical parent directory.
pub fn list_required_files(executable: &Path, search_path: &[PathBuf]) -> Vec<PathBuf> {
    let find_next = |script: &PathBuf| find_executable(&read_interpreter(script)?, search_path);
    iter::successors(Some(executable.to_owned()), find_next)
        .take(1 + MAX_INTERPRETER_DEPTH)
        .flat_map(|program| {
            let follow_link =
                |link: &PathBuf| canonicalize_parent(&link.parent()?.join(link.read_link().ok()?));
            iter::successors(canonicalize_parent(&program), follow_link).take(MAX_SYMLINKS)
        })
        .collect()
}

fn canonicalize_parent(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

fn read_interpreter(script: &Path) -> Option<OsString> {
    let mut head = Vec::new();
    let mut file = File::open(script).ok()?.take(MAX_SHEBANG_BYTES);
    file.read_to_end(&mut head).ok()?;
    parse_shebang(&head).map(Into::into)
}

/// Returns the interpreter in the `#!` line of `head`. For `env`, returns the program that it runs.
fn parse_shebang(head: &[u8]) -> Option<&str> {
    let line = head
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    match words.next()? {
        path if path.ends_with("/env") => {
            words.find(|word| !word.starts_with('-') && !word.contains('='))
        }
        path => Some(path),
    }
}

/// Returns the paths to mount so that the programs at `files` work, sorted and without nested
/// paths. `home` is the user's home directory.
pub fn suggest_mounts(files: &[PathBuf], home: &Path) -> Vec<PathBuf> {
    let home = home.canonicalize().unwrap_or_else(|_| home.into());
    let roots = files.iter().map(|file| find_installation_root(file, &home));
    let mut mounts = Vec::from_iter(roots.map(Path::to_owned));
    if files.iter().any(|file| file.ends_with(".cargo/bin/rustup")) {
        mounts.extend(Some(home.join(".rustup")).filter(|toolchains| toolchains.is_dir()));
    }
    mounts.sort();
    mounts.dedup_by(|path, previous| path.starts_with(previous));
    mounts
}

/// Returns the directory that contains the program `file` and its libraries. Returns `file` if
/// that directory would be a shared one.
fn find_installation_root<'a>(file: &'a Path, home: &Path) -> &'a Path {
    let packages = file.ancestors().filter(|it| it.ends_with("node_modules"));
    let directory = file.parent();
    let prefix = directory.and_then(|directory| {
        let prefix = directory.parent()?;
        let has_libraries = directory.ends_with("bin") && prefix.join("lib").is_dir();
        (has_libraries || directory.ends_with("shims")).then_some(prefix)
    });
    let is_shared = |path: &Path| {
        home.starts_with(path)
            || SHARED_HOME_DIRECTORIES
                .iter()
                .any(|it| home.join(it) == path)
    };
    let mut candidates = [packages.last(), prefix, directory].into_iter().flatten();
    candidates.find(|path| !is_shared(path)).unwrap_or(file)
}

/// Returns the `[run]` line that mounts `paths` read-only, with `~` for the directory `home`.
pub fn format_mount_line(paths: &[PathBuf], home: &Path) -> String {
    let home = home.canonicalize().unwrap_or_else(|_| home.into());
    let values = paths.iter().map(|path| match path.strip_prefix(&home) {
        Ok(relative_path) => format!("~/{}:ro", relative_path.display()),
        Err(_) => format!("{}:ro", path.display()),
    });
    // A JSON string is a valid TOML string, and has no line break.
    let values = values.map(|value| serde_json::Value::from(value).to_string());
    format!("mount = [{}]", Vec::from_iter(values).join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shebang_names_interpreter() {
        for (head, expected) in [
            (&b"#!/bin/sh -e\nexit"[..], Some("/bin/sh")),
            (b"#! /usr/bin/env node\r\n", Some("node")),
            (b"#!/usr/bin/env -S A=1 deno run", Some("deno")),
            (b"#!\n/bin/sh", None),
            (b"\x7fELF", None),
        ] {
            assert_eq!(parse_shebang(head), expected);
        }
    }

    #[test]
    fn suggested_mount_is_never_a_shared_directory() {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().canonicalize().unwrap();
        for name in ["lib", ".local/lib", ".nvm/v22/lib", ".rustup"] {
            fs::create_dir_all(home.join(name)).unwrap();
        }
        for (files, expected) in [
            ("tool", r#""~/tool:ro""#),
            ("bin/tool", r#""~/bin:ro""#),
            (".local/bin/tool", r#""~/.local/bin:ro""#),
            (".pyenv/shims/python", r#""~/.pyenv:ro""#),
            (".cargo/bin/rustup", r#""~/.cargo/bin:ro", "~/.rustup:ro""#),
            (
                ".nvm/v22/bin/codex .nvm/v22/lib/node_modules/codex/bin/codex.js",
                r#""~/.nvm/v22:ro""#,
            ),
        ] {
            let files = Vec::from_iter(files.split(' ').map(|file| home.join(file)));
            let line = format_mount_line(&suggest_mounts(&files, &home), &home);
            assert_eq!(line, format!("mount = [{expected}]"));
        }
    }
}
