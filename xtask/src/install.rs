//! `cargo xtask install`: the programs in `tests/programs.txt`, each installed at most once.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::root;

const PROGRAM_LIST: &str = "tests/programs.txt";
const CACHE_DIRECTORY: &str = env!("INTERCEPTOR_TEST_PROGRAMS");
/// The entry that the conda installer runs.
const CONDA_CLIENT_ENTRY: &str = "conda-client";
const CONDA_SCRIPT: &str = "xtask/src/create_conda_environment.py";
/// The entry that the npm installer and the tests run. Debian 12's Node.js is too old for both.
const NODE_ENTRY: &str = "nodejs";
/// The subdirectory of [`NODE_ENTRY`] that the test harness puts on PATH.
const NODE_LINK_DIRECTORY: &str = "path";
/// The Debian suite of the `deb-stable` installer.
const STABLE_SUITE: &str = "trixie";
/// The Debian suite of the `deb-testing` installer.
const TESTING_SUITE: &str = "forky";
/// The Debian suite of the `deb-backports` installer.
const BACKPORTS_SUITE: &str = "bookworm-backports";
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(clap::Args)]
pub struct Args {
    /// Names from tests/programs.txt [default: all]
    names: Vec<String>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let names: Vec<&str> = args.names.iter().map(String::as_str).collect();
    install_programs(sh, &names)
}

/// Returns the directory where the pip, npm or conda entry called `name` is installed.
pub fn get_directory(name: &str) -> PathBuf {
    Path::new(CACHE_DIRECTORY).join(name)
}

/// Installs the named entries, or all of them if `names` is empty.
pub fn install_programs(sh: &Shell, names: &[&str]) -> Result<()> {
    install_programs_from(sh, PROGRAM_LIST, names)
}

/// Like [`install_programs`], for the list at `path`.
pub fn install_programs_from(sh: &Shell, path: &str, names: &[&str]) -> Result<()> {
    ensure!(
        root::is_root()?,
        "this installs packages and loads eBPF programs, so run it as root"
    );
    let list = sh.read_file(path)?;
    let mut entries = Vec::new();
    for line in list.lines().filter(|line| !line.starts_with('#')) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [name, installer, ref packages @ ..] => {
                entries.push((name, installer, packages.to_vec()));
            }
            _ => bail!("{path}: `{line}` needs a name, an installer and packages"),
        }
    }
    for name in names {
        let is_listed = entries.iter().any(|(listed, ..)| listed == name);
        ensure!(is_listed, "{path} has no entry called `{name}`");
    }
    sh.create_dir(CACHE_DIRECTORY)?;
    for (name, installer, packages) in entries {
        if names.is_empty() || names.contains(&name) {
            match installer {
                "apt" => install_apt_packages(sh, &packages),
                _ => install_into_directory(sh, name, installer, &packages),
            }
            .with_context(|| format!("cannot install `{name}`"))?;
        }
    }
    Ok(())
}

/// Installs those of Debian's `packages` that are missing, with sudo if necessary.
pub fn install_apt_packages(sh: &Shell, packages: &[&str]) -> Result<()> {
    let format = "${db:Status-Status}\n";
    let states = cmd!(sh, "dpkg-query --show --showformat={format} {packages...}")
        .ignore_stderr()
        .read();
    if states.is_ok_and(|states| states.lines().all(|state| state == "installed")) {
        return Ok(());
    }
    // Only root can write the lock file.
    let _lock = root::is_root()?.then(|| acquire_lock("apt")).transpose()?;
    let apt_get = [
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
        "-oDPkg::Lock::Timeout=600",
    ];
    root::create_command(sh)?
        .args(apt_get)
        .arg("update")
        .run()?;
    (root::create_command(sh)?.args(apt_get))
        .args(["install", "--no-install-recommends"])
        .args(packages)
        .ignore_stdout()
        .run()?;
    Ok(())
}

