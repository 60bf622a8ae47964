//! `cargo xtask demo`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install;

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = "snowflake")]
    demo: Demo,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Demo {
    /// The Python connector in a sandbox, against a mock Snowflake
    Snowflake,
    /// Two users' pods on a real cluster, each with its own Snowflake account
    Kubernetes,
    /// A Linux guest under qemu, behind a tap
    Vm,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (binary, programs): (&str, &[&str]) = match args.demo {
        Demo::Snowflake => ("demo", &["base", "sqlalchemy"]),
        Demo::Kubernetes => {
            let programs = &[
                "base",
                "node-system",
                "node-tools",
                "node-daemons",
                "etcd",
                "kubernetes",
            ];
            ("demo-kubernetes", programs)
        }
        Demo::Vm => ("demo-vm", &["base", "vm", "vm-kernel"]),
    };
    install::install_programs(sh, programs)?;
    cmd!(sh, "cargo build --locked --bins").run()?;
    cmd!(sh, "cargo run --locked --quiet --bin {binary}")
        .quiet()
        .run()?;
    Ok(())
}
