//! `cargo xtask bench`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Passed to the benchmark, which lists them under `--help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(sh: &Shell, Args { options }: &Args) -> Result<()> {
    install_and_build(sh)?;
    Ok(cmd!(sh, "target/release/bench").args(options).run()?)
}

/// Installs the peers, and builds the benchmark with the programs that it starts.
fn install_and_build(sh: &Shell) -> Result<()> {
    install::install_programs(sh, &["base", "nginx", "pgbouncer", "postgresql", "python5"])?;
    install::install_programs_from(sh, "tests/bench-programs.txt", &[])?;
    // Without the Kubernetes agent, whose dependencies enable more features in the engine's.
    let packages = ["--package=interceptor", "--package=interceptor-tests"];
    let build = cmd!(sh, "cargo build --locked --release --bins {packages...}");
    Ok(build.args(["--target-dir", "target"]).run()?)
}
