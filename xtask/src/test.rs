//! `cargo xtask test`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{install, vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run the kernel tests on Debian's kernel under qemu; other arguments filter them
    #[arg(long)]
    vm: bool,
    /// Passed to `cargo test`, such as `--test snowflake`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let cargo_args = &args.cargo_args;
    if args.vm {
        return vm::run(sh, cargo_args);
    }
    install::install_programs(sh, &[])?;
    cmd!(sh, "cargo build --locked --all-targets").run()?;
    cmd!(sh, "cargo test --locked --no-fail-fast {cargo_args...}").run()?;
    Ok(())
}
