//! Collects the license texts of the crates that are linked into a binary.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

const FILE_NAME_PREFIXES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];
/// Has the license of each repository whose published crates leave it out, as `REPOSITORY.txt`.
const FALLBACK_DIRECTORY: &str = "packaging/licenses";

/// Writes the licenses of the project, of the dependencies of `packages`, and of Rust's standard
/// library to `directory`.
pub fn write_files(sh: &Shell, packages: &[&str], directory: &Path) -> Result<()> {
    sh.write_file(
        directory.join("THIRD-PARTY-LICENSES"),
        collect_texts(sh, packages)?,
    )?;
    for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
        sh.copy_file(file, directory)?;
    }
    let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
    let notices = format!("{sysroot}/share/doc/rust/COPYRIGHT-library.html");
    Ok(sh.copy_file(notices, directory.join("RUST-LIBRARY-LICENSES.html"))?)
}

/// Returns each distinct license text of the dependencies of `packages`, under the names of the
/// crates that have it.
fn collect_texts(sh: &Shell, packages: &[&str]) -> Result<String> {
    let format = "{p}|{r}";
    let tree = cmd!(sh, "cargo tree --locked --format {format}");
    let tree = tree.args(packages.iter().map(|name| format!("--package={name}")));
    let tree = tree.args(["--edges", "normal,no-proc-macro", "--prefix", "none"]);
    let tree = tree.quiet().read()?;
    // `{p}` is `name vVERSION`, followed by a path for the workspace's own crates.
    let crates: BTreeMap<_, _> = (tree.lines())
        .filter_map(|line| line.trim_end_matches(" (*)").split_once('|'))
        .filter(|(name, _)| !name.contains(" (/"))
        .map(|(name, repository)| (name.replacen(" v", "-", 1), repository))
        .collect();
    let default_cargo_home = || Some(env::home_dir()?.join(".cargo"));
    let cargo_home = (env::var_os("CARGO_HOME").map(PathBuf::from)).or_else(default_cargo_home);
    let registries = sh.read_dir(cargo_home.context("HOME is not set")?.join("registry/src"))?;
    let mut names_by_text = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, repository) in &crates {
        let mut candidates = registries.iter().map(|registry| registry.join(name));
        let directory = candidates.find(|directory| directory.exists());
        let directory = directory.context(format!("{name} is not fetched"))?;
        let mut files = list_license_files(sh, &directory)?;
        if files.is_empty() {
            files.push(find_fallback_file(sh, name, repository)?);
        }
        for file in files {
            let text = sh.read_file(file)?;
            names_by_text.entry(text).or_default().insert(name.as_str());
        }
    }
    let mut output = String::new();
    for (text, names) in names_by_text {
        let names = Vec::from_iter(names).join(", ");
        writeln!(output, "======== {names}\n\n{}\n", text.trim_end())?;
    }
    Ok(output)
}

/// Returns the path of the license of `crate_name`, which was published from the URL `repository`.
fn find_fallback_file(sh: &Shell, crate_name: &str, repository: &str) -> Result<PathBuf> {
    let repository_name = repository.rsplit('/').next().unwrap_or_default();
    let path = format!("{FALLBACK_DIRECTORY}/{repository_name}.txt");
    ensure!(
        sh.path_exists(&path),
        "{crate_name} has no license file: copy the license from `{repository}` to {path}"
    );
    Ok(path.into())
}

/// Includes subdirectories, where a crate keeps the C library that it bundles.
fn list_license_files(sh: &Shell, directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in sh.read_dir(directory)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.to_uppercase();
        if path.is_dir() {
            files.extend(list_license_files(sh, &path)?);
        } else if FILE_NAME_PREFIXES.iter().any(|it| name.starts_with(it)) {
            files.push(path);
        }
    }
    Ok(files)
}
