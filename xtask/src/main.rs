//! The project's own commands. Each subcommand has one file.

mod bench;
mod build;
mod demo;
mod dist;
mod fuzz;
mod image;
mod install;
mod licenses;
mod lint;
mod pgo;
mod root;
mod test;
mod vm;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure the release build beside other proxies (needs root)
    Bench(bench::Args),
    /// Regenerate the committed eBPF object, installing what that takes
    Build(build::Args),
    /// Run a sandbox against a mock service, and show what it can reach (needs root)
    Demo(demo::Args),
    /// Build a .deb, a tarball and the Kubernetes image, with a profile (needs root or sudo)
    Dist(dist::Args),
    /// Fuzz authorization, handles, the scan and the policy loader
    Fuzz(fuzz::Args),
    /// Build the Kubernetes image from existing executables
    Image(image::Args),
    /// Install the external programs that the tests run
    Install(install::Args),
    /// Check formatting, and run the linters
    Lint,
    /// Build the engine with profile-guided optimization (needs root or sudo)
    Pgo,
    /// Install, build and run every test (needs root)
    Test(test::Args),
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""));
    match Task::parse() {
        Task::Build(args) => build::run(&sh, &args),
        Task::Demo(args) => demo::run(&sh, &args),
        Task::Bench(args) => bench::run(&sh, &args),
        Task::Dist(args) => dist::run(&sh, &args),
        Task::Fuzz(args) => fuzz::run(&sh, &args),
        Task::Image(args) => image::run(&sh, &args),
        Task::Install(args) => install::run(&sh, &args),
        Task::Lint => lint::run(&sh),
        Task::Pgo => pgo::run(&sh),
        Task::Test(args) => test::run(&sh, &args),
    }
}
