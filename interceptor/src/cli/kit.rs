//! `interceptor kit`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::{StateDir, block_on};
use crate::kit::ArchiveFormat;
use crate::registry::id::SandboxId;

/// Export a live sandbox's kit as one file, for a guest's disk image or for cloud-init.
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox whose kit to export.
    id: SandboxId,

    /// tar, to extract at the guest's root directory, or cloud-init, for its user data.
    #[arg(long, default_value = ArchiveFormat::default().as_str())]
    format: ArchiveFormat,

    /// The file to write [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    engine: StateDir,
}

/// Writes the archive to a file or to stdout.
pub fn run(args: Args) -> Result<ExitCode> {
    let mut stdout = io::stdout();
    ensure!(
        args.output.is_some() || args.format != ArchiveFormat::Tar || !stdout.is_terminal(),
        "a tar archive is binary; give --output, or redirect standard output"
    );
    let archive = block_on(args.engine.client().export_kit(&args.id, args.format))?;
    match &args.output {
        Some(path) => std::fs::write(path, archive)
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => (stdout.write_all(&archive).and_then(|()| stdout.flush()))
            .context("cannot write to standard output")?,
    }
    Ok(ExitCode::SUCCESS)
}