fn install_into_directory(
    sh: &Shell,
    name: &str,
    installer: &str,
    packages: &[&str],
) -> Result<()> {
    let _lock = acquire_lock(name)?;
    let dir = get_directory(name);
    let (stamp, expected_stamp) = (dir.join(".installed"), packages.join(" "));
    if sh
        .read_file(&stamp)
        .is_ok_and(|contents| contents == expected_stamp)
    {
        return Ok(());
    }
    sh.remove_path(&dir)?;
    match installer {
        "pip" => {
            // The system's Python, since one on root's PATH may not be readable in a sandbox.
            install_apt_packages(sh, &["ca-certificates", "python3-venv"])?;
            cmd!(sh, "/usr/bin/python3 -m venv {dir}").run()?;
            cmd!(sh, "{dir}/bin/pip install --quiet {packages...}").run()?;
        }
        "npm" => {
            install_programs(sh, &[NODE_ENTRY])?;
            // npm and the packages' install scripts find `node` on PATH.
            let node_directory = get_directory(NODE_ENTRY).join(NODE_LINK_DIRECTORY);
            let search_path = format!("{}:{}", node_directory.display(), sh.var("PATH")?);
            let options = ["--loglevel=error", "--no-audit", "--no-fund"];
            cmd!(
                sh,
                "{node_directory}/npm install {options...} --prefix {dir} {packages...}"
            )
            .env("PATH", search_path)
            .run()?;
        }
        // For a tool whose package would also start a service.
        "deb" => unpack_debian_packages(sh, &dir, packages, &[])?,
        "deb-meta" => {
            cmd!(sh, "apt-get -qq update").run()?;
            let relations = cmd!(sh, "apt-cache depends {packages...}").read()?;
            let dependency = (relations.lines())
                .find_map(|line| line.trim().strip_prefix("Depends: "))
                .context("apt has no such metapackage: this needs Debian on x86-64")?;
            unpack_debian_packages(sh, &dir, &[dependency], &[])?;
        }
        "deb-stable" | "deb-testing" | "deb-backports" => {
            let suite = match installer {
                "deb-stable" => STABLE_SUITE,
                "deb-testing" => TESTING_SUITE,
                _ => BACKPORTS_SUITE,
            };
            let apt_directory = sh.create_temp_dir()?;
            let options = configure_suite(sh, suite, apt_directory.path())?;
            unpack_debian_packages(sh, &dir, packages, &options)?;
        }
        "conda" => {
            install_programs(sh, &[CONDA_CLIENT_ENTRY])?;
            let python = get_directory(CONDA_CLIENT_ENTRY).join("bin/python");
            cmd!(sh, "{python} {CONDA_SCRIPT} {dir} {packages...}").run()?;
        }
        other => bail!(
            "the installer is apt, deb, deb-backports, deb-meta, deb-stable, deb-testing, pip, npm or conda, not `{other}`"
        ),
    }
    if name == NODE_ENTRY {
        link_node_executables(&dir)?;
    }
    // Whatever root's umask is, sandboxes run these as nobody.
    cmd!(sh, "chmod a+rx {CACHE_DIRECTORY}").quiet().run()?;
    cmd!(sh, "chmod -R a+rX {dir}").quiet().run()?;
    Ok(sh.write_file(stamp, expected_stamp)?)
}

/// Downloads `packages` with the apt `options`, and unpacks them in `directory`.
fn unpack_debian_packages(
    sh: &Shell,
    directory: &Path,
    packages: &[&str],
    options: &[String],
) -> Result<()> {
    sh.create_dir(directory)?;
    let _directory_guard = sh.push_dir(directory);
    cmd!(sh, "apt-get -qq {options...} update").run()?;
    cmd!(sh, "apt-get -qq {options...} download {packages...}").run()?;
    for archive in sh.read_dir(directory)? {
        cmd!(sh, "dpkg-deb --extract {archive} .").run()?;
        sh.remove_path(archive)?;
    }
    Ok(())
}

/// Returns apt options that select `suite` on the system's Debian mirror. Its index is
/// stored in `directory`, so the system's sources do not change.
fn configure_suite(sh: &Shell, suite: &str, directory: &Path) -> Result<Vec<String>> {
    cmd!(sh, "apt-get -qq update").run()?;
    let format = "$(REPO_URI)";
    let mirrors = cmd!(sh, "apt-get indextargets --format {format} 'Label: Debian'").read()?;
    let mirror = mirrors.lines().next();
    let mirror = mirror.context("apt's sources have no Debian mirror")?;
    sh.write_file(
        directory.join("sources.list"),
        format!("deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} main\n"),
    )?;
    sh.create_dir(directory.join("lists/partial"))?;
    let directory = directory.display();
    Ok(vec![
        format!("-oDir::Etc::sourcelist={directory}/sources.list"),
        "-oDir::Etc::sourceparts=-".into(),
        format!("-oDir::State::lists={directory}/lists"),
        format!("-oDir::Cache={directory}"),
        "-oAPT::Sandbox::User=root".into(),
    ])
}

/// Makes a directory for PATH that has only Node.js's executables. `prefix`'s own `bin` would also
/// shadow system programs, such as `openssl`.
fn link_node_executables(prefix: &Path) -> Result<()> {
    let link_directory = prefix.join(NODE_LINK_DIRECTORY);
    fs::create_dir(&link_directory)?;
    for name in ["node", "npm", "npx"] {
        symlink(Path::new("../bin").join(name), link_directory.join(name))?;
    }
    Ok(())
}

/// Locks `name` against installs from other checkouts until the returned file is dropped.
fn acquire_lock(name: &str) -> Result<File> {
    fs::create_dir_all(CACHE_DIRECTORY)?;
    let file = File::create(get_directory(&format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}
