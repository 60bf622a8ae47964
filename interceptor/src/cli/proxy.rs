//! `interceptor proxy`

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use interceptor_proxy::{dial, server};

use super::block_on;
use crate::{logging, process};

/// The engine's unprivileged process. Only `serve` and `run` start it.
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args;

pub fn run(_: Args) -> Result<ExitCode> {
    // The host's files can't be read afterwards.
    dial::load_system_roots();
    let socket = process::enter_confinement()?;
    logging::start_writer()?;
    let error = block_on(async { Ok(server::serve(socket).await) })?;
    match error
        .downcast_ref::<std::io::Error>()
        .map(std::io::Error::kind)
    {
        Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => Ok(ExitCode::SUCCESS),
        _ => Err(error.context("the channel to the supervisor failed")),
    }
}
