//! `cargo xtask dist`: a .deb and a tarball with the same files, and the Kubernetes image.

use std::path::{Path, PathBuf, absolute};
use std::thread;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{image, install, licenses, pgo};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOC_DIRECTORY: &str = "usr/share/doc/interceptor";

/// Each file of `packaging/`, and where it is installed.
const PACKAGING_FILES: [(&str, &str); 4] = [
    (
        "interceptor.service",
        "usr/lib/systemd/system/interceptor.service",
    ),
    ("interceptor.default", "etc/default/interceptor"),
    ("interceptor.logrotate", "etc/logrotate.d/interceptor"),
    ("debian/copyright", "usr/share/doc/interceptor/copyright"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/interceptor"),
    (
        "fish",
        "usr/share/fish/vendor_completions.d/interceptor.fish",
    ),
    ("zsh", "usr/share/zsh/vendor-completions/_interceptor"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Package this binary rather than a fresh release build, and build no image
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    /// Package a plain release build. It uses more CPU per request, and building it needs no root.
    #[arg(long, conflicts_with = "binary")]
    no_profile: bool,

    /// Where to put the packages [default: dist in the checkout]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    install::install_apt_packages(sh, &["dpkg-dev"])?;
    let out = match &args.out {
        Some(out) => absolute(out)?,
        None => sh.current_dir().join("dist"),
    };
    sh.create_dir(&out)?;
    let binary = match &args.binary {
        Some(binary) => absolute(binary)?,
        None => {
            image::install_contents(sh)?;
            let [engine, agent] = build_executables(sh, !args.no_profile)?;
            let archive = out.join(format!("interceptor-{VERSION}-image.tar"));
            image::build_image(sh, [&engine, &agent], &archive)?;
            engine
        }
    };

    let temp_directory = sh.create_temp_dir()?;
    let work_directory = temp_directory.path();
    let name = format!("interceptor-{VERSION}-{}-linux", std::env::consts::ARCH);
    let root = work_directory.join(&name);
    stage_files(sh, &binary, &root)?;

    let tarball = out.join(format!("{name}.tar.gz"));
    cmd!(
        sh,
        "tar --create --gzip --sort=name --owner=0 --group=0 --file {tarball} -C {work_directory} {name}"
    )
    .run()?;
    build_deb(sh, work_directory, &root, &out)
}

/// Returns the paths of release builds of the engine and of the Kubernetes agent. The builds are
/// separate, so that the agent's dependencies enable no feature in the engine's.
fn build_executables(sh: &Shell, uses_profile: bool) -> Result<[PathBuf; 2]> {
    const AGENT: &str = "interceptor-kubernetes";
    if !uses_profile {
        return Ok([build_release(sh, "interceptor")?, build_release(sh, AGENT)?]);
    }
    pgo::prepare_host(sh)?;
    // Concurrently, because link-time optimization uses one core for most of a build.
    thread::scope(|scope| {
        let agent_shell = sh.clone();
        let agent_build = scope.spawn(move || build_release(&agent_shell, AGENT));
        let engine = pgo::build_engine(sh)?;
        Ok([
            engine,
            agent_build.join().expect("the build doesn't panic")?,
        ])
    })
}

/// Makes a plain release build of `package`, and returns the path of its executable.
fn build_release(sh: &Shell, package: &str) -> Result<PathBuf> {
    cmd!(
        sh,
        "cargo build --locked --release --package {package} --target-dir target"
    )
    .run()?;
    Ok(sh.current_dir().join("target/release").join(package))
}

/// Lays the files out under `root` as they are installed.
fn stage_files(sh: &Shell, binary: &Path, root: &Path) -> Result<()> {
    cmd!(sh, "install -D {binary} {root}/usr/bin/interceptor")
        .quiet()
        .run()?;
    for (source, target) in PACKAGING_FILES {
        cmd!(
            sh,
            "install -D --mode=644 packaging/{source} {root}/{target}"
        )
        .quiet()
        .run()?;
    }
    let manual = [
        "README.md",
        "SECURITY.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "docs",
        "examples",
        // The docs link to these.
        "interceptor/presets",
        "packaging/chart",
    ];
    cmd!(
        sh,
        "cp --recursive --parents {manual...} {root}/{DOC_DIRECTORY}"
    )
    .quiet()
    .run()?;

    licenses::write_files(sh, &["interceptor"], &root.join(DOC_DIRECTORY))?;

    for (shell, target) in COMPLETIONS {
        let script = cmd!(sh, "{binary} generate completions {shell}").read()?;
        sh.write_file(root.join(target), script + "\n")?;
    }
    let pages = sh.create_dir(root.join("usr/share/man/man1"))?;
    cmd!(sh, "{binary} generate man {pages}").quiet().run()?;
    cmd!(sh, "gzip --best --no-name --recursive {pages}")
        .quiet()
        .run()?;

    // Makes the modes independent of the umask.
    Ok(cmd!(sh, "chmod --recursive u=rwX,go=rX {root}")
        .quiet()
        .run()?)
}

/// Debian's own tools compute the architecture, the size and the libraries' versions.
fn build_deb(sh: &Shell, work_directory: &Path, root: &Path, out: &Path) -> Result<()> {
    for (file, mode) in [
        ("conffiles", "644"),
        ("postinst", "755"),
        ("prerm", "755"),
        ("postrm", "755"),
    ] {
        let source = Path::new("packaging/debian").join(file);
        cmd!(sh, "install -D --mode={mode} {source} {root}/DEBIAN/{file}")
            .quiet()
            .run()?;
    }
    let control = sh.read_file("packaging/debian/control")?;
    let maintainer = control
        .lines()
        .find_map(|line| line.strip_prefix("Maintainer: "));
    let maintainer = maintainer.context("packaging/debian/control has no Maintainer")?;
    let date = cmd!(sh, "date --rfc-email").read()?;

    let _directory_guard = sh.push_dir(work_directory);
    sh.write_file("debian/control", &control)?;
    sh.write_file(
        "debian/changelog",
        format!("interceptor ({VERSION}) unstable; urgency=medium\n\n  * Release.\n\n -- {maintainer} <>  {date}\n"),
    )?;
    cmd!(sh, "dpkg-shlibdeps {root}/usr/bin/interceptor")
        .quiet()
        .run()?;
    cmd!(sh, "dpkg-gencontrol -P{root}").quiet().run()?;
    Ok(cmd!(sh, "dpkg-deb --root-owner-group --build {root} {out}").run()?)
}
