//! `cargo xtask image`: the container image of the Kubernetes node agent, built from local files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{install, licenses};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The default of the chart's `image.repository`.
const REPOSITORY: &str = "interceptor.local/interceptor";
const EXECUTABLES: [&str; 2] = ["interceptor", "interceptor-kubernetes"];
/// The agent runs it to limit a pod's probe ports to its node.
const NFT: &str = "/usr/sbin/nft";
const DOC_DIRECTORY: &str = "root/usr/share/doc/interceptor";
const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

#[derive(clap::Args)]
pub struct Args {
    /// The directory that has the executables interceptor and interceptor-kubernetes
    #[arg(long, value_name = "DIR")]
    binaries: PathBuf,

    /// Where to write the image's archive
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    install_contents(sh)?;
    let directory = absolute(&args.binaries)?;
    let [engine, agent] = EXECUTABLES.map(|name| directory.join(name));
    build_image(sh, [&engine, &agent], &absolute(&args.out)?)
}

/// Installs the Debian packages that [`build_image`] copies files from, and `strip`.
pub fn install_contents(sh: &Shell) -> Result<()> {
    install::install_apt_packages(sh, &["binutils", "ca-certificates", "nftables"])
}

/// Writes an image of `executables`, nft, their libraries, their licenses and the public CA roots
/// to `archive`, in the format of `docker save`.
pub fn build_image(sh: &Shell, executables: [&Path; 2], archive: &Path) -> Result<()> {
    let work_directory = sh.create_temp_dir()?;
    licenses::write_files(sh, &EXECUTABLES, &work_directory.path().join(DOC_DIRECTORY))?;
    let _directory_guard = sh.push_dir(work_directory.path());
    sh.create_dir("root/tmp")?;
    let mut libraries = BTreeSet::new();
    for source in executables.into_iter().chain([Path::new(NFT)]) {
        cmd!(
            sh,
            "install -D --strip --target-directory=root/usr/bin {source}"
        )
        .run()?;
        let listing = cmd!(sh, "ldd {source}").read()?;
        let paths = listing.split_whitespace().filter(|it| it.starts_with('/'));
        libraries.extend(paths.map(str::to_owned));
    }
    copy_debian_licenses(sh, &libraries)?;
    cmd!(
        sh,
        "cp --parents --dereference {CA_BUNDLE} {libraries...} root"
    )
    .run()?;
    cmd!(sh, "chmod --recursive u=rwX,go=rX root").run()?;

    let tar_options = ["--create", "--sort=name", "--owner=0", "--group=0"];
    cmd!(sh, "tar {tar_options...} --file layer.tar -C root .").run()?;
    let checksum = cmd!(sh, "sha256sum layer.tar").read()?;
    let (digest, _) = checksum
        .split_once(' ')
        .context("sha256sum printed no digest")?;
    // Debian's names of x86-64 and AArch64 are those of the image format.
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    sh.write_file(
        "config.json",
        format!(
            r#"{{"os": "linux", "architecture": "{architecture}",
 "config": {{"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}},
 "rootfs": {{"type": "layers", "diff_ids": ["sha256:{digest}"]}}}}"#
        ),
    )?;
    sh.write_file(
        "manifest.json",
        format!(
            r#"[{{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": ["{REPOSITORY}:{VERSION}"]}}]"#
        ),
    )?;
    let members = ["manifest.json", "config.json", "layer.tar"];
    Ok(cmd!(sh, "tar {tar_options...} --file {archive} {members...}").run()?)
}

/// Copies the copyright files of the Debian packages that have `libraries`, nft and the CA roots,
/// and lists each package's source, from which the GPL and the LGPL let a recipient rebuild it.
fn copy_debian_licenses(sh: &Shell, libraries: &BTreeSet<String>) -> Result<()> {
    let mut packages = BTreeSet::from(["ca-certificates", "nftables"].map(str::to_owned));
    for library in libraries {
        // A package may list a file under `/lib` or under `/usr/lib`.
        let path = fs::canonicalize(library)?;
        let pattern = format!("*{}", path.to_string_lossy().trim_start_matches("/usr"));
        let matches = cmd!(sh, "dpkg-query --search {pattern}").read()?;
        let mut owners = matches
            .lines()
            .filter(|line| !line.starts_with("diversion "));
        let owner = owners.next().and_then(|line| line.split_once(": "));
        let (package, _) = owner.with_context(|| format!("no Debian package has {library}"))?;
        packages.insert(package.to_owned());
    }
    let format = "${Package} ${Version}: apt-get source ${source:Package}=${source:Version}\n";
    let query = cmd!(sh, "dpkg-query --show --showformat={format}");
    let sources = query.args(&packages).read()?;
    sh.write_file(format!("{DOC_DIRECTORY}/DEBIAN-PACKAGES"), sources + "\n")?;
    let files = packages.iter().map(|package| {
        let name = package.split_once(':').map_or(&**package, |(name, _)| name);
        format!("/usr/share/doc/{name}/copyright")
    });
    let copy = cmd!(
        sh,
        "cp --parents --dereference --recursive --target-directory=root"
    );
    Ok(copy.args(files).arg("/usr/share/common-licenses").run()?)
}
